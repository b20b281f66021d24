"""A drop-in for `baselines.common.vec_env`: single spaces, four-tuples, and untouched infos."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array
from vecenv._engine import AsyncState, Description, Dialect, Plan, checked_factories
from vecenv.compat._agent_rewards import TakesAgentRewards, stacked_rewards
from vecenv.compat._any_api import render_frame
from vecenv.compat._same_step import one_action_per_env, same_step_plan, step_infos
from vecenv.envs import _pools
from vecenv.envs._calls import step_in_halves

__all__ = ["DummyVecEnv", "ShmemVecEnv", "SubprocVecEnv", "VecEnv", "VecEnvWrapper"]

_EnvFns = Sequence[Callable[[], Any]]
_Step = tuple[Any, Array, Array, list[dict[str, Any]]]


class VecEnv(ABC):
    """The interface. `observation_space` and `action_space` are those of one env."""

    closed = False
    viewer: Any = None
    metadata: dict[str, Any] = {"render.modes": ["human", "rgb_array"]}

    def __init__(self, num_envs: int, observation_space: Any, action_space: Any) -> None:
        self.num_envs = num_envs
        self.observation_space = observation_space
        self.action_space = action_space

    @abstractmethod
    def reset(self) -> Any:
        """Reset every env, dropping a pending step, and return the observations."""

    @abstractmethod
    def step_async(self, actions: Any) -> None:
        """Start a step."""

    @abstractmethod
    def step_wait(self) -> _Step:
        """Finish it: observations, rewards, dones and infos. An env that is done has been reset."""

    def step(self, actions: Any) -> _Step:
        """`step_async`, then `step_wait`."""
        self.step_async(actions)
        return self.step_wait()

    def get_images(self) -> list[Any]:
        """One RGB frame per env."""
        raise NotImplementedError

    def render(self, mode: str = "human") -> Any:
        """Every env's frame in one picture. "human" shows it in `viewer`."""
        if mode not in ("human", "rgb_array"):
            raise NotImplementedError(f"Unknown render mode {mode!r}.")
        picture = _tile(self.get_images())
        if mode == "rgb_array":
            return picture
        viewer = self.get_viewer()
        viewer.imshow(picture)
        return viewer.isopen

    def get_viewer(self) -> Any:
        """The window that `render` uses, opened when first needed."""
        if self.viewer is None:
            from vecenv.compat._viewer import Viewer

            self.viewer = Viewer()
        return self.viewer

    def close_extras(self) -> None:  # noqa: B027
        """Release what a subclass holds. Runs once."""

    def close(self) -> None:
        """Release the envs and the viewer. Closing twice is harmless."""
        if not self.closed:
            self.closed = True
            self.close_extras()
            if self.viewer is not None:
                self.viewer.close()

    @property
    def unwrapped(self) -> VecEnv:
        """The VecEnv beneath all wrappers."""
        return self


def _tile(frames: Sequence[Array]) -> Array:
    rows = math.ceil(math.sqrt(len(frames)))
    columns = math.ceil(len(frames) / rows)
    padded = [*frames, *[np.zeros_like(frames[0])] * (rows * columns - len(frames))]
    return np.vstack(
        [np.hstack(padded[at : at + columns]) for at in range(0, len(padded), columns)]
    )


class VecEnvWrapper(VecEnv):
    """Wraps a whole VecEnv, `venv`. Public attributes that it lacks are looked up there."""

    def __init__(
        self, venv: VecEnv, observation_space: Any = None, action_space: Any = None
    ) -> None:
        self.venv = venv
        super().__init__(
            venv.num_envs,
            venv.observation_space if observation_space is None else observation_space,
            venv.action_space if action_space is None else action_space,
        )

    def step_async(self, actions: Any) -> None:
        """Start a step of `venv`."""
        self.venv.step_async(actions)

    def get_images(self) -> list[Any]:
        """The frames of `venv`."""
        return self.venv.get_images()

    def render(self, mode: str = "human") -> Any:
        """Render `venv`."""
        return self.venv.render(mode=mode)

    def close(self) -> None:
        """Close `venv`."""
        self.venv.close()
        self.closed = True

    @property
    def unwrapped(self) -> VecEnv:
        """The VecEnv beneath all wrappers."""
        return self.venv.unwrapped

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "venv":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")
        return getattr(self.venv, name)


