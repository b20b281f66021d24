"""The front that joins vector envs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._engine.game import ALIVE
from vecenv._engine.infos import Info
from vecenv._engine.layout import Layout
from vecenv._engine.members import checked_factories
from vecenv._engine.values import Array
from vecenv.envs import _spaces
from vecenv.envs._arguments import reset_keywords
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._calls import BlockCalls
from vecenv.envs._markov import MarkovVectorEnv
from vecenv.envs._pools import block_pool, processes_of
from vecenv.envs._rows import autoreset_mode_of
from vecenv.utils import batch_space


class ConcatVectorEnv(BlockCalls, PoolVectorEnv[Any, Any]):
    """Joins vector envs of any sizes into one; with `num_workers`, in that many processes.

    A factory may also return a PettingZoo parallel env. An inner env whose first row is `r` is
    seeded with `seed + r`. With workers, `options` are the process keywords of `AsyncVectorEnv`,
    except that `daemon` defaults to False so that inner envs can have workers of their own.
    """

    def __init__(
        self,
        vec_env_fns: Sequence[Callable[[], Any]],
        num_workers: int | None = 0,
        *,
        copy: bool = True,
        **options: Any,
    ) -> None:
        self.copy = copy
        factories = [
            functools.partial(_build_vector_env, factory)
            for factory in checked_factories(vec_env_fns)
        ]
        pool = block_pool(type(self).__name__, factories, num_workers, options)
        with pool.closing_on_error():
            inner = pool.descriptions
            self.autoreset_mode = _spaces.require_equal(
                "autoreset mode", [autoreset_mode_of(d.metadata) for d in inner], noun="inner env"
            )
            starts = itertools.accumulate((d.num_rows for d in inner), initial=0)
            self._blocks = [slice(*bounds) for bounds in itertools.pairwise(starts)]
            self._games_with_deaths = [
                block
                for block, d in zip(self._blocks, inner, strict=True)
                if d.metadata.get("black_death")
            ]
            self.num_envs = self._blocks[-1].stop
            self.single_observation_space, action_space = _spaces.common_spaces(inner, "inner env")
            self.observation_space = batch_space(self.single_observation_space, self.num_envs)
            self._set_action_space(action_space)
            self._open(pool, Layout(self.single_observation_space), Layout(action_space))
            self.metadata["black_death"] = bool(self._games_with_deaths)

    @property
    def processes(self) -> list[BaseProcess]:
        """One per worker."""
        return processes_of(self._pool)

    def _reset_keywords(
        self, seeds: list[int | None], options: Any, mask: Array | None
    ) -> dict[int, dict[str, Any]]:
        keywords = reset_keywords([_inner_seed(seeds[block]) for block in self._blocks], options)
        if mask is not None:
            for member, block in enumerate(self._blocks):
                if not mask[block].any():
                    del keywords[member]
                elif not mask[block].all():
                    keywords[member]["options"]["reset_mask"] = mask[block].copy()
                elif not options:
                    keywords[member]["options"] = None
        return keywords

    def _rows_to_reset(self, done: Array, infos: Info) -> Array:
        for block in self._games_with_deaths:
            if ALIVE in infos and infos[ALIVE][block].any():
                done[block] = False
        return done


def _build_vector_env(factory: Callable[[], Any]) -> Any:
    env = factory()
    return MarkovVectorEnv(env) if hasattr(env, "possible_agents") else env


def _inner_seed(seeds: list[int | None]) -> Any:
    """One seed where that says the same as the list, since natively batched envs take no list."""
    first = seeds[0]
    implied = [None] * len(seeds) if first is None else list(range(first, first + len(seeds)))
    return first if seeds == implied else seeds
