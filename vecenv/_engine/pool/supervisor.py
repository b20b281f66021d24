"""Judging workers' replies and health. It mends a lane by replacing its worker or queueing jobs."""

from __future__ import annotations

import math
import multiprocessing
import warnings
from collections.abc import Sequence
from typing import Any

from vecenv._data.buffers import Buffers
from vecenv._data.values import itself, snapshot
from vecenv._engine.exceptions import blame
from vecenv._engine.host import PAUSED, RUNNING
from vecenv._engine.messages import Call, Greeting, Open, Ping, Plan, Rebuild, Reply, Reset, Roll
from vecenv._engine.pool.factories import Factories
from vecenv._engine.pool.jobs import Job, Lane
from vecenv._engine.pool.recovery import Recovery, logger
from vecenv._engine.shard.roster import Dialect
from vecenv._engine.shard.shard import Shard
from vecenv._engine.workers.base import Backend
from vecenv._engine.workers.resources import fill_standard_descriptors
from vecenv._wording import name_envs
from vecenv.errors import WorkerDiedError

ABANDONED_GRACE = 10.0
"""Seconds to wait for an abandoned call. Then a reset replaces the worker, and a call gives up."""
SLOW_START = 30.0
_REBUILD_GRACE = 60.0
_CANCELLING_GRACE = 1.0
"""A shard cancels an async env that overruns. Only if that fails is the worker at fault."""


