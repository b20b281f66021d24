"""A drop-in for `tianshou.env`'s vector envs: no autoreset, any subset, an array of infos."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._engine.first_ready import FirstReadyPool
from vecenv._engine.layout import Layout
from vecenv._engine.state import AsyncState
from vecenv._engine.values import Array, as_numpy, object_array
from vecenv.compat import _tianshou_envs as envs
from vecenv.compat._same_step import also, one_action_per_env
from vecenv.envs._arguments import Seeds, expand_seeds
from vecenv.envs._attributes import call_method
from vecenv.envs._pools import local_pool, process_pool, ray_pool
from vecenv.errors import NoAsyncCallError

__all__ = [
    "BaseVectorEnv",
    "DummyEnvWorker",
    "DummyVectorEnv",
    "RayEnvWorker",
    "RayVectorEnv",
    "ShmemVectorEnv",
    "SubprocEnvWorker",
    "SubprocVectorEnv",
]

_EnvFns = Sequence[Callable[[], Any]]
_Ids = int | Sequence[int] | Array | None


class DummyEnvWorker:
    """As `BaseVectorEnv`'s second argument: run the envs in the caller's process."""


class SubprocEnvWorker:
    """As `BaseVectorEnv`'s second argument: run the envs in worker processes."""


class RayEnvWorker:
    """As `BaseVectorEnv`'s second argument: run the envs in Ray actors."""


def _env_attribute(name: str) -> Any:
    return property(lambda self: self._call(envs.optional_attribute, name))


class BaseVectorEnv:
    """`step` returns once `wait_num` envs are done, or after `timeout` seconds if any is.

    With neither, it waits for all that it was given. `worker_fn` is one of this module's three
    worker types, or Tianshou's class of the same name.
    """

    action_space = _env_attribute("action_space")
    observation_space = _env_attribute("observation_space")
    metadata = _env_attribute("metadata")
    reward_range = _env_attribute("reward_range")
    spec = _env_attribute("spec")

    def __init__(
        self,
        env_fns: _EnvFns,
        worker_fn: Any,
        wait_num: int | None = None,
        timeout: float | None = None,
        *,
        num_workers: int | None = None,
        share_memory: bool = False,
        **options: Any,
    ) -> None:
        env_fns = list(env_fns)
        self.worker_class = _worker_class(worker_fn)
        self.env_num, self.wait_num, self.timeout = len(env_fns), wait_num or len(env_fns), timeout
        if env_fns and not 1 <= self.wait_num <= self.env_num:
            raise _assertion(ValueError)(
                f"`wait_num` must be from 1 to {self.env_num}, got {wait_num}."
            )
        if timeout is not None and not timeout > 0:
            raise _assertion(ValueError)(f"`timeout` must be positive or None, got {timeout}.")
        self.is_async = self.wait_num != self.env_num or timeout is not None

        # A restart needs each last observation in the buffers.
        loose = not share_memory and options.get("on_failure") != "restart"
        engine: dict[str, Any] = {
            "adapter": functools.partial(envs.Untyped, loose=loose),
            "pool_class": FirstReadyPool,
        }
        owner = type(self).__name__
        if self.worker_class is SubprocEnvWorker:
            pool = process_pool(
                owner, env_fns, num_workers, options, first_ready=self.is_async, **engine
            )
        elif self.worker_class is RayEnvWorker:
            pool = ray_pool(owner, env_fns, num_workers, options, per_core=False, **engine)
        elif options or num_workers:
            raise TypeError("Envs in the caller's process take no options for workers.")
        else:
            pool = local_pool(owner, env_fns, **engine)
        self._pool: FirstReadyPool = pool
        pool.machine.error_class = _assertion
        with pool.closing_on_error():
            first = pool.descriptions[0]
            observations = Layout(first.observation_space)
            are_alike = all(
                d.observation_space == first.observation_space for d in pool.descriptions
            )
            if not share_memory and not (loose and are_alike and observations.is_one_array):
                observations = Layout.opaque()
            actions = one_action_per_env(first.action_space)
            pool.open(observations, actions, AutoresetMode.DISABLED, infos_by_row=True)
        self._everyone = list(range(self.env_num))

    def __len__(self) -> int:
        return self.env_num

    @property
    def is_closed(self) -> bool:
        return self._pool.closed

    @property
    def waiting_id(self) -> list[int]:
        """The envs whose step has not been returned yet."""
        return [] if self._pool.machine.interrupted else list(self._pool.busy)

    @property
    def ready_id(self) -> list[int]:
        return sorted(set(self._everyone).difference(self.waiting_id))

    def _ids(self, ids: _Ids) -> list[int]:
        if self._pool.busy or not (ids is None or np.array_equal(ids, self._everyone)):
            return self._pool.checked_ids(self._everyone if ids is None else ids)
        return self._everyone

    def _call(
        self, function: Any, *arguments: Any, ids: _Ids = None, setting: Any = None
    ) -> list[Any]:
        return self._pool.call(function, *arguments, members=self._ids(ids), setting=setting)

    def get_env_attr(self, key: str, id: _Ids = None) -> list[Any]:
        """An attribute of these envs, or of all, from beneath their wrappers if it is there."""
        return self._call(envs.read_unwrapped, key, ids=id)

    def set_env_attr(self, key: str, value: Any, id: _Ids = None) -> None:
        """Set an attribute of these envs, or of all, beneath their wrappers."""
        self._call(envs.set_unwrapped, key, value, ids=id, setting=key)

    def reset(self, env_id: _Ids = None, **kwargs: Any) -> tuple[Array, Array]:
        """Reset these envs, or all, passing `kwargs` to each."""
        pool, ids = self._pool, self._ids(env_id)
        with pool.machine.one_call():
            pool.reset_async(dict.fromkeys(ids, kwargs))
            by_row = pool.wait_for_infos(AsyncState.WAITING_RESET)
        infos = [by_row.get(row, {}) for row in ids]
        return self._observations(ids, infos), object_array(infos)

    def step(self, action: Any, id: _Ids = None) -> tuple[Array, Array, Array, Array, Array]:
        """Give `action[i]` to env `id[i]`. Each info's `env_id` says whose result it is.

        In asynchronous simulation, an `action` of None only collects results.
        """
        pool = self._pool
        action = as_numpy(action) if hasattr(action, "detach") else action
        if self.is_async:
            ids, infos = self._step_first_ready(action, id)
        elif action is None:
            raise ValueError("`action` may be None only with `wait_num` or `timeout`.")
        else:
            ids = self._ids(id)
            with pool.machine.one_call():
                pool.step_async(action, None if ids is self._everyone else ids)
                by_row = pool.wait_for_infos(AsyncState.WAITING_STEP)
            infos = [by_row.get(row) or {} for row in ids]
        for row, info in zip(ids, infos, strict=True):
            info["env_id"] = row
        buffers, rows = pool.buffers, np.array(ids, np.intp)
        rewards = envs.restored_rewards(buffers.rewards[rows], infos)
        flags = buffers.terminated[rows], buffers.truncated[rows]
        return self._observations(ids, infos), rewards, *flags, object_array(infos)

    def _step_first_ready(self, action: Any, ids: _Ids) -> tuple[list[int], list[dict[str, Any]]]:
        pool = self._pool
        pool.settle()
        if action is not None:
            pool.send_step(action, self._ids(ids))
        if not pool.busy:
            raise NoAsyncCallError("No env is stepping, so there is nothing to wait for.", "step")
        ready = pool.gather(min(self.wait_num, len(pool.busy)), self.timeout)
        return pool.take(ready or pool.gather(1, None))

    def _observations(self, ids: list[int], infos: list[dict[str, Any]]) -> Array:
        buffers = self._pool.buffers
        if buffers.layout.is_one_array:
            rows = buffers.batch(ids)
        elif buffers.layout.is_nested:
            rows = [buffers.sample(row) for row in ids]
        else:
            rows = buffers.observations[0][ids].tolist()
        return envs.restored_observations(rows, infos)

    def seed(self, seed: Seeds = None) -> list[Any]:
        """Seed each env, and its action space. A single seed counts upwards."""
        seeds = expand_seeds(seed, self.env_num)
        results = self._pool.call_each(envs.seed, {row: (seeds[row],) for row in self._ids(None)})
        self._pool.recovery.seeds.update(enumerate(seeds))
        return results

    def render(self, **kwargs: Any) -> list[Any]:
        if self.waiting_id:
            raise RuntimeError(f"Envs {self.waiting_id} are still stepping, and cannot render now.")
        return self._call(call_method, "render", (), kwargs)

    def close(self) -> None:
        self._pool.close()


