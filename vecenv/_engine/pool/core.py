"""What all the parts of a pool share: construction, the guard, and starting and ending a call.

part   -> orders -> begin -> scheduler -> workers
result <- finish <- wait  <- replies <-------+
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterable
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from gymnasium import logger

from vecenv._data.values import check_seconds, is_count, listed
from vecenv._engine import messages
from vecenv._engine.exceptions import ResetRequired, copy_of_error
from vecenv._engine.hooks import HookSlot
from vecenv._engine.messages import QUIET, Description, EnvFn, Plan
from vecenv._engine.pool.batches import Batches
from vecenv._engine.pool.calls import Order, PendingCall, split_evenly
from vecenv._engine.pool.draw_watch import DrawWatch
from vecenv._engine.pool.lifetime import Lifetime
from vecenv._engine.pool.orders import MakeRequest, OrderMaker
from vecenv._engine.pool.preimport import import_simulators
from vecenv._engine.pool.recovery import DEFAULT_MAX_RESTARTS, Recovery
from vecenv._engine.pool.scheduler import Scheduler
from vecenv._engine.pool.selection import Selection, Selector
from vecenv._engine.pool.state import (
    PENDING,
    TIMED_OUT,
    WORKING,
    AsyncState,
    ErrorClass,
    StateMachine,
)
from vecenv._engine.pool.supervisor import Supervisor
from vecenv._engine.shard.envs import Dialect
from vecenv._engine.workers.base import Backend
from vecenv._engine.workers.resources import fill_standard_descriptors
from vecenv._interrupts import pass_on_interrupt
from vecenv._wording import name_envs
from vecenv.errors import AlreadyPendingCallError

_own_frame = sys._getframe
_P = ParamSpec("_P")
_T = TypeVar("_T")
_Part = TypeVar("_Part", bound="Part")

Planner = Callable[[list[Description]], Plan]
"""The front's part in building a pool: it checks the members, and chooses the layouts."""


class Config(NamedTuple):
    """A front's choices. Those from `num_workers` to `max_restarts` are the user's keywords."""

    dialect: Dialect = Dialect()
    num_workers: int | None = None
    max_concurrency: int | None = None
    on_failure: str = "raise"
    step_timeout: float | None = None
    max_restarts: int | None = DEFAULT_MAX_RESTARTS
    error_class: ErrorClass | None = None
    plans_restarts: bool = False
    """Whether envs may be rebuilt though they have not failed: see `RestartPlanner`."""


class Part:
    """One way to use a pool. Its methods that reach the envs are `guarded`."""

    steps_envs = False
    """Whether its calls reset or step envs, and run no other code of the user's."""

    def __init__(self, core: Core) -> None:
        self.core, self.machine = core, core.machine


