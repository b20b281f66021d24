"""What the two gym fronts have in common: everything but the form of their results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import gymnasium

from vecenv._engine.layout import Layout
from vecenv._engine.pool import Pool
from vecenv._engine.state import AsyncState
from vecenv.compat._any_api import AnyApi, seed_env
from vecenv.compat._same_step import also, finish_reset, open_same_step
from vecenv.envs._arguments import Seeds, expand_seeds
from vecenv.envs._calls import PoolCalls
from vecenv.envs._pools import envs_of, local_pool, process_pool, processes_of
from vecenv.utils import batch_space

try:
    import gym.vector
except ModuleNotFoundError:
    gym = None

EnvFns = Sequence[Callable[[], Any]]
# gym's vector wrappers check for its base class.
_Base: Any = gym.vector.VectorEnv if gym else object


def _gym_error(error_class: Any) -> type[Exception]:
    return also(error_class, getattr(gym.error, error_class.__name__)) if gym else error_class


class GymVectorEnv(PoolCalls, _Base):  # type: ignore[misc]
    is_vector_env = True
    spec = None
    viewer = None
    _reset_was_plain = False
    reward_range = (-float("inf"), float("inf"))

    def _open(self, pool: Pool, observation_space: Any, action_space: Any, copy: bool) -> None:
        self._pool, self.copy = pool, copy
        pool.machine.error_class = _gym_error
        first = open_same_step(pool, Layout)
        self.num_envs = pool.num_members
        self.metadata, self.render_mode = first.metadata, first.render_mode
        with pool.closing_on_error():
            self.single_observation_space = _given(observation_space, first.observation_space)
            self.single_action_space = _given(action_space, first.action_space)
            self.observation_space = self._batched(self.single_observation_space)
            self.action_space = self._batched(self.single_action_space)
        self._deferred_seeds: list[int | None] = [None] * self.num_envs

    def _batched(self, space: Any) -> Any:
        is_ours = isinstance(space, gymnasium.Space)
        return (batch_space if is_ours else gym.vector.utils.batch_space)(space, self.num_envs)

    @property
    def closed(self) -> bool:
        return self._pool.closed

    @property
    def unwrapped(self) -> GymVectorEnv:
        return self

    def seed(self, seed: Seeds = None) -> None:
        """Seed the envs. One with no `seed` method gets its seed at the next `reset`."""
        seeds = expand_seeds(seed, self.num_envs)
        seeded = self._pool.call_each(seed_env, {index: (one,) for index, one in enumerate(seeds)})
        self._pool.recovery.seeds.update(enumerate(seeds))
        self._deferred_seeds = [
            None if done else one for one, done in zip(seeds, seeded, strict=True)
        ]

    def _start_reset(self, seed: Seeds, cancel: bool = False, **keywords: Any) -> None:
        seeds = self._deferred_seeds if seed is None else expand_seeds(seed, self.num_envs)
        per_env = {index: {"seed": one, **keywords} for index, one in enumerate(seeds)}
        self._pool.reset_async(per_env, cancel)
        self._deferred_seeds = [None] * self.num_envs
        self._reset_was_plain = seed is None and keywords["options"] is None

    def _finish_reset(self, timeout: float | None, seed: Seeds, options: Any) -> tuple[Any, Any]:
        """gym's sync class takes its seed and options only now, in `reset_wait`."""
        comes_late = self._reset_was_plain and (seed is not None or options is not None)
        if comes_late and self._state is AsyncState.WAITING_RESET:
            self._start_reset(seed, cancel=True, options=options)
        return finish_reset(self._pool, timeout, self.copy)

    def step_async(self, actions: Any) -> None:
        self._pool.step_async(actions)

    def step(self, actions: Any) -> Any:
        with self._pool.machine.one_call():
            self.step_async(actions)
            return self.step_wait()

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        if not self.closed:
            self.close_extras(timeout=timeout, terminate=terminate)
            self._pool.close(timeout, terminate)  # In case a subclass has not passed it on.

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        self._pool.close(timeout, terminate)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_envs})"

    def __del__(self) -> None:
        """The pool has a finalizer. gym would call `close` here, and wait its full time."""


def _given(given: Any, actual: Any) -> Any:
    if given is not None and given != actual:
        raise RuntimeError(f"The envs have the space {actual}, not the one given, {given}.")
    return actual if given is None else given


class GymSync(GymVectorEnv):
    def __init__(
        self,
        env_fns: EnvFns,
        observation_space: Any = None,
        action_space: Any = None,
        copy: bool = True,
    ) -> None:
        self.env_fns = env_fns
        pool = local_pool(type(self).__name__, env_fns, adapter=AnyApi)
        self._open(pool, observation_space, action_space, copy)
        self.envs = envs_of(pool)


class GymAsync(GymVectorEnv):
    def __init__(
        self,
        env_fns: EnvFns,
        observation_space: Any = None,
        action_space: Any = None,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: Any = None,
        *,
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        if worker is not None:
            raise ValueError(
                "A custom `worker` speaks gym's private protocol: use gym's own class."
            )
        self.env_fns, self.shared_memory = env_fns, shared_memory
        options.update(shared_memory=shared_memory, context=context, daemon=daemon)
        pool = process_pool(type(self).__name__, env_fns, num_workers, options, adapter=AnyApi)
        self._open(pool, observation_space, action_space, copy)

    @property
    def processes(self) -> list[BaseProcess]:
        return processes_of(self._pool)


def env_factory(env_id: str, wrappers: Any, keywords: dict[str, Any]) -> Callable[[], Any]:
    """Builds the env with gym if that is installed and knows the id, or else with Gymnasium."""
    wrappers = [wrappers] if callable(wrappers) else wrappers or []
    if not isinstance(wrappers, Iterable) or not all(map(callable, wrappers)):
        raise TypeError(f"`wrappers` must be a callable or a list of them, got {wrappers!r}.")

    def build() -> Any:
        env = _make(env_id, keywords)
        for wrapper in wrappers:
            env = wrapper(env)
        return env

    return build


def _make(env_id: str, keywords: dict[str, Any]) -> Any:
    if gym:
        try:
            has_checker = "disable_env_checker" in inspect.signature(gym.make).parameters
            known = {k: v for k, v in keywords.items() if has_checker or k != "disable_env_checker"}
            return gym.make(env_id, **known)
        except gym.error.UnregisteredEnv:
            pass
    return gymnasium.make(env_id, **keywords)
