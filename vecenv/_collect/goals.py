"""What `collect` is to gather: so many episodes or steps, or one episode for each task."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from vecenv._collect.episodes import Episode
from vecenv._data.values import as_numpy, is_count
from vecenv._engine import Keywords
from vecenv.envs._arguments import expand_options

_MOST_LOSSES_OF_A_TASK = 10


class Quotas:
    """Each env's share is fixed beforehand, so short episodes are not favoured."""

    def __init__(self, unit: str, total: int, num_envs: int) -> None:
        if not is_count(total):
            raise ValueError(f"`n_{unit}` must be a positive integer, got {total!r}.")
        self.unit, self.total = unit, total
        self.left = total // num_envs + (np.arange(num_envs) < total % num_envs)
        self.episodes: list[Episode] = []

    @property
    def is_met(self) -> bool:
        return not (self.left > 0).any()

    def wants(self, env_id: int) -> bool:
        return bool(self.left[env_id] > 0)

    def seed_of(self, env_id: int) -> None:
        return None

    def accept(self, episode: Episode, progress: Callable[[int], Any]) -> None:
        if len(episode):
            amount = len(episode) if self.unit == "step" else 1
            progress(min(amount, int(self.left[episode.env_id])))
            self.left[episode.env_id] -= amount
            self.episodes.append(episode)


class Tasks:
    """An env takes the next task when it is free."""

    unit = "episode"

    def __init__(self, seeds: Any, options: Any) -> None:
        if not isinstance(seeds, Iterable):
            raise TypeError(f"`episode_seeds` must be a list of seeds, got {seeds!r}.")
        self._seeds = [as_numpy(seed) for seed in seeds]
        for seed in self._seeds:
            if not is_count(seed, least=0):
                raise ValueError(f"`episode_seeds` must be non-negative integers, got {seed!r}.")
        self.total = len(self._seeds)
        if isinstance(options, list | tuple) and len(options) != self.total:
            raise ValueError(f"`options` has {len(options)} entries for {self.total} seeds.")
        self._options = expand_options(options, self.total)
        self.first_options = next(iter(self._options), None)
        self._waiting = collections.deque(range(self.total))
        self._task_of: dict[int, int] = {}
        self._losses: collections.Counter[int] = collections.Counter()
        self.episodes: list[Any] = [None] * self.total

    @property
    def is_met(self) -> bool:
        return not (self._waiting or self._task_of)

    def wants(self, env_id: int) -> bool:
        return env_id in self._task_of

    def seed_of(self, env_id: int) -> int:
        return int(self._seeds[self._task_of[env_id]])

    def hand_out(self, env_ids: Iterable[int]) -> dict[int, Keywords]:
        """Give tasks to those of these envs that have none. Returns their resets' keywords."""
        given = {}
        for env_id in env_ids:
            if self._waiting and env_id not in self._task_of:
                task = self._task_of[env_id] = self._waiting.popleft()
                given[env_id] = {"seed": self.seed_of(env_id), "options": self._options[task]}
        return given

    def accept(self, episode: Episode, progress: Callable[[int], Any]) -> None:
        if episode.restarted:
            return self.take_back(episode.env_id)
        self.episodes[self._task_of.pop(episode.env_id)] = episode
        progress(1)

    def take_back(self, env_id: int) -> None:
        """The env was lost, so its task is run again."""
        task = self._task_of.pop(env_id)
        self._losses[task] += 1
        if self._losses[task] > _MOST_LOSSES_OF_A_TASK:
            raise RuntimeError(
                f"The episode of seed {self._seeds[task]} has lost its env "
                f"{self._losses[task]} times. The log of the restarts has the cause."
            )
        self._waiting.appendleft(task)
