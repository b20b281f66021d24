"""The fronts whose envs run in worker processes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium.vector
from gymnasium import Env
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode

from vecenv._engine import DEFAULT_MAX_RESTARTS
from vecenv.envs import _pools
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._spaces import ObservationMode


class AsyncVectorEnv(PoolVectorEnv[ObsType, ActType]):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer.

    For example::

        with vecenv.AsyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * 8) as envs:
            observations, infos = envs.reset(seed=0)
            observations, rewards, terminated, truncated, infos = envs.step([0, 1] * 4)

    Args:
        env_fns: Functions that each build one env, in its worker.
        shared_memory: Whether arrays travel through shared memory instead of pipes.
        copy: If False, observations are a buffer that the next call overwrites.
        context: A start method of `multiprocessing`, by default the platform's. Under any but
            "fork", the script must build its vector env under `if __name__ == "__main__":`.
        daemon: Pass False if an env starts `multiprocessing` children.
        worker: A custom worker for Gymnasium's own class, which is then what you get.
        observation_mode: "same"; "different", for spaces that differ only in their bounds; or a
            pair of the batched and the single observation space.
        autoreset_mode: When an env that has ended is reset: in the "NextStep", in the "SameStep",
            or by you if "Disabled".
        max_concurrency: How many workers may step at once.
        num_workers: The number of processes, from 1 to the number of envs.
        on_failure: "raise", or "restart" to rebuild an env that raises in `step`, or whose worker
            dies or overruns. That step then reports it as truncated, with `infos["restarted"]`.
        step_timeout: Seconds that a worker may take over its share of a step or a reset.
        max_restarts: Over the vector env's life. None means no limit.
        worker_environ: A function from a worker's index to a dict of environment variables, such as
            `lambda worker: {"MUJOCO_EGL_DEVICE_ID": str(worker % 4)}`. They are set before the
            worker imports anything, after a restart too, and win over our thread caps. Your own
            process's variables stay as they are. A library that came with a fork would ignore them,
            so this keyword means `context="spawn"`, and any other start method raises ValueError.
        spares: How many of the envs stand by, so that `num_envs` is `len(env_fns) - spares`. When
            an env has ended, a spare whose episode has already begun takes its row, and it resets
            in the background. The envs must be interchangeable, and must not run in real time while
            they wait.
        recycle_after: After every so many episodes, close an env, end its process and children, and
            build it again. As after a restart, it keeps what `set_attr` and `call` have set, and
            its first reset gets a derived seed. All else starts afresh: counters, curricula, and a
            seed given to the constructor, as Crafter's is.

    An env's exception reaches you as it is, and a worker's death as `WorkerDiedError`. After a
    failed or interrupted step, call `reset`.
    """

    _per_core = False

    shared_memory: bool
    context: str | None
    daemon: bool
    worker: Any
    max_concurrency: int | None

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
        worker_environ: Callable[[int], Mapping[str, str]] | None = None,
        spares: int = 0,
        recycle_after: int | None = None,
    ) -> None:
        if worker is not None:
            raise ValueError(
                f"A custom `worker` needs AsyncVectorEnv itself, not {type(self).__name__}."
            )
        self.shared_memory = shared_memory
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.max_concurrency = max_concurrency
        options = {
            "shared_memory": shared_memory,
            "context": context,
            "daemon": daemon,
            "max_concurrency": max_concurrency,
            "on_failure": on_failure,
            "step_timeout": step_timeout,
            "max_restarts": max_restarts,
            "worker_environ": worker_environ,
            "spares": spares,
            "recycle_after": recycle_after,
        }
        workers = _pools.processes(num_workers, options, per_core=self._per_core)
        self._open_single_envs(workers, env_fns, copy, observation_mode, autoreset_mode)

    processes = _pools.PROCESSES

    @property
    def num_workers(self) -> int:
        """The number of processes."""
        return self._pool.num_workers

    @property
    def observations(self) -> Any:
        """The latest observations. The next call may overwrite them."""
        return self._pool.observations()


class SharedMemoryVectorEnv(AsyncVectorEnv[ObsType, ActType]):
    """The fast choice: one worker per usable core by default, with the envs packed into them.

    CPU affinity and a container's quota count. It takes the keywords of `AsyncVectorEnv`.
    """

    _per_core = True

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, num_workers=num_workers, **options)


class _CustomWorkerEnv(_pools.Closing, gymnasium.vector.AsyncVectorEnv):  # type: ignore[type-arg,unused-ignore]
    """A custom worker speaks Gymnasium's private protocol, so Gymnasium's class drives it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if ours := kwargs.keys() - inspect.signature(super().__init__).parameters.keys():
            raise ValueError(f"A custom `worker` cannot be combined with {sorted(ours)}.")
        super().__init__(*args, **kwargs)
