"""A worker's record of the steps that go into one `RolloutPart`."""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv._data.infos import Packed
from vecenv._data.values import Array, snapshot
from vecenv._engine.shard.episodes import Episodes
from vecenv._policy.extras import Extras, join_extras
from vecenv._policy.rollout_part import RolloutPart


class StepLog:
    """Each step overwrites the shard's buffers, so this copies them after every step.

    Args:
        capacity: The most steps that it can hold.
        in_result: For each leaf of the observations, this shard's rows of the result's own array,
            from the log's first step on. With None, that leaf travels in the reply instead.
    """

    def __init__(self, episodes: Episodes, capacity: int, in_result: list[Array | None]) -> None:
        self.capacity, self.num_steps = capacity, 0
        self._output, self._in_result = episodes.output, in_result
        buffers = self._output.buffers
        self._copies: list[tuple[Array, Array]] = []
        """Each array of the log, with the buffer from which a step fills it."""
        self.observations = [
            self._log_from_now(buffer, array)
            for buffer, array in zip(buffers.observations, in_result, strict=True)
        ]
        self._starts = self._log_from_now(np.asarray(self._output.starts), None)
        self._rewards = self._log_after_steps(buffers.rewards)
        self._terminated = self._log_after_steps(buffers.terminated)
        self._truncated = self._log_after_steps(buffers.truncated)
        if episodes.plan.reward_shape:
            self._reward_vectors = self._log_after_steps(buffers.reward_vectors)
        else:
            self._reward_vectors = np.empty((*self._rewards.shape, 0))
        self._actions: list[list[Array]] = []
        self._extras: list[Extras] = []
        self._infos: list[tuple[Packed, ...]] = [()] * capacity

    def _log_after_steps(self, buffer: Array) -> Array:
        array = np.empty((self.capacity, *buffer.shape), buffer.dtype)
        self._copies.append((array, buffer))
        return array

    def _log_from_now(self, buffer: Array, array: Array | None) -> Array:
        """The array has one more entry, in front, for what the buffer holds now."""
        if array is None:
            array = np.empty((self.capacity + 1, *buffer.shape), buffer.dtype)
        array[0] = buffer
        self._copies.append((array[1:], buffer))
        return array

    def add_actions(self, columns: list[Array], extras: Extras) -> None:
        """Call this before the step, because an env may edit its action."""
        self._actions.append([*map(snapshot, columns)])
        self._extras.append(extras)

    def add_results(self) -> None:
        """Call this once every env has finished the step."""
        step, records = self.num_steps, self._output.records
        if records.latest:
            self._infos[step] = (records.packed(),)
        for array, buffer in self._copies:
            array[step] = buffer
        self.num_steps = step + 1

    def part(self, memory: Any) -> RolloutPart:
        count = self.num_steps
        observations = [
            array[: count + 1] if in_result is None else None
            for array, in_result in zip(self.observations, self._in_result, strict=True)
        ]
        extras: Extras = {}
        if any(self._extras):
            steps = [{key: rows[None] for key, rows in step.items()} for step in self._extras]
            extras = join_extras(steps, axis=0)
        return RolloutPart(
            observations=observations,
            starts=self._starts[: count + 1],
            actions=[np.array(leaf) for leaf in zip(*self._actions, strict=True)],
            rewards=self._rewards[:count],
            reward_vectors=self._reward_vectors[:count],
            terminated=self._terminated[:count],
            truncated=self._truncated[:count],
            extras=extras,
            infos=self._infos[:count],
            memory=memory,
        )
