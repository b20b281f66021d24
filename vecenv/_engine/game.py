"""A PettingZoo game, shown to its shard as one env whose episode is the whole game.

The shard can then autoreset it like any other. Each observation is a `Turn`, which holds a row for
every possible agent.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecenv._engine.buffers import Buffers
from vecenv._engine.infos import Info
from vecenv._engine.layout import Layout
from vecenv._engine.state import ResetRequired
from vecenv._engine.values import Array, as_reward, snapshot
from vecenv.utils import create_empty_array

ALIVE = "alive"
"""The info key that says, under `black_death`, which rows will act in the next step."""


@dataclasses.dataclass(frozen=True)
class Turn:
    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    alive: Array
    infos: list[Info]
    last_observations: dict[int, Any]
    """Of the agents that ended in this turn, by row, as the game gave them."""

    def __deepcopy__(self, memo: Any) -> Turn:
        return self  # It already shares nothing with the game.


class Game:
    def __init__(self, par_env: Any, black_death: bool) -> None:
        self._env = par_env
        self._black_death = black_death
        self._agents = list(par_env.possible_agents)
        self.observation_space = par_env.observation_space(self._agents[0])
        self.action_space = par_env.action_space(self._agents[0])
        self.metadata = getattr(par_env, "metadata", {})
        self.render_mode = getattr(par_env.unwrapped, "render_mode", None)
        self._buffers = Buffers(Layout(self.observation_space), len(self._agents))
        self._alive = np.zeros(len(self._agents), np.bool_)
        self._ended = self._alive.copy()

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Turn, Info]:
        observations, infos = self._env.reset(seed=seed, options=options)
        self._alive, self._ended = np.zeros_like(self._alive), np.zeros_like(self._ended)
        return self._turn(observations, {}, {}, {}, infos), {}

    def step(self, actions: Sequence[Any]) -> tuple[Turn, float, bool, bool, Info]:
        if not self._alive.any():
            raise ResetRequired("The game is not running. Call `reset()` before `step`.")
        acting = {self._agents[row]: actions[row] for row in np.flatnonzero(self._alive).tolist()}
        turn = self._turn(*self._env.step(acting))
        return turn, 0.0, not turn.alive.any(), False, {}

    def _turn(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> Turn:
        count, in_game = len(self._agents), set(self._env.agents)
        flags = np.zeros((3, count), np.bool_)
        turn = Turn(
            None, np.zeros(count), flags[0], flags[1], flags[2], [{} for _ in range(count)], {}
        )
        for row, agent in enumerate(self._agents):
            name = f"agent {agent!r}"
            # A game may go on reporting an agent that has ended; its ending counts once.
            takes_part = self._alive[row] or (agent in in_game and not self._ended[row])
            if takes_part:
                turn.rewards[row] = as_reward(rewards.get(agent, 0.0), name)
                turn.infos[row] = snapshot(dict(infos.get(agent, {})))
                terminated = turn.terminated[row] = bool(terminations.get(agent))
                left_silently = agent not in in_game and not terminated
                truncated = turn.truncated[row] = bool(truncations.get(agent)) or left_silently
                turn.alive[row] = not (terminated or truncated)
            if takes_part and agent in observations:
                self._buffers.store(row, observations[agent], name)
            elif turn.alive[row]:
                raise ValueError(f"The game gave no observation for {name}, which is alive.")
            else:
                self._blank(row)
            if takes_part and not turn.alive[row]:
                last = observations[agent] if agent in observations else self._buffers.sample(row)
                turn.last_observations[row] = snapshot(last)
                self._ended[row] = True
        self._alive = turn.alive.copy()
        if not self._black_death and turn.alive.any() and not turn.alive.all():
            absent = [agent for row, agent in enumerate(self._agents) if not turn.alive[row]]
            raise RuntimeError(
                f"The game goes on without the agents {absent}. "
                "Use MarkovVectorEnv with `black_death=True` to give absent agents zeros."
            )
        return dataclasses.replace(turn, observations=self._buffers.batch())

    def _blank(self, row: int) -> None:
        for leaf, column in zip(
            self._buffers.layout.leaves, self._buffers.observations, strict=True
        ):
            empty = create_empty_array(leaf.space, n=1)
            column[row] = None if empty is None else leaf.unbatch(empty, 1)[0]
