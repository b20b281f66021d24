"""Carrying an env's exception to the caller, with its traceback and the env's index."""

from __future__ import annotations

import contextlib
import pickle
import re
import traceback
from typing import NamedTuple

from gymnasium.error import ResetNeeded

from vecenv._engine.pickling import dumps
from vecenv._interrupts import pass_on_interrupt
from vecenv.errors import WorkerError

_OUR_KEYWORDS = (
    "autoreset_mode|context|daemon|max_restarts|num_workers|on_failure|recycle_after|spares"
    "|step_timeout|worker_environ"
)


class ResetRequired(ResetNeeded, AssertionError):
    """Also an AssertionError, because that is what Gymnasium raises for a step after the end."""


class RemoteTraceback(Exception):
    """The cause of an exception from a worker. Its text is the traceback there."""


class PackedException(NamedTuple):
    """An exception for the way to the caller: pickled if it can be, and as text in any case."""

    pickled: bytes | None
    type_name: str
    message: str
    traceback: str


def _describe(error: BaseException) -> tuple[str, str, str]:
    try:
        message = str(error)
    except Exception as unprintable:
        pass_on_interrupt(unprintable)
        message = "<unprintable>"
    return type(error).__qualname__, message, "".join(traceback.format_exception(error))


def transfer_error(problem: str, error: BaseException) -> WorkerError:
    pass_on_interrupt(error)
    return _worker_error(problem, *_describe(error))


def _worker_error(problem: str, type_name: str, message: str, trace: str) -> WorkerError:
    return WorkerError(f"{problem}: {type_name}: {message}", type_name, message, trace)


def pack_exception(error: BaseException) -> PackedException:
    pickled = None
    with contextlib.suppress(Exception):
        pickled = dumps((error, error.args))
    return PackedException(pickled, *_describe(error))


def unpack_exception(packed: PackedException) -> BaseException:
    error: BaseException
    try:
        error, arguments = pickle.loads(packed.pickled or b"")
        # Unpickling calls the constructor, which may format an already formatted message.
        error.args = arguments
    except Exception as unloadable:
        pass_on_interrupt(unloadable)
        problem = "An env raised an exception that cannot be pickled or rebuilt"
        error = _worker_error(problem, packed.type_name, packed.message, packed.traceback)
    error.__cause__ = RemoteTraceback(f"in the worker:\n\n{packed.traceback}")
    return error


def _remedy(error: BaseException) -> str:
    """For errors that come of running in a vector env, and whose own text does not say so."""
    text = _describe(error)[1]
    if "reset() got an unexpected keyword argument" in text:
        return (
            "Give it `reset(self, *, seed=None, options=None)`. Envs with gym's old API run under "
            "vecenv.compat.gym21."
        )
    if re.search(rf"__init__\(\) got an unexpected keyword argument '({_OUR_KEYWORDS})'", text):
        return "`make_vec` gives its keywords to each env, and `vector_kwargs` to the vector env."
    if not isinstance(error.__cause__, RemoteTraceback):
        return ""
    if "daemonic processes are not allowed" in text:
        return "The env starts a process of its own, so pass the vector env `daemon=False`."
    if any(cls.__name__ == "UnregisteredEnv" for cls in type(error).__mro__):
        return (
            "A worker that is not forked knows no id that the script registers under its "
            '`__main__` guard. Register it at the top of a module and use "module:id", register it '
            "in the factory, or use `vecenv.make_vec`."
        )
    if is_cuda_after_fork(error):
        return 'CUDA does not survive a fork, so pass the vector env `context="spawn"`.'
    return ""


def copy_of_error(error: BaseException) -> BaseException:
    """An error is copied before it is raised again, because whoever catches it may add to it."""
    copied = type(error).__new__(type(error), *error.args)
    copied.args, copied.__cause__ = error.args, error.__cause__
    vars(copied).update(vars(error))
    return copied


def is_cuda_after_fork(error: BaseException) -> bool:
    return "in forked subprocess" in _describe(error)[1]


def blame(error: BaseException, who: str) -> BaseException:
    """Say which env raised, leaving the exception's type and arguments as they are."""
    remedy = _remedy(error)
    note = f"Raised by {who} of the vector env. {remedy}".strip()
    if isinstance(error.__cause__, RemoteTraceback):
        error.__cause__.args = (f"{who}, {error.__cause__}{remedy}",)
    # What `add_note` does from Python 3.11 on.
    with contextlib.suppress(AttributeError):  # A frozen dataclass.
        error.__notes__ = [*getattr(error, "__notes__", ()), note]  # type: ignore[attr-defined,unused-ignore]
    return error
