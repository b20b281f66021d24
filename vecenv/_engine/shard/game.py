"""The kind of member that is a PettingZoo game, with a row for every possible agent.

Its episode is the whole game.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from vecenv._data.rows import ALIVE
from vecenv._data.values import Array, as_reward
from vecenv._engine.exceptions import ResetRequired
from vecenv._engine.messages import Description, Keywords
from vecenv._engine.shard.member import Adapter, Member
from vecenv.utils import create_empty_array


class Game(Member):
    """A game in which every agent stays until the end."""

    has_one_row = False
    _black_death = False

    def __init__(self, env: Any, adapter: Adapter | None, number: int) -> None:
        super().__init__(env, adapter, number)
        self._agents = list(env.possible_agents)
        # Lists, because a game has too few agents for NumPy to pay.
        self.alive = [False] * len(self._agents)
        self.just_ended = self.alive.copy()
        self._ended = self.alive.copy()

    def describe(self) -> Description:
        env, agent = self.env, self._agents[0]
        spaces = env.observation_space(agent), env.action_space(agent)
        render_mode = getattr(env.unwrapped, "render_mode", None)
        return Description(*spaces, getattr(env, "metadata", {}), render_mode, len(self._agents))

    def own_actions(self, columns: list[Array]) -> Any:
        return self.output.plan.actions.samples(columns, len(self._agents))

    def reset(self, keywords: Keywords) -> Any:
        return super().reset({"seed": None, "options": None, **keywords})

    def step(self, action: Sequence[Any]) -> Any:
        acting = {agent: action[at] for at, agent in enumerate(self._agents) if self.alive[at]}
        if not acting:
            raise ResetRequired("The game is not running. Call `reset()` before `step`.")
        return self.env.step(acting)

    def write_reset(self, result: Any, keywords: Keywords) -> None:
        observations, infos = result
        self.alive, self._ended = [False] * len(self._agents), [False] * len(self._agents)
        self._write_turn(observations, None, {}, {}, infos)
        self.output.halted.difference_update(self.rows)

    def write_step(self, result: Any) -> bool:
        self._write_turn(*result)
        return not any(self.alive)

    def _info_of_one_row(self, info: Any) -> Any:
        own = info.get(self._agents[0], {})
        return {**own, ALIVE: True} if self._black_death else own

    def write_loss(self) -> None:
        super().write_loss()
        self.alive, self.just_ended = [False] * len(self.rows), [True] * len(self.rows)
        if self._black_death:
            for row in self.rows:
                self.output.infos[row] = {ALIVE: False}

    def _write_turn(
        self,
        observations: Mapping[Any, Any],
        rewards: Mapping[Any, Any] | None,
        terminations: Mapping[Any, Any],
        truncations: Mapping[Any, Any],
        infos: Mapping[Any, Any],
    ) -> None:
        """A reset has no `rewards`, and leaves those of the step that led to it."""
        output, in_game = self.output, set(self.env.agents)
        for at, (row, agent) in enumerate(zip(self.rows, self._agents, strict=True)):
            name = f"agent {agent!r}"
            # A game may go on reporting an agent that has ended; its ending counts once.
            takes_part = self.alive[at] or (agent in in_game and not self._ended[at])
            terminated = takes_part and bool(terminations.get(agent))
            left_silently = agent not in in_game and not terminated
            truncated = takes_part and (bool(truncations.get(agent)) or left_silently)
            ends = self.just_ended[at] = terminated or truncated
            if takes_part and not ends and not self.alive[at]:
                output.mark_start(row)
            alive = self.alive[at] = takes_part and not ends
            if rewards is not None:
                output.rewards[row] = (
                    as_reward(rewards.get(agent, 0.0), name) if takes_part else 0.0
                )
            is_observed = takes_part and agent in observations
            if is_observed:
                output.store(row, observations[agent], name)
            elif alive:
                raise ValueError(f"The game gave no observation for {name}, which is alive.")
            else:
                self._blank(row)
            info = infos.get(agent, {}) if takes_part else {}
            output.note_info(row, {**info, ALIVE: alive} if self._black_death else info)
            if ends:
                self._ended[at] = True
                output.flag(row, terminated, truncated)
                last = observations[agent] if is_observed else output.buffers.sample(row)
                output.note_ending(row, last)
        if not self._black_death and any(self.alive) and not all(self.alive):
            absent = [agent for at, agent in enumerate(self._agents) if not self.alive[at]]
            raise RuntimeError(
                f"The game goes on without the agents {absent}. "
                "Use MarkovVectorEnv with `black_death=True` to give absent agents zeros."
            )

    def _blank(self, row: int) -> None:
        buffers = self.output.buffers
        for leaf, column in zip(buffers.layout.leaves, buffers.observations, strict=True):
            empty = create_empty_array(leaf.space, n=1)
            column[row] = None if empty is None else leaf.unbatch(empty, 1)[0]

    def own_state(self) -> dict[str, Any]:
        return {"alive": self.alive[:], "just_ended": self.just_ended[:], "ended": self._ended[:]}

    def load_own_state(self, state: dict[str, Any]) -> None:
        self.alive, self.just_ended = list(state["alive"]), list(state["just_ended"])
        self._ended = list(state["ended"])


class GameWithDeaths(Game):
    """An absent agent's row holds zeros, and its action is dropped."""

    _black_death = True
