"""A drop-in for `stable_baselines3.common.vec_env`. All but two classes are SB3's own."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import listed
from vecenv._engine import AsyncState, Description, Plan, StepResult
from vecenv.compat._same_step import also, one_action_per_env, same_step_plan, step_infos
from vecenv.compat._sb3_base import VecEnv, VecEnvIndices, VecEnvStepReturn, vec_env
from vecenv.envs import _pools
from vecenv.envs._attributes import call_method, has_attribute, is_wrapped, read_attribute
from vecenv.envs._calls import methods_of, replaces_any, step_in_halves
from vecenv.errors import ClosedEnvironmentError

__all__ = list(vec_env.__all__)

_EnvFns = Sequence[Callable[[], Any]]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(vec_env, name)


class _PoolVecEnv(VecEnv):  # type: ignore[misc]
    """SB3's API over a pool. Subclasses choose the workers."""

    closed = False
    _state_name = "a VecEnv"
    _saved = ("_pool", "action_space", "reset_infos", "_seeds", "_options")
    num_envs: int
    observation_space: Any
    metadata: dict[str, Any]
    render_mode: str | None
    actions: Any
    waiting: bool

    def _open(self, workers: _pools.WorkerConfig, env_fns: _EnvFns) -> Description:
        described = []

        def plan(envs: list[Description]) -> Plan:
            first = envs[0]  # As in SB3, the others' spaces do not count.
            described.append(first)
            return same_step_plan(first.observation_space, one_action_per_env(first.action_space))

        self._pool = workers.open(self, env_fns, plan, error_class=_sb3_error)
        (first,) = described
        try:
            super().__init__(self._pool.num_members, first.observation_space, first.action_space)
        except BaseException:
            self._pool.discard()
            raise
        return first

    def reset(self) -> Any:
        """Reset every env with the seeds and options that were set, dropping a pending step."""
        keywords = {index: {"seed": seed} for index, seed in enumerate(self._seeds)}
        for index, options in enumerate(self._options):
            if options:
                keywords[index]["options"] = options
        result = self._pool.lockstep.reset(keywords, cancel=True)
        self.reset_infos = result.infos()
        self._reset_seeds()
        self._reset_options()
        return result.observations

    def _four(self, result: StepResult) -> VecEnvStepReturn:
        infos, endings = step_infos(result)
        for info in infos:
            info["TimeLimit.truncated"] = False
        for row, ending in endings.items():
            infos[row]["TimeLimit.truncated"] = not result.terminated[row]
            infos[row]["terminal_observation"], self.reset_infos[row] = ending
        dones = result.terminated | result.truncated
        return result.observations, result.rewards.astype(np.float32), dones, infos

    def _members(self, indices: VecEnvIndices) -> Sequence[int]:
        """The envs that `indices` names, which may count from the end, as a list's indices do."""
        everyone = range(self.num_envs)
        if indices is None:
            return everyone
        if isinstance(indices, (int, np.integer)):
            return [everyone[indices]]
        given = indices if type(indices) is list else listed(indices, "indices")
        return [everyone[index] for index in given]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """This attribute of these envs, or of all, found beneath their wrappers if need be."""
        return self._pool.calls.call_all(read_attribute, attr_name, members=self._members(indices))

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has this attribute."""
        return all(self._pool.calls.call_all(has_attribute, attr_name, members=self._members(None)))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of these envs, or of all, on the outermost wrapper.

        A name with a dot raises ValueError: to change a nested setting, give the env a property
        that does so.
        """
        members = None if indices is None else self._members(indices)
        self._pool.calls.set_attr(attr_name, value, members)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        """The results of this method of these envs, or of all."""
        members = None if indices is None else self._members(indices)
        call_all, call = self._pool.calls.call_all, (method_name, method_args, method_kwargs)
        if members and len(set(members)) < len(members):  # SB3 calls such an env several times.
            return [call_all(call_method, *call, members=[member])[0] for member in members]
        return call_all(call_method, *call, members=members)

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        """Whether each of these envs, or of all, has such a wrapper."""
        return self._pool.calls.call_all(is_wrapped, wrapper_class, members=self._members(indices))

    def get_images(self) -> Sequence[Any]:
        """Each env's frame, if the render mode is "rgb_array"."""
        if self.render_mode != "rgb_array":
            message = f"There are no images: the render mode is {self.render_mode}, not rgb_array."
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render", indices=range(self.num_envs))


def _sb3_error(error_class: type[Exception]) -> type[Exception]:
    """SB3's workers answer a call after `close` with the OSError of a closed pipe."""
    return also(error_class, OSError) if error_class is ClosedEnvironmentError else error_class


class DummyVecEnv(_PoolVecEnv):
    """Steps its envs in the caller's process. As with SB3's, it can be used after `close`."""

    def __init__(self, env_fns: _EnvFns, **options: Any) -> None:
        self.metadata = self._open(_pools.local(options), env_fns).metadata

    envs = _pools.LIVE_ENVS

    def reset(self) -> Any:
        """Reset every env with the seeds and options that were set."""
        self.closed = False
        return super().reset()

    def step_async(self, actions: Any) -> None:
        """Keep the actions for `step_wait`."""
        self.actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        """Step every env, and reset those that end. Returns observations, rewards, dones, infos."""
        self.closed = False
        return self._four(self._pool.lockstep.step(self.actions))

    def close(self) -> None:
        """Close every env."""
        if not self.closed:
            self.closed = True
            self.env_method("close")


class SubprocVecEnv(_PoolVecEnv):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer.

    `options` are the process keywords of `vecenv.AsyncVectorEnv`, such as `on_failure`,
    `worker_environ`, `spares` and `recycle_after`.
    """

    def __init__(
        self,
        env_fns: _EnvFns,
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        if start_method and options.get("context"):
            raise ValueError("`start_method` and `context` mean the same. Pass only one.")
        options["context"] = start_method or options.get("context")
        # SB3's default start method gives way to `worker_environ`, which needs "spawn".
        if not options["context"] and options.get("worker_environ") is None:
            has_forkserver = "forkserver" in multiprocessing.get_all_start_methods()
            options["context"] = "forkserver" if has_forkserver else "spawn"
        self.waiting = False
        self._open(_pools.processes(num_workers, options), env_fns)

    processes = _pools.PROCESSES

    def step(self, actions: Any) -> VecEnvStepReturn:
        """Step every env, and reset those that end. Returns observations, rewards, dones, infos."""
        if replaces_any(self, _STEP_HALVES):
            return step_in_halves(self, actions)
        result = self._pool.lockstep.step(actions)
        self.waiting = False
        return self._four(result)

    def step_async(self, actions: Any) -> None:
        """Start a step."""
        self._pool.lockstep.step_async(actions)
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        """Finish it. Returns observations, rewards, dones and infos; an env that ends is reset."""
        result = self._pool.lockstep.wait(AsyncState.WAITING_STEP)
        self.waiting = False
        return self._four(result)

    def close(self) -> None:
        """Close the envs and end the workers."""
        self.closed = True
        self._pool.close()


_STEP_HALVES = methods_of(SubprocVecEnv, "step_async", "step_wait")

# VecVideoRecorder, for one, asks the envs for their metadata only beneath these classes.
vec_env.DummyVecEnv.register(DummyVecEnv)
vec_env.SubprocVecEnv.register(SubprocVecEnv)
