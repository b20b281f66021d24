"""Turning batches, step by step, into episodes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data import infos as info_columns
from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy, snapshot
from vecenv._policy.episodes import Episode
from vecenv._policy.history import History, join_rows
from vecenv._policy.signature import Extras, require_same_keys, stack_ragged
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


class _Running(NamedTuple):
    """An episode so far, but for the steps' arrays, which are in the builder's histories."""

    seed: int | None
    first_observation: list[Array]
    """For each leaf, a column of one row."""
    infos: list[Info]
    extras: list[dict[Any, Any]]


class EpisodeBuilder:
    """Holds the episodes that are running, by env id. Rows of any other env are passed over."""

    def __init__(self, envs: Any, is_same_step: bool, keeps_infos: bool) -> None:
        self._spaces = envs.single_observation_space, envs.single_action_space
        self.observations, self.actions = (Layout(space) for space in self._spaces)
        self._is_same_step, self._keeps_infos = is_same_step, keeps_infos
        self.running: dict[int, _Running] = {}
        self._is_running = np.zeros(envs.num_envs, np.bool_)
        self._action_history, self._result_history = History(envs.num_envs), History(envs.num_envs)

    def begin(self, batch: Batch, place: int, seed: int | None) -> None:
        env_id, infos = batch.ids[place], []
        if self._keeps_infos:
            infos = [snapshot((batch.first_info if self._is_same_step else batch.info)(place))]
        first = [column[place : place + 1].copy() for column in batch.columns]
        self.running[env_id], self._is_running[env_id] = _Running(seed, first, infos, []), True

    def _add(self, history: History, ids: Sequence[int], columns: list[Array]) -> None:
        env_ids = np.arange(ids.start, ids.stop) if type(ids) is range else np.array(ids, np.intp)
        if len(places := self._is_running[env_ids].nonzero()[0]):
            history.add(env_ids[places], [column.take(places, 0) for column in columns])

    def note_actions(self, ids: Sequence[int], actions: Any, extras: Extras) -> None:
        self._add(self._action_history, ids, self.actions.columns(as_numpy(actions), len(ids)))
        for place, env_id in enumerate(ids) if extras else ():
            if episode := self.running.get(env_id):
                episode.extras.append({key: snapshot(rows[place]) for key, rows in extras.items()})

    def note_results(
        self, batch: Batch, rewards: Any, terminated: Array, truncated: Array, lost: Collection[int]
    ) -> list[Episode]:
        """Returns the episodes that have ended. One that was lost at once has no steps."""
        ids, running = batch.ids, self.running
        rewards = np.asarray(as_numpy(rewards))
        rewards = rewards if rewards.ndim > 1 else rewards.astype(float, copy=False)
        self._add(self._result_history, ids, [*batch.columns, rewards])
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
        seed, first, infos, extras = self.running.pop(env_id)
        self._is_running[env_id] = False
        actions, results = self._action_history.take(env_id), self._result_history.take(env_id)
        if is_lost := env_id in lost:  # That step never finished: its result only reports the loss.
            actions, results = ([column[:-1] for column in each] for each in (actions, results))
            del infos[-1:], extras[-1:]
        rewards = results.pop()
        observations = [join_rows(pair) for pair in zip(first, results, strict=True)]
        if self._is_same_step and not is_lost:
            for column, part in zip(observations, batch.final_observation(place), strict=True):
                column[-1] = part
            infos[-1:] = [snapshot(batch.final_info(place))] if self._keeps_infos else []
        return Episode(
            self.observations.batch(observations),
            self.actions.batch(actions) if len(rewards) else None,
            rewards,
            *(terminated, truncated, is_lost, env_id, *self._spaces),
            seed=seed,
            infos=infos if self._keeps_infos else None,
            extras=_stack_extras(extras) if extras else {},
        )


def _stack_extras(steps: list[dict[Any, Any]]) -> dict[Any, Array]:
    require_same_keys(steps)
    return {key: stack_ragged([each[key] for each in steps]) for key in steps[0]}
