"""Turning batches, step by step, into episodes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, snapshot
from vecenv._policy.actions import as_arrays
from vecenv._policy.batch import Batch
from vecenv._policy.episodes import Episode
from vecenv._policy.extras import Extras, stack_steps
from vecenv._policy.history import History
from vecenv.utils import create_empty_array


class _Running(NamedTuple):
    """An episode so far. Its actions, rewards and later observations are in the histories."""

    seed: int | None
    first_observation: list[Array]
    """For each leaf, a column of one row."""
    infos: list[Info]
    extras: list[dict[Any, Any]]


class EpisodeBuilder:
    """Holds the episodes that are running, by env id. Rows of any other env are passed over."""

    def __init__(self, envs: Any, is_same_step: bool, keeps_infos: bool) -> None:
        observation_space = envs.single_observation_space
        self._action_space = envs.single_action_space
        self._new_episode = functools.partial(
            Episode, observation_space=observation_space, action_space=self._action_space
        )
        self.observations = Layout(observation_space)
        self.actions = Layout(self._action_space)
        self._is_same_step, self._keeps_infos = is_same_step, keeps_infos
        self.running: dict[int, _Running] = {}
        self.is_running = np.zeros(envs.num_envs, np.bool_)
        self.lengths = np.zeros(envs.num_envs, np.int64)
        self._action_history, self._result_history = History(envs.num_envs), History(envs.num_envs)

    def begin(self, batch: Batch, place: int, seed: int | None) -> None:
        infos = []
        if self._keeps_infos:
            info = batch.first_info(place) if self._is_same_step else batch.info(place)
            infos.append(snapshot(info))
        first = [column[place : place + 1].copy() for column in batch.columns]
        env_id = batch.ids[place]
        self.running[env_id] = _Running(seed, first, infos, [])
        self.is_running[env_id] = True

    def _add(self, history: History, env_ids: Array, columns: list[Array]) -> Array:
        """Add the rows of the envs that have a running episode, and return their ids."""
        is_running = self.is_running[env_ids]
        if not is_running.all():
            places = is_running.nonzero()[0]
            env_ids, columns = env_ids[places], [column.take(places, 0) for column in columns]
        if len(env_ids):
            history.add(env_ids, columns)
        return env_ids

    def note_actions(self, env_ids: Array, columns: list[Array], extras: Extras) -> None:
        self._add(self._action_history, env_ids, columns)
        if not extras:
            return
        for place, env_id in enumerate(env_ids.tolist()):
            if episode := self.running.get(env_id):
                episode.extras.append({key: snapshot(rows[place]) for key, rows in extras.items()})

    def note_results(
        self, batch: Batch, env_ids: Array, rewards: Any, terminated: Array, truncated: Array
    ) -> list[Episode]:
        """Returns the episodes that have ended. One that was lost at once has no steps."""
        rewards = np.asarray(as_arrays(rewards))
        if rewards.ndim == 1:
            rewards = rewards.astype(float, copy=False)
        stepped = self._add(self._result_history, env_ids, [*batch.columns, rewards])
        self.lengths[stepped] += 1
        if self._keeps_infos:
            for place, env_id in enumerate(batch.ids):
                if env_id in self.running:
                    self.running[env_id].infos.append(snapshot(batch.info(place)))
        return [
            self._end(batch, place, bool(terminated[place]), bool(truncated[place]))
            for place in np.logical_or(terminated, truncated).nonzero()[0].tolist()
            if batch.ids[place] in self.running
        ]

    def lost_in_reset(self, batch: Batch, env_id: int, seed: int | None) -> Episode:
        """The empty episode of an env that was lost in the reset that was to begin it."""
        return self._new_episode(
            observations=self.observations.batch([column[:0].copy() for column in batch.columns]),
            actions=create_empty_array(self._action_space, n=0),
            rewards=np.zeros(0),
            terminated=False,
            truncated=True,
            restarted=True,
            env_id=env_id,
            seed=seed,
            infos=[] if self._keeps_infos else None,
        )

    def _end(self, batch: Batch, place: int, terminated: bool, truncated: bool) -> Episode:
        env_id = batch.ids[place]
        seed, first, infos, extras = self.running.pop(env_id)
        self.is_running[env_id], self.lengths[env_id] = False, 0
        actions = self._action_history.take(env_id)
        *observations, rewards = self._result_history.take(env_id, first)
        is_lost = env_id in batch.lost
        if is_lost:  # The last step never finished. Its row only reports the loss.
            actions = [column[:-1] for column in actions]
            observations = [column[:-1] for column in observations]
            rewards, infos, extras = rewards[:-1], infos[:-1], extras[:-1]
        elif self._is_same_step:  # The last row is that of the next episode's reset.
            for column, part in zip(observations, batch.final_observation(place), strict=True):
                column[-1] = part
            if self._keeps_infos:
                infos[-1] = snapshot(batch.final_info(place))
        if len(rewards):
            action_batch = self.actions.batch(actions)
        else:
            action_batch = create_empty_array(self._action_space, n=0)
        return self._new_episode(
            observations=self.observations.batch(observations),
            actions=action_batch,
            rewards=rewards,
            terminated=terminated,
            truncated=truncated,
            restarted=is_lost,
            env_id=env_id,
            seed=seed,
            infos=infos if self._keeps_infos else None,
            extras=stack_steps(extras),
        )