class _PoolVecEnv(VecEnv):
    """baselines' API over a pool. Subclasses choose the workers."""

    _reward_shape: tuple[int, ...] = ()
    """That of one env's reward in the last step."""

    def __init__(self, workers: _pools.WorkerConfig, env_fns: _EnvFns, spaces: Any = None) -> None:
        def plan(envs: list[Description]) -> Plan:
            # As in baselines, the other envs' spaces do not count.
            observation_space, action_space = envs[0].observation_space, envs[0].action_space
            VecEnv.__init__(self, len(envs), *(spaces or (observation_space, action_space)))
            return same_step_plan(observation_space, one_action_per_env(action_space))

        dialect = Dialect(adapter=TakesAgentRewards)
        self._pool = workers.open(self, env_fns, plan, dialect=dialect)
        try:
            self.spec = self._pool.calls.call_all(getattr, "spec", None, members=[0])[0]
        except BaseException:
            self._pool.discard()
            raise

    def reset(self) -> Any:
        """Reset every env, dropping a pending step, and return the observations."""
        keywords: dict[int, Any] = {member: {} for member in range(self.num_envs)}
        return self._pool.lockstep.reset(keywords, cancel=True).observations

    step = step_in_halves

    def step_async(self, actions: Any) -> None:
        """Start a step. A vector of one env also takes that env's bare action."""
        is_bare = self.num_envs == 1 and not (np.iterable(actions) and len(actions) == 1)  # type: ignore[arg-type]
        self._pool.lockstep.step_async([actions] if is_bare else actions)

    def step_wait(self) -> _Step:
        """Finish it: observations, rewards, dones and infos. An env that is done has been reset.

        If each env gives a list with a reward for each agent, rewards have shape `(envs, agents)`.
        """
        result = self._pool.lockstep.wait(AsyncState.WAITING_STEP)
        infos, _ = step_infos(result)
        rewards = stacked_rewards(result, infos, self._reward_shape)
        self._reward_shape = rewards.shape[1:]
        return result.observations, rewards, result.terminated | result.truncated, infos

    def get_images(self) -> list[Any]:
        """One RGB frame per env."""
        return self._pool.calls.call_all(render_frame)

    def close_extras(self) -> None:
        """Close the envs and end the workers."""
        self._pool.close()


class DummyVecEnv(_PoolVecEnv):
    """Steps its envs in the caller's process. They are in `envs`."""

    def __init__(self, env_fns: _EnvFns, **options: Any) -> None:
        super().__init__(_pools.local(options), env_fns)

    envs = _pools.LIVE_ENVS

    def step_wait(self) -> _Step:
        """Finish a step. As in baselines' class, a reward in a list of one is that one number."""
        observations, rewards, dones, infos = super().step_wait()
        if rewards.size == self.num_envs:
            rewards = rewards.reshape(-1)
        return observations, rewards, dones, infos

    def render(self, mode: str = "human") -> Any:
        """As `VecEnv.render`, but a single env renders itself."""
        return render_frame(self.envs[0], mode) if self.num_envs == 1 else super().render(mode)


class SubprocVecEnv(_PoolVecEnv):
    """Steps its envs in worker processes, `in_series` to each, and talks to them by pipes.

    `options` are the process keywords of `vecenv.AsyncVectorEnv`, such as `on_failure` and
    `worker_environ`.
    """

    def __init__(
        self,
        env_fns: _EnvFns,
        spaces: Any = None,
        context: str = "spawn",
        in_series: int = 1,
        *,
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        env_fns = checked_factories(env_fns)
        if in_series != 1:
            if num_workers is not None:
                raise ValueError("Pass `in_series` or `num_workers`, not both.")
            if in_series < 1 or len(env_fns) % in_series:
                raise ValueError(f"in_series={in_series} does not divide {len(env_fns)} envs.")
            num_workers = len(env_fns) // in_series
        options = {"shared_memory": False, "context": context, **options}
        super().__init__(_pools.processes(num_workers, options), env_fns, spaces)


class ShmemVecEnv(_PoolVecEnv):
    """Steps its envs in worker processes, and talks to them through shared memory.

    `options` are those of `SubprocVecEnv`.
    """

    def __init__(
        self,
        env_fns: _EnvFns,
        spaces: Any = None,
        context: str = "spawn",
        *,
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        options["context"] = context
        super().__init__(_pools.processes(num_workers, options), env_fns, spaces)
