"""Gymnasium's vector API over a pool."""

from __future__ import annotations

import functools
from typing import Any, Generic

import numpy as np
from gymnasium import Space
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, snapshot
from vecenv._engine import AsyncState, Description, Dialect, Plan, StepResult
from vecenv.envs import _spaces
from vecenv.envs._absences import Absences
from vecenv.envs._arguments import Options, Seeds, checked_autoreset_mode
from vecenv.envs._attributes import write_attribute
from vecenv.envs._calls import CallsInHalves, EachEnv, methods_of, replaces_any, show_base
from vecenv.envs._pools import Closing, WorkerConfig
from vecenv.envs._select import Selected
from vecenv.utils import batch_space

_Step = tuple[ObsType, Array, Array, Array, Info]

SINGLE_ENVS = Dialect(setter=write_attribute)


class PoolVectorEnv(
    CallsInHalves, EachEnv, Closing, VectorEnv[ObsType, ActType, Array], Generic[ObsType, ActType]
):
    """What every Gymnasium-style front has in common. Subclasses choose the workers."""

    num_envs: int
    single_observation_space: Space[Any]
    observation_space: Space[Any]
    reward_space: Space[Any] | None
    metadata: dict[str, Any]
    render_mode: str | None
    env_fns: Any
    observation_mode: _spaces.ObservationMode
    autoreset_mode: AutoresetMode
    closed: bool
    copy: bool = True

    _state_name = "a vector env"
    _saved = ("_pool", "_absences", "action_space", "single_action_space")
    _info_keys: Any
    _lost_rows: Any
    """States of older releases hold these two attributes, which a load must leave out."""
    # A saved attribute needs a class default: `load_state` deletes those that an older state lacks.
    _absences: Absences | None = None
    _replaces_step_halves = False
    """Whether a subclass has its own `step_async` or `step_wait`, which `step` must then run."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        show_base(cls, VectorEnv)
        cls._replaces_step_halves = (
            cls.step_async is not PoolVectorEnv.step_async
            or cls.step_wait is not PoolVectorEnv.step_wait
        )

    def _open_single_envs(
        self,
        workers: WorkerConfig,
        env_fns: Any,
        copy: bool,
        observation_mode: _spaces.ObservationMode,
        autoreset_mode: str | AutoresetMode,
    ) -> None:
        _spaces.check_observation_mode(observation_mode)
        self.env_fns, self.copy, self.observation_mode = env_fns, copy, observation_mode
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)

        def plan(envs: list[Description]) -> Plan:
            _spaces.require_gymnasiums(envs)
            spaces = [env.observation_space for env in envs]
            batched, single = _spaces.observation_spaces(observation_mode, spaces)
            action_space = _spaces.require_equal("action space", [env.action_space for env in envs])
            return self._plan(envs, single, action_space, batched)

        self._pool = workers.open(self, env_fns, plan, dialect=SINGLE_ENVS)

    def _plan(
        self,
        members: list[Description],
        observation_space: Space[Any],
        action_space: Space[Any],
        batched: Space[Any] | None = None,
    ) -> Plan:
        """Set the attributes that Gymnasium's class has, from the single spaces."""
        first = members[0]
        self.num_envs = sum(member.num_rows for member in members)
        self.single_observation_space, self.single_action_space = observation_space, action_space
        self.observation_space = (
            batch_space(observation_space, self.num_envs) if batched is None else batched
        )
        self.action_space = batch_space(action_space, self.num_envs)
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        if reward_shape := _spaces.reward_shape(members):
            self.reward_space = first.reward_space
        self._absences = None
        layouts = Layout(observation_space), Layout(action_space)
        return Plan(*layouts, self.autoreset_mode, reward_shape=reward_shape)

    # Episodes

    def reset(self, *, seed: Seeds = None, options: Options = None) -> tuple[ObsType, Info]:
        """Reset every env, or those in `options["reset_mask"]`. Returns observations and infos.

        Env `i` gets `seed + i`. `seed` and `options` may also be lists, with an entry for each env.
        """
        if replaces_any(self, _RESET_HALVES):
            start = functools.partial(self.reset_async, seed=seed, options=options)
            return self._pool.in_halves(start, self.reset_wait)
        keywords, how = self._addressing.reset(seed, options)
        return self._pair(self._pool.lockstep.reset(keywords, copy=self.copy, **how))

    def reset_async(self, seed: Seeds = None, options: Options = None) -> None:
        """Start a reset. It abandons a call that has timed out."""
        keywords, how = self._addressing.reset(seed, options)
        self._pool.lockstep.reset_async(keywords, copy=self.copy, **how)

    def reset_wait(self, timeout: float | None = None) -> tuple[ObsType, Info]:
        """Finish a reset. After `multiprocessing.TimeoutError` it can be waited for again."""
        return self._pair(self._pool.lockstep.wait(AsyncState.WAITING_RESET, timeout, self.copy))

    def _pair(self, result: StepResult) -> tuple[ObsType, Info]:
        infos = self._reset_infos(result)
        if self._absences:
            self._absences.note_reset(infos)
        return result.observations, infos

    def _reset_infos(self, result: StepResult) -> Info:
        return result.joined_infos()

    def step(self, actions: ActType) -> _Step[ObsType]:
        """Give each env its action. Returns observations, rewards, terminated, truncated, infos.

        The results are yours, and never change later. With `copy=False`, the observations are a
        buffer that the next call overwrites.

        If the envs have a `reward_space` and return vectors, rewards are float32 of shape
        `(num_envs, k)` from the first step that gives one. Before that they are plain zeros.
        """
        if self._replaces_step_halves:
            return self._pool.in_halves(lambda: self.step_async(actions), self.step_wait)
        return self._five(self._pool.lockstep.step(actions, None, self.copy))

    def step_async(self, actions: ActType) -> None:
        """Start a step. The actions are copied, so the caller may reuse them at once."""
        self._pool.lockstep.step_async(actions, self.copy)

    def step_wait(self, timeout: float | None = None) -> _Step[ObsType]:
        """Finish a step. After `multiprocessing.TimeoutError` it can be waited for again."""
        return self._five(self._pool.lockstep.wait(AsyncState.WAITING_STEP, timeout, self.copy))

    def _five(self, result: StepResult) -> _Step[ObsType]:
        infos = result.joined_infos()
        if self._absences:
            self._absences.note_step(result.terminated, result.truncated, infos)
        return result.observations, result.rewards, result.terminated, result.truncated, infos

    def select(self, env_ids: Any) -> Selected:
        """A view of these envs, in this order, which leaves the others alone.

        It has `step`, `reset`, `call`, `call_each`, `get_attr`, `set_attr` and `set_autoreset`,
        with one row for each id, and `save_state` and `load_state` take it. Its `reset` gives row
        `k` the seed `seed + k`. A repeated or unknown id raises ValueError, and so does choosing
        only some rows of a game or an inner vector env.

        The view is beneath any vector wrapper: a wrapper neither transforms nor counts what goes
        through it. Under a wrapper, write `envs.unwrapped.select(ids)`.
        """
        return Selected(self._pool, env_ids)

    # Attributes

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        frames = self._read("render")
        if self._pool.backend.isolates or not self.copy:
            return frames
        return tuple(map(snapshot, frames))  # An env may draw its next frame in the same array.

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
        return self.get_attr("np_random_seed")

    # The end

    def close(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        """Close the envs and end the workers. Closing twice is harmless.

        By default each env's `close` gets 20 s, and one that overruns that is named in a
        `multiprocessing.TimeoutError`. `timeout` is one quiet limit for all instead,
        and `terminate` closes no env. Workers are then terminated, and a second later killed.
        """
        if not self.closed:
            try:
                self.close_extras(timeout=timeout, terminate=terminate, **kwargs)
            finally:
                self.closed = self._pool.closed

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """What `close` runs, once. A subclass that extends it must pass it on."""
        self._pool.close(timeout, terminate)

    def __del__(self) -> None:
        """The pool has a finalizer. Gymnasium 1.1 would call `close` here, and wait in full."""


_RESET_HALVES = methods_of(PoolVectorEnv, "reset_async", "reset_wait")


def overridden_methods(envs: PoolVectorEnv[Any, Any], *kinds: str) -> list[str]:
    """Of "step" or "reset" and their halves, those that a subclass or an attribute has replaced."""
    names = [kind + half for kind in kinds for half in ("", "_async", "_wait")]
    return [name for name in names if replaces_any(envs, methods_of(PoolVectorEnv, name))]
