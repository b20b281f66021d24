"""`rollout`: running a policy inside the workers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, is_count
from vecenv._engine import Pool, StepResult
from vecenv._wording import not_a
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._infos import InfoJoiner

_BYTES_PER_OUTCOME = 64
"""A reward, the flags and a little info, for one step of one env."""
_COPIES_IN_TRANSIT = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout:
    """What `rollout` returns. Every array is indexed by step first, and then by env.

    `observations` has one step more than the others: `observations[t]` led to `actions[t]`, which
    gave `rewards[t]`, the flags, `infos[t]` and `observations[t + 1]`. Dict and Tuple spaces give a
    dict or tuple of such arrays, and other spaces a tuple of batches.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    extras: dict[Any, Array]
    """What the policy gave beside its actions; empty without `extras=True`."""
    infos: Sequence[Info]
    """For each step, the infos that `step` would have returned."""


Rollout.__module__ = "vecenv"


def rollout(
    envs: Any,
    policy: Callable[[Any], Any],
    num_steps: int,
    *,
    extras: bool = False,
    seed: int | None = None,
) -> Rollout:
    """Step on from where `envs` are for `num_steps`, each worker running `policy` on its own envs.

    `policy` maps a NumPy batch of observations, of any size, to actions; with `extras=True`, to a
    pair of the actions and a dict of arrays or tensors. It is sent anew with each call. `seed`
    fixes NumPy's and torch's global generators for this call, with a stream for each worker. A
    generator that the policy holds gets such a stream too, wherever the policy is a copy.
    Vector wrappers and disabled autoreset are refused.
    """
    if isinstance(envs, VectorWrapper):
        raise _Unsupported(
            f"`rollout` runs inside the workers, so it would skip the vector wrapper "
            f"{type(envs).__name__}. Wrap each env in its factory instead, and pass the bare "
            "vector env."
        )
    if not isinstance(envs, PoolVectorEnv):
        raise TypeError(
            f"`rollout` needs one of vecenv's Gymnasium-style vector envs, {not_a(envs)}"
        )
    if envs.autoreset_mode is AutoresetMode.DISABLED:
        raise ValueError(
            "`rollout` cannot run with autoreset disabled, as nobody could reset an env that ends. "
            'Use autoreset_mode="NextStep" or "SameStep".'
        )
    if not callable(policy):
        raise TypeError(f"`policy` must be a function of the observations, got {policy!r}.")
    if not is_count(num_steps):
        raise ValueError(f"`num_steps` must be a positive integer, got {num_steps!r}.")
    if seed is not None and not is_count(seed, least=0):
        raise ValueError(f"`seed` must be a non-negative integer or None, got {seed!r}.")
    pool = envs._pool
    _require_room(pool, int(num_steps))
    recording = pool.roll(policy, int(num_steps), bool(extras), seed and int(seed))
    return Rollout(
        _time_first(pool.plan.observations, recording.observations),
        _time_first(pool.plan.actions, recording.actions),
        recording.rewards,
        recording.terminated,
        recording.truncated,
        recording.extras,
        _Infos(pool.num_rows, recording.replies),
    )


class _Unsupported(ValueError, TypeError):
    pass


def _require_room(pool: Pool, num_steps: int) -> None:
    import psutil

    leaves = [*pool.plan.observations.leaves, *pool.plan.actions.leaves]
    row = _BYTES_PER_OUTCOME + sum(
        math.prod(leaf.space.shape or ()) * np.dtype(leaf.space.dtype).itemsize
        for leaf in leaves
        if leaf.is_array
    )
    copies = _COPIES_IN_TRANSIT if pool.backend.has_workers else 1
    needed = (num_steps + 1) * pool.num_rows * row * copies
    if needed > 1 << 26 and needed > (available := psutil.virtual_memory().available):
        raise _TooLarge(
            f"A rollout of {num_steps:,} steps of {pool.num_rows} envs needs about "
            f"{needed / 1e9:,.1f} GB of memory, but {available / 1e9:,.1f} GB are available. "
            "Pass a smaller `num_steps`."
        )


class _TooLarge(MemoryError, ValueError):
    pass


def _time_first(layout: Layout, leaves: list[Array]) -> Any:
    return layout.nest(
        [
            (np.array(steps.tolist()) if steps.dtype.hasobject else steps)
            if leaf.is_array
            else tuple(leaf.batch(list(step)) for step in steps)
            for leaf, steps in zip(layout.leaves, leaves, strict=True)
        ]
    )


class _Infos(Sequence[Info]):
    """Joins a step's infos when they are first read."""

    def __init__(self, num_rows: int, replies: list[Any]) -> None:
        self._rows, self._joiner = range(num_rows), InfoJoiner()
        self._steps = replies

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, step: int) -> Info: ...
    @overload
    def __getitem__(self, step: slice) -> list[Info]: ...
    def __getitem__(self, step: int | slice) -> Any:
        if isinstance(step, slice):
            return [self[one] for one in range(len(self))[step]]
        if isinstance(self._steps[step], tuple):
            result = StepResult.of_news(self._rows, self._steps[step], by_row=False)
            self._steps[step] = self._joiner.join(result)
        return self._steps[step]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)  # A stored rollout names nothing private.

    def __repr__(self) -> str:
        return f"<the infos of {len(self)} steps>"
