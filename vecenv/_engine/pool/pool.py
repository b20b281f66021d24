"""The engine's face: resets, steps and calls over members that are split among workers.

Every call checks everything, and encodes every message, before it sends any.
"""

from __future__ import annotations

import functools
import itertools
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from gymnasium import logger
from gymnasium.vector import AutoresetMode

from vecenv._capture import InPlace, Uncapturable, forgets_when_pickled
from vecenv._data.values import is_count
from vecenv._engine import messages, wire
from vecenv._engine.exceptions import ResetRequired
from vecenv._engine.messages import Description, EnvFn, Keywords, Plan, Recording, Reply, Request
from vecenv._engine.pool import checkpoint
from vecenv._engine.pool.batches import Batches
from vecenv._engine.pool.factories import Factories, checked_factories
from vecenv._engine.pool.first_ready import FirstReady
from vecenv._engine.pool.jobs import Job, JobMaker, Selection, select, split_evenly
from vecenv._engine.pool.lifetime import Lifetime
from vecenv._engine.pool.preimport import import_simulators
from vecenv._engine.pool.recovery import DEFAULT_MAX_RESTARTS, Recovery
from vecenv._engine.pool.results import StepResult, join_recordings
from vecenv._engine.pool.scheduler import Scheduler
from vecenv._engine.pool.state import AsyncState, ErrorClass, StateMachine
from vecenv._engine.pool.supervisor import Supervisor
from vecenv._engine.shard.roster import Dialect
from vecenv._engine.workers.base import Backend
from vecenv._engine.workers.local import LocalBackend
from vecenv._engine.workers.resources import fill_standard_descriptors
from vecenv._interrupts import pass_on_interrupt
from vecenv._wording import name_envs
from vecenv.errors import AlreadyPendingCallError, NoAsyncCallError

_DEFAULT, _RESET = AsyncState.DEFAULT, AsyncState.WAITING_RESET
_STEP, _CALL = AsyncState.WAITING_STEP, AsyncState.WAITING_CALL
_own_frame = sys._getframe
_P = ParamSpec("_P")
_T = TypeVar("_T")
_Pending = tuple[AsyncState, list[int] | None, list[tuple[Any, ...]]]

Planner = Callable[[list[Description]], Plan]
"""The front's part in building a pool: it checks the members, and chooses the layouts."""


class Config(NamedTuple):
    dialect: Dialect = Dialect()
    num_workers: int | None = None
    max_concurrency: int | None = None
    on_failure: str = "raise"
    step_timeout: float | None = None
    max_restarts: int | None = DEFAULT_MAX_RESTARTS
    error_class: ErrorClass | None = None


def _guarded(
    method: Callable[Concatenate[Pool, _P], _T],
) -> Callable[Concatenate[Pool, _P], _T]:
    """The way in for every call: one at a time, on an open pool that no interrupt left amiss."""
    name = method.__name__.removeprefix("_any_")
    # Another thread may be inside only to be refused, and must not spoil the pending call's wait.
    is_wait = name.endswith("wait")

    @functools.wraps(method)
    def guarded(pool: Pool, /, *arguments: _P.args, **keywords: _P.kwargs) -> _T:
        machine = pool._machine
        inside = machine.inside
        inside.append(_own_frame())  # In a variable, the frame would keep itself alive.
        try:
            if len(inside) > 1 and not machine.is_free(_own_frame(), patient=is_wait):
                machine.refuse(name)
            if machine.in_flux or machine.closed_because:
                pool._settle()
            return method(pool, *arguments, **keywords)
        except Exception as error:
            _explain(error, machine)
            raise
        finally:
            inside.remove(_own_frame())

    return guarded


def _explain(error: Exception, machine: StateMachine) -> None:
    """If a signal handler has closed the pool beneath a call, that is the cause."""
    pass_on_interrupt(error)
    machine.require_open()


