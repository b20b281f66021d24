"""A PettingZoo game, shown to its shard as one env whose episode is the whole game.

The shard can then autoreset it like any other. Each observation is a `Turn`, which holds a row for
every possible agent.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from vecenv._engine.buffers import Buffers
from vecenv._engine.infos import Info
from vecenv._engine.layout import Layout
from vecenv._engine.row_writer import RowWriter
from vecenv._engine.state import ResetRequired
from vecenv._engine.values import as_reward, snapshot, snapshot_info
from vecenv.utils import create_empty_array

ALIVE = "alive"
"""The info key that says, under `black_death`, which rows will act in the next step."""


@dataclasses.dataclass(eq=False)
class Turn:
    """Lists, because a game has too few agents for NumPy to pay."""

    observations: Any
    rewards: list[float]
    terminated: list[bool]
    truncated: list[bool]
    alive: list[bool]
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
        self._alive = [False] * len(self._agents)
        self._ended: set[int] = set()

    @functools.cached_property
    def _writer(self) -> RowWriter:
        return RowWriter(self._buffers, slice(None))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_writer"}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Turn, Info]:
        observations, infos = self._env.reset(seed=seed, options=options)
        self._alive, self._ended = [False] * len(self._agents), set()
        return self._turn(observations, {}, {}, {}, infos), {}

    def step(self, actions: Sequence[Any]) -> tuple[Turn, float, bool, bool, Info]:
        acting = {agent: actions[row] for row, agent in enumerate(self._agents) if self._alive[row]}
        if not acting:
            raise ResetRequired("The game is not running. Call `reset()` before `step`.")
        turn = self._turn(*self._env.step(acting))
        return turn, 0.0, not any(turn.alive), False, {}

    def _turn(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, Any],
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> Turn:
        count, in_game = len(self._agents), set(self._env.agents)
        infos_by_row: list[Info] = [{} for _ in range(count)]
        no = [False] * count
        turn = Turn(None, [0.0] * count, no.copy(), no.copy(), no.copy(), infos_by_row, {})
        for row, agent in enumerate(self._agents):
            name = f"agent {agent!r}"
            # A game may go on reporting an agent that has ended; its ending counts once.
            takes_part = self._alive[row] or (agent in in_game and row not in self._ended)
            if takes_part:
                turn.rewards[row] = as_reward(rewards.get(agent, 0.0), name)
                turn.infos[row] = snapshot_info(infos.get(agent, {}))
                terminated = turn.terminated[row] = bool(terminations.get(agent))
                left_silently = agent not in in_game and not terminated
                truncated = turn.truncated[row] = bool(truncations.get(agent)) or left_silently
                turn.alive[row] = not (terminated or truncated)
            if takes_part and agent in observations:
                if not self._writer.write(row, observations[agent]):
                    self._buffers.store(row, observations[agent], name)
            elif turn.alive[row]:
                raise ValueError(f"The game gave no observation for {name}, which is alive.")
            else:
                self._blank(row)
            if takes_part and not turn.alive[row]:
                last = observations[agent] if agent in observations else self._buffers.sample(row)
                turn.last_observations[row] = snapshot(last)
                self._ended.add(row)
        self._alive = turn.alive.copy()
        if not self._black_death and any(turn.alive) and not all(turn.alive):
            absent = [agent for row, agent in enumerate(self._agents) if not turn.alive[row]]
            raise RuntimeError(
                f"The game goes on without the agents {absent}. "
                "Use MarkovVectorEnv with `black_death=True` to give absent agents zeros."
            )
        turn.observations = self._buffers.batch()
        return turn

    def _blank(self, row: int) -> None:
        for leaf, column in zip(
            self._buffers.layout.leaves, self._buffers.observations, strict=True
        ):
            empty = create_empty_array(leaf.space, n=1)
            column[row] = None if empty is None else leaf.unbatch(empty, 1)[0]
