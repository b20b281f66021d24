"""A drop-in for Stable-Baselines3's `DummyVecEnv` and `SubprocVecEnv`."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import numpy as np

from vecenv._engine.pool import Pool
from vecenv.compat._same_step import finish_reset, finish_step, one_action_per_env, open_same_step
from vecenv.compat._sb3_base import VecEnv, VecEnvIndices, VecEnvStepReturn
from vecenv.envs._attributes import call_method, has_attribute, is_wrapped, read_attribute
from vecenv.envs._pools import envs_of, local_pool, process_pool, processes_of

__all__ = ["DummyVecEnv", "SubprocVecEnv"]

_EnvFns = Sequence[Callable[[], Any]]


class _PoolVecEnv(VecEnv):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        first = open_same_step(pool, one_action_per_env)
        with pool.closing_on_error():
            super().__init__(pool.num_members, first.observation_space, first.action_space)
        if not pool.backend.isolates:
            self.metadata = first.metadata

    def reset(self) -> Any:
        keywords = {
            index: {"seed": seed, **({"options": options} if options else {})}
            for index, (seed, options) in enumerate(zip(self._seeds, self._options, strict=True))
        }
        self._pool.reset_async(keywords, cancel=True)
        observations, self.reset_infos = finish_reset(self._pool)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        self._pool.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        step = finish_step(self._pool)
        for info in step.infos:
            info["TimeLimit.truncated"] = False
        for row, ending in step.endings.items():
            step.infos[row]["TimeLimit.truncated"] = not step.terminated[row]
            step.infos[row]["terminal_observation"], self.reset_infos[row] = ending
        dones = step.terminated | step.truncated
        return step.observations, step.rewards.astype(np.float32), dones, step.infos

    def _members(self, indices: VecEnvIndices) -> list[int]:
        chosen = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        return [range(self.num_envs)[index] for index in chosen]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self._pool.call(read_attribute, attr_name, members=self._members(indices))

    def has_attr(self, attr_name: str) -> bool:
        return all(self._pool.call(has_attribute, attr_name))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._pool.call(
            setattr, attr_name, value, members=self._members(indices), setting=attr_name
        )

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        members = self._members(indices)
        return self._pool.call(
            call_method, method_name, method_args, method_kwargs, members=members
        )

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        return self._pool.call(is_wrapped, wrapper_class, members=self._members(indices))

    def get_images(self) -> Sequence[Any]:
        if self.render_mode != "rgb_array":
            message = f"There are no images: the render mode is {self.render_mode}, not rgb_array."
            warnings.warn(message, stacklevel=2)
            return [None] * self.num_envs
        return self.env_method("render")

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def close(self) -> None:
        self._pool.close()


class DummyVecEnv(_PoolVecEnv):
    """Steps its envs in the caller's process. They are in `envs`."""

    def __init__(self, env_fns: _EnvFns) -> None:
        super().__init__(local_pool(type(self).__name__, env_fns))
        self.envs = envs_of(self._pool)

    def reset(self) -> Any:
        # SB3 scripts often evaluate on a DummyVecEnv that they have closed, and SB3 lets them.
        self._pool.machine.closed_because = None
        return super().reset()


class SubprocVecEnv(_PoolVecEnv):
    """Steps its envs in worker processes: one each, unless `num_workers` packs them into fewer."""

    def __init__(
        self,
        env_fns: _EnvFns,
        start_method: str | None = None,
        *,
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        has_forkserver = "forkserver" in multiprocessing.get_all_start_methods()
        if start_method and options.get("context"):
            raise ValueError("`start_method` and `context` mean the same. Pass only one.")
        default = "forkserver" if has_forkserver else "spawn"
        options["context"] = start_method or options.get("context") or default
        super().__init__(process_pool(type(self).__name__, env_fns, num_workers, options))

    @property
    def processes(self) -> list[BaseProcess]:
        return processes_of(self._pool)
