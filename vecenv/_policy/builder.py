"""Turning batches, step by step, into episodes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data import infos as info_columns
from vecenv._data.infos import FINAL_KEYS, RESTARTED, Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy, snapshot
from vecenv._engine import StepResult
from vecenv._policy.episodes import Episode
from vecenv._policy.history import History
from vecenv._policy.signature import Extras, as_arrays, require_same_keys, stack_ragged
from vecenv.utils import create_empty_array

_Row = tuple[Any, ...]
"""One env's value of each leaf."""


class Batch:
    """What a reset or a step gave for the envs `ids`, as NumPy.

    `result` is the engine's, if the envs are ours. `infos` are None if no wrapper has changed its.
    `reset_keys` are the info keys that resets have given, those of wrappers included.
    """

    def __init__(
        self,
        layout: Layout,
        ids: Sequence[int],
        observations: Any,
        infos: Any,
        result: StepResult | None,
        reset_keys: Collection[Any] = (),
    ) -> None:
        self.ids, self._layout, self._infos = ids, layout, infos
        self._result, self._reset_keys = result, reset_keys
        self.lost = set(result.restarted if result else ())
        self.columns = layout.columns(as_arrays(observations), len(ids), "observations", copy=False)

    @functools.cached_property
    def _own_infos(self) -> list[Info] | None:
        return self._result.shown_infos() if self._result else None

    @functools.cached_property
    def _by_row(self) -> list[Info]:
        if self._infos is None:
            return self._own_infos or []
        return info_columns.split(as_numpy(self._infos), len(self.ids))

    def info(self, place: int) -> Info:
        info = self._by_row[place]
        if self._infos is None or not self._own_infos:
            return info
        return _in_order_of(self._own_infos[place], info)

    # After an ending under same-step autoreset, a row holds parts of two episodes.

    def final_observation(self, place: int) -> _Row:
        infos = self._infos
        if infos is None and self._result and (ending := self._result.endings.get(self.ids[place])):
            final = ending.observation
        elif isinstance(infos, dict):
            final = infos["final_obs"][place]
        else:  # A list is what Gymnasium's DictInfoToList leaves.
            final = self._by_row[place]["final_obs"]
        leaves, owner = self._layout.leaves, f"env {self.ids[place]}"
        parts = [leaf.pick(as_arrays(final), "final_obs", owner) for leaf in leaves]
        return tuple(
            np.array(part, column.dtype) if leaf.is_array else snapshot(part)
            for leaf, part, column in zip(leaves, parts, self.columns, strict=True)
        )

    def final_info(self, place: int) -> Info:
        return {**self.info(place).get("final_info", {}), **self._of_wrappers(place)}

    def first_info(self, place: int) -> Info:
        info = self.info(place)
        earlier = [*FINAL_KEYS, *self._of_wrappers(place)] if "final_obs" in info else []
        earlier += [RESTARTED] * (self.ids[place] in self.lost)
        return {key: item for key, item in info.items() if key not in earlier}

    def _of_wrappers(self, place: int) -> Info:
        """A vector wrapper's other keys are about the step, and so about the ended episode."""
        own = self._own_infos and self._own_infos[place]
        return {
            key: item
            for key, item in self.info(place).items()
            if key not in FINAL_KEYS
            and (_is_statistics(item) or not (own is None or key in own or key in self._reset_keys))
        }


