"""The exceptions that vecenv raises, beside those of the envs themselves."""

from __future__ import annotations

import signal
from collections.abc import Iterable
from typing import Any

from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from vecenv._wording import name_envs

__all__ = [
    "AlreadyPendingCallError",
    "ClosedEnvironmentError",
    "NoAsyncCallError",
    "WorkerDiedError",
    "WorkerError",
]


class WorkerError(RuntimeError):
    """Something could not cross between the caller and a worker. The worker lives on.

    Stands in for an exception that cannot be pickled or rebuilt, or for the failure to pickle an
    info, an attribute or an argument. The attributes describe the original exception as text.
    """

    def __init__(
        self,
        message: str,
        original_type: str = "",
        original_message: str = "",
        original_traceback: str = "",
    ) -> None:
        super().__init__(message)
        self.original_type = original_type
        self.original_message = original_message
        self.original_traceback = original_traceback


class WorkerDiedError(EOFError):
    """A worker is gone, and with it the envs `env_ids`.

    `exitcode` is as in `multiprocessing`: minus the signal's number if one killed the worker, and
    None on Ray. `signal_name` names that signal.
    """

    def __init__(self, env_ids: Iterable[int], exitcode: int | None, detail: str = "") -> None:
        self.env_ids = tuple(env_ids)
        self.exitcode = exitcode
        self.signal_name: str | None = None
        self._detail = detail
        if exitcode is None:
            fate = "died"
        elif exitcode < 0:
            names = {known.value: known.name for known in signal.Signals}
            self.signal_name = names.get(-exitcode, f"signal {-exitcode}")
            fate = f"was killed by {self.signal_name}"
        else:
            fate = f"exited with status {exitcode}"
        super().__init__(f"The worker of {name_envs(self.env_ids)} {fate}. {detail}".strip())

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.env_ids, self.exitcode, self._detail)
