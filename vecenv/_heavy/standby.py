"""Which env has which row, and the work that the spares do while nobody waits for them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from vecenv._engine import AsyncState
from vecenv._engine.call_requests import SetAttribute
from vecenv._engine.messages import QUIET, FeatureRequest, Reply, Request
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.core import Core
from vecenv._engine.shard.episodes import STEP


@dataclasses.dataclass
class BeginEpisode(FeatureRequest):
    """Reset this worker's env, unless it is at the start of an episode already."""

    returns_info: bool = False
    name, writes_rows, is_one_step = "reset", True, True

    def run(self, shard: Any, unfinished: Any) -> Reply:
        episodes, reply = shard.episodes, QUIET
        # A restarted env takes two steps: one reports its loss, which no row is to show.
        while episodes.upcoming[0] != STEP and not reply.failures:
            reply = episodes.step(episodes.all, [None])
        if reply.failures or not self.returns_info:
            return reply
        return reply._replace(results=episodes.output.records.latest_infos().own())


@dataclasses.dataclass(eq=False)
class Job:
    """One order for a spare. Its result is dropped."""

    call: PendingCall
    failure_counts: bool = True
    """False if the user has seen this failure in the rows, or has reset the envs since."""
    is_sent: bool = False

    @property
    def order(self) -> Order:
        return self.call.orders[0]


class Standby:
    """Envs are known by their index among all the factories, which is that of their worker too."""

    def __init__(self, core: Core, num_spares: int) -> None:
        self._core, self._lanes = core, core.scheduler.lanes
        self._num_rows = core.num_members - num_spares
        self._jobs = [collections.deque[Job]() for _ in self._lanes]
        self._abandonments = core.machine.abandonments
        self.in_rows = list(range(self._num_rows))
        """The env in each row."""
        self.spares = collections.deque(range(self._num_rows, core.num_members))
        """The one that has waited longest is first."""
        core.supervisor.in_background = {self._lanes[env] for env in self.spares}

    # Jobs

    def new_jobs(self, envs: Iterable[int], make_request: Callable[[], Request]) -> list[Job]:
        """The arguments are pickled now, so the user may change them before a spare is free."""
        return self.as_jobs(self._core.maker.orders(envs, lambda _: make_request()))

    def as_jobs(self, orders: Iterable[Order]) -> list[Job]:
        jobs = [Job(PendingCall(AsyncState.DEFAULT, [order])) for order in orders]
        for job in jobs:
            self._core.recovery.copy_arguments(job.call)
        return jobs

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._jobs[job.order.lane.index].append(job)

    def work(self) -> None:
        """Send the new jobs, and take the replies that have come. It never waits."""
        if self._abandonments != self._core.machine.abandonments:
            self._take_back_dropped_jobs()
        for jobs in self._jobs:
            while jobs and jobs[0].call.is_done and not _failure_of(jobs[0]):
                jobs.popleft()
            for job in jobs:
                if not job.is_sent:
                    job.is_sent = True
                    self._core.scheduler.submit(job.call.orders, job.call)
        self._core.scheduler.advance(0.0)

    def _take_back_dropped_jobs(self) -> None:
        """An interrupt empties the pool's queues, but the spares must still get their settings."""
        for env, jobs in enumerate(self._jobs):
            dropped = [job for job in jobs if job.is_sent and not job.call.is_done]
            # The worker has the first one already, and only `set_attr` can be repeated safely.
            if dropped and not isinstance(dropped[0].order.request, SetAttribute):
                self._jobs[env].remove(dropped[0])
            for job in dropped:
                job.is_sent = False
        self._abandonments = self._core.machine.abandonments

    def envs_with_calls(self) -> list[int]:
        """The spares that have yet to run a call of the user's, and still can."""
        found = []
        for lane, jobs in zip(self._lanes, self._jobs, strict=True):
            has_call = any(not (j.call.is_done or j.order.request.writes_rows) for j in jobs)
            if has_call and not (lane.postponed or lane.worker.failure(lane.members)):
                found.append(lane.index)
        return found

    def take_failure(self, envs: Iterable[int]) -> BaseException | None:
        """The first among the jobs of these envs, which must all be done."""
        first = None
        for env in envs:
            while self._jobs[env]:
                if (failure := _failure_of(self._jobs[env].popleft())) and not first:
                    first = self._core.supervisor.blamed(env, failure)
        return first

    # Rows

    def replace(self, rows: Iterable[int]) -> None:
        """Give each of these rows, in order, to the next spare. Its env becomes the last spare."""
        for row in rows:
            self.add(self.new_jobs([self.in_rows[row]], BeginEpisode))
            self.spares.append(self.in_rows[row])
            self.in_rows[row] = self.spares.popleft()
        self._follow_rows()

    def start_over(self, resets: list[Job]) -> None:
        """Put env `i` back in row `i`. The spares get these resets."""
        for jobs in self._jobs:
            for job in jobs:
                if job.order.request.writes_rows:
                    job.failure_counts = False
        self.add(resets)
        self.in_rows = list(range(self._num_rows))
        self.spares = collections.deque(range(self._num_rows, len(self._lanes)))
        self._follow_rows()

    def _follow_rows(self) -> None:
        """Whatever went wrong in a spare is judged now if it has got a row, and not before."""
        self._core.supervisor.in_background = {self._lanes[env] for env in self.spares}
        for env in self.in_rows:
            self._core.scheduler.resume(self._lanes[env])
        self.work()


def _failure_of(job: Job) -> BaseException | None:
    for reply in job.call.replies.values():
        if reply.failures and job.failure_counts:
            return next(iter(reply.failures.values()))
    return None
