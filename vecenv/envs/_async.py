"""The fronts whose envs run in worker processes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium.vector
from gymnasium import Env
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode

from vecenv._engine.recovery import DEFAULT_MAX_RESTARTS
from vecenv.envs._arguments import checked_autoreset_mode
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._pools import process_pool, processes_of
from vecenv.envs._spaces import ObservationMode, check_observation_mode


class AsyncVectorEnv(PoolVectorEnv[ObsType, ActType]):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer.

    The positional arguments are Gymnasium's. With `on_failure="restart"`, an env that raises in
    `step`, or whose worker dies or takes longer than `step_timeout` seconds, is rebuilt, up to
    `max_restarts` times in all.
    """

    _per_core = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        worker = args[5] if len(args) > 5 else kwargs.get("worker")
        if worker is not None and cls.__init__ is AsyncVectorEnv.__init__:
            return _CustomWorkerEnv(*args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Callable[..., None] | None = None,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        num_workers: int | None = None,
        on_failure: str = "raise",
        step_timeout: float | None = None,
        max_restarts: int | None = DEFAULT_MAX_RESTARTS,
    ) -> None:
        if worker is not None:
            raise ValueError(
                f"A custom `worker` needs AsyncVectorEnv itself, not {type(self).__name__}."
            )
        check_observation_mode(observation_mode)
        self.env_fns = env_fns
        self.shared_memory = shared_memory
        self.copy = copy
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = observation_mode
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)
        self.max_concurrency = max_concurrency
        options = {
            "shared_memory": shared_memory,
            "context": context,
            "daemon": daemon,
            "max_concurrency": max_concurrency,
            "on_failure": on_failure,
            "step_timeout": step_timeout,
            "max_restarts": max_restarts,
        }
        pool = process_pool(
            type(self).__name__, env_fns, num_workers, options, per_core=self._per_core
        )
        self._open_single_envs(pool, observation_mode)

    @property
    def processes(self) -> list[BaseProcess]:
        """One per worker."""
        return processes_of(self._pool)

    @property
    def num_workers(self) -> int:
        return self._pool.num_workers

    @property
    def observations(self) -> Any:
        """The latest observations, uncopied: the next call overwrites them."""
        return self._pool.buffers.batch(copy=False)


class SharedMemoryVectorEnv(AsyncVectorEnv[ObsType, ActType]):
    """The fast choice: one worker per usable core by default, with the envs packed into them.

    Takes the keywords of `AsyncVectorEnv`.
    """

    _per_core = True

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, num_workers=num_workers, **options)


class _CustomWorkerEnv(gymnasium.vector.AsyncVectorEnv):  # type: ignore[type-arg,unused-ignore]
    """A custom worker speaks Gymnasium's private protocol, so Gymnasium's class drives it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if ours := kwargs.keys() - inspect.signature(super().__init__).parameters.keys():
            raise ValueError(f"A custom `worker` cannot be combined with {sorted(ours)}.")
        super().__init__(*args, **kwargs)

    def __enter__(self) -> _CustomWorkerEnv:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
