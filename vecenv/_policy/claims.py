"""Keeping two loops over episodes from using the same envs, which would mix up their steps."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from vecenv.envs._rows import pool_of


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
        if holder and not self._is_lost and holder._keeps_out(self):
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

    def _keeps_out(self, claim: Claim) -> bool:
        task = self.last_task()
        # Ctrl-C can stop an event loop, and leave its tasks waiting forever.
        if task is None or task.done() or not task.get_loop().is_running():
            return False
        if self.is_awaited:
            return True
        is_other_task = task is not sys.modules["asyncio"].current_task(task.get_loop())
        return claim is not self and is_other_task and bool(self.open_iterators)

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
