"""The environment variables of worker processes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Variables = dict[str, str]
WorkerEnviron = Callable[[int], Mapping[str, Any]]
"""The user's function from a worker's index to its variables."""

_EXAMPLE = '`lambda worker: {"CUDA_VISIBLE_DEVICES": str(worker % 4)}`'


def check_keyword(worker_environ: Any, start_method: str | None) -> None:
    if not callable(worker_environ):
        raise TypeError(
            "`worker_environ` must be a function from a worker's index to a dict of environment "
            f"variables, such as {_EXAMPLE}. Got {type(worker_environ).__name__}."
        )
    if start_method not in (None, "spawn"):
        raise ValueError(
            f'`worker_environ` needs the start method "spawn", but got {start_method!r}: a library '
            "that came with a fork would ignore the variables. Leave the start method out."
        )


def variables_of(worker_environ: WorkerEnviron, index: int) -> Variables:
    """Call the user's function, and check what it returns."""
    call = f"`worker_environ({index})`"
    given = worker_environ(index)
    if not isinstance(given, Mapping):
        raise TypeError(
            f"{call} must return a dict of environment variables, as {_EXAMPLE} does. "
            f"It returned {type(given).__name__}."
        )
    variables = {}
    for name, value in given.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(
                f"{call} returned {name!r}, which cannot name an environment variable."
            )
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if not isinstance(value, str):
            raise TypeError(
                f"{call} gave {name} the value {value!r}, but the value of an environment variable "
                "must be a string. Convert it with `str`."
            )
        if "\0" in value:
            raise ValueError(f"{call} gave {name} a value that contains a null character.")
        variables[name] = value
    return variables


@contextlib.contextmanager
def exported(variables: Variables) -> Iterator[None]:
    """Set these in the caller for a moment: `multiprocessing` has no other way to pass them on."""
    before = {name: os.environ.get(name) for name in variables}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def replace_all(variables: Variables, is_fork_of_caller: bool) -> None:
    """Make it as if this process had started with exactly these variables.

    What its imports have set since then stays, unless the caller has changed that variable too. A
    script may hide the GPUs from its workers in that way.
    """
    at_start = dict(os.environ) if is_fork_of_caller else _at_start()
    for name in at_start.keys() - variables.keys():
        os.environ.pop(name, None)
    for name, value in variables.items():
        if at_start.get(name) != value:
            os.environ[name] = value


def _at_start() -> Variables:
    """The variables with which this interpreter was launched, or its fork server."""
    import psutil

    try:
        return dict(psutil.Process().environ())
    except psutil.Error:  # A sandbox may hide them.
        return dict(os.environ)