def guarded(method: Callable[Concatenate[_Part, _P], _T]) -> Callable[Concatenate[_Part, _P], _T]:
    """The way in for every call: one at a time, on an open pool, after clearing up an interrupt."""

    @functools.wraps(method)
    def guard(part: _Part, /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        core, machine = part.core, part.machine
        inside = machine.inside
        inside.append(_own_frame())  # Not kept in a local, which would make a reference cycle.
        try:
            # Between the halves of a call, another thread's call is about to be refused, and
            # must not make us refuse the second half. So it gets a moment to leave.
            if len(inside) > 1 and not machine.is_free(
                _own_frame(), patient=machine.phase in (PENDING, TIMED_OUT)
            ):
                machine.refuse(method.__name__)
            if machine.phase is WORKING or machine.closed_because:
                core.recover()
            if (hook := core.hooks.hook) is None:
                return method(part, *arguments, **keywords)
            result = None
            try:
                hook.before_call(part.steps_envs)
                result = method(part, *arguments, **keywords)
                return result
            finally:
                hook.after_call(result)
        except Exception as error:
            pass_on_interrupt(error)
            machine.require_open()  # If a handler has closed the pool meanwhile, that is the cause.
            raise
        finally:
            inside.remove(_own_frame())

    return guard


class Core:
    """Starts the workers and has them build their envs. `owner` names the front in errors."""

    def __init__(
        self,
        owner: str,
        env_fns: Iterable[EnvFn],
        backend: Backend,
        planner: Planner,
        config: Config,
    ) -> None:
        given = checked_factories(env_fns)
        self.num_members = len(given)
        _check_counts(config, self.num_members)
        self.recovery = Recovery(
            config.on_failure, config.step_timeout, config.max_restarts, config.plans_restarts
        )
        self.owner, self.backend, self.config = owner, backend, config
        self.machine = StateMachine(owner, self.num_members, config.error_class)
        self.supervisor = Supervisor(backend, given, config.dialect, self.recovery, self.machine)
        self.lifetime = Lifetime(backend, self.machine, self.supervisor)
        self.has_one_factory = all(factory is given[0] for factory in given)
        self.factories = given
        self.hooks = HookSlot()
        self.refusals: dict[str, str] = {}
        """The features that these envs cannot serve, by the user's name for each, and why."""
        self.draw_watch = None if backend.isolates else DrawWatch(self.hooks)
        try:
            if backend.forks:
                import_simulators(given)
            if self.draw_watch:
                self.draw_watch.before_call(steps_envs=True)
            self._open(planner)
            if self.draw_watch:
                self.draw_watch.after_call(None)
        except BaseException:
            self.lifetime.discard()
            raise

    def _open(self, planner: Planner) -> None:
        backend, config = self.backend, self.config
        fill_standard_descriptors()
        wanted = config.num_workers and int(config.num_workers)
        self.num_workers = backend.prepare(self.num_members, wanted)
        lanes = split_evenly(self.num_members, self.num_workers)
        self.maker = OrderMaker(backend, lanes, self.recovery.restarts)
        self.scheduler = Scheduler(
            backend, lanes, self.supervisor, self.machine, config.max_concurrency
        )
        greetings = self.scheduler.launch()
        launched_at = backend.clock()
        descriptions = self._set_up(lambda _: messages.Build(), greetings)

        for member, each in enumerate(descriptions):
            if each.overwrites and self.recovery.restarts:
                raise ValueError(
                    f"A restart would build env {member}'s {each.overwrites} anew, which empties "
                    "its file. Give it no file, and put SB3's `VecMonitor(envs, filename)` around "
                    "the vector env instead."
                )
        starts = list(itertools.accumulate((each.num_rows for each in descriptions), initial=0))
        plan = planner(descriptions)._replace(row_starts=starts)
        self.num_rows, self.selector = starts[-1], Selector(starts)
        self.everyone = self.selector.everyone
        self.batches = Batches(plan, backend, self.recovery.restarts)
        self.scheduler.absorb, self.recovery.last_good = self.batches.absorb, self.batches.last_good
        self.buffers, lends = self.batches.buffers, bool(self.batches.lender)
        self.plan = plan._replace(
            step_timeout=config.step_timeout, lends=lends, restarts=self.recovery.restarts
        )
        self._set_up(lambda _: messages.Open(plan=self.plan))
        is_async = any(each.is_async for each in descriptions)
        self.supervisor.open(self.plan, backend.clock() - launched_at, is_async)

    def _set_up(self, make_request: MakeRequest, *earlier: PendingCall) -> list[Any]:
        """Run a request on every worker, and raise at the first failure: others may never end."""
        call = PendingCall(AsyncState.DEFAULT, self.maker.orders(None, make_request))
        self.scheduler.submit(call.orders, call)
        while True:
            for each in (*earlier, call):
                self.raise_failure(each)
            if call.is_done:
                return list(call.results().values())
            self.scheduler.advance(self.scheduler.deadline(None))

    @property
    def shards(self) -> list[Any]:
        if self.backend.isolates:
            raise AttributeError("The envs live in worker processes, so there is no `envs`.")
        return [worker.shard for worker in self.backend.workers.values()]

    def require_support(self, feature: str) -> None:
        if reason := self.refusals.get(feature):
            raise ValueError(f"This {self.owner} cannot be used with `{feature}`: {reason}")

    # Which envs may be asked

    def require_not_underway(self, members: Iterable[int]) -> None:
        machine = self.machine
        if machine.phase is not WORKING and not machine.underway.keys().isdisjoint(members):
            busy = [member for member in members if member in machine.underway]
            raise machine.error(
                AlreadyPendingCallError,
                f"Still busy: {name_envs(busy)}. An env takes nothing new until its last result "
                "has been received.",
                "step",
            )

    def require_steppable(self, chosen: Selection) -> None:
        machine = self.machine
        if machine.underway:
            self.require_not_underway(chosen.members)
        if machine.needs_reset and (stale := machine.needs_reset.intersection(chosen.members)):
            raise ResetRequired(
                f"The last call to {name_envs(self.plan.row_list(sorted(stale)))} failed or was "
                "interrupted, and its result is lost. Call `reset()` before stepping on."
            )
        if machine.halted and (halted := machine.halted.intersection(chosen.rows)):
            raise ResetRequired(
                f"The episode of {name_envs(sorted(halted))} has ended, and autoreset is "
                "disabled. Call `reset(options={'reset_mask': terminated | truncated})` first."
            )

    # Starting and finishing a call

    def in_halves(self, start: Callable[[], Any], finish: Callable[[], _T]) -> _T:
        """Make one call of a front's own two halves, which a subclass may have overridden.

        An exception between them must not leave a call pending that the caller knows nothing of.
        """
        machine = self.machine
        was_idle = not machine.call or machine.phase is TIMED_OUT
        try:
            start()
            return finish()
        except BaseException as error:
            is_ours = was_idle and not isinstance(error, AlreadyPendingCallError)
            if is_ours and machine.phase is PENDING:
                machine.give_up()
            raise

    def begin(self, call: PendingCall, lend: bool | None = None) -> PendingCall:
        """`lend` says whether the batch that the call writes may be lent. None: it writes none."""
        self.machine.begin(call)
        if lend is not None and self.batches.lender:
            self.batches.prepare(for_lending=lend)
        self.scheduler.submit(call.orders, call)
        return call

    def wait(self, call: PendingCall, timeout: float | None) -> None:
        try:
            if self.scheduler.wait(call, timeout):
                return
        except multiprocessing.TimeoutError as error:
            self.note_overrun(error)
            raise
        self.machine.time_out()
        raise multiprocessing.TimeoutError(
            f"The call to `{call.state.value}_wait` has timed out after {timeout} second(s)."
        )

    def note_overrun(self, error: Exception) -> None:
        """An overrun of `step_timeout` acts as a wait that has timed out."""
        pass_on_interrupt(error)
        machine = self.machine
        if self.supervisor.fatal:
            return
        if machine.call and not machine.underway:
            return machine.time_out()
        if machine.call:  # A first-ready front has no `call_wait` to come back with.
            self.scheduler.withdraw(machine.call)
            if any(order.request.writes_rows for order in machine.call.orders):
                machine.note_lost(machine.call.members)
        machine.finish()

    def wait_for_rows(self, call: PendingCall, timeout: float | None) -> None:
        """For a call that resets or steps."""
        if timeout is not None or not self.scheduler.hear_volley(call):
            self.wait(call, timeout)
        machine = self.machine
        if machine.halted:
            machine.note_halted(self.plan.row_list(call.members), ())
        for reply in call.news:
            machine.note_halted((), reply.halted)
        if call.news and any(reply.failures for reply in call.news):
            machine.note_lost(call.members)
            machine.finish()
            self.raise_failure(call)
        if self.recovery.restarts:
            self.batches.keep(call.chosen or self.everyone)

    def ask(self, method: str, orders: list[Order]) -> dict[int, Any]:
        """A whole call that writes no row. Returns each member's result."""
        return self.finish_asking(self.begin_asking(method, orders), None)

    def begin_asking(self, method: str, orders: list[Order]) -> PendingCall:
        self.machine.require_idle(method)
        call = PendingCall(AsyncState.WAITING_CALL, orders)
        self.recovery.copy_arguments(call)
        self.machine.begin(call)
        if not (orders and orders[0].request.moves_envs):
            self.machine.note_question()
        if self.config.step_timeout:
            self.scheduler.submit([Order(order.lane, messages.Ping()) for order in orders], None)
        self.scheduler.submit(orders, call)
        return call

    def finish_asking(self, call: PendingCall, timeout: float | None) -> dict[int, Any]:
        self.wait(call, timeout)
        self.machine.finish()
        self.raise_failure(call)
        return call.results()

    def raise_failure(self, call: PendingCall) -> None:
        """That of the first env, whichever worker was faster."""
        for order in call.orders:
            for member, error in call.replies.get(order.lane, QUIET).failures.items():
                raise self.supervisor.blamed(member, error)

    def recover(self) -> None:
        """Raise if the pool is of no more use, and else clear up after an interrupt."""
        self.machine.require_open()
        if self.supervisor.fatal:
            raise copy_of_error(self.supervisor.fatal)
        self.abandon()

    def abandon(self) -> None:
        self.machine.abandon()
        self.scheduler.abandon()
        self.machine.finish()

    # The end

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Not guarded, so that a signal handler or another thread can end a call with it."""
        machine = self.machine
        if machine.closed_because:
            return
        check_seconds(timeout)
        if hook := self.hooks.hook:
            hook.before_close(may_ask_workers=not (terminate or machine.call or machine.inside))
        pending = machine.state.value if machine.phase in (PENDING, TIMED_OUT) else None
        self.lifetime.close(timeout, terminate)
        if pending:
            logger.warn(
                f"Calling `close` while waiting for a pending call to `{pending}` to complete."
            )


def checked_factories(env_fns: Iterable[EnvFn]) -> list[EnvFn]:
    if isinstance(env_fns, str) or not isinstance(env_fns, Iterable):
        raise TypeError(f"Expected a list of functions that each build an env, got {env_fns!r}.")
    factories = listed(env_fns, "factories")
    if not factories:
        raise ValueError("A vector env needs at least one env, but the list of factories is empty.")
    for index, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(
                f"The factory of env {index} must be a function that builds it, got "
                f'{factory!r}. Pass one such as `lambda: gymnasium.make("CartPole-v1")`.'
            )
    return factories


def _check_counts(config: Config, num_members: int) -> None:
    for name in ("num_workers", "max_concurrency"):
        if (value := getattr(config, name)) is not None and not is_count(value):
            raise ValueError(f"`{name}` must be a positive integer or None, got {value!r}.")
    if config.num_workers and config.num_workers > num_members:
        raise ValueError(
            f"`num_workers` is {config.num_workers}, but there are only {num_members} envs to "
            f"share out. Pass at most {num_members}."
        )