class Supervisor:
    plan: Plan | None = None
    buffers: Buffers

    def __init__(
        self, backend: Backend, factories: Factories, dialect: Dialect, recovery: Recovery
    ) -> None:
        self.recovery = recovery
        self.fatal: BaseException | None = None
        """The failure that no reset can mend."""
        self.is_retired = False
        """Whether the pool has been closed, perhaps by a signal handler in mid-call."""
        self._backend, self._factories, self._dialect = backend, factories, dialect
        self._copy = snapshot if backend.has_workers else itself
        self._launched_at = self._startup_seconds = self._grace = 0.0
        self._has_warned_of_start = self._has_warned_of_loss = False

    def launch(self, lanes: Sequence[Lane]) -> list[Job]:
        """Start these lanes' workers. Each job is done when its worker is up."""
        greetings = [Job(lane, Greeting()) for lane in lanes]
        factories, env_fns = self._factories, self._factories.given
        if self.plan:
            env_fns = (
                factories.originals_in_fork() if self._backend.forks else factories.originals()
            )
        fill_standard_descriptors()
        with self._backend.starting():
            for lane, greeting in () if self.is_retired else zip(lanes, greetings, strict=True):
                members = lane.members
                shard = Shard(env_fns[members.start : members.stop], members.start, self._dialect)
                lane.worker = self._backend.start(lane.index, shard)
                lane.job, lane.deadline = greeting, math.inf
        self._launched_at = self._backend.clock()
        return greetings

    def open(self, plan: Plan, buffers: Buffers, has_async_envs: bool) -> None:
        """The first start has succeeded: from now on, failures may be mended."""
        self.plan, self.buffers = plan, buffers
        self._startup_seconds = self._backend.clock() - self._launched_at
        self._grace = _CANCELLING_GRACE * has_async_envs

    def allowance(self, job: Job) -> float:
        step_timeout, count = self.recovery.step_timeout, job.request.num_timeouts
        if step_timeout and job.is_repair:
            return step_timeout + _REBUILD_GRACE + 3 * self._startup_seconds
        return step_timeout * count + self._grace if step_timeout and count else math.inf

    # Replies

    def accept(self, job: Job, reply: Reply) -> None:
        """Mark the job done, or queue what must happen first."""
        lane, request, failures = job.lane, job.request, reply.failures
        if job.is_repair:
            return self._accept_repair(job, reply)
        members = request.members or lane.members
        job.replies += (reply,)
        self.take_in(job, members, reply)
        if reply.restarted:
            lane.losses = 0
        if self.plan and self.recovery.restarts and request.advances and None not in failures:
            failed = [member for member in failures if member is not None]
            if not (failed and isinstance(request, Roll)):
                sound = (
                    [member for member in members if member not in failures] if failed else members
                )
                self.recovery.keep(self.buffers, self.plan.rows_of(sound))
            if failed and _deserves_restart(job, reply) and self._grant_restarts(lane, reply):
                return self._rebuild(lane, failed, [], job)
        lane.losses = 0
        if not failures and isinstance(request, Roll) and (rest := request.rest()):
            job.request, job.message = rest, self._backend.encode(rest)
            return lane.queue.appendleft(job)
        job.failures, job.done = failures, True

    def take_in(self, job: Job, members: Sequence[int], reply: Reply) -> None:
        if self.plan and reply.rows:
            self.buffers.absorb(self.plan.rows_of(members), reply.rows)
        self.recovery.note(job.request, members, reply, self._copy)
        if reply.warning and not self._has_warned_of_loss:
            self._has_warned_of_loss = True
            warnings.warn(reply.warning, stacklevel=2)

    def _accept_repair(self, job: Job, reply: Reply) -> None:
        lane = job.lane
        if not reply.failures:
            lane.needs_repair = lane.needs_repair and not isinstance(job.request, Rebuild)
        elif self._grant_restarts(lane, reply):
            self._rebuild(lane, job.members, [], None)
        else:
            self.fatal = self.blamed(*next(iter(reply.failures.items())))
            raise self.fatal

    # Health

    def death(self, lane: Lane) -> BaseException | None:
        return lane.worker.failure(self._env_ids(lane.members))

    def check(self, job: Job, death: BaseException | None, now: float) -> None:
        """For a job that has no reply yet. Raises if it never will, and that cannot be mended."""
        lane = job.lane
        if death:
            self._mend_death(job, death)
        elif lane.worker.board[PAUSED]:
            lane.deadline = now + self.allowance(job)
        elif now > lane.deadline and job.abandoned:
            self._mend_abandoned(lane)
        elif now > lane.deadline:
            error = self._overrun(job)
            if not self._grant(lane, lane.members, error):
                lane.deadline = now + self.allowance(job)
                raise error
            self.replace(lane)
        elif (lane.needs_repair or not self.plan) and now > self._launched_at + SLOW_START:
            self._warn_of_slow_start(lane)

    def _mend_death(self, job: Job, death: BaseException) -> None:
        lane = job.lane
        if isinstance(death, WorkerDiedError) and len(lane.members) > 1 and self._running(lane):
            detail = f"It was running {self._name(self._running(lane))}. {death._detail}"
            death = WorkerDiedError(death.env_ids, death.exitcode, detail)
        if not (self.plan and self._grant(lane, lane.members, death)):
            self.fatal = death
            raise death
        if isinstance(job.request, Call) and job.is_retry:  # The call itself is the cause.
            job.failures, job.done, lane.job, lane.losses = {None: death}, True, None, 0
        self.replace(lane)

    def _mend_abandoned(self, lane: Lane) -> None:
        who = self._name(lane.members)
        if not any(isinstance(queued.request, Reset) for queued in lane.queue):
            lane.deadline = math.inf
            raise multiprocessing.TimeoutError(
                f"An interrupted call is still running in {who}. Call `reset()` or `close()`."
            )
        logger.warning(
            "Rebuilding %s for the reset: an abandoned call is still running there.%s",
            *(who, _shown(lane.worker.stack())),
        )
        self.replace(lane)

    def _overrun(self, job: Job) -> BaseException:
        lane, limit = job.lane, f"step_timeout={self.recovery.step_timeout}"
        if isinstance(job.request, Ping):
            problem = f"The worker of {self._name(lane.members)} overran {limit} to begin a call."
        else:
            running = self._running(lane) or lane.members
            problem = f"The {job.request.name} of {self._name(running)} overran {limit}."
            if len(running) < len(lane.members):
                problem += f" Its worker holds {self._name(lane.members)}."
        return multiprocessing.TimeoutError(problem + _shown(lane.worker.stack()))

    def _warn_of_slow_start(self, lane: Lane) -> None:
        if not self._has_warned_of_start:
            self._has_warned_of_start = True
            advice = (
                " If it hangs on a lock that another thread held at the fork, use "
                '`context="spawn"`.'
            )
            logger.warning(
                "Still waiting for %s to start, after %.0f s.%s%s",
                self._name(self._running(lane) or lane.members),
                *(SLOW_START, advice * self._backend.forks, _shown(lane.worker.stack())),
            )

    # Repair

    def _grant(self, lane: Lane, members: Sequence[int], cause: BaseException) -> bool:
        lane.losses += 1
        return self.recovery.grant_restart(self._name(members), cause, lane.losses)

    def _grant_restarts(self, lane: Lane, reply: Reply) -> bool:
        lane.losses += 1
        return all(
            member is not None
            and self.recovery.grant_restart(self._name([member]), error, lane.losses)
            for member, error in reply.failures.items()
        )

    def replace(self, lane: Lane) -> None:
        """Give the lane a new worker with new envs, and then repeat the job that was lost."""
        lost = lane.job if lane.job and not (lane.job.is_repair or lane.job.abandoned) else None
        lane.needs_repair = True
        # Repairs under way are superseded.
        for job in [job for job in lane.queue if job.is_repair]:
            lane.queue.remove(job)
        if not lost and lane.queue and lane.queue[0].is_retry:
            lost = lane.queue.popleft()
        (greeting,) = self.launch([lane])
        greeting.is_repair = True
        lane.deadline = self._launched_at + self.allowance(greeting)
        assert self.plan
        self._rebuild(lane, lane.members, [Open(plan=self.plan)], lost)

    def _rebuild(
        self, lane: Lane, members: Sequence[int], first: list[Any], lost: Job | None
    ) -> None:
        assert self.plan
        # A thread's own factories are the caller's, which may have changed since.
        env_fns = None if first or self._backend.isolates else self._factories.originals()
        rebuild = self.recovery.rebuild_request(
            members, self.plan.rows_of(members), env_fns and [env_fns[member] for member in members]
        )
        repairs = [Job(lane, each, self._backend.encode(each)) for each in (*first, rebuild)]
        for job in repairs:
            job.is_repair = True
        lane.needs_repair, self._launched_at = True, self._backend.clock()
        if lost:
            asked = lost.request.members or lane.members
            again = [member for member in asked if member in members]
            lost.request = lost.request.again(again, worker_was_lost=bool(first))
            lost.is_retry, lost.message = True, self._backend.encode(lost.request)
            lane.queue.appendleft(lost)
        lane.queue.extendleft(reversed(repairs))

    # Names

    def _running(self, lane: Lane) -> list[int]:
        number = lane.worker.board[RUNNING]
        return [lane.members[number - 1]] if number else []

    def _name(self, members: Sequence[int]) -> str:
        return name_envs(self._env_ids(members))

    def _env_ids(self, members: Sequence[int]) -> Sequence[int]:
        return self.plan.row_list(members) if self.plan else members

    def blamed(self, member: int | None, error: BaseException) -> BaseException:
        return error if member is None else blame(error, self._name([member]))


def _deserves_restart(job: Job, reply: Reply) -> bool:
    """A full reset that fails, and a step before any reset, are the caller's to mend."""
    if isinstance(job.request, Reset):
        return job.request.is_partial and not job.is_retry
    kinds = (cls.__name__ for error in reply.failures.values() for cls in type(error).__mro__)
    return "ResetNeeded" not in kinds  # Gymnasium's or gym's.


def _shown(stack: str) -> str:
    return stack and f"\n\nThe worker is here:\n{stack}"