def _in_order_of(own: Info, joined: Info) -> Info:
    """In a batch, the order of one env's keys depends on the other envs."""
    ordered = {key: joined[key] for key in own if key in joined} | joined
    for key, value in ordered.items():
        if type(value) is dict and type(own.get(key)) is dict:
            ordered[key] = _in_order_of(own[key], value)
    return ordered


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
        self.is_running = np.zeros(envs.num_envs, np.bool_)
        self.lengths = np.zeros(envs.num_envs, np.int64)
        self._action_history, self._result_history = History(envs.num_envs), History(envs.num_envs)

    def begin(self, batch: Batch, place: int, seed: int | None) -> None:
        env_id, infos = batch.ids[place], []
        if self._keeps_infos:
            infos = [snapshot((batch.first_info if self._is_same_step else batch.info)(place))]
        first = [column[place : place + 1].copy() for column in batch.columns]
        self.running[env_id], self.is_running[env_id] = _Running(seed, first, infos, []), True

    def _add(self, history: History, env_ids: Array, columns: list[Array]) -> Array:
        """Returns the envs whose rows were added."""
        is_running = self.is_running[env_ids]
        if not is_running.all():
            places = is_running.nonzero()[0]
            env_ids, columns = env_ids[places], [column.take(places, 0) for column in columns]
        if len(env_ids):
            history.add(env_ids, columns)
        return env_ids

    def note_actions(self, ids: Array, columns: list[Array], extras: Extras) -> None:
        self._add(self._action_history, ids, columns)
        for place, env_id in enumerate(ids.tolist()) if extras else ():
            if episode := self.running.get(env_id):
                episode.extras.append({key: snapshot(rows[place]) for key, rows in extras.items()})

    def note_results(
        self, batch: Batch, env_ids: Array, rewards: Any, terminated: Array, truncated: Array
    ) -> list[Episode]:
        """Returns the episodes that have ended. One that was lost at once has no steps."""
        ids, running = batch.ids, self.running
        rewards = np.asarray(as_arrays(rewards))
        rewards = rewards if rewards.ndim > 1 else rewards.astype(float, copy=False)
        self.lengths[self._add(self._result_history, env_ids, [*batch.columns, rewards])] += 1
        for place, env_id in enumerate(ids) if self._keeps_infos else ():
            if env_id in running:
                running[env_id].infos.append(snapshot(batch.info(place)))
        ended = np.logical_or(terminated, truncated).nonzero()[0].tolist()
        return [
            self._end(batch, place, bool(terminated[place]), bool(truncated[place]))
            for place in ended
            if ids[place] in running
        ]

    def unbegun(self, batch: Batch, env_id: int, seed: int | None) -> Episode:
        """For an env that was lost in the reset that was to begin its episode."""
        observations = self.observations.batch([column[:0].copy() for column in batch.columns])
        infos: list[Info] | None = [] if self._keeps_infos else None
        outcome = np.zeros(0), False, True, True
        return Episode(
            observations, self._no_actions(), *outcome, env_id, *self._spaces, seed, infos
        )

    def _no_actions(self) -> Any:
        return create_empty_array(self._spaces[1], n=0)

    def _end(self, batch: Batch, place: int, terminated: bool, truncated: bool) -> Episode:
        env_id = batch.ids[place]
        seed, first, infos, extras = self.running.pop(env_id)
        self.is_running[env_id], self.lengths[env_id] = False, 0
        actions = self._action_history.take(env_id)
        *observations, rewards = self._result_history.take(env_id, first)
        if is_lost := env_id in batch.lost:  # That step never finished: it only reports the loss.
            actions, observations = ([c[:-1] for c in each] for each in (actions, observations))
            rewards = rewards[:-1]
            del infos[-1:], extras[-1:]
        if self._is_same_step and not is_lost:
            for column, part in zip(observations, batch.final_observation(place), strict=True):
                column[-1] = part
            infos[-1:] = [snapshot(batch.final_info(place))] if self._keeps_infos else []
        return Episode(
            self.observations.batch(observations),
            self.actions.batch(actions) if len(rewards) else self._no_actions(),
            rewards,
            *(terminated, truncated, is_lost, env_id, *self._spaces),
            seed=seed,
            infos=infos if self._keeps_infos else None,
            extras=_stack_extras(extras) if extras else {},
        )


def _stack_extras(steps: list[dict[Any, Any]]) -> dict[Any, Array]:
    require_same_keys(steps)
    return {key: stack_ragged([each[key] for each in steps]) for key in steps[0]}
