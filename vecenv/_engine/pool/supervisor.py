"""Deciding what to do about an env that has failed, and about a worker that is dead or late.

It reads the lanes, and returns decisions for the scheduler to carry out.
"""

from __future__ import annotations

import math
import multiprocessing
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from vecenv._engine.call_requests import Call
from vecenv._engine.exceptions import blame, is_cuda_after_fork
from vecenv._engine.host import PAUSED, RUNNING
from vecenv._engine.messages import EnvFn, Open, Ping, Plan, Reply, Request, Reset, Step
from vecenv._engine.pool.calls import Lane, Order, Role
from vecenv._engine.pool.recovery import Recovery, logger
from vecenv._engine.pool.state import StateMachine
from vecenv._engine.shard.envs import Dialect
from vecenv._engine.shard.shard import Shard
from vecenv._engine.workers.base import Backend
from vecenv._wording import name_envs
from vecenv.errors import WorkerDiedError

ABANDONED_GRACE = 10.0
"""Seconds to wait for an abandoned call. Then a call gives up, or a reset restarts the worker."""
SLOW_START = 30.0
"""Seconds of silence before the warning that a worker may have deadlocked."""
_REBUILD_GRACE = 60.0
_CANCELLING_GRACE = 1.0
"""A shard cancels an async env that overruns. Only if that fails is the worker at fault."""


class Decision(NamedTuple):
    """What the scheduler is to do about an order. By default, nothing."""

    rebuild: Sequence[int] = ()
    """Members to build anew. What is left of the order is then repeated."""
    replaces_worker: bool = False
    failure: BaseException | None = None
    """The order is not repeated, but fails with this."""
    error: BaseException | None = None
    """To raise to the caller at once."""
    restarts_clock: bool = False
    postpones: bool = False
    """The reply is kept, and the lane does nothing more, until `Scheduler.resume` judges it."""


class RestartPlanner(Protocol):
    """Lets a feature restart workers that have not failed. The supervisor asks it first."""

    def judge(self, order: Order, error: BaseException) -> Decision | None:
        """For an env's exception, a death or an overrun. None leaves it to the supervisor."""

    def repairs(self, lane: Lane) -> list[Request] | None:
        """The requests that carry out its last decision for this lane, if it has made one."""

    def allowance(self, order: Order) -> float | None:
        """The seconds for one of its own requests."""


