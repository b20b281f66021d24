"""Running a `Loop` under `for`, in the caller's thread, or under `async for`, on its event loop."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Awaitable
from typing import Any

from vecenv._engine import Pool, awaited
from vecenv._policy.claims import Claim
from vecenv._policy.episodes import Episode
from vecenv._policy.goals import Finished
from vecenv._policy.loop import Blocking, Loop, Steps

_SECONDS_TO_UNWIND = 0.25
"""How long a cancelled call of the policy gets for its `finally` clauses."""


class EpisodeStream:
    """The episodes of one call, for `for` or for `async for`. It can be gone through once.

    Nothing that it starts refers back to it. So it is freed as soon as the user leaves the loop,
    which closes its generator, and that cancels the policy's calls.
    """

    def __init__(self, loop: Loop, claim: Claim, seed: int | None, progress: bool) -> None:
        self._loop, self._claim = loop, claim
        self._steps = _run(loop, seed, progress)
        self._is_over = False

    # Under `for`

    def __iter__(self) -> EpisodeStream:
        return self

    def __next__(self) -> Episode:
        finished = self.next_finished()
        if finished is None:
            raise StopIteration
        return finished.episode

    def next_finished(self) -> Finished | None:
        """Run the loop until an episode ends. Returns None when there are no more."""
        if self._is_over:
            return None
        if not self._loop.goal.is_met:
            self._claim.take()
        try:
            request = self._resume()
            while request is not None and type(request) is not Finished:
                outcome = _call(request) if type(request) is Blocking else awaited(request)
                request = self._steps.send(outcome)
            self._claim.note_own_moves()
        except BaseException as error:
            self._end()
            if self._loop.policy_calls:
                awaited(self._let_policy_calls_unwind())
            _replace_stop(error)
            raise
        if request is None:
            self._end()
        return request

    # Under `async for`

    def __aiter__(self) -> _AsyncIterator:
        iterator = _AsyncIterator(self)
        self._claim.open_iterators.add(iterator)
        return iterator

    async def __anext__(self) -> Episode:
        import asyncio

        if self._is_over:
            raise StopAsyncIteration
        if not self._loop.goal.is_met:
            await self._claim.require_no_open_loop()
            self._claim.take()
        try:
            if task := asyncio.current_task():
                self._claim.last_task, self._claim.is_awaited = weakref.ref(task), True
            request = self._resume()
            while request is not None and type(request) is not Finished:
                request = self._steps.send(await self._serve(request))
            self._claim.note_own_moves()
        except BaseException as error:
            self._end()
            await self._let_policy_calls_unwind()
            _replace_stop(error)
            raise
        finally:
            self._claim.is_awaited = False
        if self._loop.goal.is_met:  # The body of the last episode may do anything with the envs.
            self._claim.open_iterators.clear()
        if request is None:
            self._end()
            raise StopAsyncIteration
        return request.episode

    async def _serve(self, request: Any) -> Any:
        """Other tasks run during every `await`, and any of them might use our envs."""
        import asyncio

        claim, pool = self._claim, self._loop.pool
        claim.note_own_moves()
        if type(request) is not Blocking:
            outcome = await request
        elif pool and pool.backend.has_workers:
            outcome = await self._call_in_thread(pool, request)
        else:  # The envs belong to this thread, so other tasks get a turn only between steps.
            await asyncio.sleep(0)
            return _call_undisturbed(claim, request)
        claim.require_undisturbed()
        return outcome

    async def _call_in_thread(self, pool: Pool, call: Blocking) -> Any:
        """The caller's event loop goes on while our thread waits for the workers."""
        import asyncio
        import concurrent.futures

        future = self._thread.submit(_unwatched, pool, self._claim, call)
        try:
            return await asyncio.wrap_future(future)
        finally:
            if not (future.done() or future.cancel()):
                # We were cancelled, and the caller may use the envs at once, so the thread must
                # leave them first. That takes 50 ms at most. We block for it, because an `await`
                # would be cut short by a second cancel, which anyio always sends.
                try:
                    pool.core.machine.cancel_waits(True)
                    concurrent.futures.wait([future])
                finally:
                    pool.core.machine.cancel_waits(False)

    @functools.cached_property
    def _thread(self) -> Any:
        """Our own, because the event loop's default threads may all be busy with the policy."""
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(1, "vecenv-episodes")

    # Under both

    def _resume(self) -> Any:
        """Returns the loop's first request after the user's code has had its turn."""
        if not self._loop.goal.is_met:
            self._claim.require_undisturbed()
        return self._steps.send(None)

    def _end(self) -> None:
        self._is_over = True
        self._claim.open_iterators.clear()
        self._steps.close()

    async def _let_policy_calls_unwind(self) -> None:
        import asyncio

        tasks = list(self._loop.policy_calls)
        self._loop.policy_calls.clear()
        if tasks:
            await asyncio.wait(tasks, timeout=_SECONDS_TO_UNWIND)


class _AsyncIterator:
    """Only its `async for` refers to it, so it is freed when that is left, as by `break`."""

    def __init__(self, stream: EpisodeStream) -> None:
        self._stream = stream

    def __aiter__(self) -> _AsyncIterator:
        return self

    def __anext__(self) -> Awaitable[Episode]:
        return self._stream.__anext__()


def _run(loop: Loop, seed: int | None, progress: bool) -> Steps:
    """Yields what the loop does, with a progress bar, and then None."""
    goal = loop.goal
    with contextlib.ExitStack() as stack:
        if progress:
            from vecenv._policy.progress_bar import ProgressBar

            bar = stack.enter_context(ProgressBar(total=goal.total, unit=goal.unit))
            loop.on_progress = bar.update
        try:
            if not goal.is_met:
                yield from loop.run(seed)
        finally:
            for task in loop.policy_calls:
                if not task.get_loop().is_closed():
                    task.cancel()
                    task.add_done_callback(_ignore_error)
    yield None


def _ignore_error(task: Any) -> None:
    """asyncio logs a task's error unless somebody asks for it."""
    if not task.cancelled():
        task.exception()


def _call(call: Blocking) -> Any:
    return call.function(*call.arguments)


def _call_undisturbed(claim: Claim, call: Blocking) -> Any:
    claim.require_undisturbed()
    try:
        outcome = _call(call)
    except StopIteration as error:  # An asyncio future cannot hold it, and would never be done.
        _replace_stop(error)
        raise
    claim.note_own_moves()
    return outcome


def _replace_stop(error: BaseException) -> None:
    """If `error` would end the user's loop as though all episodes were done, raise another."""
    if isinstance(error, StopIteration | StopAsyncIteration):
        raise RuntimeError(
            f"An env, a wrapper or the policy raised {type(error).__name__}, as `next()` does "
            "when an iterator has no more items."
        ) from error


def _unwatched(pool: Pool, claim: Claim, call: Blocking) -> Any:
    """The caller's own code runs meanwhile, so a draw from a global generator proves nothing."""
    watch = pool.core.draw_watch
    if not watch:
        return _call_undisturbed(claim, call)
    try:
        watch.is_suspended = True
        return _call_undisturbed(claim, call)
    finally:
        watch.is_suspended = False
