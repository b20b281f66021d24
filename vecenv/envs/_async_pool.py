"""The front that hands back whichever envs finish first."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode

from vecenv._engine.first_ready import FirstReadyPool
from vecenv._engine.infos import Info, Joiner
from vecenv._engine.layout import Layout
from vecenv._engine.state import ResetRequired
from vecenv._engine.values import Array, is_count
from vecenv._wording import name_envs
from vecenv.envs._arguments import Seeds, checked_autoreset_mode, expand_seeds, reset_keywords
from vecenv.envs._pools import process_pool, processes_of, ray_pool
from vecenv.envs._spaces import common_spaces
from vecenv.errors import NoAsyncCallError
from vecenv.utils import batch_space


class AsyncPool:
    """EnvPool's asynchronous protocol for any Python env.

    `async_reset` starts every env; `recv` returns the `batch_size` that have been ready longest;
    `send` gives those their actions. There is one worker per usable core by default. Envs of one
    worker wait for each other, so envs that mostly wait want `num_workers=len(env_fns)`.

    `options` are the process keywords of `AsyncVectorEnv`, or with `backend="ray"` those of
    `RayVectorEnv`.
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
        env_fns = list(env_fns)
        if env_fns and not (is_count(batch_size) and batch_size <= len(env_fns)):
            raise ValueError(f"`batch_size` must be from 1 to {len(env_fns)}, got {batch_size!r}.")
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            raise ValueError("AsyncPool cannot reset single envs, so autoreset cannot be disabled.")
        if backend not in ("process", "ray"):
            raise ValueError(f"`backend` must be 'process' or 'ray', got {backend!r}.")
        arguments = (type(self).__name__, env_fns, num_workers, options)
        self._pool: FirstReadyPool = (
            ray_pool(*arguments, pool_class=FirstReadyPool)
            if backend == "ray"
            else process_pool(
                *arguments, per_core=True, first_ready=True, pool_class=FirstReadyPool
            )
        )
        with self._pool.closing_on_error():
            descriptions = self._pool.descriptions
            self.num_envs, self.batch_size = len(env_fns), int(batch_size)
            self.metadata = {**descriptions[0].metadata, "autoreset_mode": self.autoreset_mode}
            self.single_observation_space, self.single_action_space = common_spaces(descriptions)
            self.observation_space = batch_space(self.single_observation_space, self.batch_size)
            self.action_space = batch_space(self.single_action_space, self.batch_size)
            layouts = Layout(self.single_observation_space), Layout(self.single_action_space)
            self._pool.open(*layouts, self.autoreset_mode, infos_by_row=True)
        self._joiner = Joiner(self.batch_size)
        self._started = False

    @property
    def processes(self) -> list[BaseProcess]:
        """One per worker; none on Ray."""
        return processes_of(self._pool)

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def async_reset(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset of every env, dropping whatever is under way. Env `i` gets `seed + i`."""
        self._pool.send_reset(reset_keywords(expand_seeds(seed, self.num_envs), options))
        self._started = True

    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of these envs, each of which `recv` has returned since its last action."""
        members = self._pool.checked_ids(env_ids)
        if not self._started:
            raise ResetRequired("Call `async_reset` before `send`.")
        self._require_sound()
        self._pool.send_step(actions, members)

    def recv(self, timeout: float | None = None) -> tuple[Any, Array, Array, Array, Info]:
        """The five-tuple of `batch_size` envs, which `infos["env_id"]` names.

        After `multiprocessing.TimeoutError` nothing is lost, and `recv` can be called again.
        """
        pool = self._pool
        self._require_sound()
        if len(pool.busy) < self.batch_size:
            raise NoAsyncCallError(
                f"`recv` could never fill a batch of {self.batch_size}: only {len(pool.busy)} envs "
                "are under way. Call `async_reset` or `send` first.",
                "step",
            )
        if pool.gather(self.batch_size, timeout) < self.batch_size:
            raise multiprocessing.TimeoutError(f"`recv` has timed out after {timeout} second(s).")
        rows, row_infos = pool.take(self.batch_size)
        infos = self._joiner.from_rows(row_infos)
        infos["env_id"], infos["_env_id"] = np.array(rows, np.int32), np.ones(len(rows), np.bool_)
        buffers = pool.buffers
        flags = buffers.terminated[rows], buffers.truncated[rows]
        return buffers.batch(rows), buffers.rewards[rows], *flags, infos

    def _require_sound(self) -> None:
        self._pool.settle()
        if stale := self._pool.needs_reset:
            raise ResetRequired(
                f"The last call to {name_envs(sorted(stale))} failed or was interrupted. "
                "Call `async_reset` before going on."
            )

    def step(self, actions: Any, env_ids: Any) -> tuple[Any, Array, Array, Array, Info]:
        """`send`, then `recv`."""
        self.send(actions, env_ids)
        return self.recv()

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """As `AsyncVectorEnv.close`."""
        self._pool.close(timeout, terminate)

    def __enter__(self) -> AsyncPool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
