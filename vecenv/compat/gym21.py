"""A drop-in for `gym.vector` up to gym 0.23: four-tuples, `seed()`, and one info dict per env."""

from __future__ import annotations

from typing import Any

from vecenv._engine import AsyncState
from vecenv.compat._gym import GymAsync, GymSync, GymVectorEnv, env_factory
from vecenv.compat._same_step import step_infos
from vecenv.envs._arguments import Seeds

__all__ = ["AsyncVectorEnv", "SyncVectorEnv", "make"]


class _FourTuples(GymVectorEnv):
    """Gives results in the form of gym up to 0.23."""

    _checks_action_spaces = False  # gym 0.21 does not compare them either.

    def reset_async(
        self, seed: Seeds = None, return_info: bool = False, options: Any = None
    ) -> None:
        """Start a reset."""
        keywords: dict[str, Any] = {"return_info": True} if return_info else {}
        self._start_reset(seed, options=options, **keywords)

    def reset_wait(
        self,
        timeout: float | None = None,
        seed: Seeds = None,
        return_info: bool = False,
        options: Any = None,
    ) -> Any:
        """Finish a reset."""
        observations, infos = self._finish_reset(timeout, seed, options)
        return (observations, infos) if return_info else observations

    def reset(self, *, seed: Seeds = None, return_info: bool = False, options: Any = None) -> Any:
        """Reset every env. Returns the observations; with `return_info`, the infos too."""
        return self._pool.in_halves(
            lambda: self.reset_async(seed=seed, return_info=return_info, options=options),
            lambda: self.reset_wait(return_info=return_info),
        )

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        """Finish a step: observations, rewards, dones and infos. An env that ends is reset."""
        step = self._pool.lockstep.wait(AsyncState.WAITING_STEP, timeout, self.copy)
        infos, endings = step_infos(step)
        for row, (observation, _) in endings.items():
            if step.truncated[row]:  # The only place where a four-tuple can say so.
                infos[row].setdefault("TimeLimit.truncated", not step.terminated[row])
            infos[row]["terminal_observation"] = observation
        return step.observations, step.rewards, step.terminated | step.truncated, infos


class SyncVectorEnv(_FourTuples, GymSync):
    """Steps its envs in the caller's process. They are in `envs`."""


class AsyncVectorEnv(_FourTuples, GymAsync):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer."""


def make(
    id: str,
    num_envs: int = 1,
    asynchronous: bool = True,
    wrappers: Any = None,
    *,
    num_workers: int | None = None,
    **kwargs: Any,
) -> SyncVectorEnv | AsyncVectorEnv:
    """A vector env of `num_envs` copies of a registered env. `kwargs` go to each env."""
    env_fns = [env_factory(id, wrappers, kwargs)] * num_envs
    return (
        AsyncVectorEnv(env_fns, num_workers=num_workers) if asynchronous else SyncVectorEnv(env_fns)
    )
