"""What `collect` is to gather: so many episodes or steps, or one episode for each task."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import Any

from vecenv._data.values import as_numpy, is_count
from vecenv._engine import Keywords
from vecenv._policy.episodes import Episode
from vecenv.envs._arguments import expand_options

_MOST_LOSSES_OF_A_TASK = 10


class Quotas:
    """Each env's share is fixed beforehand, so short episodes are not favoured."""

    def __init__(self, unit: str, total: int, num_envs: int) -> None:
        if not is_count(total):
            raise ValueError(f"`n_{unit}` must be a positive integer, got {total!r}.")
        total = int(total)
        self.unit, self.total = unit, total
        self.left = [total // num_envs + (i < total % num_envs) for i in range(num_envs)]
        self.episodes: list[Episode] = []
        self._unmet = min(total, num_envs)

    @property
    def is_met(self) -> bool:
        return not self._unmet

    def wants(self, env_id: int) -> bool:
        return self.left[env_id] > 0

    def seed_of(self, env_id: int) -> None:
        return None

    def accept(self, episode: Episode, progress: Callable[[int], Any]) -> None:
        if length := len(episode):
            amount = length if self.unit == "step" else 1
            progress(min(amount, self.left[episode.env_id]))
            self.left[episode.env_id] -= amount
            self._unmet -= not self.wants(episode.env_id)
            self.episodes.append(episode)


class Tasks:
    """An env takes the next task when it is free: of all, or with `env_ids` of its own."""

    unit = "episode"

    def __init__(self, seeds: Any, options: Any, env_ids: Any, num_envs: int) -> None:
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
        self._env_of = _checked_env_ids(env_ids, self.total, num_envs)
        self._waiting: dict[int | None, collections.deque[int]] = collections.defaultdict(
            collections.deque
        )
        """The tasks that are not begun, by the env that must run them. None is for any env."""
        for task, env_id in enumerate(self._env_of):
            self._waiting[env_id].append(task)
        self._task_of: dict[int, int] = {}
        self._losses: collections.Counter[int] = collections.Counter()
        self._finished: dict[int, Episode] = {}

    @property
    def episodes(self) -> list[Episode]:
        return [self._finished[task] for task in sorted(self._finished)]

    @property
    def is_met(self) -> bool:
        return len(self._finished) == self.total

    def wants(self, env_id: int) -> bool:
        return env_id in self._task_of

    def seed_of(self, env_id: int) -> int:
        return int(self._seeds[self._task_of[env_id]])

    def hand_out(self, env_ids: Iterable[int]) -> dict[int, Keywords]:
        """Give tasks to those of these envs that have none. Returns their resets' keywords."""
        given = {}
        for env_id in env_ids:
            waiting = self._waiting.get(env_id) or self._waiting.get(None)
            if waiting and env_id not in self._task_of:
                task = self._task_of[env_id] = waiting.popleft()
                given[env_id] = {"seed": self.seed_of(env_id), "options": self._options[task]}
        return given

    def accept(self, episode: Episode, progress: Callable[[int], Any]) -> None:
        if episode.restarted:
            return self.take_back(episode.env_id)
        self._finished[self._task_of.pop(episode.env_id)] = episode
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
        self._waiting[self._env_of[task]].appendleft(task)


def _checked_env_ids(env_ids: Any, num_tasks: int, num_envs: int) -> list[int | None]:
    if env_ids is None:
        return [None] * num_tasks
    if not isinstance(env_ids, Iterable):
        raise TypeError(
            f"`episode_env_ids` must be a list with an id for each seed, got {env_ids!r}."
        )
    given = [as_numpy(env_id) for env_id in env_ids]
    if len(given) != num_tasks:
        raise ValueError(f"`episode_env_ids` has {len(given)} entries for {num_tasks} seeds.")
    for env_id in given:
        if not is_count(env_id, least=0) or isinstance(env_id, bool) or env_id >= num_envs:
            raise ValueError(
                f"`episode_env_ids` must be integers from 0 to {num_envs - 1}, got {env_id!r}."
            )
    return [int(env_id) for env_id in given]
