"""The view that `select` gives."""

from __future__ import annotations

from typing import Any

from vecenv._data.infos import Info
from vecenv._data.values import Array
from vecenv._engine import Pool, Selection
from vecenv.envs._addressing import Addressing
from vecenv.envs._arguments import Options, Seeds
from vecenv.envs._calls import EachEnv


class Selected(EachEnv):
    """Some envs of a vector env. Arguments and results have one row for each, in their order."""

    def __init__(self, pool: Pool, env_ids: Any) -> None:
        self._pool = pool
        self._addressing = Addressing(pool, pool.select(env_ids))

    @property
    def _chosen(self) -> Selection:
        return self._addressing.chosen or self._pool.everyone

    def reset(self, *, seed: Seeds = None, options: Options = None) -> tuple[Any, Info]:
        """Reset these envs. Row `k` gets `seed + k`."""
        keywords, how = self._addressing.reset(seed, options)
        result = self._pool.lockstep.reset(keywords, **how)
        return result.observations, result.joined_infos()

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, Info]:
        """Step these envs, and autoreset them as their vector env would."""
        result = self._pool.lockstep.step(actions, self._addressing.chosen)
        infos = result.joined_infos()
        return result.observations, result.rewards, result.terminated, result.truncated, infos
