"""The caller's side of the buffers: choosing where a call writes, and reading what it wrote."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from vecenv._data.last_good import LastGood
from vecenv._data.lending import LEAST_BYTES_TO_LEND, Lender
from vecenv._data.values import Array
from vecenv._engine.messages import Plan, Reply
from vecenv._engine.pool.results import StepResult
from vecenv._engine.pool.selection import Selection
from vecenv._engine.workers.base import Backend
from vecenv._engine.workers.platform import system
from vecenv._wording import name_envs


class Batches:
    """Holds the buffers, and makes the arrays that the caller gets from them."""

    def __init__(self, plan: Plan, backend: Backend, restarts: bool) -> None:
        self._plan = plan
        self.buffers = plan.buffers(plan.row_starts[-1], backend.memory)
        self.infos = self.buffers.info_reader(plan.infos_as_list)
        self.last_good = LastGood(self.buffers) if restarts else None
        self._has_own_block = False
        self.lender = None
        if self.buffers.observation_bytes >= LEAST_BYTES_TO_LEND:
            is_shared = backend.isolates and backend.memory
            self.lender = Lender(self.buffers, backend.spare.map, system.EditCounter, not is_shared)
        self._may_have_vectors, self._has_vectors = bool(plan.reward_shape), False
        self._is_one_small_array = plan.observations.is_one_array and not self.lender

    def prepare(self, for_lending: bool) -> None:
        """Choose where the next call writes. Only a call that writes all rows can be lent."""
        if not self.lender:
            return
        self._has_own_block, last_good = for_lending, self.last_good
        if for_lending:
            return self.lender.use_free_block(last_good.block if last_good else None)
        if last_good:
            last_good.leave_block()
        self.lender.use_own_block()

    def absorb(self, members: Sequence[int], reply: Reply) -> None:
        """Take from a reply what its shard could not write to our buffers."""
        rows = self._plan.rows_of(members)
        if reply.rows:
            self.buffers.absorb(rows, reply.rows)
        self.infos.absorb(rows, reply.infos)

    def keep(self, chosen: Selection) -> None:
        """These rows are complete, and stand in for an env that is lost later."""
        if self.last_good and self._has_own_block:
            self.last_good.keep_block()
        elif self.last_good:
            self.last_good.keep(chosen.index)

    def result(self, chosen: Selection, copy: bool, hidden: Sequence[int] = ()) -> StepResult:
        """The rows of `chosen`, in its order. Those at the places in `hidden` show no info."""
        buffers, result = self.buffers, StepResult()
        result.rows = chosen.rows
        if infos := self.infos.take(chosen.rows, chosen.index, hidden):
            result.records = infos
            if infos.restarted:
                result.restarted = [chosen.rows[place] for place in infos.restarted]
        rewards, terminated, truncated = buffers.rewards, buffers.terminated, buffers.truncated
        if self._may_have_vectors:
            rewards = self.choose_rewards(rewards, buffers.reward_vectors)
        if not chosen.is_everyone:
            index = chosen.index
            rewards, terminated, truncated = rewards[index], terminated[index], truncated[index]
            result.observations = buffers.batch(index)
        elif copy and self._is_one_small_array:
            result.observations = buffers.observations[0].copy()
        elif copy and self.lender and (lent := self.lender.lend()):
            result.observations = buffers.layout.batch(lent)
        else:
            result.observations = buffers.batch(None, copy)
        result.rewards = rewards.copy()
        result.terminated, result.truncated = terminated.copy(), truncated.copy()
        return result

    def choose_rewards(self, numbers: Array, vectors: Array) -> Array:
        """The rewards as numbers or as vectors, whichever the envs have given.

        The `reward_space` does not settle that, as a wrapper may turn vectors into numbers.
        """
        self._has_vectors = self._has_vectors or bool(self.buffers.gives_vectors.any())
        if not self._has_vectors:
            return numbers
        if len(scalars := np.unique(numbers.nonzero()[-1])):
            raise ValueError(
                f"The reward of {name_envs(scalars)} is one number, but other rewards are vectors."
            )
        return vectors
