"""What the two gym fronts have in common: everything but the form of their results."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium

from vecenv._data.layout import Layout
from vecenv._engine import AsyncState, Description, Dialect, Plan
from vecenv.compat._any_api import AnyApi, as_gymnasium_space, seed_env
from vecenv.compat._same_step import also, same_step_plan
from vecenv.envs import _pools
from vecenv.envs._arguments import Seeds, expand_seeds
from vecenv.envs._attributes import write_attribute
from vecenv.envs._calls import CallsInHalves, show_base, step_in_halves
from vecenv.envs._spaces import require_equal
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


class GymVectorEnv(CallsInHalves, _pools.Closing, _Base):  # type: ignore[misc]
    """gym's vector API over a pool."""

    is_vector_env = True
    spec = None
    viewer = None
    _reset_was_plain = False
    """Whether the last `reset_async` was given neither a seed nor options."""
    reward_range = (-float("inf"), float("inf"))
    _checks_action_spaces = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if gym:
            show_base(cls, _Base)

    def _open(
        self,
        workers: _pools.WorkerConfig,
        env_fns: EnvFns,
        observation_space: Any,
        action_space: Any,
    ) -> None:
        def plan(envs: list[Description]) -> Plan:
            first, self.num_envs = envs[0], len(envs)
            require_equal("observation space", [env.observation_space for env in envs])
            if self._checks_action_spaces:
                require_equal("action space", [env.action_space for env in envs])
            self.metadata, self.render_mode = first.metadata, first.render_mode
            self.single_observation_space = _given(observation_space, first.observation_space)
            self.single_action_space = _given(action_space, first.action_space)
            self.observation_space = self._batched(self.single_observation_space)
            self.action_space = self._batched(self.single_action_space)
            actions = Layout(as_gymnasium_space(first.action_space))
            return same_step_plan(first.observation_space, actions)

        self.env_fns = env_fns
        dialect = Dialect(adapter=AnyApi, setter=write_attribute)
        self._pool = workers.open(self, env_fns, plan, dialect=dialect, error_class=_gym_error)
        self._deferred_seeds: list[int | None] = [None] * self.num_envs

    def _batched(self, space: Any) -> Any:
        is_ours = isinstance(space, gymnasium.Space)
        return (batch_space if is_ours else gym.vector.utils.batch_space)(space, self.num_envs)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._pool.closed

    @property
    def unwrapped(self) -> GymVectorEnv:
        """This vector env."""
        return self

    def seed(self, seed: Seeds = None) -> None:
        """Seed the envs. One with no `seed` method gets its seed at the next `reset`."""
        seeds = expand_seeds(seed, self.num_envs)
        arguments = {index: (one,) for index, one in enumerate(seeds)}
        seeded = self._pool.calls.call_each(seed_env, arguments)
        self._pool.calls.note_seeds(seeds)
        self._deferred_seeds = [
            None if done else one for one, done in zip(seeds, seeded.values(), strict=True)
        ]

    def _start_reset(self, seed: Seeds, cancel: bool = False, **keywords: Any) -> None:
        seeds = self._deferred_seeds if seed is None else expand_seeds(seed, self.num_envs)
        per_env = {index: {"seed": one, **keywords} for index, one in enumerate(seeds)}
        self._pool.lockstep.reset_async(per_env, cancel=cancel, copy=self.copy)
        self._deferred_seeds = [None] * self.num_envs
        self._reset_was_plain = seed is None and keywords["options"] is None

    def _finish_reset(self, timeout: float | None, seed: Seeds, options: Any) -> tuple[Any, Any]:
        """gym's sync class takes its seed and options only now, in `reset_wait`."""
        comes_late = self._reset_was_plain and (seed is not None or options is not None)
        if comes_late and self._state is AsyncState.WAITING_RESET:
            self._start_reset(seed, cancel=True, options=options)
        result = self._pool.lockstep.wait(AsyncState.WAITING_RESET, timeout, self.copy)
        return result.observations, result.infos()

    def step_async(self, actions: Any) -> None:
        """Start a step."""
        self._pool.lockstep.step_async(actions, self.copy)

    step = step_in_halves

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Close the envs and end the workers, which get `timeout` seconds."""
        if not self.closed:
            self.close_extras(timeout=timeout, terminate=terminate)
            self._pool.close(timeout, terminate)  # In case a subclass has not passed it on.

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """What `close` runs, once."""
        self._pool.close(timeout, terminate)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_envs})"

    def __del__(self) -> None:
        """The pool has a finalizer. gym would call `close` here, and wait its full time."""


def _given(given: Any, actual: Any) -> Any:
    if given is not None and given != actual:
        raise RuntimeError(f"The envs have the space {actual}, not the one given, {given}.")
    return actual if given is None else given


class GymSync(GymVectorEnv):
    """The constructor of gym's sync class."""

    def __init__(
        self,
        env_fns: EnvFns,
        observation_space: Any = None,
        action_space: Any = None,
        copy: bool = True,
        **options: Any,
    ) -> None:
        self.copy = copy
        self._open(_pools.local(options), env_fns, observation_space, action_space)

    envs = _pools.LIVE_ENVS


class GymAsync(GymVectorEnv):
    """The constructor of gym's async class."""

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
        self.copy, self.shared_memory = copy, shared_memory
        options.update(shared_memory=shared_memory, context=context, daemon=daemon)
        self._open(_pools.processes(num_workers, options), env_fns, observation_space, action_space)

    processes = _pools.PROCESSES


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