class DummyVectorEnv(BaseVectorEnv):
    """Steps its envs in the caller's process."""

    def __init__(
        self, env_fns: _EnvFns, wait_num: int | None = None, timeout: float | None = None
    ) -> None:
        super().__init__(env_fns, DummyEnvWorker, wait_num, timeout)


class SubprocVectorEnv(BaseVectorEnv):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer."""

    def __init__(
        self,
        env_fns: _EnvFns,
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: str | None = None,
        **options: Any,
    ) -> None:
        options.update(share_memory=share_memory, context=context)
        super().__init__(env_fns, SubprocEnvWorker, wait_num, timeout, **options)


class ShmemVectorEnv(SubprocVectorEnv):
    """`SubprocVectorEnv` with observations in shared memory, so they must fit their space."""

    def __init__(
        self,
        env_fns: _EnvFns,
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, wait_num, timeout, share_memory=True, **options)


class RayVectorEnv(BaseVectorEnv):
    """Steps its envs in Ray actors: one each, unless `num_workers` packs them into fewer."""

    def __init__(
        self,
        env_fns: _EnvFns,
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, RayEnvWorker, wait_num, timeout, **options)


def _assertion(error_class: Any) -> type[Exception]:
    return also(error_class, AssertionError)


def _worker_class(worker_fn: Any) -> type:
    is_stock = str(getattr(worker_fn, "__module__", "")).startswith(("tianshou.", __name__))
    for ours in (DummyEnvWorker, SubprocEnvWorker, RayEnvWorker):
        if is_stock and getattr(worker_fn, "__name__", "") == ours.__name__:
            return ours
    raise TypeError(
        f"vecenv has workers of its own, and cannot use the custom worker {worker_fn!r}. "
        "Pass DummyEnvWorker, SubprocEnvWorker or RayEnvWorker."
    )
