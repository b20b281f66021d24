"""The second way to wait on the scheduler: for whichever members finish first."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from vecenv._engine.messages import Reply
from vecenv._engine.pool.jobs import Job
from vecenv._engine.pool.results import split_by_row
from vecenv._engine.pool.scheduler import Scheduler


class FirstReady:
    """For members of one row each, with infos by row."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.underway: dict[int, None] = {}
        """Members that were sent something, and have not been taken since."""
        self.ready: dict[int, Reply] = {}
        """Those of them that have finished, in that order."""
        self._scheduler = scheduler

    def send(self, jobs: list[Job], members: Sequence[int]) -> None:
        self.underway.update(dict.fromkeys(members))
        for job in jobs:
            job.is_first_ready = True
        self._scheduler.submit(jobs)

    def gather(self, count: int, timeout: float | None) -> list[Job]:
        """Wait until `count` members are ready, the time is up, or jobs fail. Returns those."""
        scheduler = self._scheduler
        deadline = scheduler.deadline(timeout)
        # Even with enough in hand, look once: a worker that has finished may have work queued.
        in_time = scheduler.advance(0.0) or timeout != 0
        while not (failed := self._harvest()) and len(self.ready) < count and in_time:
            in_time = scheduler.advance(deadline)
        return failed

    def _harvest(self) -> list[Job]:
        finished, failed = self._scheduler.finished, []
        while finished:
            job = finished.popleft()
            replies = split_by_row(job.replies, job.members)
            self.ready.update(zip(job.members, replies, strict=True))
            for member in job.failed_members:
                del self.underway[member], self.ready[member]
            failed += [job] if job.failures else []
        return failed

    def take(self, count: int | None) -> tuple[list[int], list[Reply]]:
        """Those that have been ready longest, so that none starves."""
        members = list(itertools.islice(self.ready, count))
        for member in members:
            del self.underway[member]
        return members, [self.ready.pop(member) for member in members]
