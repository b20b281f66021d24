"""Keeping two loops over episodes from using the same envs, which would mix up their steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from vecenv.envs._rows import pool_of

_IN_USE = (
    "Another `async for` is running episodes on these envs. Wait until it has ended, or give each "
    "loop its own envs. If you have left it for good, delete its iterator, or `aclose()` the "
    "generator that runs it."
)
_TURNS_TO_CLOSE = 16
"""A loop inside an async generator that was left stays open until asyncio closes that generator."""


class Claim:
    """One loop's hold on its envs.

    A loop that has yielded an episode may have been left for good. So a later loop takes the envs
    over, and the earlier one raises if it does come back. But if the earlier one is surely still
    wanted, the later one raises: when it is being awaited, or when another task is in its body.
    """

    def __init__(self, envs: Any) -> None:
        pool = pool_of(envs)
        self._envs = pool or getattr(envs, "unwrapped", envs)
        self._machine = pool.core.machine if pool else None
        self._is_taken = self._is_lost = False
        self._moves = 0
        self.last_task: Callable[[], Any] = lambda: None
        """A weak reference to the asyncio task that last asked this loop for an episode."""
        self.is_awaited = False
        """Whether that task is still waiting for the episode."""
        self.open_iterators = weakref.WeakSet[Any]()
        """One for each `async for` over this loop that has not been left."""

    def take(self) -> None:
        """The loop is about to start, or to go on after an episode."""
        holder = _holders.get(id(self._envs))
        if holder and holder.is_awaited and holder._live_task() and not self._is_lost:
            raise ValueError(_IN_USE)
        if not self._is_taken:
            if holder:
                holder._is_lost = True
            _holders[id(self._envs)] = self
            self._is_taken = True
            self.note_own_moves()

    async def require_no_open_loop(self) -> None:
        """Before an `async for` takes the envs: no other task may be in the body of one."""
        import asyncio

        for _ in range(_TURNS_TO_CLOSE):
            holder = _holders.get(id(self._envs))
            if self._is_taken or not (holder and holder.open_iterators):
                return
            if holder._live_task() in (None, asyncio.current_task()):
                return
            await asyncio.sleep(0)
        raise ValueError(_IN_USE)

    def _live_task(self) -> Any:
        """Ctrl-C can stop an event loop, and leave its tasks waiting forever."""
        task = self.last_task()
        return task if task and not task.done() and task.get_loop().is_running() else None

    def note_own_moves(self) -> None:
        """Whatever has reset or stepped the envs so far was the loop's doing."""
        if self._machine:
            self._moves = self._machine.moves

    def require_undisturbed(self) -> None:
        if self._is_lost or (self._machine and self._machine.moves != self._moves):
            raise ValueError(
                "These envs were reset, stepped or loaded inside a loop over their episodes, or "
                "by another task meanwhile, which has spoilt the episodes that were running. Use "
                "other envs there."
            )


_holders: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
"""The latest claim on some envs, by their `id`. A claim keeps its envs, so no `id` is reused."""
