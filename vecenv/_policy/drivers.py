"""Running one of the `loops`: in the caller's thread, or on the caller's event loop."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from vecenv._engine import Pool, awaited
from vecenv._policy.episodes import Episode
from vecenv._policy.goals import Finished
from vecenv._policy.loops import Blocking, Loop, Steps

_SECONDS_TO_UNWIND = 0.25


class EpisodeStream:
    """The episodes of one call, for `for` or for `async for`. It can be gone through once.

    Nothing that it starts refers back to it, so leaving the loop ends the policy's calls at once.
    """

    def __init__(self, loop: Loop, seed: int | None, progress: bool) -> None:
        self._loop, self._steps = loop, _steps(loop, seed, progress)

    def __iter__(self) -> EpisodeStream:
        return self

    def __next__(self) -> Episode:
        if not (finished := self.next_finished()):
            raise StopIteration
        return finished.episode

    def next_finished(self) -> Finished | None:
        send, outcome = self._steps.send, None
        try:
            while (request := send(outcome)) and type(request) is not Finished:
                is_call = type(request) is Blocking
                outcome = request.function(*request.arguments) if is_call else awaited(request)
        except BaseException:
            self._end()
            if self._loop.calls_under_way:
                awaited(self._unwound())
            raise
        return request  # type: ignore[no-any-return]

    def __aiter__(self) -> EpisodeStream:
        return self

    async def __anext__(self) -> Episode:
        send, outcome = self._steps.send, None
        try:
            while (request := send(outcome)) and type(request) is not Finished:
                outcome = await (self._aside(request) if type(request) is Blocking else request)
        except BaseException:
            self._end()
            if self._loop.calls_under_way:
                await self._unwound()
            raise
        if not request:
            raise StopAsyncIteration
        return request.episode  # type: ignore[no-any-return]

    def _end(self) -> None:
        self._steps.close()
        self._steps = (None for _ in itertools.count())

    async def _aside(self, call: Blocking) -> Any:
        """In another thread, so that the caller's event loop goes on meanwhile."""
        import asyncio

        pool = self._loop.pool
        if not (pool and pool.backend.has_workers):
            await asyncio.sleep(0)
            return call.function(*call.arguments)
        future = asyncio.get_running_loop().run_in_executor(self._thread, _unwatched, pool, call)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # The caller may want the envs back at once, so that thread must leave them first.
            pool.core.machine.cancel_waits(True)
            try:
                await asyncio.gather(asyncio.shield(future), return_exceptions=True)
            finally:
                pool.core.machine.cancel_waits(False)
            raise

    @functools.cached_property
    def _thread(self) -> Any:
        """Our own, as the loop's default threads may all be busy with the policy's work."""
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1, "vecenv-episodes")

    async def _unwound(self) -> None:
        import asyncio

        tasks = list(self._loop.calls_under_way)
        self._loop.calls_under_way.clear()
        await asyncio.wait(tasks, timeout=_SECONDS_TO_UNWIND)
        for task in tasks:  # Or asyncio would log each error beside the one that is raised.
            _ = task.done() and not task.cancelled() and task.exception()


def _unwatched(pool: Pool, call: Blocking) -> Any:
    """The caller's own code runs meanwhile, so a draw from a global generator proves nothing."""
    if not (watch := pool.core.draw_watch):
        return call.function(*call.arguments)
    try:
        watch.is_suspended = True
        return call.function(*call.arguments)
    finally:
        watch.is_suspended = False


def _steps(loop: Loop, seed: int | None, progress: bool) -> Steps:
    """Yields what the loop does, and then None for ever."""
    from tqdm import tqdm

    goal = loop.goal
    with tqdm(total=goal.total, unit=goal.unit, disable=not progress) as bar:
        loop.on_progress = bar.update
        try:
            if not goal.is_met:
                yield from loop.run(seed)
        finally:
            for task in loop.calls_under_way:
                if not task.get_loop().is_closed():
                    task.cancel()
    while True:
        yield None
