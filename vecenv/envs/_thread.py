"""The front whose envs run in threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import Env
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode

from vecenv._engine import DEFAULT_MAX_RESTARTS
from vecenv.envs import _pools
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._spaces import ObservationMode


class ThreadVectorEnv(PoolVectorEnv[ObsType, ActType]):
    """Steps its envs in threads: one each, unless `num_workers` packs them into fewer.

    For envs that wait or release the GIL, and for free-threaded Python. Nothing is pickled, and
    each env is built, stepped and closed on one thread. A thread cannot be killed: one whose env
    hangs is left behind, and blocks neither `close` nor the program's exit. The keywords are those
    of `AsyncVectorEnv`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        num_workers: int | None = None,
        *,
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
            "max_concurrency": max_concurrency,
            "on_failure": on_failure,
            "step_timeout": step_timeout,
            "max_restarts": max_restarts,
        }
        workers = _pools.threads(num_workers, options)
        self._open_single_envs(workers, env_fns, copy, observation_mode, autoreset_mode)

    @property
    def envs(self) -> list[Any]:
        """The envs themselves. To run a method on its env's own thread, use `call`."""
        return self._pool.envs

    @property
    def num_workers(self) -> int:
        """The number of threads."""
        return self._pool.num_workers
