"""The front that joins vector envs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from vecenv._data.rows import autoreset_mode_of
from vecenv._engine import Description, Dialect, Plan, checked_factories
from vecenv.envs import _pools, _spaces
from vecenv.envs._absences import Absences
from vecenv.envs._attributes import write_rows
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._markov import MarkovVectorEnv
from vecenv.envs._rows import JoinedEnv


class ConcatVectorEnv(PoolVectorEnv[Any, Any]):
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
        dialect = Dialect(JoinedEnv, setter=write_rows)
        workers = _pools.for_inner_envs(num_workers, options)
        self._pool = workers.open(self, factories, self._plan_inner_envs, dialect=dialect)

    def _plan_inner_envs(self, inner: list[Description]) -> Plan:
        modes = [autoreset_mode_of(env.metadata) for env in inner]
        self.autoreset_mode = _spaces.require_equal("autoreset mode", modes, noun="inner env")
        plan = self._plan(inner, *_spaces.common_spaces(inner, "inner env"))
        self.metadata["black_death"] = any(env.metadata.get("black_death") for env in inner)
        self._absences = Absences.of(self) if self.metadata["black_death"] else None
        return plan

    processes = _pools.PROCESSES


def _build_vector_env(factory: Callable[[], Any]) -> Any:
    env = factory()
    return MarkovVectorEnv(env) if hasattr(env, "possible_agents") else env
