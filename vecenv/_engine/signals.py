"""Postponing Python's signal handlers, for code that an exception must not cut short."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found,unused-ignore]
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from vecenv._engine.workers.platform import system
from vecenv._interrupts import SIGNALS


@contextlib.contextmanager
def handlers_deferred(hurry: Callable[[], Any] | None = None) -> Iterator[None]:
    """Run no signal handler until the `with` ends.

    Blocking the signals is not enough: the kernel would deliver them to another thread. Code that
    may take long passes `hurry`, which is called to end it early. A second signal gets through.
    """
    pid, is_over, caught = os.getpid(), False, dict[int, bool]()

    def deferred(handler: Callable[..., Any]) -> Callable[..., Any]:
        def note(number: int, frame: FrameType | None) -> None:
            # This function can outlive the `with`: in a forked child, which never leaves it, and
            # when a restored handler raises before the next one has been restored.
            if os.getpid() != pid or is_over or (hurry and caught.pop(number, False)):
                handler(number, frame)
            else:
                caught[number] = True
                if hurry:
                    hurry()

        return note

    def raise_caught() -> None:
        for number in caught:
            signal.raise_signal(number)

    with contextlib.ExitStack() as stack:
        stack.callback(raise_caught)
        try:
            for number, handler in _handlers().items():
                stack.callback(system.swap_handler, number, handler)
                system.swap_handler(number, deferred(handler))
            yield
        finally:
            is_over = True


def _handlers() -> dict[int, Callable[..., Any]]:
    """By signal, the handlers that could interrupt this thread."""
    if threading.current_thread() is not threading.main_thread():
        return {}
    handlers: dict[int, Callable[..., Any]] = {}
    for number in SIGNALS:
        handler = _signal.getsignal(number)
        # asyncio's handler does nothing, and its loop would hear of the signal twice.
        if callable(handler) and "asyncio.unix" not in str(getattr(handler, "__module__", "")):
            handlers[number] = handler
    return handlers
