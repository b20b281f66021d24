"""The front over a PettingZoo game."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._engine.game import ALIVE, Game, Turn
from vecenv._engine.infos import Info
from vecenv._engine.layout import Layout
from vecenv._engine.state import AsyncState
from vecenv._engine.values import Array, snapshot
from vecenv._wording import import_extra
from vecenv.envs._arguments import checked_autoreset_mode, reset_keywords, values_per_env
from vecenv.envs._attributes import call_attribute, only_value, write_attribute
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._pools import local_pool
from vecenv.utils import batch_space


class MarkovVectorEnv(PoolVectorEnv[Any, Any]):
    """A PettingZoo parallel env as a vector env, with one row per possible agent.

    The game resets when every agent is done. With `black_death`, an absent agent's row holds zeros
    and ignores its action, and `infos["alive"]` says which rows will act in the next step.
    """

    def __init__(
        self,
        par_env: Any,
        black_death: bool = False,
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
    ) -> None:
        _check_game(par_env)
        self.par_env = par_env
        self.black_death = black_death
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)
        self.num_envs = len(par_env.possible_agents)
        pool = local_pool(
            type(self).__name__,
            [functools.partial(itself, par_env)],
            adapter=functools.partial(Game, black_death=black_death),
        )
        self.single_observation_space = pool.descriptions[0].observation_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self._set_action_space(pool.descriptions[0].action_space)
        self._actions = Layout(self.single_action_space)
        # To the pool the game is one env, and the whole batch is its action.
        whole = Layout(self.action_space) if self._actions.is_one_array else Layout.opaque()
        self._open(pool, Layout.opaque(), whole, by_row=True)
        self.metadata["black_death"] = black_death
        self._game_is_reset = True

    @property
    def _turn(self) -> Turn:
        return self._pool.buffers.observations[0][0]  # type: ignore[no-any-return]

    def _reset_keywords(
        self, seeds: list[int | None], options: Any, mask: Array | None
    ) -> dict[int, dict[str, Any]]:
        self._pool.require_idle("reset_async")
        self._game_is_reset = mask is None or bool(mask.all()) or self._mask_resets_game(mask)
        seed = next((seed for seed in seeds if seed is not None), None)
        return reset_keywords([seed], options) if self._game_is_reset else {}

    def _mask_resets_game(self, mask: Array) -> bool:
        """The usual `reset_mask=terminated | truncated` lets an early death wait for the end."""
        turn = self._turn
        if turn is not None:
            is_running = any(turn.alive)
            playing = turn.alive if is_running else np.logical_or(turn.terminated, turn.truncated)
            if mask[playing].all():
                return True
            if is_running and not mask[playing].any():
                return False
        raise ValueError(
            "A game resets as a whole, but `reset_mask` covers only some of its agents."
        )

    def _rows_reset_by(self, mask: Array) -> Array:
        return np.full(self.num_envs, self._game_is_reset)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Info]:
        observations, infos = self._reset_rows()
        return observations, self._joiner.from_rows(infos)

    def _reset_rows(self) -> tuple[Any, list[Info]]:
        self._pool.wait(AsyncState.WAITING_RESET)
        turn = self._turn
        infos = turn.infos if self._game_is_reset else [{}] * self.num_envs
        return snapshot(turn.observations), self._with_alive(infos, turn)

    def step_async(self, actions: Any) -> None:
        if type(actions) is np.ndarray and actions.shape == self.action_space.shape:
            super().step_async(actions[None])
        else:
            self._pool.require_idle("step_async")
            columns = self._actions.columns(actions, self.num_envs)
            super().step_async([self._actions.samples(columns, self.num_envs)])

    def step_wait(self, timeout: float | None = None) -> tuple[Any, Array, Array, Array, Info]:
        observations, rewards, terminated, truncated, infos = self._step_rows()
        return observations, rewards, terminated, truncated, self._joiner.from_rows(infos)

    def _step_rows(self) -> tuple[Any, Array, Array, Array, list[Info]]:
        game_info = self._pool.wait_for_infos(AsyncState.WAITING_STEP).get(0, {})
        # After a same-step reset, the turn that was played is not the one that is shown.
        shown = self._turn
        played: Turn = game_info.get("final_obs", shown)
        infos = self._with_alive(shown.infos, shown)
        if self.autoreset_mode is AutoresetMode.SAME_STEP:
            final_infos = self._with_alive(played.infos, played)
            for row, last in played.last_observations.items():
                infos[row] = {"final_obs": last, "final_info": final_infos[row], **infos[row]}
        if self._tracks_ends and not any(shown.alive):
            self._note_ends(np.ones(self.num_envs, np.bool_))
        flags = np.array(played.terminated), np.array(played.truncated)
        return snapshot(shown.observations), np.array(played.rewards), *flags, infos

    def _with_alive(self, infos: list[Info], turn: Turn) -> list[Info]:
        if not self.black_death:
            return list(infos)
        return [{**info, ALIVE: alive} for info, alive in zip(infos, turn.alive, strict=True)]

    @staticmethod
    def _call_member(env: Any, name: str, arguments: Any, keywords: Any) -> Any:
        # Only some of PettingZoo's wrappers forward attributes.
        return call_attribute(
            env if hasattr(env, name) else env.unwrapped, name, arguments, keywords
        )

    def _per_row(self, results: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(results) * self.num_envs

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of the game. Given one value per row, they must be the same."""
        value = only_value(name, values_per_env(values, self.num_envs))
        self._pool.call(_write_game_attribute, name, value)


def itself(par_env: Any) -> Any:
    return par_env


def _write_game_attribute(par_env: Any, name: str, value: Any) -> None:
    write_attribute(par_env if name in vars(par_env) else par_env.unwrapped, name, value)


def _check_game(par_env: Any) -> None:
    pettingzoo = import_extra("pettingzoo", "pettingzoo")
    if isinstance(par_env, pettingzoo.AECEnv) or not getattr(par_env, "possible_agents", None):
        raise TypeError(
            f"Expected a PettingZoo parallel env with `possible_agents`, got {par_env!r}. "
            "Pass the result of calling the game's `parallel_env()`."
        )
    first, *others = par_env.possible_agents
    for kind, space_of in (
        ("observation", par_env.observation_space),
        ("action", par_env.action_space),
    ):
        for agent in others:
            if space_of(agent) != space_of(first):
                raise ValueError(
                    f"The {kind} space of agent {agent!r} is {space_of(agent)}, but that of "
                    f"{first!r} is {space_of(first)}. Pad them to one space first."
                )
