"""The steps that a worker sends back, and how the caller joins them into a whole rollout."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.infos import Packed
from vecenv._data.values import Array
from vecenv._policy.extras import Extras, join_extras
from vecenv._policy.memory import join_memories

_TIME, _ROWS = 0, 1


class RolloutPart(NamedTuple):
    """Some steps of some rows. Axis 0 is the step, and axis 1 the row."""

    observations: list[Any]
    """By leaf, with one step more than the actions. None if the leaf is in the result already."""
    starts: Array
    """With one step more too."""
    actions: list[Array]
    """By leaf."""
    rewards: Array
    reward_vectors: Array
    terminated: Array
    truncated: Array
    extras: Extras
    infos: list[tuple[Packed, ...]]
    """For each step, those of each shard that had any."""
    memory: Any
    """The policy's, after the last step."""


def join_in_time(parts: list[RolloutPart]) -> RolloutPart:
    """Join the successive parts of one worker."""
    if len(parts) == 1:
        return parts[0]
    # Each part begins with the observations that ended the one before.
    trimmed = [parts[0], *map(_without_first_observations, parts[1:])]
    infos = [step for part in parts for step in part.infos]
    return _concatenate(trimmed, _TIME, infos, parts[-1].memory)


def join_workers(parts: list[RolloutPart]) -> RolloutPart:
    """Join the same steps of all workers."""
    if len(parts) == 1:
        return parts[0]
    infos = [sum(step, ()) for step in zip(*(part.infos for part in parts), strict=True)]
    return _concatenate(parts, _ROWS, infos, join_memories([part.memory for part in parts]))


def _without_first_observations(part: RolloutPart) -> RolloutPart:
    observations = [None if leaf is None else leaf[1:] for leaf in part.observations]
    return part._replace(observations=observations, starts=part.starts[1:])


def _concatenate(parts: list[RolloutPart], axis: int, infos: list[Any], memory: Any) -> RolloutPart:
    def join(arrays: Sequence[Any]) -> Any:
        return None if arrays[0] is None else np.concatenate(arrays, axis)

    def join_leaves(by_part: list[list[Any]]) -> list[Any]:
        return [join(leaf) for leaf in zip(*by_part, strict=True)]

    return RolloutPart(
        observations=join_leaves([part.observations for part in parts]),
        starts=join([part.starts for part in parts]),
        actions=join_leaves([part.actions for part in parts]),
        rewards=join([part.rewards for part in parts]),
        reward_vectors=join([part.reward_vectors for part in parts]),
        terminated=join([part.terminated for part in parts]),
        truncated=join([part.truncated for part in parts]),
        extras=join_extras([part.extras for part in parts], axis),
        infos=infos,
        memory=memory,
    )
