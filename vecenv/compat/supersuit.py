"""A drop-in for SuperSuit's vector envs.

Spaces are those of one agent, infos are a list of dicts, and a game resets in the step that ends
it, leaving each agent's `terminal_observation` in its info.
"""

from __future__ import annotations

import functools
import itertools
import pickle
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._data import infos as info_columns
from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.rows import autoreset_mode_of
from vecenv._data.values import Array, itself
from vecenv._engine import AsyncState, Description, Dialect, Plan, StepResult, checked_factories
from vecenv.compat._any_api import as_gymnasium_space
from vecenv.compat._same_step import same_step_plan
from vecenv.envs import _markov, _pools
from vecenv.envs._absences import Absences
from vecenv.envs._attributes import is_wrapped, write_rows
from vecenv.envs._calls import CallsInHalves, step_in_halves
from vecenv.envs._rows import JoinedEnv
from vecenv.envs._spaces import common_spaces
from vecenv.envs._sync import SyncVectorEnv

__all__ = [
    "ConcatVecEnv",
    "MarkovVectorEnv",
    "ProcConcatVec",
    "concat_vec_envs_v1",
    "pettingzoo_env_to_vec_env_v1",
]

_Step = tuple[Any, Array, Array, Array, list[Info]]
_Factories = Sequence[Callable[[], Any]]
_SEEDS_USED = "vecenv.seeds_used"


class _SuperSuitEnv(CallsInHalves, VectorEnv[Any, Any, Any]):
    """SuperSuit's API over a pool."""

    _state_name = "a SuperSuit vector env"
    _saved = ("_pool", "_absences", "_needs_seed", "action_space", "observation_space")
    num_envs: int
    metadata: dict[str, Any]
    render_mode: str | None
    closed: bool
    par_env: Any
    black_death: bool
    _seed_offsets: list[int]
    _flag_dtype: type[np.generic] = np.uint8
    _seeds_used = 1
    _absences: Absences | None = None

    def _reset(self, seeds: Sequence[int | None], options: Any) -> tuple[Any, list[Info]]:
        keywords = {member: {"seed": seed, "options": options} for member, seed in enumerate(seeds)}
        result = self._pool.lockstep.reset(keywords, cancel=True)
        infos = result.infos()
        if self._absences:
            self._absences.note_reset(infos)
        return result.observations, infos

    step = step_in_halves

    def step_async(self, actions: Any) -> None:
        """Start a step."""
        self._pool.lockstep.step_async(actions)

    def step_wait(self) -> _Step:
        """Finish it: observations, rewards, two flags and infos. A game that ends is reset."""
        result: StepResult = self._pool.lockstep.wait(AsyncState.WAITING_STEP)
        infos = [_flattened(info) for info in result.shown_infos()]
        if self._absences:
            self._absences.note_step(result.terminated, result.truncated, infos)
        return (
            result.observations,
            result.rewards.astype(np.float32),
            result.terminated.astype(self._flag_dtype),
            result.truncated.astype(self._flag_dtype),
            infos,
        )

    def render(self) -> Any:
        """The frame of the first game or inner env."""
        return self._pool.calls.call_all(_render, members=[0])[0]

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        """For each row, whether it is a Gymnasium env with such a wrapper. No game is."""
        return list(itertools.chain(*self._pool.calls.call_all(_wrapped_rows, wrapper_class)))

    def close_extras(self, **kwargs: Any) -> None:
        """What `close` runs, once."""
        self._pool.close(**kwargs)

    def __del__(self) -> None:
        """Pools have finalizers. Gymnasium 1.1 would call `close` here."""


def _render(env: Any) -> Any:
    return env.render()


def _wrapped_rows(env: Any, wrapper_class: Any) -> list[bool]:
    if hasattr(env, "possible_agents"):
        return [False] * len(env.possible_agents)
    if isinstance(env, Env):
        return [is_wrapped(env, wrapper_class)]
    if hasattr(env, "env_is_wrapped"):
        return list(env.env_is_wrapped(wrapper_class))
    inner = getattr(env.unwrapped, "envs", [None] * env.num_envs)
    return [is_wrapped(one, wrapper_class) for one in inner]


def _flattened(info: Info) -> Info:
    """A same-step info of Gymnasium's, as SuperSuit has it."""
    if "final_obs" not in info:
        return info
    rest = {key: value for key, value in info.items() if key not in ("final_obs", "final_info")}
    return {**info.get("final_info", {}), "terminal_observation": info["final_obs"], **rest}


