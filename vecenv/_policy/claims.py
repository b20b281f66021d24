"""Keeping two loops over episodes from using the same envs, which would mix up their steps."""

from __future__ import annotations

import weakref
from typing import Any

from vecenv.envs._rows import pool_of


class Claim:
    """One loop's hold on its envs.

    A loop that has yielded an episode may have been left for good, and we cannot know that. So a
    later loop takes the envs over, and the earlier one raises if it does come back. Only a loop
    that is being awaited is surely still wanted: then the later one raises.
    """

    def __init__(self, envs: Any) -> None:
        pool = pool_of(envs)
        self._envs = pool or getattr(envs, "unwrapped", envs)
        self._machine = pool.core.machine if pool else None
        self._is_taken = self._is_lost = False
        self._moves = 0
        self.waiter: Any = None
        """The asyncio task that is waiting for this loop's next episode, if any."""

    def take(self) -> None:
        """The loop is about to start, or to go on after an episode."""
        holder = _holders.get(id(self._envs))
        if holder and holder._is_awaited() and not self._is_lost:
            raise ValueError(
                "Another `async for` is running episodes on these envs. Wait until it has ended, "
                "or give each loop its own envs."
            )
        if not self._is_taken:
            if holder:
                holder._is_lost = True
            _holders[id(self._envs)] = self
            self._is_taken = True
            self.note_own_moves()

    def _is_awaited(self) -> bool:
        """Ctrl-C can stop an event loop, and leave its tasks waiting forever."""
        task = self.waiter
        return task is not None and not task.done() and task.get_loop().is_running()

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
