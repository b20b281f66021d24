"""Running one piece of work for each member, so that those of async envs wait together.

The work is a coroutine for every env, which is why there is one copy of it. For a plain env it
never suspends, and needs no event loop: one `send` runs it to its end.
"""

from __future__ import annotations

import inspect
import multiprocessing
import types
import warnings
from collections.abc import Coroutine, Generator
from typing import TYPE_CHECKING, Any

from vecenv._data.interrupts import pass_on_interrupt
from vecenv._engine.clock import SLICE, Clock
from vecenv._engine.host import RUNNING, Host
from vecenv._engine.messages import Failures

if TYPE_CHECKING:
    import asyncio

Work = Coroutine[Any, Any, None]
_SECONDS_TO_UNWIND = 0.25

# Ctrl-C can land between the making of some work and its start.
warnings.filterwarnings("ignore", r"coroutine '(Shard|Roster)\.\S+' was never awaited")


class _Dropped(BaseException):
    """Ends the work of an env that went on although it was cancelled."""


@types.coroutine
def _suspend() -> Generator[None, None, None]:
    yield


@types.coroutine
def _resumed(work: Work) -> Generator[Any, Any, None]:
    """`await` refuses a coroutine that has been started."""
    yield from work.__await__()


class Runner:
    """Collects what the work raises in `failures`: one env's exception does not stop the others."""

    def __init__(self, host: Host, first: int) -> None:
        self.failures: Failures = {}
        self.suspended: dict[int, Work] = {}
        self._host, self.board, self._first = host, host.board, first
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: dict[asyncio.Task[None], int] = {}

    def begin(self) -> None:
        """Forget what an interrupt has left of the last request."""
        for work in self.suspended.values():
            work.close()
        self.failures, self.suspended = {}, {}

    def start(self, index: int, work: Work) -> None:
        self.board[RUNNING] = index + 1
        try:
            work.send(None)
        except StopIteration:
            return
        except BaseException as error:
            self.fail(index, error)
        else:
            self.suspended[index] = work

    def screen(self, error: BaseException) -> None:
        """In the caller's thread, Ctrl-C and its like are the caller's own, and go straight on."""
        if self._host.is_callers_thread:
            if not isinstance(error, Exception):
                raise error
            pass_on_interrupt(error)

    def fail(self, index: int, error: BaseException) -> None:
        self.screen(error)
        if type(error) is RuntimeError and error.args == ("coroutine raised StopIteration",):
            error = error.__cause__ or error
        self.failures[self._first + index] = error

    async def result(self, value: Any) -> Any:
        """What an env returned, awaited if need be."""
        if inspect.isawaitable(value):
            import asyncio

            await _suspend()  # From here on, the event loop runs this work.
            value = await value
            if asyncio.current_task() not in self._tasks:
                raise _Dropped
        self.board[RUNNING] += 0  # Raises in a thread that has been left behind.
        return value

    def finish(self, timeout: float | None = None) -> Failures:
        """Wait for the suspended work. What takes longer than `timeout` is cancelled."""
        self.board[RUNNING] = 0
        if self.suspended:
            try:
                self._run(self._gather(timeout))
            finally:
                self._cancel()
            self.failures = dict(sorted(self.failures.items()))
        failures, self.failures = self.failures, {}
        return failures

    async def _gather(self, timeout: float | None) -> None:
        import asyncio

        suspended, self.suspended, clock = self.suspended, {}, Clock()
        tasks = {asyncio.create_task(self._guard(*item)): item[0] for item in suspended.items()}
        self._tasks = tasks
        # Not `asyncio.wait`, which visits every task again in each slice.
        everyone = asyncio.gather(*tasks, return_exceptions=True)
        while not everyone.done() and (timeout is None or clock() < timeout):
            await asyncio.wait([everyone], timeout=SLICE)
        if self._tasks is tasks and not everyone.done():
            for task, index in tasks.items():
                if not task.done():
                    member = self._first + index
                    self.failures[member] = _overrun(member, suspended[index], timeout)
            self._cancel()
            await asyncio.wait([everyone], timeout=_SECONDS_TO_UNWIND)

    async def _guard(self, index: int, work: Work) -> None:
        import asyncio

        try:
            await _resumed(work)
        except BaseException as error:
            if asyncio.current_task() not in self._tasks:
                return
            if self._host.is_callers_thread and isinstance(error, KeyboardInterrupt | SystemExit):
                raise
            self.failures[self._first + index] = error

    def _cancel(self) -> None:
        tasks, self._tasks = self._tasks, {}
        for task in tasks:
            task.cancel()

    def _run(self, work: Coroutine[Any, Any, Any]) -> None:
        import asyncio
        import concurrent.futures

        loop = self._loop = self._loop or asyncio.new_event_loop()
        task = loop.create_task(work)
        if not asyncio._get_running_loop():
            try:
                return loop.run_until_complete(task)  # type: ignore[no-any-return]
            finally:
                task.cancel()
        # A thread runs one loop at a time, and a notebook's has one already.
        with concurrent.futures.ThreadPoolExecutor(1) as helper:
            try:
                helper.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        if self._loop:
            self._run(_wind_down())
            self._loop.close()
            self._loop = None


async def _wind_down() -> None:
    import asyncio

    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    others.add(asyncio.create_task(asyncio.get_running_loop().shutdown_asyncgens()))
    await asyncio.wait(others, timeout=_SECONDS_TO_UNWIND)


def _overrun(member: int, work: Work, timeout: float | None) -> BaseException:
    import traceback

    frames, waiting = [], work
    while frame := getattr(waiting, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        waiting = waiting.cr_await  # type: ignore[attr-defined]
    stack = "".join(traceback.StackSummary.extract(frames).format())
    return multiprocessing.TimeoutError(
        f"The step or reset of env {member} overran step_timeout={timeout}, and was cancelled."
        f"\n\n{stack}"
    )