class Supervisor:
    """Nothing is mended before `open`: a failure during the first start is raised."""

    plan: Plan

    def __init__(
        self,
        backend: Backend,
        factories: list[EnvFn],
        dialect: Dialect,
        recovery: Recovery,
        machine: StateMachine,
    ) -> None:
        self._machine = machine
        self.recovery = recovery
        self.fatal: BaseException | None = None
        """The failure that no reset can mend."""
        self._backend, self._factories, self._dialect = backend, factories, dialect
        if recovery.restarts:
            from vecenv._engine.pool.factory_copy import FactoryCopy

            self._factory_copy = FactoryCopy(factories)
        self.planner: RestartPlanner | None = None
        self.in_background: set[Lane] = set()
        """Nobody waits for these lanes yet, so their failures are not judged yet either."""
        self._is_open = False
        self._startup_seconds = self._cancelling_grace = 0.0
        self._warned_of: set[str] = set()

    def open(self, plan: Plan, startup_seconds: float, is_async: bool) -> None:
        self.plan, self._is_open = plan, True
        self._startup_seconds = startup_seconds
        self._cancelling_grace = _CANCELLING_GRACE if is_async else 0.0

    # What a new worker or env is made from

    def new_shards(self, lanes: Sequence[Lane]) -> list[Shard]:
        return [Shard(self._factories_of(lane), lane.members, self._dialect) for lane in lanes]

    def _factories_of(self, lane: Lane) -> Any:
        """A list, or for a forked worker a function that makes the list there."""
        span = slice(lane.members.start, lane.members.stop)
        if not self._is_open:
            return self._factories[span]
        if self._backend.forks:
            factory_copy = self._factory_copy
            return lambda: factory_copy.originals_in_fork()[span]
        return self._originals(lane)[span]

    def _originals(self, lane: Lane) -> list[EnvFn]:
        if self._backend.isolates:
            return self._factory_copy.originals(())
        envs = lane.worker.shard.envs.envs  # type: ignore[attr-defined]
        return self._factory_copy.originals_for(env for env in envs if env is not None)

    def repairs(self, lane: Lane, members: Sequence[int], is_new_worker: bool) -> list[Request]:
        if self.planner and (planned := self.planner.repairs(lane)):
            return planned
        # A thread's own factories are the caller's, whose data may have changed since.
        has_own = is_new_worker or self._backend.isolates
        env_fns = None if has_own else self._originals(lane)
        rebuild = self.recovery.rebuild_request(
            members, self.plan.rows_of(members), env_fns and [env_fns[member] for member in members]
        )
        return [Open(plan=self.plan), rebuild] if is_new_worker else [rebuild]

    def keep_rows(self, order: Order, reply: Reply) -> None:
        """Note the observations of the members that have finished, as their last good ones."""
        if self.recovery.last_good and None not in reply.failures:
            members = order.members
            if reply.failures:
                members = [member for member in members if member not in reply.failures]
            self.recovery.last_good.keep(self.plan.rows_of(members))

    # Replies with failures

    def judge_failures(self, order: Order, reply: Reply) -> Decision:
        """No decision means that the failures go to the caller."""
        failures, request = reply.failures, order.request
        if planned := self._planned(order, next(iter(failures.values()))):
            return planned
        if order.lane in self.in_background:
            return Decision(postpones=True)
        is_repair = order.role is Role.REPAIR
        for member, error in failures.items():
            if is_cuda_after_fork(error):  # A rebuilt env would be forked too, and fail again.
                return self._give_up(self.blamed(member, error)) if is_repair else Decision()
        if is_repair or (self._is_open and request.writes_rows and _deserves_restart(order, reply)):
            failed = [member for member in failures if member is not None]
            if None not in failures and all(
                self._grant(order, [m], failures[m], is_worker_lost=False) for m in failed
            ):
                if request.is_one_step:
                    self.keep_rows(order, reply)
                return Decision(order.members if is_repair else failed)
        if is_repair:
            return self._give_up(self.blamed(*next(iter(failures.items()))))
        return Decision()

    def _planned(self, order: Order, error: BaseException) -> Decision | None:
        return self.planner.judge(order, error) if self.planner else None

    # Workers that have not replied

    def allowance(self, order: Order) -> float:
        """The seconds that a worker may take over this order."""
        step_timeout = self.recovery.step_timeout
        if self.planner and (seconds := self.planner.allowance(order)):
            return seconds
        if order.role is Role.ABANDONED:
            return step_timeout or ABANDONED_GRACE
        if step_timeout and order.role is Role.REPAIR:
            return step_timeout + _REBUILD_GRACE + 3 * self._startup_seconds
        if not step_timeout:
            return math.inf
        return order.request.seconds_allowed(step_timeout) + self._cancelling_grace

    def death(self, lane: Lane) -> BaseException | None:
        if lane in self.in_background:
            return None
        return lane.worker.failure(self._env_ids(lane.members))

    def judge_silence(
        self, order: Order, death: BaseException | None, is_overdue: bool, seconds: float
    ) -> Decision:
        lane, is_abandoned = order.lane, order.role is Role.ABANDONED
        if death:
            return self._planned(order, death) or self._judge_death(order, death)
        is_awaited = lane not in self.in_background and not (is_abandoned and not lane.queue)
        if lane.worker.board[PAUSED] or not is_awaited:
            return Decision(restarts_clock=True)
        if is_overdue and is_abandoned:
            return self._judge_abandoned(lane)
        if is_overdue:
            error = self._overrun(order)
            if planned := self._planned(order, error):
                return planned
            if self._grant(order, lane.members, error):
                return Decision(lane.members, replaces_worker=True)
            return Decision(error=error, restarts_clock=True)
        if seconds > SLOW_START:
            self._warn_of_deadlock(order)
        return Decision()

    def _judge_death(self, order: Order, death: BaseException) -> Decision:
        lane = order.lane
        if isinstance(death, WorkerDiedError) and len(lane.members) > 1 and self._running(lane):
            detail = f"It was running {self._name(self._running(lane))}. {death._detail}"
            death = WorkerDiedError(death.env_ids, death.exitcode, detail)
        can_restart = self._is_open and self._backend.can_start
        if not (can_restart and self._grant(order, lane.members, death)):
            return self._give_up(death)
        # A call that has now killed two workers is itself the cause.
        is_cause = isinstance(order.request, Call) and order.role is Role.RETRY
        return Decision(lane.members, replaces_worker=True, failure=death if is_cause else None)

    def _judge_abandoned(self, lane: Lane) -> Decision:
        who = self._name(lane.members)
        is_reset = any(isinstance(order.request, Reset) for order, _ in lane.queue)
        if not (is_reset and self.recovery.survives_failures):
            problem = (
                f"An interrupted call is still running in {who}. Call `reset()` to wait for it "
                'again, or `close()`. With on_failure="restart", a reset rebuilds such envs.'
            )
            error = multiprocessing.TimeoutError(problem + _shown(lane.worker.stack()))
            return Decision(error=error, restarts_clock=True)
        logger.warning(
            "Rebuilding %s for the reset: an abandoned call is still running there.%s",
            *(who, _shown(lane.worker.stack())),
        )
        return Decision(lane.members, replaces_worker=True)

    def _overrun(self, order: Order) -> BaseException:
        lane, limit = order.lane, f"step_timeout={self.recovery.step_timeout}"
        if isinstance(order.request, Ping):
            problem = f"The worker of {self._name(lane.members)} overran {limit} to begin a call."
        else:
            running = self._running(lane) or lane.members
            problem = f"The {order.request.name} of {self._name(running)} overran {limit}."
            if len(running) < len(lane.members):
                problem += f" Its worker holds {self._name(lane.members)}."
        return multiprocessing.TimeoutError(problem + _shown(lane.worker.stack()))

    def _warn_of_deadlock(self, order: Order) -> None:
        """Any worker can hang as it starts. A forked one can hang on a lock at any time."""
        lane, forks = order.lane, self._backend.forks
        is_starting = lane.needs_repair or not self._is_open
        if (is_starting or forks) and self._is_first("slow start" if is_starting else "slow call"):
            advice = (
                " A forked worker deadlocks if it needs a thread or a lock of the parent process, "
                'as JAX and EGL do. If it is not just slow, use `context="spawn"`.'
            )
            logger.warning(
                "Still waiting for the %s of %s, after %.0f s.%s%s",
                *(order.request.name, self._name(self._running(lane) or lane.members)),
                *(SLOW_START, advice if forks else "", _shown(lane.worker.stack())),
            )

    def _is_first(self, warning: str) -> bool:
        is_first = warning not in self._warned_of
        self._warned_of.add(warning)
        return is_first

    def _grant(
        self,
        order: Order,
        members: Sequence[int],
        cause: BaseException,
        is_worker_lost: bool = True,
    ) -> bool:
        in_a_row = order.lane.failures_in_a_row + 1
        is_first_loss = is_worker_lost and order.role is None
        call_number = self._machine.calls_begun if is_first_loss else None
        request, bystanders = order.request, self.recovery.bystanders
        if not order.role:
            bystanders.difference_update(members)
            if is_worker_lost and (culprits := self._running(order.lane)):
                bystanders.update(set(members).difference(culprits))
        is_free = isinstance(request, Step | Reset) and request.reports_losses and not order.role
        return self.recovery.grant_restart(
            self._name(members), cause, in_a_row, call_number, is_free
        )

    def _give_up(self, error: BaseException) -> Decision:
        self.fatal = error
        return Decision(error=error)

    # Names

    def _running(self, lane: Lane) -> list[int]:
        number = lane.worker.board[RUNNING]
        return [lane.members[number - 1]] if number else []

    def _name(self, members: Sequence[int]) -> str:
        return name_envs(self._env_ids(members))

    def _env_ids(self, members: Sequence[int]) -> Sequence[int]:
        return self.plan.row_list(members) if self._is_open else members

    def blamed(self, member: int | None, error: BaseException) -> BaseException:
        return error if member is None else blame(error, self._name([member]))


def _deserves_restart(order: Order, reply: Reply) -> bool:
    """A full reset that fails, and a step before any reset, are the caller's to mend."""
    if isinstance(order.request, Reset) and not order.request.reports_losses:
        return order.request.is_partial and order.role is not Role.RETRY
    kinds = (cls.__name__ for error in reply.failures.values() for cls in type(error).__mro__)
    return "ResetNeeded" not in kinds  # Gymnasium's or gym's.


def _shown(stack: str) -> str:
    return stack and f"\n\nThe worker is here:\n{stack}"
