"""Turning batches, step by step, into episodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._collect.episodes import Episode
from vecenv._data import infos as info_columns
from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy, object_array, snapshot
from vecenv.envs._rows import autoreset_mode_of


@dataclasses.dataclass
class _Running:
    """Observations and actions are lists of each step's leaves."""

    seed: int | None
    observations: list[list[Any]]
    infos: list[Info]
    actions: list[list[Any]] = dataclasses.field(default_factory=list)
    rewards: list[Any] = dataclasses.field(default_factory=list)


class Batch:
    """What a reset or a step gave for some envs, as NumPy, to be read by env id."""

    def __init__(
        self, recorder: Recorder, ids: Sequence[int], observations: Any, infos: Any
    ) -> None:
        self.places = {env_id: place for place, env_id in enumerate(ids)}
        self._layout, self._infos = recorder.observations, infos
        self._columns = self._layout.columns(as_numpy(observations), len(ids), "observations")
        self._by_row: list[Info] | None = None

    def observation(self, env_id: int) -> list[Any]:
        return _leaves(self._columns, self.places[env_id])

    def observations_at(self, places: list[int]) -> Any:
        return self._layout.batch([column[places] for column in self._columns])

    def final_observation(self, env_id: int) -> list[Any]:
        place, infos = self.places[env_id], self._infos
        # A list is what Gymnasium's DictInfoToList leaves.
        final = infos["final_obs"][place] if isinstance(infos, dict) else infos[place]["final_obs"]
        leaves = self._layout.leaves
        parts = [leaf.pick(as_numpy(final), "final_obs", f"env {env_id}") for leaf in leaves]
        return [
            np.array(part, column.dtype) if leaf.is_array else snapshot(part)
            for leaf, part, column in zip(leaves, parts, self._columns, strict=True)
        ]

    def info(self, env_id: int) -> Info:
        if self._by_row is None:
            self._by_row = info_columns.split(as_numpy(self._infos), len(self.places))
        return self._by_row[self.places[env_id]]


class Recorder:
    def __init__(self, envs: Any, keeps_infos: bool) -> None:
        self._spaces = envs.single_observation_space, envs.single_action_space
        self.observations, self.actions = (Layout(space) for space in self._spaces)
        self._same_step = autoreset_mode_of(envs.metadata) is AutoresetMode.SAME_STEP
        self._keeps_infos = keeps_infos
        self.running: dict[int, _Running] = {}

    def begin(self, env_id: int, batch: Batch, seed: int | None = None) -> None:
        infos = []
        if self._keeps_infos:
            finals = ("final_obs", "final_info") if self._same_step else ()
            infos = [{key: item for key, item in batch.info(env_id).items() if key not in finals}]
        self.running[env_id] = _Running(seed, [batch.observation(env_id)], snapshot(infos))

    def note_actions(self, ids: Sequence[int], actions: Any) -> None:
        columns = self.actions.columns(as_numpy(actions), len(ids))
        for place, env_id in enumerate(ids):
            if env_id in self.running:
                self.running[env_id].actions.append(_leaves(columns, place))

    def note_results(
        self, batch: Batch, rewards: Any, terminated: Array, truncated: Array, lost: Collection[int]
    ) -> Iterable[Episode]:
        """Gives the episodes that have ended. One that was lost in its first step has no steps."""
        rewards = as_numpy(rewards)
        for env_id in [env_id for env_id in batch.places if env_id in self.running]:
            episode, place = self.running[env_id], batch.places[env_id]
            done = terminated[place] or truncated[place]
            if env_id in lost:
                episode.actions.pop()  # That step never finished: its result only reports the loss.
            else:
                reward = rewards[place]
                episode.rewards.append(np.array(reward) if np.ndim(reward) else float(reward))
                is_reset = done and self._same_step
                observe = batch.final_observation if is_reset else batch.observation
                episode.observations.append(observe(env_id))
                if self._keeps_infos:
                    info = batch.info(env_id)
                    episode.infos.append(snapshot(info.get("final_info", {}) if is_reset else info))
            if done:
                del self.running[env_id]
                yield Episode(
                    _stack(self.observations, episode.observations),
                    _stack(self.actions, episode.actions) if episode.actions else None,
                    np.array(episode.rewards),
                    *(bool(terminated[place]), bool(truncated[place]), env_id in lost, env_id),
                    *self._spaces,
                    seed=episode.seed,
                    infos=episode.infos if self._keeps_infos else None,
                )


def _leaves(columns: list[Array], row: int) -> list[Any]:
    # Copies, because a view would keep its whole batch alive.
    return [snapshot(column[row]) for column in columns]


def _stack(layout: Layout, steps: list[list[Any]]) -> Any:
    pairs = zip(layout.leaves, zip(*steps, strict=True), strict=True)
    return layout.batch(
        [np.array(values) if leaf.is_array else object_array(values) for leaf, values in pairs]
    )
