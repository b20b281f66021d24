"""The front over a PettingZoo game."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.infos import Info
from vecenv._data.rows import ALIVE
from vecenv._data.values import itself
from vecenv._engine import Description, Dialect, Game, GameWithDeaths, Plan, StepResult
from vecenv._wording import TURN_BASED, import_extra
from vecenv.envs import _pools
from vecenv.envs._absences import Absences
from vecenv.envs._arguments import checked_autoreset_mode
from vecenv.envs._attributes import write_game_attribute
from vecenv.envs._base import PoolVectorEnv


class MarkovVectorEnv(PoolVectorEnv[Any, Any]):
    """A PettingZoo parallel env as a vector env, with one row per possible agent.

    The game resets when every agent is done. With `black_death`, an absent agent's row holds zeros
    and ignores its action, and `infos["alive"]` says which rows will act in the next step.
    """

    par_env: Any
    black_death: bool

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
        dialect = Dialect(GameWithDeaths if black_death else Game, setter=write_game_attribute)
        env_fns = [functools.partial(itself, par_env)]
        self._pool = _pools.local().open(self, env_fns, self._plan_game, dialect=dialect)
        self.metadata["black_death"] = black_death
        self._absences = Absences.of(self) if black_death else None

    def _plan_game(self, games: list[Description]) -> Plan:
        return self._plan(games, games[0].observation_space, games[0].action_space)

    def _reset_infos(self, result: StepResult) -> Info:
        infos = super()._reset_infos(result)
        if self.black_death and not infos:  # The mask has left the game running.
            alive = np.array(self._pool.members[0].alive)
            return {ALIVE: alive, f"_{ALIVE}": np.ones_like(alive)}
        return infos


class UnequalSpaces(ValueError, AssertionError):
    """Also an AssertionError, because that is what SuperSuit raises."""


def _check_game(par_env: Any) -> None:
    pettingzoo = import_extra("pettingzoo", "pettingzoo")
    if isinstance(par_env, pettingzoo.AECEnv) or not getattr(par_env, "possible_agents", None):
        raise TypeError(
            f"Expected a PettingZoo parallel env with `possible_agents`, got {par_env!r}. "
            f"Pass the result of calling the game's `parallel_env()`. {TURN_BASED}"
        )
    first, *others = par_env.possible_agents
    for kind, space_of in (
        ("observation", par_env.observation_space),
        ("action", par_env.action_space),
    ):
        for agent in others:
            if space_of(agent) != space_of(first):
                raise UnequalSpaces(
                    f"The {kind} space of agent {agent!r} is {space_of(agent)}, but that of "
                    f"{first!r} is {space_of(first)}. Pad them to one space first."
                )
