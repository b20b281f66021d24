"""A drop-in for `tianshou.env`'s vector envs: no autoreset, any subset, an array of infos."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy, length_of, listed, object_array
from vecenv._engine import Description, Dialect, Plan, Selection, StepResult, checked_factories
from vecenv.compat import _tianshou_envs as envs
from vecenv.compat._same_step import also, one_action_per_env
from vecenv.envs import _pools
from vecenv.envs._arguments import Seeds, expand_seeds
from vecenv.envs._attributes import call_method
from vecenv.errors import ClosedEnvironmentError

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

_TIANSHOUS_OWN = (
    "ContinuousToDiscrete",
    "MultiDiscreteToDiscrete",
    "PettingZooEnv",
    "TruncatedAsTerminated",
    "VectorEnvNormObs",
    "VectorEnvWrapper",
)
if importlib.util.find_spec("tianshou"):
    __all__ += _TIANSHOUS_OWN  # type: ignore[arg-type,unused-ignore]


def __getattr__(name: str) -> Any:
    if name not in _TIANSHOUS_OWN:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("tianshou.env"), name)


_EnvFns = Sequence[Callable[[], Any]]
_Ids = int | Sequence[int] | Array | None


class DummyEnvWorker:
    """As `BaseVectorEnv`'s second argument: run the envs in the caller's process."""


class SubprocEnvWorker:
    """As `BaseVectorEnv`'s second argument: run the envs in worker processes."""


class RayEnvWorker:
    """As `BaseVectorEnv`'s second argument: run the envs in Ray actors."""


