"""Telling a signal handler's exception, such as Ctrl-C's, from an error of the code it landed in.

Python runs a handler between any two bytecodes, so its exception can arrive in any `except`.
"""

from __future__ import annotations

# `signal` wraps this in an `except ValueError`, which would swallow a handler's.
import _signal  # type: ignore[import-not-found,unused-ignore]
import inspect
import signal
from types import FrameType

SIGNALS = sorted(signal.valid_signals())
_DELETED = object()


def pass_on_interrupt(error: BaseException) -> None:
    """If a signal handler raised `error`, or an error that we turned into it, raise that again.

    An `except` that swallows the error must call this. One that raises a clearer error need not:
    the pool's guard calls it for everything that leaves the engine.
    """
    entry = error.__traceback__
    while entry and (entry := entry.tb_next):
        # The traceback's previous entry would not do: Cython puts in entries that are no frames.
        if (caller := entry.tb_frame.f_back) and _is_handler(entry.tb_frame, caller):
            raise error
    cause = error.__context__
    # A traceback starts where its error was caught. One that the user caught is none of ours.
    if cause and cause.__traceback__ and _is_ours(cause.__traceback__.tb_frame):
        pass_on_interrupt(cause)


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(f"{__package__}.")


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler is passed the frame that it interrupts, though it may have deleted the argument."""
    names, star, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name, _DELETED) for name in names]
    if star and isinstance(values.get(star), tuple):
        arguments += values[star]
    if any(argument is interrupted for argument in arguments):
        return True
    return any(argument is _DELETED for argument in arguments) and any(
        getattr(_signal.getsignal(number), "__code__", None) is frame.f_code for number in SIGNALS
    )
