"""Turning batches, step by step, into episodes."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._collect.episodes import Episode
from vecenv._data import infos as info_columns
from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.policy import Extras, require_same_keys, stack_ragged
from vecenv._data.values import Array, as_numpy, object_array, snapshot
from vecenv.envs._infos import FINAL_KEYS

_Row = tuple[Any, ...]
"""One env's value of each leaf."""


class Batch:
    """What a reset or a step gave for the envs `ids`, as NumPy.

    Under same-step autoreset, `first_keys` are the info keys that belong to a new episode: the
    envs' own, and those that a reset gives. None says that they are not known.
    """

    def __init__(
        self,
        layout: Layout,
        ids: Sequence[int],
        observations: Any,
        infos: Any,
        first_keys: Collection[Any] | None = None,
    ) -> None:
        self.ids, self._layout, self._infos, self._first_keys = ids, layout, infos, first_keys
        self.columns = layout.columns(as_numpy(observations), len(ids), "observations")
        self._by_row: list[Info] | None = None

    def info(self, place: int) -> Info:
        if self._by_row is None:
            self._by_row = info_columns.split(as_numpy(self._infos), len(self.ids))
        return self._by_row[place]

    # After an ending under same-step autoreset, a row holds parts of two episodes.

    def final_observation(self, place: int) -> _Row:
        infos = self._infos
        # A list is what Gymnasium's DictInfoToList leaves.
        final = infos["final_obs"][place] if isinstance(infos, dict) else infos[place]["final_obs"]
        leaves, owner = self._layout.leaves, f"env {self.ids[place]}"
        parts = [leaf.pick(as_numpy(final), "final_obs", owner) for leaf in leaves]
        return tuple(
            np.array(part, column.dtype) if leaf.is_array else snapshot(part)
            for leaf, part, column in zip(leaves, parts, self.columns, strict=True)
        )

    def final_info(self, place: int) -> Info:
        return {**self.info(place).get("final_info", {}), **self._of_wrappers(place)}

    def first_info(self, place: int) -> Info:
        info = self.info(place)
        earlier = (*FINAL_KEYS, *self._of_wrappers(place)) if "final_obs" in info else ()
        return {key: item for key, item in info.items() if key not in earlier}

    def _of_wrappers(self, place: int) -> Info:
        """A vector wrapper's other keys are about the step, and so about the ended episode."""
        return {
            key: item
            for key, item in self.info(place).items()
            if key not in FINAL_KEYS
            and (_is_statistics(item) or not (self._first_keys is None or key in self._first_keys))
        }


def _is_statistics(value: Any) -> bool:
    """RecordEpisodeStatistics' report, which we know by its form wherever that wrapper is."""
    return isinstance(value, dict) and value.keys() >= {"r", "l", "t"}


class _Running:
    """An episode so far."""

    def __init__(self, seed: int | None, observation: _Row, infos: list[Info]) -> None:
        self.seed, self.infos = seed, infos
        self.results = [(*observation, None)]
        """Each observation's leaves, and then the reward that came with it."""
        self.actions: list[_Row] = []
        self.extras: list[dict[Any, Any]] = []


class EpisodeBuilder:
    """Holds the episodes that are running, by env id. Rows of any other env are passed over."""

    def __init__(self, envs: Any, is_same_step: bool, keeps_infos: bool) -> None:
        self._spaces = envs.single_observation_space, envs.single_action_space
        self.observations, self.actions = (Layout(space) for space in self._spaces)
        self._is_same_step, self._keeps_infos = is_same_step, keeps_infos
        self.running: dict[int, _Running] = {}

    def begin(self, batch: Batch, place: int, seed: int | None) -> None:
        infos = []
        if self._keeps_infos:
            infos = [snapshot((batch.first_info if self._is_same_step else batch.info)(place))]
        row = tuple([snapshot(column[place]) for column in batch.columns])
        self.running[batch.ids[place]] = _Running(seed, row, infos)

    def _rows(self, ids: Sequence[int], columns: list[Array]) -> Iterable[tuple[_Running, _Row]]:
        episodes: list[Any] = [*map(self.running.get, ids)]
        if None in episodes:  # Rows are views, which must not keep those of other envs alive.
            places = [place for place, episode in enumerate(episodes) if episode]
            episodes, columns = [*filter(None, episodes)], [column[places] for column in columns]
        return zip(episodes, zip(*columns, strict=False), strict=False)

    def note_actions(self, ids: Sequence[int], actions: Any, extras: Extras) -> None:
        for episode, row in self._rows(ids, self.actions.columns(as_numpy(actions), len(ids))):
            episode.actions.append(row)
        for episode, row in self._rows(ids, list(extras.values())) if extras else ():
            episode.extras.append(dict(zip(extras, row, strict=True)))

    def note_results(
        self, batch: Batch, rewards: Any, terminated: Array, truncated: Array, lost: Collection[int]
    ) -> list[Episode]:
        """Returns the episodes that have ended. One that was lost at once has no steps."""
        ids, running = batch.ids, self.running
        rewards = np.array(as_numpy(rewards))
        rewards = rewards if rewards.ndim > 1 else rewards.astype(float)
        for episode, row in self._rows(ids, [*batch.columns, rewards]):
            episode.results.append(row)
        for place, env_id in enumerate(ids) if self._keeps_infos else ():
            if env_id in running:
                running[env_id].infos.append(snapshot(batch.info(place)))
        ended = np.logical_or(terminated, truncated).nonzero()[0].tolist()
        return [
            self._end(batch, place, bool(terminated[place]), bool(truncated[place]), lost)
            for place in ended
            if ids[place] in running
        ]

    def _end(
        self, batch: Batch, place: int, terminated: bool, truncated: bool, lost: Collection[int]
    ) -> Episode:
        env_id = batch.ids[place]
        episode, is_lost = self.running.pop(env_id), env_id in lost
        if is_lost:  # That step never finished: its result only reports the loss.
            del episode.results[-1], episode.actions[-1], episode.infos[-1:], episode.extras[-1:]
        elif self._is_same_step:
            episode.results[-1] = (*batch.final_observation(place), episode.results[-1][-1])
            episode.infos[-1:] = [snapshot(batch.final_info(place))] if self._keeps_infos else []
        *observations, rewards = zip(*episode.results, strict=True)
        return Episode(
            _stack(self.observations, observations),
            _stack(self.actions, [*zip(*episode.actions, strict=True)]) if rewards[1:] else None,
            np.array(rewards[1:]),
            *(terminated, truncated, is_lost, env_id, *self._spaces),
            seed=episode.seed,
            infos=episode.infos if self._keeps_infos else None,
            extras=_stack_extras(episode.extras) if episode.extras else {},
        )


def _stack_extras(steps: list[dict[Any, Any]]) -> dict[Any, Array]:
    require_same_keys(steps)
    return {key: stack_ragged([each[key] for each in steps]) for key in steps[0]}


def _stack(layout: Layout, values_by_leaf: list[Any]) -> Any:
    if layout.is_one_array:
        return layout.batch([np.array(values_by_leaf[0])])
    pairs = zip(layout.leaves, values_by_leaf, strict=True)
    return layout.batch(
        [np.array(values) if leaf.is_array else object_array(values) for leaf, values in pairs]
    )
