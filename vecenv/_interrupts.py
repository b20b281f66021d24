"""Living with signal handlers, which may run between any two lines and may raise anything."""

from __future__ import annotations

# `signal` wraps these in an `except ValueError`, which would swallow a handler's.
import _signal  # type: ignore[import-not-found,unused-ignore]
import contextlib
import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGNALS = sorted(signal.valid_signals())
_DELETED = object()


def pass_on_interrupt(error: BaseException) -> None:
    """Raise `error` again if a signal handler raised it. Every broad `except` starts with this."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        interrupted, entry = entry.tb_frame, entry.tb_next
        if _is_handler(entry.tb_frame, interrupted):
            raise error


def _is_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """A handler is called with the frame that it interrupts, unless it has deleted that since."""
    names, star, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name, _DELETED) for name in names]
    if star and isinstance(values.get(star), tuple):
        arguments += values[star]
    if any(argument is interrupted for argument in arguments):
        return True
    return any(argument is _DELETED for argument in arguments) and any(
        getattr(_signal.getsignal(number), "__code__", None) is frame.f_code for number in _SIGNALS
    )


@contextlib.contextmanager
def handlers_deferred(hurry: Callable[[], Any] | None = None) -> Iterator[None]:
    """Run no signal handler until the block ends.

    Blocking the signals is not enough: the kernel would deliver them to another thread. A block
    that may last gives `hurry`, to end it early; a signal that comes again gets through.
    """
    pid, is_over, caught = os.getpid(), False, dict[int, bool]()

    def deferred(handler: Callable[..., Any]) -> Callable[..., Any]:
        def note(number: int, frame: FrameType | None) -> None:
            # A forked child never leaves the block, and one restored handler may keep us from
            # restoring the next.
            if os.getpid() != pid or is_over or (hurry and caught.pop(number, False)):
                handler(number, frame)
            else:
                caught[number] = True
                if hurry:
                    hurry()

        return note

    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [*map(signal.raise_signal, caught)])
        is_main = threading.current_thread() is threading.main_thread()
        try:
            for number in _SIGNALS if is_main else ():
                handler = _signal.getsignal(number)
                # asyncio's handler does nothing, and its loop would hear of the signal twice.
                is_asyncios = "asyncio.unix" in str(getattr(handler, "__module__", ""))
                if callable(handler) and not is_asyncios:
                    stack.callback(_signal.signal, number, handler)
                    _signal.signal(number, deferred(handler))
            yield
        finally:
            is_over = True
