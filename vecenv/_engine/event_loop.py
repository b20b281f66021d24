"""An asyncio event loop that blocking code runs, on its own thread, for as long as it waits."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from vecenv._engine.clock import SLICE, Clock
from vecenv._engine.signals import handlers_deferred

SECONDS_TO_UNWIND = 0.25
"""What a cancelled task gets for its `finally` clauses, before we stop waiting for it."""
_LAST_TURNS = 10
_T = TypeVar("_T")


class EventLoop:
    """`defers_signals` is for the caller's thread, where signal handlers raise exceptions."""

    def __init__(self, defers_signals: bool) -> None:
        self.loop = asyncio.new_event_loop()
        self._defers_signals = defers_signals

    def sheltered(self) -> contextlib.AbstractContextManager[None]:
        """asyncio swallows what a signal handler raises in it, so handlers run after this."""
        if not self._defers_signals:
            return contextlib.nullcontext()
        return handlers_deferred(lambda: self.loop.call_soon_threadsafe(self.loop.stop))

    def run_until(self, is_done: Callable[[], bool], timeout: float | None = None) -> None:
        """Whatever makes `is_done` true should also stop the loop, or this takes a slice longer."""
        clock = Clock()
        while not is_done() and (timeout is None or clock() < timeout):
            self._run_for(SLICE)
        # A task may be late only because another one, or the garbage collector, blocked the loop.
        for _ in range(_LAST_TURNS):
            if not is_done():
                self._run_for(SLICE / _LAST_TURNS)

    def _run_for(self, seconds: float) -> None:
        with self.sheltered(), _running_loop_set_aside():
            timer = self.loop.call_later(seconds, self.loop.stop)
            try:
                self.loop.run_forever()
            finally:
                timer.cancel()

    def close(self) -> None:
        with self.sheltered(), _running_loop_set_aside():
            tasks = asyncio.all_tasks(self.loop)
            for task in tasks:
                task.cancel()
            tasks.add(self.loop.create_task(self.loop.shutdown_asyncgens()))
            ended = asyncio.gather(*tasks, return_exceptions=True)
            ended.add_done_callback(lambda _: self.loop.stop())
        self.run_until(ended.done, SECONDS_TO_UNWIND)
        self.loop.close()


@contextlib.contextmanager
def _running_loop_set_aside() -> Iterator[None]:
    """A notebook's thread is inside a loop already, and asyncio allows a thread only one.

    That loop is blocked by our call anyway. The underscored functions are those that asyncio
    exports for the authors of event loops.
    """
    outer = asyncio._get_running_loop()
    with contextlib.ExitStack() as stack:
        if outer:
            if task := asyncio.current_task(outer):
                asyncio._leave_task(outer, task)
                stack.callback(asyncio._enter_task, outer, task)
            asyncio._set_running_loop(None)
            stack.callback(asyncio._set_running_loop, outer)
        yield


_callers_loops: dict[int, tuple[EventLoop, threading.RLock]] = {}
"""By process id, because a forked child must not share its parent's loop."""


def wait_for(awaitable: Awaitable[_T]) -> _T:
    """Await this in the calling thread, on the one loop that vecenv keeps for the caller's code."""
    if os.getpid() not in _callers_loops:
        # Signals are not deferred: a policy may compute for long, and Ctrl-C must stop it at once.
        _callers_loops.setdefault(os.getpid(), (EventLoop(defers_signals=False), threading.RLock()))
    events, turn = _callers_loops[os.getpid()]
    with turn:
        task = asyncio.ensure_future(awaitable, loop=events.loop)
        task.add_done_callback(lambda _: events.loop.stop())
        try:
            events.run_until(task.done)
        finally:
            if task.cancel():  # After Ctrl-C, it must not be left to go on during a later call.
                events.run_until(task.done, SECONDS_TO_UNWIND)
            elif not task.cancelled():
                task.exception()  # Or asyncio would log a KeyboardInterrupt that is on its way up.
    return task.result()
