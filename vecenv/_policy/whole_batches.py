"""`collect`'s loop that steps every env each time, through `step` and any vector wrappers."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.values import Array, as_numpy
from vecenv._engine import Keywords
from vecenv._policy.builder import Batch
from vecenv._policy.goals import Quotas, Tasks
from vecenv._policy.run import Run
from vecenv.envs._arguments import OPTIONS_PER_ENV
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._rows import RowTracker, lost_rows

_GAMES_TO_WAIT_FOR_AN_AGENT = 100


class WholeBatches(Run):
    """An env that has no more to do plays on, and its steps are not recorded."""

    def run(self, seed: int | None) -> None:
        envs, goal, everyone = self._envs, self._goal, self._everyone
        self._rows = rows = RowTracker.of(envs)
        self._reset_keys: set[Any] = set()
        # An idle agent still plays against the others, and an action mask may forbid any filler.
        is_single = isinstance(self._core, PoolVectorEnv) and self._core._pool.has_single_envs
        self._asks_about_idle = not is_single or self._actor.reads_infos
        observations = self._reset(None, **self._first_reset(seed))
        if self._is_same_step:
            self._cover_autoresets(everyone)
        has_played, endings = rows.playing.copy(), np.zeros(len(everyone), int)
        while True:
            observations, rewards, *flags, infos = envs.step(self._ask(observations))
            terminated, truncated = map(as_numpy, flags)
            done = np.logical_or(terminated, truncated)
            acted = rows.after_step(done, infos)
            cores_keys = getattr(self._core, "_info_keys", None)
            first_keys = None if cores_keys is None else self._reset_keys.union(cores_keys)
            batch = Batch(self._builder.observations, everyone, observations, infos, first_keys)
            self._note_results(batch, rewards, terminated, truncated, lost_rows(envs))
            if goal.is_met:
                return self._cover_autoresets(everyone, covered=False)
            starts = rows.playing & (done | ~acted)
            self._actor.observe(batch, everyone, starts)
            self._begin(batch, starts.nonzero()[0].tolist())
            if done.any():
                observations = self._after_endings(done, observations)
            if isinstance(goal, Quotas) and envs.metadata.get("black_death"):
                has_played |= rows.playing
                endings += acted & done
                _require_agents(goal, has_played, endings)

    def _ask(self, observations: Any) -> Any:
        everyone = self._everyone
        if self._asks_about_all:
            return self._actions(everyone, everyone, observations)
        playing = self._rows.playing.nonzero()[0].tolist()
        asked = playing if self._asks_about_idle else sorted(self._builder.running)
        layout = self._builder.observations
        seen = layout.take(observations, len(everyone), asked, "observations") if asked else None
        return self._actions(everyone, asked, seen)

    def _after_endings(self, done: Array, observations: Any) -> Any:
        """Start the next episodes, in the way that the mode's vector wrappers expect."""
        goal, ended = self._goal, done.nonzero()[0].tolist()
        tasks = goal.hand_out(ended) if isinstance(goal, Tasks) else {}
        spare = [env_id for env_id in ended if env_id not in tasks]
        if self._mode is AutoresetMode.NEXT_STEP:
            self._cover_autoresets(spare)
            if tasks:
                self._core._pool.calls.set_next_reset(tasks)
            return observations
        if self._mode is AutoresetMode.DISABLED:
            tasks |= dict.fromkeys(spare, {"seed": None, "options": self._spare_options})  # noqa: RUF024
        observations = self._reset_some(tasks) if tasks else observations
        if self._is_same_step:
            self._cover_autoresets(ended)
        return observations

    def _reset_some(self, keywords: dict[int, Keywords]) -> Any:
        """In one call, because each goes through all the rows."""
        mask = np.zeros(len(self._everyone), np.bool_)
        mask[list(keywords)] = True
        own = [keywords.get(env_id, {}) for env_id in self._everyone]
        options, *others = (each["options"] for each in keywords.values())
        if any(each is not options for each in others):
            options = {OPTIONS_PER_ENV: [each.get("options") or {} for each in own]}
        seeds = [each.get("seed") for each in own]
        seed = {} if seeds.count(None) == len(seeds) else {"seed": seeds}
        return self._reset(mask, options={**(options or {}), "reset_mask": mask.copy()}, **seed)

    def _reset(self, mask: Array | None, **keywords: Any) -> Any:
        observations, infos = self._envs.reset(**keywords)
        self._reset_keys.update(*([infos] if isinstance(infos, dict) else infos))
        starts = self._rows.after_reset(mask, infos)
        batch = Batch(self._builder.observations, self._everyone, observations, infos)
        self._actor.observe(batch, begun := starts.nonzero()[0].tolist(), starts)
        self._begin(batch, begun)
        return observations


def _require_agents(goal: Quotas, has_played: Array, endings: Array) -> None:
    """A game may list an agent that it never lets in, whose quota would never be met."""
    if endings.max() > _GAMES_TO_WAIT_FOR_AN_AGENT:
        absent = [row for row in range(len(endings)) if goal.wants(row)]
        if not has_played[absent].any():
            raise RuntimeError(f"The agents of rows {absent} never enter the game.")
