"""Running one piece of work for each member, so that those of async envs wait together.

The work is a coroutine for every env, which is why there is one copy of it. For a plain env it
never suspends, and needs no event loop: one `send` runs it to its end.
"""

from __future__ import annotations

import contextlib
import inspect
import multiprocessing
import threading
import types
import warnings
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from vecenv._engine.clock import SLICE, Clock
from vecenv._engine.host import RUNNING, Host
from vecenv._engine.messages import Failures
from vecenv._interrupts import handlers_deferred, pass_on_interrupt

if TYPE_CHECKING:
    import asyncio

Work = Coroutine[Any, Any, None]
_SECONDS_TO_UNWIND = 0.25

# Ctrl-C can land between the making of some work and its start.
warnings.filterwarnings("ignore", r"coroutine '(Shard|Roster|Runner)\.\S+' was never awaited")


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
        self.shows_progress = True
        """Whether the board says which env runs. In steps, only a time limit is worth that."""
        self._host, self.board, self._first = host, host.board, first
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: dict[asyncio.Task[None], int] = {}

    def begin(self) -> None:
        """Forget what an interrupt has left of the last request."""
        for work in self.suspended.values():
            work.close()
        self.failures, self.suspended = {}, {}

    def start(self, index: int, work: Work) -> None:
        if self.shows_progress:
            self.board[RUNNING] = index + 1
        try:
            work.send(None)
        except StopIteration:
            return
        except BaseException as error:
            self.fail(index, error)
        else:
            self.suspended[index] = work

    def watch(self, indices: Iterable[int]) -> Iterator[int]:
        for index in indices:
            self.board[RUNNING] = index + 1
            yield index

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

            try:
                await _suspend()  # From here on, the event loop runs this work.
            except BaseException:
                getattr(value, "close", int)()  # It never began.
                raise
            value = await value
            if asyncio.current_task() not in self._tasks:
                raise _Dropped
        self.board[RUNNING] += 0  # Raises in a thread that has been left behind.
        return value

    def finish(self, timeout: float | None = None) -> Failures:
        """Wait for the suspended work. What takes longer than `timeout` is cancelled."""
        self.board[RUNNING] = 0
        if self.suspended:
            self._run(self._gather(timeout))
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
        try:
            # A last slice lets those finish whom a neighbour or the collector kept from the loop.
            is_last = False
            while not (everyone.done() or is_last):
                is_last = timeout is not None and clock() >= timeout
                await asyncio.wait([everyone], timeout=SLICE)
            for task, index in tasks.items():
                if not task.done():
                    member = self._first + index
                    self.failures[member] = _overrun(member, suspended[index], timeout)
        finally:
            self._tasks = {}
            if not everyone.done():
                for task in tasks:
                    task.cancel()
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

    def _run(self, work: Coroutine[Any, Any, Any]) -> None:
        import asyncio

        loop = self._loop = self._loop or asyncio.new_event_loop()
        # A thread runs one loop at a time, and a notebook's has one already.
        turn = _turn_in_helper if asyncio._get_running_loop() else _turn_here
        with contextlib.ExitStack() as stack:
            with self._shelter(None):
                # Kept until the next is made in here: freeing one runs code that would swallow too.
                task = self._last_task = loop.create_task(work)
                task.add_done_callback(lambda _: loop.stop())
                stack.callback(self._drain, task, turn)
            self._drive(task, turn)
        task.result()

    def _drive(self, task: asyncio.Task[Any], turn: Callable[[Any], None]) -> None:
        loop = task.get_loop()
        while not task.done():
            with self._shelter(lambda: loop.call_soon_threadsafe(loop.stop)):
                turn(loop)

    def _drain(self, task: asyncio.Task[Any], turn: Callable[[Any], None]) -> None:
        """After an interrupt, no work of this request may be left to run in a later one."""
        if not task.done() and not task.get_loop().is_running():
            task.cancel()
            self._drive(task, turn)

    def _shelter(self, hurry: Callable[[], Any] | None) -> contextlib.AbstractContextManager[None]:
        """asyncio swallows what a signal handler raises in it, so handlers run between turns."""
        return (
            handlers_deferred(hurry) if self._host.is_callers_thread else contextlib.nullcontext()
        )

    def close(self) -> None:
        if self._loop:
            self._run(_wind_down())
            self._loop.close()
            self._loop = None


def _turn_here(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()


def _turn_in_helper(loop: asyncio.AbstractEventLoop) -> None:
    helper = threading.Thread(target=loop.run_forever, name="vecenv-loop", daemon=True)
    helper.start()
    helper.join()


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