def _env_attribute(name: str) -> Any:
    doc = f"Each env's `{name}`, or None where it has none."
    return property(lambda self: self._call_envs(envs.optional_attribute, name), doc=doc)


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
        env_fns = checked_factories(env_fns)
        self.worker_class = _worker_class(worker_fn)
        self.env_num, self.wait_num, self.timeout = len(env_fns), wait_num or len(env_fns), timeout
        if not 1 <= self.wait_num <= self.env_num:
            raise _assertion(ValueError)(
                f"`wait_num` must be from 1 to {self.env_num}, got {wait_num}."
            )
        if timeout is not None and not timeout > 0:
            raise _assertion(ValueError)(f"`timeout` must be positive or None, got {timeout}.")
        self.is_async = self.wait_num != self.env_num or timeout is not None
        self._env_fns = env_fns
        adapter: type[envs.Untyped] = envs.Untyped
        if self.worker_class is SubprocEnvWorker:
            workers = _pools.processes(num_workers, options, first_ready=self.is_async)
        elif self.worker_class is RayEnvWorker:
            workers = _pools.actors(num_workers, options, per_core=False, joins_any_cluster=True)
        elif num_workers:
            raise TypeError("Envs in the caller's process take no options for workers.")
        else:
            workers = _pools.local(options)
        if share_memory:
            adapter = envs.Typed
        elif options.get("on_failure") != "restart":
            adapter = envs.LooselyTyped  # A restart needs each last observation in the buffers.

        def plan(members: list[Description]) -> Plan:
            first = members[0]
            are_alike = all(each.observation_space == first.observation_space for each in members)
            observations = Layout(first.observation_space)
            if not share_memory and not (are_alike and observations.is_one_array):
                observations = Layout.opaque()
            actions = one_action_per_env(first.action_space)
            return Plan(observations, actions, None, broadcasts=True, infos_as_list=True)

        dialect = Dialect(adapter=adapter, setter=envs.set_unwrapped)
        self._pool = workers.open(self, env_fns, plan, dialect=dialect, error_class=_assertion)
        self._everyone = list(range(self.env_num))

    def __len__(self) -> int:
        return self.env_num

    @property
    def is_closed(self) -> bool:
        """Whether `close` has been called."""
        return self._pool.closed

    @property
    def waiting_id(self) -> list[int]:
        """The envs whose step has not been returned yet."""
        return self._pool.first_ready.underway

    @property
    def ready_id(self) -> list[int]:
        """The other envs."""
        return sorted(set(self._everyone).difference(self.waiting_id))

    # Subclasses of Tianshou's class call these three.

    def _wrap_id(self, id: _Ids = None) -> Any:
        if id is None:
            return list(self._everyone)
        return [id] if np.isscalar(id) else id

    def _assert_id(self, id: Any) -> None:
        self._pool.require_not_underway(self._env_ids(id))

    def _assert_is_not_closed(self) -> None:
        if self.is_closed:
            raise _assertion(ClosedEnvironmentError)(f"This {type(self).__name__} is closed.")

    def _env_ids(self, ids: _Ids) -> list[int]:
        """Tianshou uses ids as indices into a list, so a negative one counts from the end."""
        if ids is None:
            return self._everyone
        given = _as_list(ids)
        for env_id in given:
            if type(env_id) is not int or not 0 <= env_id < self.env_num:
                return [self._checked_id(each) for each in given]
        return given

    def _checked_id(self, env_id: Any) -> int:
        if type(env_id) is not int:
            advice = " For a mask, pass `numpy.flatnonzero(mask)`." if type(env_id) is bool else ""
            raise TypeError(f"Env ids must be integers, got {env_id!r}.{advice}")
        if not -self.env_num <= env_id < self.env_num:
            raise also(ValueError, IndexError)(
                f"There is no env {env_id}: ids end at {self.env_num - 1}."
            )
        return env_id % self.env_num

    def _chosen(self, ids: _Ids) -> Selection | None:
        """None stands for all the envs, in their order."""
        if ids is None:
            return None
        given = self._env_ids(ids)
        return None if given == self._everyone else self._pool.select(given)

    def _idle_ids(self, ids: _Ids) -> list[int] | None:
        """The same for a call, which an env does not take in the middle of a step."""
        given = self._env_ids(ids)
        if self.is_async:
            self._assert_is_not_closed()
            self._pool.require_not_underway(sorted(set(given)))
        return None if ids is None else given

    def _call_envs(self, function: Any, *arguments: Any, ids: _Ids = None) -> list[Any]:
        return self._pool.calls.call_all(function, *arguments, members=self._idle_ids(ids))

    def get_env_attr(self, key: str, id: _Ids = None) -> list[Any]:
        """An attribute of these envs, or of all, from beneath their wrappers if it is there."""
        return self._call_envs(envs.read_unwrapped, key, ids=id)

    def set_env_attr(self, key: str, value: Any, id: _Ids = None) -> None:
        """Set an attribute of these envs, or of all, beneath their wrappers.

        A name with a dot raises ValueError: to change a nested setting, give the env a property
        that does so.
        """
        self._pool.calls.set_attr(key, value, self._idle_ids(id))

    def reset(self, env_id: _Ids = None, **kwargs: Any) -> tuple[Array, Array]:
        """Reset these envs, or all, passing `kwargs` to each. Returns observations and infos."""
        chosen = self._chosen(env_id)
        keywords = dict.fromkeys(chosen.members if chosen else self._everyone, kwargs)
        result = self._pool.lockstep.reset(keywords, chosen)
        infos = result.infos()
        return self._observations(result, infos, is_reset=True), object_array(infos)

    def step(self, action: Any, id: _Ids = None) -> tuple[Array, Array, Array, Array, Array]:
        """Give `action[i]` to env `id[i]`. Each info's `env_id` says whose result it is.

        In asynchronous simulation, an `action` of None only collects results.
        """
        if hasattr(action, "detach"):
            action = as_numpy(action)
        chosen = None if action is None else self._chosen(id)
        count = len(chosen.rows) if chosen else self.env_num
        if hasattr(action, "__len__") and (got := length_of(action)) != count:
            raise _assertion(ValueError)(f"Expected actions for {count} envs, got {got}.")
        if self.is_async:
            if action is not None and chosen is None:
                chosen = self._pool.everyone
            result = self._pool.first_ready.exchange(action, chosen, self.wait_num, self.timeout)
        elif action is None:
            raise ValueError("`action` may be None only with `wait_num` or `timeout`.")
        else:
            result = self._pool.lockstep.step(action, chosen)
        infos = result.shown_infos()
        for row, info in zip(result.rows, infos):  # noqa: B905 - a keyword makes `zip` slow
            info["env_id"] = row
        rewards = envs.restored_rewards(result.rewards, infos)
        observations = self._observations(result, infos, is_reset=False)
        return observations, rewards, result.terminated, result.truncated, object_array(infos)

    def _observations(self, result: StepResult, infos: list[Info], is_reset: bool) -> Array:
        layout, rows = self._pool.plan.observations, result.observations
        if layout.is_nested:
            rows = layout.samples(layout.columns(rows, len(infos), "observations"), len(infos))
        return envs.restored_observations(rows, infos, is_reset)

    def seed(self, seed: Seeds = None) -> list[Any]:
        """Seed each env, and its action space. A single seed counts upwards."""
        seeds = expand_seeds(seed, self.env_num)
        self._idle_ids(None)
        arguments = {row: (one,) for row, one in enumerate(seeds)}
        results = self._pool.calls.call_each(envs.seed, arguments)
        self._pool.calls.note_seeds(seeds)
        return list(results.values())

    def render(self, **kwargs: Any) -> list[Any]:
        """Each env's frame."""
        if self.waiting_id:
            raise RuntimeError(f"Envs {self.waiting_id} are still stepping, and cannot render now.")
        return self._call_envs(call_method, "render", (), kwargs)

    def close(self) -> None:
        """Close the envs and end the workers."""
        self._pool.close()


class DummyVectorEnv(BaseVectorEnv):
    """Steps its envs in the caller's process."""

    def __init__(
        self,
        env_fns: _EnvFns,
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, DummyEnvWorker, wait_num, timeout, **options)


class SubprocVectorEnv(BaseVectorEnv):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer.

    `options` are the process keywords of `vecenv.AsyncVectorEnv`, such as `on_failure` and
    `worker_environ`.
    """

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
    """`SubprocVectorEnv` with observations in shared memory, which are cast to their space."""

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


def _as_list(ids: Any) -> list[Any]:
    """From one id, or from a list, an array or a tensor of them."""
    if type(ids) is int:
        return [ids]
    if type(ids) is list and {int}.issuperset(map(type, ids)):
        return ids
    if type(ids) is np.ndarray and ids.ndim == 1:
        return ids.tolist()  # type: ignore[no-any-return]
    if isinstance(ids, range):
        return listed(ids, "env ids")
    return np.atleast_1d(as_numpy(ids)).tolist()  # type: ignore[no-any-return]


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
