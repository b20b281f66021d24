"""A profile's part in a worker: timing each env's turns."""

from __future__ import annotations

import dataclasses
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.values import Array
from vecenv._engine.hooks import RESETTING, EnvHook
from vecenv._engine.messages import FeatureRequest, Reply

IDLE = 3
"""An activity beside those that the engine's hooks are told of."""
_ACTIVITIES = 4


class Reading(NamedTuple):
    """What a worker has timed since its last reading."""

    seconds: Array
    """By member and activity."""
    changes: Array
    """A row for each change of activity: the time, and the new activity."""
    cpu_seconds: float
    memory: int
    now: float


class Stopwatch(EnvHook):
    """The time until the next change belongs to the env and the activity that began last."""

    def __init__(self, num_members: int) -> None:
        self._nobody = num_members
        self._seconds = [0.0] * _ACTIVITIES * (num_members + 1)
        self._activity, self._slot, self._since = IDLE, -1, perf_counter()
        self._changes: list[float] = []
        self._cpu_seconds = self._cpu_since = 0.0
        self._suspended: dict[int, tuple[int, float]] = {}

    def before_env(self, index: int, activity: int) -> None:
        now = perf_counter()
        self._seconds[self._slot] += now - self._since
        self._slot, self._since = index * _ACTIVITIES + activity, now
        if activity != self._activity:
            if self._activity == IDLE:
                self._cpu_since = thread_time()
            elif activity == IDLE:
                self._cpu_seconds += thread_time() - self._cpu_since
            self._activity = activity
            self._changes += now, activity

    def before_other_code(self, activity: int) -> None:
        self.before_env(self._nobody, activity)

    def after_envs(self) -> None:
        self.before_env(self._nobody, IDLE)

    def on_suspend(self, index: int) -> None:
        self._suspended[index] = self._slot, perf_counter()

    def on_resume(self, index: int) -> None:
        """An async env's wait is its own time, though others wait meanwhile."""
        (slot, since), now = self._suspended[index], perf_counter()
        self._seconds[slot] += now - since
        self._suspended[index] = slot, now

    def successor(self) -> Stopwatch:
        """It runs on meanwhile, so that the new worker's start counts as part of the reset."""
        self.before_env(0, RESETTING)
        self._cpu_since = 0.0  # That is where the new process's clock begins.
        return self

    def read(self) -> Reading:
        import psutil

        seconds = np.reshape(self._seconds, (-1, _ACTIVITIES))[:-1]
        changes, memory = np.reshape(self._changes, (-1, 2)), psutil.Process().memory_info().rss
        return Reading(seconds, changes, self._cpu_seconds, memory, perf_counter())


@dataclasses.dataclass(kw_only=True)
class ReadStopwatch(FeatureRequest):
    """It also starts one in a worker that has none, as after a restart."""

    goes_on: bool

    def run(self, shard: Any, unfinished: Any) -> Reply:
        shard.unfinished, hooks, count = unfinished, shard.episodes.hooks, len(shard.member_ids)
        stopwatch = hooks.find(Stopwatch)
        hooks.remove(stopwatch)
        if self.goes_on:
            hooks.add(Stopwatch(count))
        return Reply(results=[(stopwatch or Stopwatch(count)).read()])
