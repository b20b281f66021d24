"""`rollout`: running a policy inside the workers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, is_count
from vecenv._engine import Pool, StepResult, usable_memory
from vecenv._policy.rollout_in_caller import Rollouts
from vecenv._policy.rollout_in_worker import Roll
from vecenv._policy.signature import checked_memory, is_async_policy, signature_of
from vecenv._wording import not_a
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._infos import FINAL_KEYS, InfoJoiner

_BYTES_PER_OUTCOME = 64
"""A reward, the flags and a little info, for one step of one env."""
_COPIES_IN_TRANSIT = 3


@dataclasses.dataclass(frozen=True, eq=False)
class Rollout:
    """What `rollout` returns, for `T` steps of `N` envs. It can be stored with `pickle`.

    `observations[t]` led to `actions[t]`, which gave `rewards[t]`, the two flags, `infos[t]` and
    `observations[t + 1]`.

    Attributes:
        observations: Of shape `(T + 1, N, ...)`. A Dict or Tuple space gives a dict or tuple of
            such arrays. A space whose samples are not arrays, such as Text, gives a tuple of
            `T + 1` batches.
        actions: Of shape `(T, N, ...)`, or nested in the same way.
        rewards: Of shape `(T, N)`.
        terminated: Of shape `(T, N)`.
        truncated: Of shape `(T, N)`.
        extras: For each key of the policy's extras, an array of shape `(T, N, ...)`. If the rows
            differ in shape, it is an object array of shape `(T, N)`.
        infos: A sequence of `T` dicts. `infos[t]` is what `step` would have returned: for each key
            an array of `N` rows, and under `"_key"` the mask of the envs that gave it.
        memory: The policy's memory after the last step, in the form that it was given; or None.
        starts: Booleans of shape `(T + 1, N)`, true for the first observation of an episode. It is
            None in a rollout that release 0.2 stored.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    extras: dict[Any, Array]
    infos: Sequence[Info]
    # With defaults, which also serve rollouts that were stored without them.
    memory: Any = None
    starts: Any = None


Rollout.__module__ = "vecenv"


def rollout(
    envs: Any,
    policy: Callable[..., Any],
    num_steps: int,
    *,
    extras: bool = False,
    seed: int | None = None,
    memory: Any = None,
    inputs: Iterable[str] | None = None,
) -> Rollout:
    """Step on from where `envs` are, with each worker running `policy` on its own envs.

    No worker waits for another, and no message is sent between the steps. If the policy draws no
    random numbers, keeps no state in itself, and treats a row the same in any batch, the result is
    that of a loop over `step`, and the two can be mixed.

    Args:
        envs: One of our Gymnasium-style vector envs. A vector wrapper is refused, as the workers
            would skip it. So is disabled autoreset.
        policy: Maps a NumPy batch of observations, of any size, to actions. Each rollout sends
            worker processes a new copy of it, which is discarded afterwards. So keep what must last
            in `memory`, not in the policy. The sync and thread classes call the policy itself.
        num_steps: How many steps each env takes. A result that would not fit in memory is refused.
        extras: If True, the policy also returns a dict whose values have a row per observation.
        seed: Fixes the global generators of NumPy, `random` and torch for this call, with a
            stream for each worker. They are left as they were.
        memory: An array or tensor with a row per env, or a tuple or dict of them. The policy gets
            its envs' rows as `memory`, together with `starts`, and returns `(actions, memory)` or
            `(actions, memory, extras)`. It must clear the rows that `starts` marks itself.
        inputs: What else the policy gets by keyword: any of "starts", "infos" and "env_ids".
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
    signature = signature_of(policy, inputs, memory, extras)
    if is_async_policy(policy):
        raise TypeError("`rollout` cannot await an `async def` policy. Use `collect`, which can.")
    if not is_count(num_steps):
        raise ValueError(f"`num_steps` must be a positive integer, got {num_steps!r}.")
    if seed is not None and not is_count(seed, least=0):
        raise ValueError(f"`seed` must be a non-negative integer or None, got {seed!r}.")
    pool = envs._pool
    _require_room(pool, int(num_steps))
    request = Roll(
        policy=policy,
        signature=signature,
        hidden_keys=FINAL_KEYS,
        num_steps=int(num_steps),
        seed=seed and int(seed),
        memory=checked_memory(memory, pool.num_rows),
    )
    steps = Rollouts(pool.core).rollout(request)
    return Rollout(
        _time_first(pool.plan.observations, steps.observations),
        _time_first(pool.plan.actions, steps.actions),
        steps.rewards,
        steps.terminated,
        steps.truncated,
        steps.extras,
        _Infos(pool.num_rows, steps.replies),
        steps.memory,
        steps.starts,
    )


class _Unsupported(ValueError, TypeError):
    """For a vector wrapper, which is the wrong type to some callers and a wrong value to others."""


def _require_room(pool: Pool, num_steps: int) -> None:
    leaves = [*pool.plan.observations.leaves, *pool.plan.actions.leaves]
    row = _BYTES_PER_OUTCOME + sum(
        math.prod(leaf.space.shape or ()) * np.dtype(leaf.space.dtype).itemsize
        for leaf in leaves
        if leaf.is_array
    )
    copies = 1 if pool.backend.memory else _COPIES_IN_TRANSIT
    needed = (num_steps + 1) * pool.num_rows * row * copies
    if needed > 1 << 26 and needed > (available := usable_memory()):
        raise _TooLarge(
            f"A rollout of {num_steps:,} steps of {pool.num_rows} envs needs about "
            f"{needed / 1e9:,.1f} GB of memory, but {available / 1e9:,.1f} GB are available. "
            "Pass a smaller `num_steps`."
        )


class _TooLarge(MemoryError, ValueError):
    """Also a ValueError, because a smaller argument is the remedy."""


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
