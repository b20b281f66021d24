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

from vecenv._engine import infos as info_columns
from vecenv._engine.infos import Info
from vecenv._engine.layout import Layout
from vecenv._engine.state import AsyncState
from vecenv._engine.values import Array, object_array
from vecenv.compat._same_step import open_same_step
from vecenv.envs import _markov
from vecenv.envs._arguments import reset_keywords
from vecenv.envs._calls import BlockCalls
from vecenv.envs._pools import block_pool
from vecenv.envs._rows import autoreset_mode_of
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
_ROW, _SEEDS_USED = "row", "vecenv.seeds_used"


class _SuperSuitEnv(VectorEnv[Any, Any, Any]):
    _flag_dtype: type[np.generic] = np.uint8
    _seeds_used = 1
    step_async: Callable[[Any], None]
    step_wait: Callable[[], _Step]

    def _result(self, observations: Any, rewards: Array, *flags: Array, infos: list[Info]) -> _Step:
        terminated, truncated = (flag.astype(self._flag_dtype) for flag in flags)
        return observations, rewards.astype(np.float32), terminated, truncated, infos

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def __del__(self) -> None:
        """Pools have finalizers. Gymnasium 1.1 would call `close` here."""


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
        self._game = game = _markov.MarkovVectorEnv(par_env, black_death, AutoresetMode.SAME_STEP)
        self.observation_space, self.action_space = (
            game.single_observation_space,
            game.single_action_space,
        )
        self.num_envs, self.metadata, self.render_mode = (
            game.num_envs,
            game.metadata,
            game.render_mode,
        )
        self.call, self.get_attr, self.set_attr = game.call, game.get_attr, game.set_attr
        self.step_async = game.step_async

    def __reduce__(self) -> tuple[Any, ...]:
        # PettingZoo games pickle as their constructor's arguments, so a copy starts afresh.
        return type(self), (self.par_env, self.black_death)

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        with self._game._pool.machine.one_call():
            self._game.reset_async(seed, options)
            return self._game._reset_rows()

    def step_wait(self) -> _Step:
        *arrays, infos = self._game._step_rows()
        return self._result(*arrays, infos=[_flattened(info) for info in infos])

    def step(self, actions: Any) -> Any:
        with self._game._pool.machine.one_call():
            self.step_async(actions)
            return self.step_wait()

    def render(self) -> Any:
        return self._game.render()[0]

    def close_extras(self, **kwargs: Any) -> None:
        self._game.close()


class _Inner:
    """Shows the engine an inner env in either layout, with each row's info dict kept whole."""

    def __init__(self, env: Any) -> None:
        if isinstance(env, Env):
            env = SyncVectorEnv([functools.partial(_markov.itself, env)], autoreset_mode="SameStep")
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

    def reset(self, **keywords: Any) -> tuple[Any, Info]:
        observations, infos = self._env.reset(**keywords)
        return observations, self._whole(infos)

    def step(self, actions: Any) -> tuple[Any, ...]:
        *arrays, infos = self._env.step(actions)
        return (*arrays, self._whole(infos))

    def _whole(self, infos: Any) -> Info:
        rows = info_columns.split(infos, self.num_envs)
        return {_ROW: object_array([_flattened(info) for info in rows])}


class ConcatVecEnv(BlockCalls, _SuperSuitEnv):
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
        self._pool = pool = block_pool(
            type(self).__name__, vec_env_fns, num_workers, options, _Inner
        )
        seeds_used = [description.metadata.pop(_SEEDS_USED) for description in pool.descriptions]
        *self._seed_offsets, self._seeds_used = itertools.accumulate(seeds_used, initial=0)
        first = open_same_step(pool, Layout)
        self.observation_space, self.action_space = first.observation_space, first.action_space
        self.num_envs, self.metadata, self.render_mode = (
            pool.num_rows,
            first.metadata,
            first.render_mode,
        )
        self.step_async = pool.step_async
        if pool.backend.isolates:
            self._flag_dtype = np.bool_  # As SuperSuit's process class has it.

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        if seed is None and self._needs_seed:
            seed = secrets.randbits(31)
        seeds = [None if seed is None else int(seed) + offset for offset in self._seed_offsets]
        self._pool.reset_async(reset_keywords(seeds, options), cancel=True)
        infos = self._infos(AsyncState.WAITING_RESET)
        self._needs_seed = False
        return self._pool.buffers.batch(), infos

    def step_wait(self) -> _Step:
        infos, buffers = self._infos(AsyncState.WAITING_STEP), self._pool.buffers
        return self._result(buffers.batch(), buffers.rewards, *buffers.flags, infos=infos)

    def step(self, actions: Any) -> Any:
        self.step_async(actions)
        return self.step_wait()

    def _infos(self, state: AsyncState) -> list[Info]:
        by_row = self._pool.wait_for_infos(state)
        # A row whose worker was restarted has the engine's own keys beside its info.
        return [
            _flattened({**by_row[row].pop(_ROW, {}), **by_row[row]}) for row in range(self.num_envs)
        ]

    def render(self) -> Any:
        """The first inner env's frame."""
        return self._pool.call(_render, members=[0])[0]

    def close_extras(self, **kwargs: Any) -> None:
        self._pool.close(**kwargs)


def _render(env: Any) -> Any:
    return env.render()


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
        constructors = list(vec_env_constrs)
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
    make_copy = functools.partial(pickle.loads, cloudpickle.dumps(vec_env))
    envs = ConcatVecEnv([make_copy] * num_vec_envs, **options)
    envs._needs_seed = True  # The copies may all have the original's random state.
    return GamesVecEnv(envs) if base_class == "stable_baselines3" else envs
