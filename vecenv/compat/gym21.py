"""A drop-in for `gym.vector` up to gym 0.23: four-tuples, `seed()`, and one info dict per env."""

from __future__ import annotations

from typing import Any

from vecenv.compat._gym import GymAsync, GymSync, GymVectorEnv, env_factory
from vecenv.compat._same_step import finish_step
from vecenv.envs._arguments import Seeds

__all__ = ["AsyncVectorEnv", "SyncVectorEnv", "make"]


class _FourTuples(GymVectorEnv):
    def reset_async(
        self, seed: Seeds = None, return_info: bool = False, options: Any = None
    ) -> None:
        keywords: dict[str, Any] = {"return_info": True} if return_info else {}
        self._start_reset(seed, options=options, **keywords)

    def reset_wait(
        self,
        timeout: float | None = None,
        seed: Seeds = None,
        return_info: bool = False,
        options: Any = None,
    ) -> Any:
        observations, infos = self._finish_reset(timeout, seed, options)
        return (observations, infos) if return_info else observations

    def reset(self, *, seed: Seeds = None, return_info: bool = False, options: Any = None) -> Any:
        with self._pool.machine.one_call():
            self.reset_async(seed=seed, return_info=return_info, options=options)
            return self.reset_wait(return_info=return_info)

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Any, Any, list[dict[str, Any]]]:
        step = finish_step(self._pool, timeout, self.copy)
        for row, ending in step.endings.items():
            if step.truncated[row]:  # The only place where a four-tuple can say so.
                step.infos[row].setdefault("TimeLimit.truncated", not step.terminated[row])
            step.infos[row]["terminal_observation"] = ending.observation
        return step.observations, step.rewards, step.terminated | step.truncated, step.infos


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