class Pool(InPlace):
    def __init__(
        self,
        owner: str,
        env_fns: Iterable[EnvFn],
        backend: Backend,
        planner: Planner,
        config: Config,
    ) -> None:
        factories = Factories(checked_factories(env_fns), keeps_copy=config.on_failure == "restart")
        self.num_members = len(factories.given)
        _check_counts(config, self.num_members)
        recovery = Recovery(config.on_failure, config.step_timeout, config.max_restarts)
        self.owner, self.backend, self.config = owner, backend, config
        self._machine = StateMachine(owner, config.error_class)
        self._needs_reset: set[int] = set()
        """Members whose last result was lost, so that a step would follow an unseen state."""
        self._halted: set[int] = set()
        self._jobs: list[Job] | None = []
        """The pending call's. None for a bare step."""
        self._rows: list[int] | None = None
        self._supervisor = Supervisor(backend, factories, config.dialect, recovery)
        self._lifetime = Lifetime(backend, self._machine, self._supervisor)
        try:
            self._open(planner, self._build(factories))
        except BaseException:
            self.discard()
            raise

    def _build(self, factories: Factories) -> list[Description]:
        backend, wanted = self.backend, self.config.num_workers
        if backend.forks:
            import_simulators(factories.given)
        fill_standard_descriptors()
        self.num_workers = backend.prepare(self.num_members, wanted and int(wanted))
        lanes = split_evenly(self.num_members, self.num_workers)
        self._maker = JobMaker(backend, lanes)
        self._scheduler = Scheduler(backend, lanes, self._supervisor, self.config.max_concurrency)
        self._first_ready = FirstReady(self._scheduler)
        return self._set_up(lambda _: messages.Build(), self._scheduler.launch())

    def _open(self, planner: Planner, descriptions: list[Description]) -> None:
        starts = list(itertools.accumulate((each.num_rows for each in descriptions), initial=0))
        plan = planner(descriptions)._replace(row_starts=starts)
        self.num_rows, self._batches = starts[-1], Batches(plan, self.backend)
        self._buffers, lends = self._batches.buffers, bool(self._batches.lender)
        self.plan = plan._replace(step_timeout=self.config.step_timeout, lends=lends)
        config = self.config
        is_supervised = (
            config.max_concurrency or config.step_timeout or config.on_failure != "raise"
        )
        self._plain_actions = None if is_supervised else self._buffers.plain_actions
        """Where the actions of a step that needs no jobs go."""
        self._plain_dtype = getattr(self._plain_actions, "dtype", None)
        self._plain_shape = getattr(self._plain_actions, "shape", None)
        self._may_halt = plan.autoreset_mode is AutoresetMode.DISABLED
        self._set_up(lambda _: messages.Open(plan=self.plan))
        self._supervisor.open(self.plan, self._buffers, any(each.is_async for each in descriptions))

    def _set_up(
        self, make_request: Callable[[Any], Request], earlier: Sequence[Job] = ()
    ) -> list[Any]:
        """Run a request on every worker, raising at the first failure."""
        jobs = self._maker.jobs(None, make_request)
        self._scheduler.submit(jobs)
        while True:
            self._raise_failure([*earlier, *jobs])
            if all(job.done for job in jobs):
                return list(_results(jobs).values())
            self._scheduler.advance(self._scheduler.deadline(None))

    # What a front may read

    @property
    def state(self) -> AsyncState:
        return self._machine.state

    @property
    def closed(self) -> bool:
        return self._machine.closed_because is not None

    @property
    def underway(self) -> list[int]:
        return [] if self._machine.in_flux else list(self._first_ready.underway)

    @property
    def members(self) -> list[Any]:
        """Of a pool in the caller's process, as is `envs`."""
        return [member for shard in self._shards for member in shard.members]

    @property
    def envs(self) -> list[Any]:
        """With no workers it is the shard's own list, to whose items the caller may assign."""
        lists = [shard.envs for shard in self._shards]
        return list(itertools.chain(*lists)) if self.backend.has_workers else lists[0]

    @property
    def _shards(self) -> list[Any]:
        if self.backend.isolates:
            raise AttributeError("The envs live in worker processes, so there is no `envs`.")
        return [worker.shard for worker in self.backend.workers.values()]

    def select(self, env_ids: Any) -> Selection:
        self._machine.require_open()
        return select(env_ids, self.plan.row_starts)

    def observations(self) -> Any:
        """The latest. They are copied only if a batch that the caller holds shares their memory."""
        return self._buffers.batch(copy=bool(self._buffers.block[0]))

    def note_seeds(self, seeds: Sequence[int | None]) -> None:
        """For a dialect that seeds its envs by a call."""
        for member, seed in enumerate(seeds):
            self._supervisor.recovery.memos[member].seed = seed

    # Lock-step. Each call has two halves, and `in_halves` makes one call of a front's own two.

    def in_halves(self, start: Callable[[], Any], finish: Callable[[], _T]) -> _T:
        was_idle = self._machine.state is _DEFAULT or self._machine.timed_out
        try:
            start()
            return finish()
        except BaseException as error:
            if was_idle and not isinstance(error, AlreadyPendingCallError):
                self._machine.interrupt()
            raise

    @_guarded
    def reset(self, /, keywords: Mapping[int, Keywords], **how: Any) -> StepResult:
        self._begin_reset(keywords, **how)
        return self._finish_rows(None, True)

    @_guarded
    def reset_async(self, /, keywords: Mapping[int, Keywords], **how: Any) -> None:
        self._begin_reset(keywords, **how)
        self._machine.hand_back()

    def _begin_reset(
        self,
        keywords: Mapping[int, Keywords],
        *,
        chosen: Selection | None = None,
        masked: bool = False,
        keeps_rows: bool = False,
        cancel: bool = False,
        copy: bool = True,
    ) -> None:
        """Reset these members, each with its own keywords, and report `chosen` or else all rows.

        `keeps_rows` says that some of the rows to report are not reset. `cancel` drops a pending
        call, as any reset does with one that has timed out.
        """
        machine = self._machine
        if keeps_rows and (self._needs_reset or machine.timed_out):
            raise ResetRequired(
                "The last call failed or was abandoned, so the envs outside `reset_mask` have no "
                "observation to report. Reset all of them."
            )
        if not (cancel or machine.timed_out):
            machine.require_idle("reset_async")
        self.require_not_underway(keywords)
        jobs = self._reset_jobs(keywords, is_partial=masked or chosen is not None)
        if machine.state is not _DEFAULT:
            self._abandon()
        self._begin(_RESET, jobs, chosen, writes_all=copy and not (keeps_rows or chosen))
        self._needs_reset.difference_update(keywords)

    def _reset_jobs(self, keywords: Mapping[int, Keywords], is_partial: bool) -> list[Job]:
        def request(members: Sequence[int]) -> Request:
            own = {member: keywords[member] for member in members}
            return messages.Reset(keywords=own, is_partial=is_partial)

        return self._maker.jobs(keywords, request)

    def step(self, actions: Any, chosen: Selection | None = None, copy: bool = True) -> StepResult:
        """The guard and both halves, written out for the common step, on which they are a tenth."""
        machine, plain = self._machine, self._plain_actions
        inside = machine.inside
        inside.append(_own_frame())
        try:
            if (
                type(actions) is np.ndarray
                and (actions.dtype is self._plain_dtype or actions.dtype == self._plain_dtype)
                and actions.shape == self._plain_shape
                and len(inside) == 1
                and machine.state is _DEFAULT
                and not (machine.in_flux or machine.closed_because or chosen)
                and not (self._needs_reset or self._halted or self._first_ready.underway)
            ):
                plain[...] = actions  # type: ignore[index]
                machine.begin(_STEP)
                if self._batches.lender:
                    self._batches.prepare(for_lending=copy)
                self._rows = None
                replies, self._jobs = self._scheduler.collect_bare(True, sends=True)
                if self._jobs or self._may_halt:
                    return self._finish_rows(None, copy, replies)
                result = self._batches.result(None, replies, copy)
                machine.finish()
                return result
        except Exception as error:
            _explain(error, machine)
            raise
        finally:
            inside.remove(_own_frame())
        return self._any_step(actions, chosen, copy)

    @_guarded
    def _any_step(self, actions: Any, chosen: Selection | None, copy: bool) -> StepResult:
        self._begin_step(actions, chosen, copy)
        return self._finish_rows(None, copy)

    @_guarded
    def step_async(self, actions: Any, copy: bool = True) -> None:
        self._begin_step(actions, None, copy)
        self._machine.hand_back()

    def _begin_step(self, actions: Any, chosen: Selection | None, copy: bool) -> None:
        machine, plain = self._machine, self._plain_actions
        machine.require_idle("step_async")
        if self._needs_reset or self._halted or self._first_ready.underway:
            self._require_steppable(chosen)
        if (
            type(actions) is np.ndarray
            and plain is not None
            and (actions.dtype, actions.shape) == (plain.dtype, plain.shape)
            and not chosen
        ):
            plain[...] = actions
            machine.begin(_STEP)
            self._jobs = self._rows = None
            self._batches.prepare(for_lending=copy)
            self._scheduler.send_bare()
        else:
            jobs = self._maker.step_jobs(self.plan, self._buffers, actions, chosen)
            self._begin(_STEP, jobs, chosen, writes_all=copy and not chosen)

    def _require_steppable(self, chosen: Selection | None) -> None:
        members = chosen.members if chosen else range(self.num_members)
        self.require_not_underway(members)
        if stale := self._needs_reset.intersection(members):
            raise ResetRequired(
                f"The last call to {name_envs(self.plan.row_list(sorted(stale)))} failed or was "
                "interrupted, and its result is lost. Call `reset()` before stepping on."
            )
        if halted := self._halted.intersection(chosen.rows) if chosen else self._halted:
            raise ResetRequired(
                f"The episode of {name_envs(sorted(halted))} has ended, and autoreset is "
                "disabled. Call `reset(options={'reset_mask': terminated | truncated})` first."
            )

    @_guarded
    def wait(
        self, state: AsyncState, timeout: float | None = None, copy: bool = True
    ) -> StepResult:
        """Finish the pending reset or step."""
        self._machine.resume(state)
        return self._finish_rows(timeout, copy)

    def _begin(
        self,
        state: AsyncState,
        jobs: list[Job],
        chosen: Selection | None = None,
        writes_all: bool | None = None,
    ) -> None:
        """`writes_all` is None for a call that writes no row."""
        self._machine.begin(state)
        self._jobs, self._rows = jobs, chosen.rows if chosen else None
        if writes_all is not None:
            self._batches.prepare(for_lending=writes_all)
        if state is _CALL and self.config.step_timeout:
            members = (member for job in jobs for member in job.members)
            self._jobs = [*self._maker.jobs(members, lambda _: messages.Ping()), *jobs]
        self._scheduler.submit(self._jobs)
        if state is not _STEP:
            self._scheduler.hurry_abandoned()

    def _finish_rows(
        self, timeout: float | None, copy: bool, replies: Sequence[Reply] = ()
    ) -> StepResult:
        if self._jobs is None:
            replies, self._jobs = self._scheduler.collect_bare(timeout is None)
        if self._jobs:
            replies = self._await_rows(self._jobs, timeout)
        for reply in replies:
            if reply.halted:
                self._halted.update(reply.halted)
        result = self._batches.result(self._rows, replies, copy)
        self._machine.finish()
        return result

    def _await_rows(self, jobs: list[Job], timeout: float | None) -> list[Reply]:
        self._await(jobs, timeout)
        if self._halted:
            rows = self.plan.row_list([member for job in jobs for member in job.members])
            self._halted.difference_update(rows)
        if any(job.failures for job in jobs):
            self._needs_reset.update(member for job in jobs for member in job.members)
            self._machine.finish()
            self._raise_failure(jobs)
        # Only a job's last reply knows which rows are halted by now.
        return [
            reply if reply is job.replies[-1] or not reply.halted else reply._replace(halted=())
            for job in jobs
            for reply in job.replies
        ]

    def _await(self, jobs: list[Job], timeout: float | None) -> None:
        if not self._waiting(self._scheduler.wait_all, jobs, timeout):
            call = self._machine.state.value
            self._machine.time_out()
            raise multiprocessing.TimeoutError(
                f"The call to `{call}_wait` has timed out after {timeout} second(s)."
            )

    def _waiting(self, wait: Callable[..., _T], *arguments: Any) -> _T:
        """An overrun acts as a wait that has timed out."""
        try:
            return wait(*arguments)
        except multiprocessing.TimeoutError as error:
            pass_on_interrupt(error)
            if self._first_ready.underway and self._machine.state is _CALL:
                # It could never be waited for.
                self._scheduler.withdraw(self._jobs or ())
                self._machine.begin()
            if not self._supervisor.fatal:
                self._machine.time_out()
            raise

    def _raise_failure(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            for member, error in job.failures.items():
                raise self._supervisor.blamed(member, error)

    def _settle(self) -> None:
        """Raise if the pool is of no more use, and clear up after an interrupt."""
        self._machine.require_open()
        if self._supervisor.fatal:
            raise self._supervisor.fatal
        self._abandon()

    def _abandon(self) -> None:
        self._machine.begin()
        self._needs_reset = set(range(self.num_members))
        self._first_ready = FirstReady(self._scheduler)
        self._scheduler.abandon()
        self._machine.finish()

    @_guarded
    def roll(
        self, policy: Callable[[Any], Any], num_steps: int, extras: bool, seed: int | None
    ) -> Recording:
        """Each worker runs the policy on its own members, with no message between the steps."""
        self._machine.require_idle("rollout")
        self._require_steppable(None)
        travelling = wire.pickle_policy(policy) if self.backend.isolates else policy
        request = messages.Roll(policy=travelling, num_steps=num_steps, extras=extras, seed=seed)
        message = self.backend.encode(request)
        jobs = [Job(lane, request, message) for lane in self._scheduler.lanes]
        self._begin(_STEP, jobs, writes_all=False)
        try:
            self._await_rows(jobs, None)
        except multiprocessing.TimeoutError:
            self._machine.begin()  # There is no `rollout_wait` to come back with.
            raise
        finally:
            self._jobs = []
        lanes = [[reply.results[0] for reply in job.replies if reply.results] for job in jobs]
        recording = join_recordings(lanes)
        rewards = self._batches.choose_rewards(recording.rewards, recording.reward_vectors)
        self._machine.finish()
        return recording._replace(rewards=rewards)

    # Calls

    @_guarded
    def call(self, function: Callable[..., Any], arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Run `function(env, *arguments[member])` on these members. Returns results by member."""
        return self._ask("call", arguments, _call_request(function, arguments))

    def call_all(
        self, function: Callable[..., Any], *arguments: Any, members: Iterable[int] | None = None
    ) -> list[Any]:
        chosen = range(self.num_members) if members is None else list(members)
        results = self.call(function, dict.fromkeys(chosen, arguments))
        return [results[member] for member in chosen]

    @_guarded
    def call_async(self, function: Callable[..., Any], arguments: Mapping[int, Any]) -> None:
        self._begin_call("call_async", arguments, _call_request(function, arguments))
        self._machine.hand_back()

    @_guarded
    def call_wait(self, timeout: float | None = None) -> dict[int, Any]:
        self._machine.resume(_CALL)
        return self._finish_call(timeout)

    @_guarded
    def set_attr(self, name: str, values: Mapping[int, Any]) -> None:
        """By the dialect's setter. A rebuilt env gets the value again."""

        def request(members: Sequence[int]) -> Request:
            return messages.SetAttribute(attribute=name, values=[values[m] for m in members])

        self._ask("set_attr", values, request)

    @_guarded
    def set_autoreset(self, once: Mapping[int, Keywords], standing: Mapping[int, Any]) -> None:
        """Keywords for these members' next autoreset, and options for all their later ones."""

        def request(members: Sequence[int]) -> Request:
            options = [standing.get(member) for member in members]
            return messages.SetAutoreset(
                next_autoreset=[once[m] for m in members], autoreset_options=options
            )

        self._ask("set_autoreset", once, request)

    @_guarded
    def set_next_reset(self, keywords: Mapping[int, Keywords]) -> None:
        """The same for `collect`, which must leave the user's own as they are."""

        def request(members: Sequence[int]) -> Request:
            return messages.SetNextReset(keywords=[keywords[member] for member in members])

        self._ask("collect", keywords, request)

    def _ask(
        self, method: str, members: Iterable[int] | None, make_request: Callable[[Any], Request]
    ) -> dict[int, Any]:
        self._begin_call(method, members, make_request)
        return self._finish_call(None)

    def _begin_call(
        self, method: str, members: Iterable[int] | None, make_request: Callable[[Any], Request]
    ) -> None:
        self._machine.require_idle(method)
        self._begin(_CALL, self._maker.jobs(members, make_request))

    def _finish_call(self, timeout: float | None) -> dict[int, Any]:
        jobs = self._jobs or []
        self._await(jobs, timeout)
        self._jobs = []
        self._machine.finish()
        self._raise_failure(jobs)
        return _results(jobs)

    # First-ready, for members of one row each with infos by row. Others still take any call.

    @_guarded
    def send_reset(self, keywords: Mapping[int, Keywords], drops_all: bool) -> None:
        if not drops_all:
            self.require_not_underway(keywords)
        jobs = self._reset_jobs(keywords, is_partial=not drops_all)
        if drops_all:
            self._abandon()
        self._send(jobs, list(keywords))
        self._scheduler.hurry_abandoned()
        self._needs_reset.difference_update(keywords)
        self._machine.finish()

    @_guarded
    def send(self, actions: Any, chosen: Selection) -> None:
        self.require_not_underway(chosen.members)
        self._require_sound()
        self._send_step(actions, chosen)
        self._machine.finish()

    def _send_step(self, actions: Any, chosen: Selection) -> None:
        self._require_steppable(chosen)
        self._send(self._maker.step_jobs(self.plan, self._buffers, actions, chosen), chosen.members)

    def _send(self, jobs: list[Job], members: Sequence[int]) -> None:
        self._machine.require_idle("send")
        self._machine.begin()
        self._batches.prepare(for_lending=False)
        self._first_ready.send(jobs, members)

    @_guarded
    def receive(self, least: int | None, most: int | None, timeout: float | None) -> StepResult:
        """The members that have been ready longest, so that none starves. None stands for all."""
        self._require_sound()
        underway = len(self._first_ready.underway)
        least = underway if least is None else least
        if underway < least:
            raise NoAsyncCallError(
                f"`recv` could never fill a batch of {least}: only {underway} envs are under way. "
                "Call `async_reset` or `send` first, or `drain` for the rest.",
                "step",
            )
        self._machine.begin()
        if not self._gather(least, timeout):
            self._machine.finish()
            raise multiprocessing.TimeoutError(f"The wait has timed out after {timeout} second(s).")
        return self._take(most)

    @_guarded
    def exchange(
        self, actions: Any, chosen: Selection | None, count: int, timeout: float | None
    ) -> StepResult:
        """Step `chosen`. Returns all that are ready once `count` are, or after `timeout` any is."""
        if chosen:
            self._send_step(actions, chosen)
        if not self._first_ready.underway:
            self._machine.finish()
            raise NoAsyncCallError("No env is stepping, so there is nothing to wait for.", "step")
        self._machine.begin()
        if not self._gather(min(count, len(self._first_ready.underway)), timeout):
            self._gather(1, None)
        return self._take(None)

    def _gather(self, count: int, timeout: float | None) -> bool:
        """Returns whether `count` members were ready in time."""
        if failed := self._waiting(self._first_ready.gather, count, timeout):
            self._needs_reset.update(member for job in failed for member in job.failed_members)
            self._machine.finish()
            self._raise_failure(failed)
        return len(self._first_ready.ready) >= count

    def _take(self, count: int | None) -> StepResult:
        result = self._batches.result(*self._first_ready.take(count), copy=True)
        self._machine.finish()
        return result

    def require_not_underway(self, members: Iterable[int]) -> None:
        underway = () if self._machine.in_flux else self._first_ready.underway
        if busy := underway and [member for member in members if member in underway]:
            raise self._machine.error(
                AlreadyPendingCallError,
                f"Still busy: {name_envs(busy)}. An env takes nothing new until its last result "
                "has been received.",
                "step",
            )

    def _require_sound(self) -> None:
        if self._needs_reset:
            raise ResetRequired(
                f"The last call to {name_envs(sorted(self._needs_reset))} failed or was "
                "interrupted. Call `async_reset` before going on."
            )

    # Checkpoints

    @_guarded
    def save_state(self, exact: bool, skipped: Collection[int] | None = None) -> dict[str, Any]:
        """For a copy of the pool, `skipped` names the members whose envs copy themselves."""
        self._machine.require_idle("save_state")
        self.require_not_underway(range(self.num_members))
        if self._needs_reset and skipped is None:
            raise ResetRequired(
                "The last call failed or was interrupted, so there is no state that a run could go "
                "on from. Call `reset()` first."
            )

        def request(members: Sequence[int]) -> Request:
            return messages.Save(exact=exact, skipped=[m for m in members if m in (skipped or ())])

        members = list(self._ask("save_state", None, request).values())
        state = checkpoint.pack(self.plan, self._buffers, self._supervisor.recovery, members)
        return {**state, "needs_reset": sorted(self._needs_reset)}

    @_guarded
    def load_state(self, state: dict[str, Any], only_check: bool) -> None:
        if self._machine.timed_out:
            self._abandon()
        self._machine.require_idle("load_state")
        self.require_not_underway(range(self.num_members))
        buffers, memos = checkpoint.unpack(self.plan, state)

        def request(members: Sequence[int]) -> Request:
            span = slice(members[0], members[-1] + 1)
            rows = None if only_check else buffers.export(self.plan.rows_of(members), arrays=True)
            return messages.Load(states=state["members"][span], memos=memos[span], rows=rows)

        jobs = self._maker.jobs(None, request)
        self._begin(_CALL, jobs, writes_all=None if only_check else False)
        if not only_check:
            self._needs_reset = set(range(self.num_members))
        self._finish_call(None)
        if not only_check:
            self._buffers.absorb(slice(None), state["rows"])
            self._supervisor.recovery.restore(memos, self._buffers)
            self._halted = {row for job in jobs for row in job.replies[-1].halted}
            self._needs_reset = set(state["needs_reset"])

    def __reduce__(self) -> tuple[Any, ...]:
        """The envs copy themselves, but for those that would forget their state in doing so."""
        if self.backend.has_workers:
            raise TypeError(f"A {self.owner} cannot be pickled or copied. Use `vecenv.save_state`.")
        envs, state, pending = self.envs, None, None
        if not self.closed:
            whole = {at for at, env in enumerate(envs) if not forgets_when_pickled(env)}
            pending = self._set_aside()
            try:
                state = self.save_state(True, whole)
            except Uncapturable as error:
                warnings.warn(f"The copy's envs will start afresh. {error}", stacklevel=2)
                state = self.save_state(True, range(len(envs)))
            finally:
                self._take_up(pending)
        return _revive, (self.owner, list(envs), self.plan, self.config, state, pending)

    @_guarded
    def _set_aside(self) -> _Pending | None:
        """With no workers a pending call has run already, and is no more than its replies."""
        if (state := self._machine.state) is _DEFAULT:
            return None
        replies, jobs = (
            self._scheduler.collect_bare(True) if self._jobs is None else ([], self._jobs)
        )
        self._scheduler.wait_all(jobs, None)
        self._machine.finish()
        done = [(job.members, job.replies, dict(job.failures)) for job in jobs]
        return state, self._rows, done or [(range(self.num_members), tuple(replies), {})]

    def _take_up(self, pending: _Pending | None) -> None:
        if pending:
            state, self._rows, done = pending
            self._jobs = [Job(self._scheduler.lanes[0], Request()) for _ in done]
            for job, outcome in zip(self._jobs, done, strict=True):
                job.done, (job.members, job.replies, job.failures) = True, outcome
            self._machine.begin(state)
            self._machine.hand_back()

    # The end

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Takes no turn, so that a signal handler or another thread can end a call with it."""
        machine = self._machine
        if machine.closed_because:
            return
        was_pending = machine.state is not _DEFAULT and not machine.in_flux
        self._lifetime.close(timeout, terminate)
        if was_pending:
            logger.warn(
                f"Calling `close` while waiting for a pending call to `{machine.state.value}` "
                "to complete."
            )

    def discard(self) -> None:
        """Close quickly and quietly, because the front's construction has failed."""
        self._lifetime.discard()


def _revive(
    owner: str, envs: list[Any], plan: Plan, config: Config, state: Any, pending: _Pending | None
) -> Pool:
    env_fns = [lambda env=env: env for env in envs]
    pool = Pool(owner, env_fns, LocalBackend(), lambda _: plan, config)
    if state:
        pool.load_state(state, only_check=False)
        pool._take_up(pending)
    else:
        pool._lifetime.let_go("after a call to `close()`")
    return pool


def _call_request(
    function: Callable[..., Any], arguments: Mapping[int, Any]
) -> Callable[[Sequence[int]], Request]:
    return lambda members: messages.Call(
        function=function, arguments=[arguments[member] for member in members]
    )


def _results(jobs: Iterable[Job]) -> dict[int, Any]:
    return {
        member: result
        for job in jobs
        for member, result in zip(job.members, job.replies[-1].results or (), strict=False)
    }


def _check_counts(config: Config, num_members: int) -> None:
    for name in ("num_workers", "max_concurrency"):
        if (value := getattr(config, name)) is not None and not is_count(value):
            raise ValueError(f"`{name}` must be a positive integer or None, got {value!r}.")
    if config.num_workers and config.num_workers > num_members:
        raise ValueError(
            f"`num_workers` is {config.num_workers}, but there are only {num_members} envs to "
            f"share out. Pass at most {num_members}."
        )
