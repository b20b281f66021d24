"""The front whose envs run on a Ray cluster."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium import Env
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode

from vecenv._engine import DEFAULT_MAX_RESTARTS, DEFAULT_STARTUP_TIMEOUT
from vecenv.envs import _pools
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._spaces import ObservationMode


class RayVectorEnv(PoolVectorEnv[ObsType, ActType]):
    """Steps its envs in Ray actors: by default one per CPU of the cluster, spread over its nodes.

    `actor_options` go to `ray.remote`. An actor that is not up within `startup_timeout` seconds
    raises `multiprocessing.TimeoutError`. The other keywords are those of `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        num_workers: int | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
        startup_timeout: float = DEFAULT_STARTUP_TIMEOUT,
        copy: bool = True,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        on_failure: str = "raise",
        step_timeout: float | None = None,
        max_restarts: int | None = DEFAULT_MAX_RESTARTS,
        **options: Any,
    ) -> None:
        options |= {
            "actor_options": actor_options,
            "startup_timeout": startup_timeout,
            "max_concurrency": max_concurrency,
            "on_failure": on_failure,
            "step_timeout": step_timeout,
            "max_restarts": max_restarts,
        }
        workers = _pools.actors(num_workers, options)
        self._open_single_envs(workers, env_fns, copy, observation_mode, autoreset_mode)

    @property
    def num_workers(self) -> int:
        """The number of actors."""
        return self._pool.num_workers
