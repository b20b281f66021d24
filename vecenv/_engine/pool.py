"""The engine's face: lock-step resets, steps and calls over members split among workers."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import multiprocessing
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

import numpy as np
from gymnasium import logger
from gymnasium.vector import AutoresetMode

from vecenv._engine.buffers import Buffers
from vecenv._engine.dispatcher import Dispatcher
from vecenv._engine.job_maker import JobMaker
from vecenv._engine.lanes import Job, split_evenly
from vecenv._engine.layout import Layout
from vecenv._engine.members import Adapter, EnvFn, checked_factories
from vecenv._engine.protocol import PLAIN_STEP, Description, Plan
from vecenv._engine.recovery import Recovery
from vecenv._engine.shard import Shard
from vecenv._engine.shutdown import CLOSE_GRACE, shut_down, shut_down_quietly
from vecenv._engine.state import AsyncState, ResetRequired, StateMachine
from vecenv._engine.values import is_count
from vecenv._engine.workers.base import Backend
from vecenv._wording import name_envs

_DEFAULT, _WAITING_STEP = AsyncState.DEFAULT, AsyncState.WAITING_STEP


class Pool:
    """Building has two stages: the constructor builds the envs, and `open` gives them their rows.

    In between, inside `closing_on_error`, the front checks `descriptions` and chooses layouts.
    """

    descriptions: list[Description]
    buffers: Buffers
    plan: Plan

    def __init__(
        self,
        owner: str,
        env_fns: Iterable[EnvFn],
        backend: Backend,
        num_workers: int | None = None,
        *,
        recovery: Recovery | None = None,
        max_concurrency: int | None = None,
        adapter: Adapter | None = None,
        shard_class: type[Shard] = Shard,
    ) -> None:
        factories = checked_factories(env_fns)
        _check_count("num_workers", num_workers)
        _check_count("max_concurrency", max_concurrency)
        self.num_members = len(factories)
        if num_workers is not None and num_workers > self.num_members:
            raise ValueError(
                f"`num_workers` is {num_workers}, but there are only {self.num_members} envs to "
                f"share out. Pass at most {self.num_members}."
            )
        self.backend = backend
        self.machine = StateMachine(owner)
        self.recovery = recovery or Recovery()
        self.needs_reset: set[int] = set()
        """Members whose last result was lost, so that a step would follow an unseen state."""
        self._jobs: list[Job] = []
        self._is_bare = False
        self._is_unsupervised = not (
            max_concurrency or self.recovery.restarts or self.recovery.step_timeout
        )
        self._setting: tuple[Any, ...] | None = None

        make_shard = functools.partial(_make_shard, shard_class, factories, adapter)
        self.num_workers = backend.prepare(self.num_members, num_workers and int(num_workers))
        self._lanes = split_evenly(self.num_members, self.num_workers)
        self._dispatcher = Dispatcher(
            backend, self._lanes, make_shard, self.recovery, max_concurrency
        )
        self._maker = JobMaker(self._dispatcher)
        self._finalizer: Any = None
        if backend.isolates:
            _isolating_pools.add(self)
            # Unlike `atexit`, this runs before `multiprocessing` joins its children, and also when
            # the caller is itself such a child.
            self._finalizer = multiprocessing.util.Finalize(
                self, shut_down_quietly, (backend,), exitpriority=10
            )
        with self.closing_on_error():
            start = monotonic()
            greetings = self._dispatcher.launch(self._lanes)
            builds = self._set_up("build", None, greetings)
            self.descriptions = [description for job in builds for description in job.values[0]]
            self._dispatcher.startup_seconds = monotonic() - start

    @contextlib.contextmanager
    def closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._let_go("after its construction failed")
            shut_down_quietly(self.backend, hurry=True)
            raise

    def open(
        self, observations: Layout, actions: Layout, mode: AutoresetMode, infos_by_row: bool = False
    ) -> None:
        sizes = (description.num_rows for description in self.descriptions)
        row_starts = list(itertools.accumulate(sizes, initial=0))
        self.descriptions = []  # Spaces of images are large, and there is one per env.
        self.plan = Plan(observations, actions, mode, infos_by_row, row_starts)
        self.num_rows = row_starts[-1]
        memory = self.backend.memory
        action_space = self.plan.shared_action_space if memory else None
        self.buffers = Buffers(observations, self.num_rows, memory, action_space)
        self._plain_message = self.backend.encode(PLAIN_STEP)
        self._set_up("open", self.plan)
        self._dispatcher.plan, self._dispatcher.buffers = self.plan, self.buffers

    def _set_up(self, command: str, argument: Any, earlier: Sequence[Job] = ()) -> list[Job]:
        """Run a request on every worker, raising at the first failure."""
        jobs = [self._dispatcher.job(lane, (command, None, argument)) for lane in self._lanes]
        self._dispatcher.submit(jobs)
        while True:
            self._raise_failure([*earlier, *jobs])
            if all(job.done for job in jobs):
                return jobs
            self._dispatcher.advance(math.inf)

    # Starting calls. Each checks everything, and encodes every message, before it sends any.

    def require_idle(self, method: str) -> None:
        self.settle()
        self.machine.require_idle(method)

    def settle(self) -> None:
        """Raise if the pool is of no more use, and clear up after an interrupt."""
        machine = self.machine
        machine.require_open()
        if self._dispatcher.fatal:
            raise self._dispatcher.fatal
        if machine.interrupted:
            self._abandon()

    def _abandon(self) -> None:
        machine = self.machine
        machine.interrupted = True
        self.needs_reset = set(range(self.num_members))
        self._dispatcher.abandon()
        machine.state, machine.timed_out = _DEFAULT, False
        machine.interrupted = False

    def reset_async(self, keywords: Mapping[int, dict[str, Any]], cancel: bool = False) -> None:
        """Reset these members, each with its own keywords. `cancel` drops any pending call."""
        self.settle()
        cancel = cancel or self.machine.timed_out
        if not cancel:
            self.machine.require_idle("reset_async")
        jobs = self._reset_jobs(keywords)
        if self.machine.state is not _DEFAULT:
            self._abandon()
        self._begin(AsyncState.WAITING_RESET, jobs)
        self._note_resets(keywords)

    def _reset_jobs(self, keywords: Mapping[int, dict[str, Any]]) -> list[Job]:
        return self._maker.jobs("reset", keywords, lambda members: [keywords[m] for m in members])

    def _note_resets(self, keywords: Mapping[int, dict[str, Any]]) -> None:
        self._dispatcher.hurry_abandoned()
        self.needs_reset.difference_update(keywords)
        for member, given in keywords.items():
            if given.get("seed") is not None:
                self.recovery.seeds[member] = given["seed"]

    def step_async(self, actions: Any, members: Sequence[int] | None = None) -> None:
        """Step these members, or all. A subset needs members of one row each."""
        machine = self.machine
        if machine.interrupted or machine.closed_because or machine.state is not _DEFAULT:
            self.require_idle("step_async")
        plain = self.buffers.plain_actions
        if (
            type(actions) is np.ndarray
            and members is None
            and plain is not None
            and actions.dtype == plain.dtype
            and actions.shape == plain.shape
            and not self.needs_reset
            and self._is_unsupervised
        ):
            # The common step needs no jobs unless it goes wrong: see `collect_bare`.
            plain[...] = actions
            machine.interrupted = self._is_bare = True
            machine.state = _WAITING_STEP
            for lane in self._lanes:
                lane.worker.send(self._plain_message)
            machine.interrupted = False
        else:
            self._begin(_WAITING_STEP, self._step_jobs(actions, members))

    def _step_jobs(self, actions: Any, members: Sequence[int] | None) -> list[Job]:
        chosen = range(self.num_members) if members is None else members
        if self.needs_reset and (stale := self.needs_reset.intersection(chosen)):
            raise ResetRequired(
                f"The last call to {name_envs(sorted(stale))} failed or was interrupted, and its "
                "result is lost. Call `reset()` before stepping on."
            )
        return self._maker.step_jobs(actions, members)

    def call_async(
        self, function: Callable[..., Any], arguments: Mapping[int, Any], setting: Any = None
    ) -> None:
        """Run `function(env, *arguments[member])` on these members.

        A call with a `setting` is repeated on rebuilt envs, until one of that name replaces it.
        """
        self.require_idle("set_attr" if setting else "call_async")
        jobs = self._maker.jobs("call", arguments, lambda m: (function, [arguments[i] for i in m]))
        self._setting = (
            (setting, function, arguments) if setting and self.backend.isolates else None
        )
        self._begin(AsyncState.WAITING_CALL, jobs)
        self._dispatcher.hurry_abandoned()

    def _begin(self, state: AsyncState, jobs: list[Job]) -> None:
        machine = self.machine
        machine.interrupted = True
        machine.state, self._jobs, self._is_bare = state, jobs, False
        self._dispatcher.submit(jobs)
        machine.interrupted = False

    # Finishing calls

    def wait(self, state: AsyncState, timeout: float | None = None) -> list[Any]:
        """Finish the pending call. Returns what the shards said, beyond what is in `buffers`."""
        machine = self.machine
        if machine.interrupted or machine.closed_because or machine.state is not state:
            self.settle()
            machine.require_pending(state)
        machine.interrupted = True
        if self._is_bare:
            values, self._jobs = self._dispatcher.collect_bare(PLAIN_STEP, timeout is None)
            self._is_bare = False
            if not self._jobs:
                machine.state, machine.interrupted = _DEFAULT, False
                return values
        return self._wait_for_jobs(state, timeout)

    def _wait_for_jobs(self, state: AsyncState, timeout: float | None) -> list[Any]:
        machine, jobs = self.machine, self._jobs
        try:
            if not self._dispatcher.wait_all(jobs, timeout):
                raise multiprocessing.TimeoutError(
                    f"The call to `{state.value}_wait` has timed out after {timeout} second(s)."
                )
        except multiprocessing.TimeoutError:
            machine.timed_out, machine.interrupted = True, bool(self._dispatcher.fatal)
            raise
        machine.state, machine.timed_out = _DEFAULT, False
        values: list[Any] = []
        failed = False
        for job in jobs:
            values += job.values
            if job.failures:
                failed = True
        if failed and state is not AsyncState.WAITING_CALL:
            self.needs_reset.update(member for job in jobs for member in job.members)
        elif state is AsyncState.WAITING_CALL and self._setting:
            self._remember_setting(*self._setting)
        machine.interrupted = False
        if failed:
            self._raise_failure(jobs)
        return values

    def _remember_setting(self, name: Any, function: Any, arguments: Mapping[int, Any]) -> None:
        for job in self._jobs:
            for member in job.members:
                if member not in job.failures and None not in job.failures:
                    self.recovery.remember_setting(member, name, function, arguments[member])

    def _raise_failure(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            for member, error in job.failures.items():
                raise self._dispatcher.blamed(member, error)

    def wait_for_infos(self, state: AsyncState, timeout: float | None = None) -> dict[int, Any]:
        """`wait`, for a pool that keeps infos by row. Rows with nothing to say may be missing."""
        return {row: info for part in self.wait(state, timeout) for row, info in part.items()}

    def call_wait(self, timeout: float | None = None) -> dict[int, Any]:
        """The results, by member."""
        results = itertools.chain.from_iterable(self.wait(AsyncState.WAITING_CALL, timeout))
        members = (member for job in self._jobs for member in job.members)
        return dict(zip(members, results, strict=True))

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        members: Sequence[int] | None = None,
        setting: Any = None,
    ) -> list[Any]:
        """Run `function(env, *arguments)` on these members, or all, and wait for the results."""
        chosen = range(self.num_members) if members is None else members
        return self.call_each(function, dict.fromkeys(chosen, arguments), setting, chosen)

    def call_each(
        self,
        function: Callable[..., Any],
        arguments: Mapping[int, Any],
        setting: Any = None,
        order: Iterable[int] | None = None,
    ) -> list[Any]:
        with self.machine.one_call():
            self.call_async(function, arguments, setting)
            results = self.call_wait()
        return [results[member] for member in (arguments if order is None else order)]

    # The end

    @property
    def closed(self) -> bool:
        return self.machine.closed_because is not None

    def close(self, timeout: float | None = None, terminate: bool = False) -> None:
        machine = self.machine
        if machine.closed_because:
            return
        was_pending = machine.state is not _DEFAULT and not machine.interrupted
        self._let_go("after a call to `close()`")
        timeout = CLOSE_GRACE if timeout is None else timeout
        if terminate and self.backend.isolates:
            timeout = None
        failures = shut_down(self.backend, timeout, hurry=self._dispatcher.fatal is not None)
        if failures:
            raise self._dispatcher.blamed(*min(failures.items(), key=lambda item: item[0] or 0))
        if was_pending:
            logger.warn(
                f"Calling `close` while waiting for a pending call to `{machine.state.value}` "
                "to complete."
            )

    def _let_go(self, reason: str) -> None:
        self.machine.closed_because = reason
        _isolating_pools.discard(self)
        if self._finalizer:
            self._finalizer.cancel()


def _make_shard(
    shard_class: type[Shard], factories: list[EnvFn], adapter: Adapter | None, members: range
) -> Shard:
    return shard_class(factories[members.start : members.stop], members.start, adapter)


def _check_count(name: str, value: Any) -> None:
    if value is not None and not is_count(value):
        raise ValueError(f"`{name}` must be a positive integer or None, got {value!r}.")


_isolating_pools: weakref.WeakSet[Pool] = weakref.WeakSet()


def _disown_pools() -> None:
    for pool in list(_isolating_pools):
        pool._let_go("in a forked child of the process that created it")
        pool.backend.disown()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_pools)
