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
        self.infos = self.buffers.info_sheet(slice(None))
        self.last_good = LastGood(self.buffers) if restarts else None
        self._is_shared, self._has_own_block = bool(backend.memory), False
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
        if reply.rows:
            rows = self._plan.rows_of(members)
            self.buffers.absorb(rows, reply.rows)
            if self.infos.forms and not self._is_shared:
                self.infos.form_ids[rows] = 0
        if reply.infos:
            self.infos.absorb(reply.infos)

    def hide_infos(self, members: Sequence[int]) -> None:
        """Those of members that a result will show, though its call leaves them alone."""
        self.infos.form_ids[self._plan.row_list(members)] = 0

    def keep(self, chosen: Selection) -> None:
        """These rows are complete, and stand in for an env that is lost later."""
        if self.last_good:
            self.last_good.keep_block() if self._has_own_block else self.last_good.keep(
                chosen.index
            )

    def result(self, chosen: Selection, copy: bool) -> StepResult:
        buffers, result = self.buffers, StepResult()
        result.rows = chosen.rows
        if self.infos.forms and (infos := self.infos.take(chosen.index)):
            result.note_infos(infos)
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
