"""Getting jobs to workers and replies back, and replacing workers that fail."""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from vecenv._engine.buffers import Buffers
from vecenv._engine.exceptions import blame
from vecenv._engine.lanes import Job, Lane
from vecenv._engine.protocol import NO_ACTIONS, QUIET, Plan, Reply, Request
from vecenv._engine.recovery import Recovery, logger
from vecenv._engine.shard import Shard
from vecenv._engine.workers.base import Backend
from vecenv._wording import name_envs

SLICE = 0.05
"""No wait lasts longer than this many seconds without a look at the workers' health."""
ABANDONED_GRACE = 10.0
"""Seconds to wait for an abandoned call. Then a reset replaces the worker, and a call gives up."""
_REBUILD_GRACE = 60.0

_GREETING: Request = ("greet", None, None)


class Dispatcher:
    """Runs each lane's jobs in order, one at a time, so a reply can only be the current job's."""

    plan: Plan | None = None
    buffers: Buffers

    def __init__(
        self,
        backend: Backend,
        lanes: list[Lane],
        make_shard: Callable[[range], Shard],
        recovery: Recovery,
        max_concurrency: int | None,
    ) -> None:
        self.backend = backend
        self.lanes = lanes
        self.fatal: BaseException | None = None
        """The failure that no reset can mend."""
        self.startup_seconds = 0.0
        self._make_shard = make_shard
        self._recovery = recovery
        self._max_concurrency = max_concurrency
        self._backlog: dict[Lane, None] = {}  # Lanes with a queue, the longest waiting first.
        self._next_check = 0.0

    def job(self, lane: Lane, request: Request) -> Job:
        return Job(lane, request, self.backend.encode(request))

    def launch(self, lanes: Sequence[Lane]) -> list[Job]:
        """Start these lanes' workers. Each job is done when its worker is up."""
        greetings = [Job(lane, _GREETING, None) for lane in lanes]
        with self.backend.starting():
            for lane, greeting in zip(lanes, greetings, strict=True):
                lane.worker = self.backend.start(lane.index, self._make_shard(lane.members))
                lane.job, lane.deadline = greeting, math.inf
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
        lane.job = job
        lane.deadline = (
            monotonic() + self._allowance(job) if self._recovery.step_timeout else math.inf
        )
        lane.worker.send(job.message)

    def _allowance(self, job: Job) -> float:
        step_timeout = self._recovery.step_timeout
        if step_timeout and job.is_repair:
            return step_timeout + _REBUILD_GRACE + 3 * self.startup_seconds
        return step_timeout if step_timeout and job.advances_envs else math.inf

    def _start_backlog(self) -> None:
        # Permits are counted here, not in the workers, so that a dead worker cannot keep one.
        permits = self._max_concurrency or len(self.lanes)
        if self._max_concurrency:
            permits -= sum(1 for lane in self.lanes if lane.job and lane.job.advances_envs)
        for lane in list(self._backlog):
            if lane.job or (lane.queue[0].advances_envs and permits <= 0):
                continue
            job = lane.queue.popleft()
            permits -= job.advances_envs
            del self._backlog[lane]
            if lane.queue:
                self._backlog[lane] = None
            self._start(job)

    # Receiving

    def wait_all(self, jobs: Sequence[Job], timeout: float | None) -> bool:
        """Returns whether the jobs were done in time."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        direct = timeout is None and not self._max_concurrency
        for job in jobs:
            lane = job.lane
            if direct and lane.job is job and (reply := lane.worker.receive(SLICE)):
                self._finish(job, reply)
            while not job.done:
                if not self.advance(deadline) and not all(job.done for job in jobs):
                    return False
        return True

    def collect_bare(self, request: Request, patient: bool) -> tuple[list[Any], list[Job]]:
        """Receive the replies to a request that was sent to every worker with no job to track it.

        Returns their values and no jobs if all goes well. At the first delay or failure, it makes
        the jobs after all, and leaves the rest to them.
        """
        values: list[Any] = []
        for lane in self.lanes:
            reply = lane.worker.receive(SLICE if patient else 0)
            if reply is QUIET:
                continue
            if not reply or reply.failures:
                jobs = [Job(each, request, None) for each in self.lanes]
                jobs[0].values = tuple(values)
                for job in jobs:
                    job.done = job.lane.index < lane.index
                    job.lane.job, job.lane.deadline = None if job.done else job, math.inf
                if reply:
                    self._finish(jobs[lane.index], reply)
                return [], jobs
            if reply.rows and self.plan:
                self.buffers.absorb(self.plan.rows_of(lane.members), reply.rows)
            if reply.value:
                values.append(reply.value)
        return values, []

    def advance(self, deadline: float) -> bool:
        """Wait for some job to finish, one slice at most. Returns whether there is time left."""
        running = {lane.worker: lane.job for lane in self.lanes if lane.job}
        timeout = min(SLICE, max(0.0, deadline - monotonic()))
        if running:
            for worker in self.backend.wait(list(running), timeout):
                if reply := worker.receive(0):
                    self._finish(running[worker], reply)
        now = monotonic()
        if now >= self._next_check:
            self._next_check = now + SLICE
            for lane in self.lanes:
                if lane.job:
                    self._check_health(lane.job, now)
        return now < deadline

    def _finish(self, job: Job, reply: Reply) -> None:
        lane = job.lane
        lane.job = None
        if job.is_repair:
            self._finish_repair(job, reply)
        elif reply is QUIET and not self._recovery.restarts:
            job.done = True
        elif not job.abandoned:
            self._record(job, reply)
        if self._backlog:
            self._start_backlog()

    def _record(self, job: Job, reply: Reply) -> None:
        command, narrowed, _ = job.request
        members = narrowed or job.lane.members
        if reply.value is not None:
            job.values += (reply.value,)
        if self.plan and reply.rows:
            self.buffers.absorb(self.plan.rows_of(members), reply.rows)
        failures = reply.failures
        if self.plan and self._recovery.restarts and job.advances_envs and None not in failures:
            sound = (
                [member for member in members if member not in failures] if failures else members
            )
            self._recovery.keep(self.buffers, self.plan.rows_of(sound))
            failed = [member for member in failures if member is not None]
            if failed and command == "step" and self._grant_restarts(reply):
                self._rebuild(job.lane, failed, [], job)
                return
        job.failures, job.done = failures, True

    # Failure

    def _name(self, members: Sequence[int]) -> str:
        return name_envs(self._env_ids(members))

    def _env_ids(self, members: Sequence[int]) -> Sequence[int]:
        rows = self.plan.rows_of(list(members)) if self.plan else members
        assert not isinstance(rows, slice)
        return rows

    def blamed(self, member: int | None, error: BaseException) -> BaseException:
        return error if member is None else blame(error, self._name([member]))

    def _grant_restarts(self, reply: Reply) -> bool:
        return all(
            member is not None and self._recovery.grant_restart(self._name([member]), error)
            for member, error in reply.failures.items()
        )

    def _check_health(self, job: Job, now: float) -> None:
        lane = job.lane
        # In this order: a worker may reply and then die, and that reply counts.
        death = lane.worker.failure(self._env_ids(lane.members))
        overran = now > lane.deadline
        if reply := lane.worker.receive(SLICE if overran else 0):
            self._finish(job, reply)
        elif death:
            if not (self.plan and self._recovery.grant_restart(self._name(lane.members), death)):
                self.fatal = death
                raise death
            if job.request[0] == "call" and job.is_retry:  # The call itself is the cause.
                job.failures, job.done, lane.job = {None: death}, True, None
            self._replace(lane)
        elif overran and job.abandoned:
            if not any(queued.request[0] == "reset" for queued in lane.queue):
                lane.deadline = math.inf
                raise multiprocessing.TimeoutError(
                    f"An interrupted call is still running in {self._name(lane.members)}. "
                    "Call `reset()` or `close()`."
                )
            logger.warning(
                "Rebuilding %s for the reset: an abandoned call is still running there.",
                self._name(lane.members),
            )
            self._replace(lane)
        elif overran:
            error = multiprocessing.TimeoutError(
                f"The {job.request[0]} of {self._name(lane.members)} overran "
                f"step_timeout={self._recovery.step_timeout}."
            )
            if not self._recovery.grant_restart(self._name(lane.members), error):
                lane.deadline = now + self._allowance(job)
                raise error
            self._replace(lane)

    def _replace(self, lane: Lane) -> None:
        """Give the lane a new worker with new envs, and then repeat the job that was lost."""
        lost = lane.job if lane.job and not lane.job.is_repair else None
        lane.needs_repair = True
        # Repairs under way are superseded.
        for job in [job for job in lane.queue if job.is_repair]:
            lane.queue.remove(job)
        (greeting,) = self.launch([lane])
        greeting.is_repair = True
        lane.deadline = monotonic() + self._allowance(greeting)
        opening = self.job(lane, ("open", None, self.plan))
        self._rebuild(lane, lane.members, [opening], None if not lost or lost.abandoned else lost)

    def _rebuild(
        self, lane: Lane, members: Sequence[int], first: list[Job], lost: Job | None
    ) -> None:
        assert self.plan
        request = self._recovery.rebuild_request(members, self.plan.rows_of(members))
        repairs = [*first, self.job(lane, request)]
        for job in repairs:
            job.is_repair = True
        lane.needs_repair = True
        if lost:
            lost.is_retry = True
            command, narrowed, _ = lost.request
            if command == "step":
                stepping = narrowed or lane.members
                lost.request = ("step", [m for m in stepping if m in members], NO_ACTIONS)
                lost.message = self.backend.encode(lost.request)
            lane.queue.appendleft(lost)
        lane.queue.extendleft(reversed(repairs))
        self._backlog[lane] = None

    def _finish_repair(self, job: Job, reply: Reply) -> None:
        lane = job.lane
        if not reply.failures:
            if job.request[0] == "rebuild":
                lane.needs_repair = False
        elif self._grant_restarts(reply):
            self._rebuild(lane, job.members, [], None)
        else:
            self.fatal = self.blamed(*next(iter(reply.failures.items())))
            raise self.fatal

    def abandon(self) -> None:
        """Forget every job. Trusts nothing here that an interrupt could have left half done."""
        self._backlog.clear()
        for lane in self.lanes:
            lane.queue.clear()
            lane.job, lane.deadline = None, math.inf
            if lane.needs_repair:
                self._replace(lane)
            elif lane.worker.busy:
                lane.job = Job(lane, ("step", None, None), None)
                lane.job.abandoned = True

    def hurry_abandoned(self) -> None:
        deadline = monotonic() + (self._recovery.step_timeout or ABANDONED_GRACE)
        for lane in self.lanes:
            if lane.job and lane.job.abandoned:
                lane.deadline = deadline
