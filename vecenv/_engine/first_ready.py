"""A pool whose members step at their own pace, and are collected as they finish."""

from __future__ import annotations

import collections
import itertools
import math
import multiprocessing
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np

from vecenv._engine.infos import Info
from vecenv._engine.lanes import Job
from vecenv._engine.pool import Pool
from vecenv._wording import name_envs
from vecenv.errors import AlreadyPendingCallError


class FirstReadyPool(Pool):
    """For members of one row each, with infos by row. Idle members still take lock-step calls."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self.busy: dict[int, None] = {}
        """Members that were sent something and have not been taken since, oldest first."""
        self._running: list[Job] = []
        self._ready: collections.deque[tuple[int, Info]] = collections.deque()
        super().__init__(*arguments, **keywords)

    def checked_ids(self, env_ids: Any) -> list[int]:
        """`env_ids` as a list of distinct members, none of them busy."""
        self.settle()
        ids = np.atleast_1d(env_ids).tolist()
        for env_id in ids:
            if not isinstance(env_id, int) or isinstance(env_id, bool):
                raise TypeError(f"Env ids must be integers, got {env_id!r}.")
            if not 0 <= env_id < self.num_members:
                raise ValueError(f"There is no env {env_id}: ids end at {self.num_members - 1}.")
        if len(set(ids)) < len(ids):
            repeated = [env_id for env_id, count in collections.Counter(ids).items() if count > 1]
            raise ValueError(f"The ids name {name_envs(repeated)} more than once.")
        if busy := [env_id for env_id in ids if env_id in self.busy]:
            raise self.machine.error_class(AlreadyPendingCallError)(
                f"Still busy: {name_envs(busy)}. An env takes nothing new until its last result "
                "has been received.",
                "step",
            )
        return ids  # type: ignore[no-any-return]

    def send_reset(self, keywords: Mapping[int, dict[str, Any]]) -> None:
        """Reset every member, dropping whatever is under way."""
        self.settle()
        jobs = self._reset_jobs(keywords)
        self._abandon()
        self._launch(jobs, list(keywords))
        self._note_resets(keywords)

    def send_step(self, actions: Any, members: list[int]) -> None:
        self._launch(self._step_jobs(actions, members), members)

    def _launch(self, jobs: list[Job], members: Sequence[int]) -> None:
        self.machine.interrupted = True
        self.busy.update(dict.fromkeys(members))
        self._running += jobs
        self._dispatcher.submit(jobs)
        self.machine.interrupted = False

    def gather(self, count: int, timeout: float | None) -> int:
        """Wait until `count` members are ready or the time is up. Returns how many are."""
        self.settle()
        deadline = math.inf if timeout is None else monotonic() + timeout
        self.machine.interrupted = True
        try:
            # Even with enough in hand, look once: a worker that has finished may have work queued.
            in_time = self._dispatcher.advance(0.0) or monotonic() < deadline
            while not (failed := self._harvest()) and len(self._ready) < count and in_time:
                in_time = self._dispatcher.advance(deadline)
        except multiprocessing.TimeoutError:
            self.machine.interrupted = bool(self._dispatcher.fatal)
            raise
        self.machine.interrupted = False
        self._raise_failure(failed)
        return len(self._ready)

    def _harvest(self) -> list[Job]:
        """Move finished members to the ready queue. Returns the jobs that failed."""
        finished = [job for job in self._running if job.done]
        if finished:
            self._running = [job for job in self._running if not job.done]
        for job in finished:
            infos = dict(itertools.chain.from_iterable(part.items() for part in job.values))
            for member in job.members:
                if member in job.failures or None in job.failures:
                    self.needs_reset.add(member)
                    del self.busy[member]
                else:
                    self._ready.append((member, infos.get(member, {})))
        return [job for job in finished if job.failures]

    def take(self, count: int) -> tuple[list[int], list[Info]]:
        """The members that have been ready longest, so none starves, and their infos."""
        self.machine.interrupted = True
        taken = [self._ready.popleft() for _ in range(count)]
        for member, _ in taken:
            del self.busy[member]
        self.machine.interrupted = False
        return [member for member, _ in taken], [info for _, info in taken]

    def _abandon(self) -> None:
        self.machine.interrupted = True
        self.busy.clear()
        self._running.clear()
        self._ready.clear()
        super()._abandon()
