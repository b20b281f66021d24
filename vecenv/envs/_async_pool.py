"""The front that hands back whichever envs finish first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, is_count
from vecenv._engine import Description, Plan, ResetRequired, StepResult, checked_factories
from vecenv.envs import _pools, _spaces
from vecenv.envs._arguments import Options, Seeds, checked_autoreset_mode
from vecenv.envs._base import SINGLE_ENVS
from vecenv.envs._calls import EachEnv
from vecenv.utils import batch_space

_Step = tuple[Any, Array, Array, Array, Info]
_WORKERS: dict[str, Callable[[Any, Any], _pools.WorkerConfig]] = {
    "process": lambda *given: _pools.processes(*given, per_core=True, first_ready=True),
    "thread": _pools.threads,
    "ray": _pools.actors,
}


class AsyncPool(EachEnv, _pools.Closing):
    """EnvPool's asynchronous protocol for any Python env.

    `async_reset` starts every env; `recv` returns the `batch_size` that have been ready longest;
    `send` gives those their actions. Envs of one worker wait for each other. By default there is a
    process per usable core, or with `backend="thread"` a thread per env, for envs that wait.

    `options` are the process keywords of `AsyncVectorEnv`, or those of `ThreadVectorEnv` or
    `RayVectorEnv`. An env that is busy takes `call` and its like after its step.

    `backend` is "process", "thread" or "ray". `observation_space` and `action_space` have
    `batch_size` rows, and autoreset cannot be disabled. An id that is busy, unknown or repeated
    raises, as does a `recv` that could never fill its batch; neither changes anything.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        batch_size: int,
        num_workers: int | None = None,
        *,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        backend: str = "process",
        **options: Any,
    ) -> None:
        env_fns = checked_factories(env_fns)
        if not (is_count(batch_size) and batch_size <= len(env_fns)):
            raise ValueError(f"`batch_size` must be from 1 to {len(env_fns)}, got {batch_size!r}.")
        self.num_envs, self.batch_size = len(env_fns), int(batch_size)
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError("AsyncPool cannot reset single envs, so autoreset cannot be disabled.")
        if options.get("spares", 0) != 0:
            raise ValueError(
                "`spares` needs one env in each worker process, stepped in lock-step, as on "
                "AsyncVectorEnv. AsyncPool waits for no reset anyway."
            )
        if backend not in _WORKERS:
            raise ValueError(f"`backend` must be one of {list(_WORKERS)}, got {backend!r}.")
        workers = _WORKERS[backend](num_workers, options)
        self._pool = workers.open(self, env_fns, self._plan, dialect=SINGLE_ENVS)
        self._started = False

    def _plan(self, envs: list[Description]) -> Plan:
        self.metadata = {**envs[0].metadata, "autoreset_mode": self.autoreset_mode}
        self.single_observation_space, self.single_action_space = _spaces.common_spaces(envs)
        self.observation_space = batch_space(self.single_observation_space, self.batch_size)
        self.action_space = batch_space(self.single_action_space, self.batch_size)
        layouts = Layout(self.single_observation_space), Layout(self.single_action_space)
        reward_shape = _spaces.reward_shape(envs)
        return Plan(*layouts, self.autoreset_mode, reward_shape=reward_shape)

    processes = _pools.PROCESSES

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._pool.closed

    def async_reset(self, seed: Seeds = None, options: Options = None) -> None:
        """Start a reset of every env, dropping whatever is under way. Env `i` gets `seed + i`."""
        seeds, given = self._addressing.seeds(seed), self._addressing.options(options)
        keywords = {env: {"seed": seeds[env], "options": given[env]} for env in seeds}
        self._pool.first_ready.send_reset(keywords, drops_all=True)
        self._started = True

    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of these envs, each of which `recv` has returned since its last action."""
        chosen = self._pool.select(env_ids)
        if not self._started:
            raise ResetRequired("Call `async_reset` before `send`.")
        self._pool.first_ready.send(actions, chosen)

    def recv(self, timeout: float | None = None) -> _Step:
        """The five-tuple of `batch_size` envs, which `infos["env_id"]` names.

        After `multiprocessing.TimeoutError` nothing is lost, and `recv` can be called again.
        """
        return self._five(self._pool.first_ready.receive(self.batch_size, self.batch_size, timeout))

    def drain(self, timeout: float | None = None) -> _Step:
        """As `recv`, but for all the envs that are under way or not yet received, however few."""
        return self._five(self._pool.first_ready.receive(None, None, timeout))

    def _five(self, result: StepResult) -> _Step:
        infos = result.joined_infos()
        infos["env_id"] = np.array(result.rows, np.int32)
        infos["_env_id"] = np.ones(len(result.rows), np.bool_)
        return result.observations, result.rewards, result.terminated, result.truncated, infos

    def step(self, actions: Any, env_ids: Any) -> _Step:
        """`send`, then `recv`."""
        self.send(actions, env_ids)
        return self.recv()

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """As `AsyncVectorEnv.close`."""
        self._pool.close(timeout, terminate)
