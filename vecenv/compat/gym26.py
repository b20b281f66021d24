"""A drop-in for `gym.vector` of gym 0.26, whose layout is also that of Gymnasium 0.29.

Five-tuples and same-step reset, with `final_observation` and a `final_info` dict per env.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv._data.infos import Info, by_key, merge, spread
from vecenv._data.values import object_array
from vecenv._engine import AsyncState
from vecenv.compat._gym import GymAsync, GymSync, GymVectorEnv, env_factory
from vecenv.compat._same_step import step_infos
from vecenv.envs._arguments import Seeds

__all__ = ["AsyncVectorEnv", "SyncVectorEnv", "make"]


class _FiveTuples(GymVectorEnv):
    """Gives results in the form of gym 0.26."""

    def reset_async(self, seed: Seeds = None, options: Any = None) -> None:
        """Start a reset."""
        self._start_reset(seed, options=options)

    def reset_wait(
        self, timeout: float | None = None, seed: Seeds = None, options: Any = None
    ) -> tuple[Any, Info]:
        """Finish a reset."""
        observations, infos = self._finish_reset(timeout, seed, options)
        return observations, _as_columns(infos)

    def reset(self, *, seed: Seeds = None, options: Any = None) -> tuple[Any, Info]:
        """Reset every env. Returns observations and infos."""
        return self._pool.in_halves(
            lambda: self.reset_async(seed=seed, options=options), self.reset_wait
        )

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, Any, Info]:
        """Finish a step: observations, rewards, two flags and infos. An env that ends is reset."""
        step = self._pool.lockstep.wait(AsyncState.WAITING_STEP, timeout, self.copy)
        infos, endings = step_infos(step)
        for row, (observation, reset_info) in endings.items():
            finals = {"final_observation": observation, "final_info": infos[row]}
            infos[row] = {**reset_info, **finals}
        return (
            step.observations,
            step.rewards,
            step.terminated,
            step.truncated,
            _as_columns(infos),
        )


def _as_columns(infos: list[Info]) -> Info:
    """Unlike Gymnasium 1.x, gym neither nests dicts nor stacks arrays."""
    columns: Info = {}
    for key, (rows, values) in by_key(range(len(infos)), infos).items():
        dense = object_array(values) if isinstance(values[0], np.ndarray) else merge(values)
        columns[key] = spread(dense, rows, len(infos))
        columns[f"_{key}"] = spread(np.ones(len(rows), np.bool_), rows, len(infos))
    return columns


class SyncVectorEnv(_FiveTuples, GymSync):
    """Steps its envs in the caller's process. They are in `envs`."""


class AsyncVectorEnv(_FiveTuples, GymAsync):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer."""


def make(
    id: str,
    num_envs: int = 1,
    asynchronous: bool = True,
    wrappers: Any = None,
    disable_env_checker: bool | None = None,
    *,
    num_workers: int | None = None,
    **kwargs: Any,
) -> SyncVectorEnv | AsyncVectorEnv:
    """A vector env of `num_envs` copies of a registered env. Only the first is checked."""
    env_fns = [
        env_factory(
            id, wrappers, {**kwargs, "disable_env_checker": index > 0 or disable_env_checker}
        )
        for index in range(num_envs)
    ]
    return (
        AsyncVectorEnv(env_fns, num_workers=num_workers) if asynchronous else SyncVectorEnv(env_fns)
    )
