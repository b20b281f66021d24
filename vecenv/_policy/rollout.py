"""`rollout`: running a policy inside the workers."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, overload

import numpy as np

from vecenv._data.infos import FINAL_KEYS, RESTARTED, Info, Infos, unpack
from vecenv._data.layout import Layout
from vecenv._data.values import Array, is_count
from vecenv._engine import Pool, usable_memory
from vecenv._policy.caches import ResultNeeded, send_from_now_on
from vecenv._policy.memory import checked_memory
from vecenv._policy.rollout_in_caller import Rollouts
from vecenv._policy.rollout_part import RolloutPart
from vecenv._policy.rollout_requests import Begin
from vecenv._policy.signature import is_async_policy, signature_of
from vecenv._policy.wrapped import Wrappers
from vecenv.wrappers._rollout_support import why_rollout_refuses

_BYTES_PER_OUTCOME = 64
"""A reward, the flags and a little info, for one step of one env."""
_COPIES_IN_TRANSIT = 3
_LEAST_BYTES_TO_CHECK = 1 << 26
"""For a smaller rollout, asking the system about its free memory is not worth the time."""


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
    # Earlier releases stored rollouts without these fields, which then have their defaults.
    memory: Any = None
    starts: Any = None

    def __repr__(self) -> str:
        num_steps, num_envs = self.terminated.shape
        endings = int((self.terminated | self.truncated).sum())
        return f"<Rollout of {num_steps} steps of {num_envs} envs, with {endings} endings>"


# Users pickle it, and their files must not name a private module.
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

    No worker waits for another. If the policy draws no random numbers, and treats a row the same in
    any batch, the result is that of a loop over `step`. The two can be mixed.

    Args:
        envs: One of our Gymnasium-style vector envs, with autoreset. It may be under Gymnasium's
            vector `NormalizeObservation`, `NormalizeReward` and `RecordEpisodeStatistics`, and
            outermost under `TorchWrapper`. Observation statistics learn only after the last step.
        policy: Maps a batch of observations, of any size, to actions. Worker processes get a new
            copy in each call, so one that changes itself is refused: keep its state in `memory`.
        num_steps: How many steps each env takes. A result that would not fit in memory is refused.
        extras: If True, the policy also returns a dict whose values have a row per observation.
        seed: Fixes what the policy draws from the global generators of NumPy, `random` and torch in
            this call, with a stream for each worker. They are left as they were.
        memory: An array or tensor with a row per env, or a tuple or dict of them. The policy gets
            its envs' rows as `memory`, together with `starts`, and returns `(actions, memory)` or
            `(actions, memory, extras)`. It must clear the rows that `starts` marks itself.
        inputs: What else the policy gets by keyword: any of "starts", "infos" and "env_ids".
    """
    if refusal := why_rollout_refuses(envs):
        raise refusal
    wrappers = Wrappers(envs)
    pool: Pool = wrappers.unwrapped._pool
    pool.core.require_support("rollout")
    signature = signature_of(policy, inputs, memory, extras)
    if is_async_policy(policy):
        raise TypeError("`rollout` cannot await an `async def` policy. Use `collect`, which can.")
    if not is_count(num_steps):
        raise ValueError(f"`num_steps` must be a positive integer, got {num_steps!r}.")
    if seed is not None and not is_count(seed, least=0):
        raise ValueError(f"`seed` must be a non-negative integer or None, got {seed!r}.")
    _require_room(pool, int(num_steps))
    hidden_keys = tuple(FINAL_KEYS)
    if not pool.has_single_envs:  # An inner vector env reports its own restarts in its infos.
        hidden_keys += (RESTARTED,)
    request = Begin(
        policy=wrappers.around(policy),
        signature=signature,
        hidden_keys=hidden_keys,
        num_steps=int(num_steps),
        seed=None if seed is None else int(seed),
        memory=checked_memory(memory, pool.num_rows),
    )
    began = time.perf_counter()
    steps = _run(pool, request)
    unwrapped = Rollout(
        _time_first(pool.plan.observations, steps.observations),
        _time_first(pool.plan.actions, steps.actions),
        steps.rewards,
        steps.terminated,
        steps.truncated,
        steps.extras,
        _Infos(pool.num_rows, steps.infos),
        steps.memory,
        steps.starts,
    )
    return wrappers.replay(unwrapped, time.perf_counter() - began)


def _run(pool: Pool, request: Begin) -> RolloutPart:
    while True:
        try:
            return Rollouts(pool.core).rollout(request)
        except ResultNeeded as error:
            # If it came from the policy's first call, no env has stepped, and we can start again.
            if not send_from_now_on(error) or pool.core.machine.needs_reset:
                raise


def _require_room(pool: Pool, num_steps: int) -> None:
    leaves = [*pool.plan.observations.leaves, *pool.plan.actions.leaves]
    row = _BYTES_PER_OUTCOME + sum(
        math.prod(leaf.space.shape or ()) * np.dtype(leaf.space.dtype).itemsize
        for leaf in leaves
        if leaf.is_array
    )
    copies = 1 if pool.backend.memory else _COPIES_IN_TRANSIT
    needed = (num_steps + 1) * pool.num_rows * row * copies
    if needed > _LEAST_BYTES_TO_CHECK and needed > (available := usable_memory()):
        raise ValueError(
            f"A rollout of {num_steps:,} steps of {pool.num_rows} envs needs about "
            f"{needed / 1e9:,.1f} GB of memory, but {available / 1e9:,.1f} GB are available. "
            "Pass a smaller `num_steps`."
        )


def _time_first(layout: Layout, leaves: list[Array]) -> Any:
    return layout.nest(
        [
            steps if leaf.is_array else tuple(leaf.batch(list(step)) for step in steps)
            for leaf, steps in zip(layout.leaves, leaves, strict=True)
        ]
    )


class _Infos(Sequence[Info]):
    """Joins a step's infos when they are first read."""

    def __init__(self, num_rows: int, steps: list[Any]) -> None:
        self._num_rows, self._steps = num_rows, steps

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
            self._steps[step] = Infos(unpack(self._steps[step]), self._num_rows).joined()
        return self._steps[step]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)  # A stored rollout names nothing private.

    def __repr__(self) -> str:
        return f"<the infos of {len(self)} steps>"