class MarkovVectorEnv(_SuperSuitEnv):
    """A PettingZoo parallel env, with one row per possible agent."""

    def __init__(self, par_env: Any, black_death: bool = False) -> None:
        self.par_env, self.black_death = par_env, black_death
        game = _markov.MarkovVectorEnv(par_env, black_death, AutoresetMode.SAME_STEP)
        self._pool = game._pool
        self.observation_space = game.single_observation_space
        self.action_space = game.single_action_space
        self.num_envs, self.metadata = game.num_envs, game.metadata
        self.render_mode, self._absences = game.render_mode, game._absences

    def __reduce__(self) -> tuple[Any, ...]:
        # PettingZoo games pickle as their constructor's arguments, so a copy starts afresh.
        return type(self), (self.par_env, self.black_death)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Reset the game. Returns observations, and an info for each agent."""
        return self._reset(list(self._addressing.seeds(seed).values()), options)


class _Inner:
    """Shows the engine an inner env in either layout, with each row's info dict kept whole."""

    def __init__(self, env: Any) -> None:
        if isinstance(env, Env):
            env = SyncVectorEnv([functools.partial(itself, env)], autoreset_mode="SameStep")
        if not hasattr(env, "num_envs"):
            raise TypeError(f"{env!r} is no vector env. Games need `pettingzoo_env_to_vec_env_v1`.")
        self._env = env
        is_gymnasium = hasattr(env, "single_observation_space")
        if is_gymnasium and autoreset_mode_of(env.metadata) is not AutoresetMode.SAME_STEP:
            raise ValueError(f"SuperSuit's layout needs same-step autoreset, which {env} lacks.")
        prefix = "single_" if is_gymnasium else ""
        self.single_observation_space = getattr(env, f"{prefix}observation_space")
        self.single_action_space = getattr(env, f"{prefix}action_space")
        self.num_envs, self.render_mode = env.num_envs, env.render_mode
        seeds_used = env.num_envs if is_gymnasium else getattr(env, "_seeds_used", 1)
        self.metadata = {**env.metadata, _SEEDS_USED: seeds_used}

    def reset(self, **keywords: Any) -> tuple[Any, list[Info]]:
        observations, infos = self._env.reset(**keywords)
        return observations, self._whole(infos)

    def step(self, actions: Any) -> tuple[Any, ...]:
        *arrays, infos = self._env.step(actions)
        return (*arrays, self._whole(infos))

    def _whole(self, infos: Any) -> list[Info]:
        return [_flattened(info) for info in info_columns.split(infos, self.num_envs)]


class ConcatVecEnv(_SuperSuitEnv):
    """Joins vector envs in the caller's process, or with `num_workers` in that many processes.

    Game `i` is seeded with `seed + i`, however the games are split over workers.
    """

    _needs_seed = False

    def __init__(
        self,
        vec_env_fns: _Factories,
        obs_space: Any = None,
        act_space: Any = None,
        *,
        num_workers: int | None = 0,
        **options: Any,
    ) -> None:
        workers = _pools.for_inner_envs(num_workers, options)
        dialect = Dialect(JoinedEnv, _Inner, write_rows)
        self._pool = workers.open(self, vec_env_fns, self._plan, dialect=dialect)
        if workers.backend.isolates:
            self._flag_dtype = np.bool_  # As SuperSuit's process class has it.

    def _plan(self, inner: list[Description]) -> Plan:
        seeds_used = [env.metadata.pop(_SEEDS_USED) for env in inner]
        *self._seed_offsets, self._seeds_used = itertools.accumulate(seeds_used, initial=0)
        self.observation_space, self.action_space = common_spaces(inner)
        self.num_envs = sum(env.num_rows for env in inner)
        self.metadata, self.render_mode = inner[0].metadata, inner[0].render_mode
        self._absences = Absences.of(self) if self.metadata.get("black_death") else None
        return same_step_plan(self.observation_space, Layout(as_gymnasium_space(self.action_space)))

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        """Reset every game. Returns observations, and an info for each agent."""
        if seed is None and self._needs_seed:
            seed = secrets.randbits(31)
        seeds = [None if seed is None else int(seed) + offset for offset in self._seed_offsets]
        results = self._reset(seeds, options)
        self._needs_seed = False
        return results


class ProcConcatVec(ConcatVecEnv):
    """Joins vector envs in worker processes: one each, unless `num_workers` packs them."""

    def __init__(
        self,
        vec_env_constrs: _Factories,
        observation_space: Any,
        action_space: Any,
        tot_num_envs: int,
        metadata: dict[str, Any],
        *,
        num_workers: int | None = None,
        **options: Any,
    ) -> None:
        constructors = checked_factories(vec_env_constrs)
        super().__init__(constructors, num_workers=num_workers or len(constructors), **options)
        given = (observation_space, action_space, tot_num_envs)
        actual = (self.observation_space, self.action_space, self.num_envs)
        if given != actual:
            self.close()
            raise ValueError(f"The spaces and the number of envs are {actual}, not {given}.")
        self.metadata = metadata


def pettingzoo_env_to_vec_env_v1(parallel_env: Any, black_death: bool = False) -> MarkovVectorEnv:
    """The game as a vector env, with one row per possible agent."""
    return MarkovVectorEnv(parallel_env, black_death)


def concat_vec_envs_v1(
    vec_env: Any,
    num_vec_envs: int,
    num_cpus: int = 0,
    base_class: str = "gymnasium",
    **options: Any,
) -> Any:
    """Join `num_vec_envs` copies of `vec_env`; in `num_cpus` processes if that is above one.

    With `base_class="stable_baselines3"` the result is a VecEnv of that library.
    """
    if base_class not in ("gymnasium", "stable_baselines3"):
        raise ValueError(
            f"`base_class` must be 'gymnasium' or 'stable_baselines3', got {base_class!r}."
        )
    if base_class == "stable_baselines3":
        from vecenv.compat._supersuit_sb3 import GamesVecEnv
    workers = min(num_cpus, num_vec_envs)
    options.setdefault("num_workers", workers if workers > 1 else 0)
    try:
        make_copy = functools.partial(pickle.loads, cloudpickle.dumps(vec_env))
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TypeError(
            f"`concat_vec_envs_v1` copies the game by pickling it, and cannot: {error}. Build each "
            "copy in a factory instead, as in "
            "`ConcatVecEnv([lambda: pettingzoo_env_to_vec_env_v1(make_game())] * count)`."
        ) from error
    envs = ConcatVecEnv([make_copy] * num_vec_envs, **options)
    envs._needs_seed = True  # The copies may all have the original's random state.
    return GamesVecEnv(envs) if base_class == "stable_baselines3" else envs
