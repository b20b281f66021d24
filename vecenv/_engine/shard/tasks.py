"""One asyncio task for each async env, which awaits all of that env's calls.

A context variable, or a task group that `reset` enters and `close` leaves, belongs to a task. So an
env must stay in one task for its whole life.
"""

from __future__ import annotations

import asyncio
import contextlib
import multiprocessing
import traceback
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable
from typing import Any

from vecenv._engine.event_loop import SECONDS_TO_UNWIND, EventLoop

_TASK_NAME = "vecenv-env"


class SuspendedCall:
    """A coroutine of the shard, which has stopped at `awaitable` because an env returned that."""

    def __init__(
        self,
        coroutine: Coroutine[Any, Any, None],
        awaitable: Awaitable[Any],
        on_resume: Callable[[], None] | None,
    ) -> None:
        self.coroutine, self.awaitable, self._on_resume = coroutine, awaitable, on_resume
        self.has_begun = False
        self.is_wanted = True
        """Once false, the coroutine is never resumed, so a late result reaches no row."""

    def finish(self) -> Awaitable[None]:
        return _announced(self._finish(), self._on_resume) if self._on_resume else self._finish()

    async def _finish(self) -> None:
        self.has_begun = True
        with contextlib.suppress(StopIteration):
            while self.is_wanted:
                resume: Any = self.coroutine.send
                try:
                    outcome = await self.awaitable
                except GeneratorExit:
                    raise
                except BaseException as error:
                    resume, outcome = self.coroutine.throw, error
                if self.is_wanted:
                    self.awaitable = resume(outcome)

    def discard(self) -> None:
        self.is_wanted = False
        if not self.has_begun and isinstance(self.awaitable, Coroutine):
            self.awaitable.close()  # Or Python would warn that it was never awaited.

    def stack(self) -> str:
        frames, waiting = [], self.awaitable
        while frame := getattr(waiting, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            waiting = waiting.cr_await  # type: ignore[attr-defined]
        return "".join(traceback.StackSummary.extract(frames).format())


@types.coroutine
def _announced(
    coroutine: Coroutine[Any, Any, None], on_resume: Callable[[], None]
) -> Generator[Any, Any, None]:
    """Awaits it, and calls `on_resume` each time before it goes on, as other envs ran meanwhile."""
    resume: Any = coroutine.send
    outcome = None
    while True:
        on_resume()
        try:
            waited_for = resume(outcome)
        except StopIteration:
            return
        try:
            resume, outcome = coroutine.send, (yield waited_for)
        except BaseException as error:
            resume, outcome = coroutine.throw, error


class EnvTasks:
    """The tasks of one shard, and their event loop. Envs are known by their member number."""

    def __init__(self, is_callers_thread: bool) -> None:
        self._is_callers_thread = is_callers_thread
        self._events = EventLoop(defers_signals=is_callers_thread)
        self._events.loop.set_exception_handler(_report_unless_idle)
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._wake_ups: dict[int, asyncio.Future[None]] = {}
        self._calls: dict[int, SuspendedCall] = {}
        self._failures: dict[int, BaseException] = {}

    def run(
        self, calls: dict[int, SuspendedCall], timeout: float | None
    ) -> dict[int, BaseException]:
        """Finish these calls together. Returns what they raised, and cancels what overruns."""
        failures = self._failures = {}
        try:
            with self._events.sheltered():
                self._calls = dict(calls)
                for member in calls:
                    self._wake(member)
            self._events.run_until(lambda: not self._calls, timeout)
            for member, call in self._calls.items():
                failures[member] = multiprocessing.TimeoutError(
                    f"The step or reset of env {member} overran step_timeout={timeout}, and was "
                    f"cancelled.\n\n{call.stack()}"
                )
        finally:
            self.cancel()
        return failures

    def cancel(self) -> None:
        """Leave nothing of this request to run during a later one."""
        if not self._calls:
            return
        with self._events.sheltered():
            for member, call in list(self._calls.items()):
                if not call.has_begun:
                    del self._calls[member]
                elif call.is_wanted:
                    self._tasks[member].cancel()
                call.discard()
        self._events.run_until(lambda: not self._calls, SECONDS_TO_UNWIND)
        # An env that ignores its cancellation is left behind in its task, and gets a new one.
        self.retire(list(self._calls))
        self._calls = {}

    def retire(self, members: Iterable[int]) -> None:
        """End these envs' tasks. A later call for one of them starts a new task."""
        for member in members:
            if task := self._tasks.pop(member, None):
                # An idle task ends when its wake-up is cancelled. A busy one is cancelled itself.
                self._wake_ups.pop(member, task).cancel()

    def close(self) -> None:
        self._tasks.clear()
        self._events.close()

    def _wake(self, member: int) -> None:
        wake_up = self._wake_ups.pop(member, None)
        if member not in self._tasks or self._tasks[member].done():
            self._tasks[member] = self._events.loop.create_task(
                self._serve(member), name=_TASK_NAME
            )
        elif wake_up and not wake_up.done():
            wake_up.set_result(None)

    async def _serve(self, member: int) -> None:
        task = self._tasks.get(member)
        while task and self._tasks.get(member) is task:
            if call := self._calls.get(member):
                await self._finish(member, call)
                if not call.is_wanted and hasattr(task, "uncancel"):
                    task.uncancel()
            else:
                self._wake_ups[member] = self._events.loop.create_future()
                # A task group of the env may cancel this task between calls. The env learns of
                # that in its next call.
                with contextlib.suppress(asyncio.CancelledError):
                    await self._wake_ups[member]

    async def _finish(self, member: int, call: SuspendedCall) -> None:
        try:
            await call.finish()
        except GeneratorExit:
            raise
        except BaseException as error:
            if self._is_callers_thread and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            self._failures[member] = error
        finally:
            if self._calls.get(member) is call:
                del self._calls[member]
                if not self._calls:
                    self._events.loop.stop()


def _report_unless_idle(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Dropping a vector env without `close` is allowed, and leaves its envs' tasks waiting."""
    if "task" not in context or context["task"].get_name() != _TASK_NAME:
        loop.default_exception_handler(context)
