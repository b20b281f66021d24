"""Getting jobs to workers and replies back, to a caller who waits for all or for the first."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence

from vecenv._engine.clock import SLICE
from vecenv._engine.host import CANCELLED
from vecenv._engine.messages import PLAIN_STEP, QUIET, Reply, Roll
from vecenv._engine.pool import supervisor as limits
from vecenv._engine.pool.jobs import Job, Lane
from vecenv._engine.pool.supervisor import Supervisor
from vecenv._engine.workers.base import Backend, Worker


class Retired(Exception):
    """The pool was closed during a wait."""


class Scheduler:
    """Runs each lane's jobs in order, one at a time, so a reply can only be the current job's."""

    def __init__(
        self,
        backend: Backend,
        lanes: list[Lane],
        supervisor: Supervisor,
        max_concurrency: int | None,
    ) -> None:
        self.lanes = lanes
        self.busy: dict[Lane, None] = {}
        self.finished: collections.deque[Job] = collections.deque()
        """First-ready jobs, in the order in which they were done."""
        self._backend, self._clock, self._supervisor = backend, backend.clock, supervisor
        self._max_concurrency = max_concurrency
        self._is_timed = bool(supervisor.recovery.step_timeout)
        self._backlog: dict[Lane, None] = {}  # Lanes with a queue, the longest waiting first.
        self._lane_of: dict[Worker, Lane] = {}
        self._next_check = 0.0
        self._plain_message = backend.encode(PLAIN_STEP)

    def launch(self) -> list[Job]:
        greetings = self._supervisor.launch(self.lanes)
        self._review(self.lanes)
        return greetings

    # Sending

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            lane = job.lane
            if lane.job or lane.queue or self._max_concurrency:
                lane.queue.append(job)
                self._backlog[lane] = None
            else:
                self._start(job)
        if self._backlog:
            self._start_backlog()

    def _start(self, job: Job) -> None:
        lane = job.lane
        lane.job, self.busy[lane] = job, None
        lane.deadline = (
            self._clock() + self._supervisor.allowance(job) if self._is_timed else math.inf
        )
        if isinstance(job.request, Roll):
            lane.worker.board[CANCELLED] = 0
        lane.worker.send(job.message)

    def _start_backlog(self) -> None:
        # Permits are counted here, not in the workers, so that a dead worker cannot keep one.
        permits = self._max_concurrency or len(self.lanes)
        if self._max_concurrency:
            permits -= sum(1 for lane in self.busy if lane.job and lane.job.request.advances)
        for lane in list(self._backlog):
            if lane.job or (lane.queue[0].request.advances and permits <= 0):
                continue
            job = lane.queue.popleft()
            permits -= job.request.advances
            del self._backlog[lane]
            if lane.queue:
                self._backlog[lane] = None
            self._start(job)

    def _review(self, lanes: Sequence[Lane]) -> None:
        """Take note of what the supervisor has done to these lanes."""
        for lane in lanes:
            if self._lane_of.get(lane.worker) is not lane:
                self._lane_of = {each.worker: each for each in self.lanes}
            if lane.job:
                self.busy[lane] = None
            if lane.queue:
                self._backlog[lane] = None

    # The common step needs no jobs unless it goes wrong.

    def send_bare(self) -> None:
        for lane in self.lanes:
            lane.worker.send(self._plain_message)

    def collect_bare(self, patient: bool, sends: bool = False) -> tuple[list[Reply], list[Job]]:
        """Returns the replies and no jobs if all goes well.

        At the first delay or failure, it makes the jobs after all, and leaves the rest to them.
        """
        for lane in self.lanes if sends else ():
            lane.worker.send(self._plain_message)
        replies: list[Reply] = []
        for lane in self.lanes:
            reply = lane.worker.receive(SLICE if patient else 0)
            if reply is QUIET:
                continue
            if not reply or reply.failures:
                return [], self._as_jobs(replies, lane, reply)
            if reply.rows or reply.reseeded or reply.warning:
                self._supervisor.take_in(Job(lane, PLAIN_STEP), lane.members, reply)
            replies.append(reply)
        return replies, []

    def _as_jobs(self, replies: list[Reply], reached: Lane, reply: Reply | None) -> list[Job]:
        jobs = [Job(lane, PLAIN_STEP) for lane in self.lanes]
        jobs[0].replies = tuple(replies)
        for job in jobs[: reached.index]:
            job.done = True
        for job in jobs[reached.index :]:
            job.lane.job, job.lane.deadline, self.busy[job.lane] = job, math.inf, None
        if reply:
            self._finish(jobs[reached.index], reply)
        return jobs

    # Receiving

    def deadline(self, timeout: float | None) -> float:
        return math.inf if timeout is None else self._clock() + timeout

    def wait_all(self, jobs: Sequence[Job], timeout: float | None) -> bool:
        """Returns whether the jobs were done in time."""
        deadline = self.deadline(timeout)
        direct = timeout is None and not self._max_concurrency
        for job in jobs:
            lane = job.lane
            if direct and lane.job is job and (reply := lane.worker.receive(SLICE)):
                self._finish(job, reply)
            while not job.done:
                if not self.advance(deadline) and not all(job.done for job in jobs):
                    return False
        return True

    def advance(self, deadline: float) -> bool:
        """Wait for some job to finish, one slice at most. Returns whether there is time left."""
        timeout = min(SLICE, max(0.0, deadline - self._clock()))
        ready = (
            self._backend.wait((lane.worker for lane in self.busy), timeout) if self.busy else ()
        )
        if self._supervisor.is_retired:
            raise Retired
        for worker in ready:
            lane = self._lane_of.get(worker)
            if lane and lane.job and (reply := worker.receive(0)):
                self._finish(lane.job, reply)
        now = self._clock()
        if now >= self._next_check:
            self._next_check = now + SLICE
            for lane in list(self.busy):
                self._check_health(lane, now)
        return now < deadline

    def _check_health(self, lane: Lane, now: float) -> None:
        if not (job := lane.job):
            return
        # In this order: a worker may reply and then die, and that reply counts.
        death = self._supervisor.death(lane)
        if self._supervisor.is_retired:
            raise Retired
        if reply := lane.worker.receive(SLICE if now > lane.deadline else 0):
            self._finish(job, reply)
        else:
            self._supervisor.check(job, death, now)
            self._review([lane])

    def _finish(self, job: Job, reply: Reply) -> None:
        lane = job.lane
        lane.job = None
        del self.busy[lane]
        if not job.abandoned:
            self._supervisor.accept(job, reply)
        if job.is_first_ready and job.done:
            self.finished.append(job)
        if lane.queue:
            self._backlog[lane] = None
        if self._backlog:
            self._start_backlog()

    # Giving up

    def abandon(self) -> None:
        """Forget every job. Trusts nothing here that an interrupt could have left half done."""
        self._backlog.clear()
        self.busy.clear()
        self.finished.clear()
        for lane in self.lanes:
            lane.queue.clear()
            lane.job, lane.deadline, lane.losses = None, math.inf, 0
            if lane.needs_repair:
                self._supervisor.replace(lane)
            elif lane.worker.busy:
                lane.job = Job(lane, PLAIN_STEP)
                lane.job.abandoned, lane.worker.board[CANCELLED] = True, 1
        self._review(self.lanes)

    def withdraw(self, jobs: Sequence[Job]) -> None:
        """Drop those of these jobs that have not begun."""
        for job in jobs:
            if job in job.lane.queue:
                job.lane.queue.remove(job)
                if not job.lane.queue:
                    del self._backlog[job.lane]

    def hurry_abandoned(self) -> None:
        grace = self._supervisor.recovery.step_timeout or limits.ABANDONED_GRACE
        for lane in self.busy:
            if lane.job and lane.job.abandoned:
                lane.deadline = self._clock() + grace
