"""What `collect` is to gather: so many episodes or steps, or one episode for each task."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.values import Array, as_numpy, is_count, listed
from vecenv._engine import Keywords
from vecenv._policy.episodes import Episode
from vecenv.envs._arguments import expand_options

_MOST_LOSSES_IN_A_ROW = 10


class Finished(NamedTuple):
    """An episode that counts."""

    episode: Episode
    rank: int
    """Its place in the list that `collect` returns."""
    amount: int
    """How many episodes or steps it adds to the progress bar."""


class Quotas:
    """Each env's share is fixed beforehand, so short episodes are not favoured."""

    def __init__(self, unit: str, total: int, num_envs: int) -> None:
        if not is_count(total) or total > np.iinfo(np.int64).max:
            raise ValueError(f"`n_{unit}` must be a positive integer, got {total!r}.")
        self.unit, self.total = unit, int(total)
        share, rest = divmod(self.total, num_envs)
        self._left = np.full(num_envs, share, np.int64)
        """How many episodes or steps each env still owes."""
        self._left[:rest] += 1
        self.wanted: Array = self._left > 0
        """The envs that have work to do."""
        self._unmet = min(self.total, num_envs)
        self._num_accepted = 0
        self._losses_in_a_row = [0] * num_envs

    @property
    def is_met(self) -> bool:
        return not self._unmet

    def seed_of(self, env_id: int) -> None:
        return None

    def hand_out(self, env_ids: Iterable[int]) -> dict[int, Keywords]:
        return {}

    def on_last_episode(self, lengths: Array) -> Array:
        """The envs that are done if the next step ends their episodes, now of these `lengths`."""
        amounts = lengths + 1 if self.unit == "step" else 1
        return self.wanted & (self._left <= amounts)

    def accept(self, episode: Episode, is_bystander: bool) -> Finished | None:
        """Count an episode that has ended. Returns None if it does not count."""
        env_id = episode.env_id
        if not len(episode):
            self._losses_in_a_row[env_id] += 1
            losses = self._losses_in_a_row[env_id]
            if losses > _MOST_LOSSES_IN_A_ROW:
                raise RuntimeError(
                    f"Env {env_id} has been lost {losses} times in a row before "
                    "it finished a step. The log of the restarts has the cause."
                )
            return None
        left = int(self._left[env_id])
        amount = min(left, len(episode) if self.unit == "step" else 1)
        self._left[env_id], self._losses_in_a_row[env_id] = left - amount, 0
        if amount == left:
            self.wanted[env_id] = False
            self._unmet -= 1
        self._num_accepted += 1
        return Finished(episode, self._num_accepted, amount)


class Tasks:
    """A *task* is a seed with its options. A free env takes the next one that it may run."""

    unit = "episode"

    def __init__(
        self, seeds: Any, options: Any, env_ids: Any, retries: Any, num_envs: int, are_alike: bool
    ) -> None:
        if not isinstance(seeds, Iterable):
            raise TypeError(f"`episode_seeds` must be a list of seeds, got {seeds!r}.")
        self._seeds = [as_numpy(seed) for seed in listed(seeds, "`episode_seeds`")]
        for seed in self._seeds:
            if not is_count(seed, least=0):
                raise ValueError(f"`episode_seeds` must be non-negative integers, got {seed!r}.")
        if retries is not None and not is_count(retries, least=0):
            raise ValueError(f"`retries` must be a count or None, got {retries!r}.")
        self.total, self.retries = len(self._seeds), retries
        if isinstance(options, list | tuple) and len(options) != self.total:
            raise ValueError(f"`options` has {len(options)} entries for {self.total} seeds.")
        self._options = expand_options(options, self.total)
        self._env_of: Sequence[int | None]
        """For each task, the env that must run it, or None if any env may."""
        if env_ids is not None:
            self._env_of = _checked_env_ids(env_ids, self.total, num_envs)
        elif are_alike:
            self._env_of = [None] * self.total
        else:
            self._env_of = [task % num_envs for task in range(self.total)]
        self._waiting: dict[int | None, collections.deque[int]]
        """The tasks that are not begun, by their entry of `_env_of`."""
        self._waiting = collections.defaultdict(collections.deque)
        for task, env_id in enumerate(self._env_of):
            self._waiting[env_id].append(task)
        self._task_of: dict[int, int] = {}
        self.wanted: Array = np.zeros(num_envs, np.bool_)
        self._losses: collections.Counter[int] = collections.Counter()
        self._unmet = self.total

    @property
    def is_met(self) -> bool:
        return not self._unmet

    def seed_of(self, env_id: int) -> int:
        return int(self._seeds[self._task_of[env_id]])

    def hand_out(self, env_ids: Iterable[int]) -> dict[int, Keywords]:
        """Give tasks to those of these envs that have none. Returns their resets' keywords."""
        given = {}
        for env_id in env_ids:
            waiting = self._waiting.get(env_id) or self._waiting.get(None)
            if waiting and env_id not in self._task_of:
                task = self._task_of[env_id] = waiting.popleft()
                self.wanted[env_id] = True
                given[env_id] = {"seed": self.seed_of(env_id), "options": self._options[task]}
        return given

    def on_last_episode(self, lengths: Array) -> Array:
        """All envs: the next episode needs the next task's seed, which an autoreset lacks."""
        return np.ones_like(self.wanted)

    def accept(self, episode: Episode, is_bystander: bool) -> Finished | None:
        """Count an episode that has ended. Returns None if its task is to be run again.

        A bystander was lost because another env crashed their worker, so it spends no retry.
        """
        task = self._task_of.pop(episode.env_id)
        self.wanted[episode.env_id] = False
        if episode.restarted:
            if not is_bystander:
                self._losses[task] += 1
            losses = self._losses[task]
            allowed = _MOST_LOSSES_IN_A_ROW if self.retries is None else self.retries
            if losses <= allowed:
                self._waiting[self._env_of[task]].appendleft(task)
                return None
            if self.retries is None:
                raise RuntimeError(
                    f"The episode of seed {self._seeds[task]} has lost its env {losses} times. The "
                    "log of the restarts has the cause. To go on without it, pass `retries`."
                )
        self._unmet -= 1
        return Finished(episode, task, 1)


def _checked_env_ids(env_ids: Any, num_tasks: int, num_envs: int) -> list[int]:
    if not isinstance(env_ids, Iterable):
        raise TypeError(
            f"`episode_env_ids` must be a list with an id for each seed, got {env_ids!r}."
        )
    given = [as_numpy(env_id) for env_id in listed(env_ids, "`episode_env_ids`")]
    if len(given) != num_tasks:
        raise ValueError(f"`episode_env_ids` has {len(given)} entries for {num_tasks} seeds.")
    for env_id in given:
        if not is_count(env_id, least=0) or isinstance(env_id, bool) or env_id >= num_envs:
            raise ValueError(
                f"`episode_env_ids` must be integers from 0 to {num_envs - 1}, got {env_id!r}."
            )
    return [int(env_id) for env_id in given]
