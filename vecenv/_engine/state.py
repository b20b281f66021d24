"""The `AsyncState` machine and its guards, shared by every front."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from gymnasium.error import ResetNeeded
from gymnasium.vector.async_vector_env import AsyncState

from vecenv.errors import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

__all__ = ["AsyncState", "ResetRequired", "StateMachine"]

ErrorClass = Callable[[type[Exception]], type[Exception]]


def _unchanged(error_class: type[Exception]) -> type[Exception]:
    return error_class


class ResetRequired(ResetNeeded, AssertionError):
    """Also an AssertionError, because that is what Gymnasium raises for a step after the end."""


class StateMachine:
    """Which call is pending, and whether the last one ended in good order.

    `interrupted` is set on the way into the engine and cleared on the way out. Finding it set
    therefore proves that Ctrl-C, or another signal's exception, cut a call short, wherever it
    landed. No `except` clause could promise as much, as it can be interrupted itself.
    """

    def __init__(self, owner: str) -> None:
        self.state = AsyncState.DEFAULT
        self.interrupted = False
        self.timed_out = False
        self.closed_because: str | None = None
        self.error_class: ErrorClass = _unchanged
        self._owner = owner

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Around an `_async` and its `_wait`: an interrupt between the two counts as well."""
        try:
            yield
        except KeyboardInterrupt:
            self.interrupted = True
            raise

    def require_open(self) -> None:
        if self.closed_because:
            raise self.error_class(ClosedEnvironmentError)(
                f"Trying to operate on `{self._owner}`, {self.closed_because}."
            )

    def require_idle(self, method: str) -> None:
        if self.state is not AsyncState.DEFAULT:
            pending = self.state.value
            raise self.error_class(AlreadyPendingCallError)(
                f"Calling `{method}` while waiting for a pending call to `{pending}` to complete.",
                pending,
            )

    def require_pending(self, expected: AsyncState) -> None:
        if self.state is not expected:
            call = expected.value
            raise self.error_class(NoAsyncCallError)(
                f"Calling `{call}_wait` without any prior call to `{call}_async`.", call
            )
