"""`spares`: when an episode ends, an env that has been reset in the background takes over its row.

The fronts see only the rows. This file translates their resets, steps and calls to the envs that
are in those rows now, and refuses whatever would tie a value to one row.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from gymnasium.vector import AutoresetMode

from vecenv._data.infos import ENDING_INFO, ENDING_OBS, WAS_RESTARTED, Infos
from vecenv._data.values import check_seconds
from vecenv._engine import (
    AsyncState,
    Backend,
    Config,
    EnvFn,
    Keywords,
    Planner,
    Pool,
    Selection,
    StepOptions,
    StepResult,
)
from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.hooks import CallHook
from vecenv._engine.messages import Request
from vecenv._engine.pool.calls import PendingCall
from vecenv._engine.pool.core import Core, Part, guarded
from vecenv._engine.pool.env_calls import EnvCalls
from vecenv._engine.pool.shutdown import CLOSE_GRACE
from vecenv._engine.pool.state import TIMED_OUT
from vecenv._heavy.standby import BeginEpisode, Job, Standby

_ROWS_CHANGE = "with `spares`, a row changes its env at the end of every episode."


def _refuse(what: str, advice: str) -> NoReturn:
    raise ValueError(f"Cannot use {what}: {_ROWS_CHANGE} {advice}")


class PoolWithSpares(Pool):
    """Its `core` has all the envs, and it shows the fronts only as many as there are rows."""

    def __init__(
        self,
        owner: str,
        env_fns: list[EnvFn],
        backend: Backend,
        planner: Planner,
        config: Config,
        num_spares: int,
    ) -> None:
        super().__init__(owner, env_fns, backend, planner, config)
        self._standby = standby = Standby(self.core, num_spares)
        self.num_members = self.num_rows = len(standby.in_rows)
        self.lockstep = _Steps(self.core, standby)  # type: ignore[assignment]
        self.calls = _Calls(self.core, standby)  # type: ignore[assignment]
        for feature in ("select", "collect", "rollout", "save_state", "load_state"):
            self.core.refusals[feature] = f"{_ROWS_CHANGE} Build one without spares for that."

    def select(self, env_ids: Any) -> Selection:
        self.core.require_support("select")
        return super().select(env_ids)

    def observations(self) -> Any:
        return self.core.buffers.batch(list(self._standby.in_rows))


class _Steps(Part):
    """Stands in for `LockStep`. A step has two stages: the envs act, and then spares take rows."""

    steps_envs = True
    step_options = None

    def __init__(self, core: Core, standby: Standby) -> None:
        super().__init__(core)
        self._standby, self._all_rows = standby, range(len(standby.in_rows))
        self._is_same_step = core.plan.autoreset_mode is AutoresetMode.SAME_STEP
        # No env resets itself within a step. It does so in the background, as a spare.
        holds = tuple(range(core.num_members))
        self._holding = StepOptions(holds=holds) if self._is_same_step else None
        self._ended: list[int] = []
        """The rows whose env has ended, and which a spare is to take."""
        self._second_stage: tuple[StepResult, PendingCall] | None = None
        """The first stage's result and the call to the spares, kept in case that wait times out."""
        self.lost_rows: Sequence[int] = ()

    @guarded
    def reset(self, /, keywords: Mapping[int, Keywords], **how: Any) -> StepResult:
        return self._finish(self._begin_reset(keywords, **how), None)

    @guarded
    def reset_async(self, /, keywords: Mapping[int, Keywords], **how: Any) -> None:
        self._begin_reset(keywords, **how)
        self.machine.hand_back()

    @guarded
    def step(self, actions: Any, chosen: None = None, copy: bool = True) -> StepResult:
        return self._finish(self._begin_step(actions), None)

    @guarded
    def step_async(self, actions: Any, copy: bool = True) -> None:
        self._begin_step(actions)
        self.machine.hand_back()

    @guarded
    def wait(
        self, state: AsyncState, timeout: float | None = None, copy: bool = True
    ) -> StepResult:
        check_seconds(timeout)
        return self._finish(self.machine.resume(state), timeout)

    def _envs_in(self, rows: Sequence[int]) -> Selection:
        return self.core.selector.of_rows([self._standby.in_rows[row] for row in rows])

    def _begin_reset(
        self, keywords: Mapping[int, Keywords], masked: bool = False, cancel: bool = False, **_: Any
    ) -> PendingCall:
        core, machine = self.core, self.machine
        if masked:
            _refuse("`reset_mask`", "Reset all the envs.")
        for_spares = _keywords_for_spares(keywords, core.num_members)
        if not (cancel or machine.phase is TIMED_OUT):
            machine.require_idle("reset_async")
        orders = core.maker.reset_orders(keywords, False, None)
        # A spare's reset stands in for an autoreset, so a failure there deserves a restart.
        jobs = self._standby.as_jobs(core.maker.reset_orders(for_spares, True, None))
        if machine.call:
            core.abandon()
        chosen = core.selector.of_rows(list(self._all_rows))
        call = PendingCall(AsyncState.WAITING_RESET, orders, chosen)
        core.recovery.copy_arguments(call)
        machine.begin(call)
        self._ended, self._second_stage = [], None
        self._standby.start_over(jobs)
        core.scheduler.submit(orders, call)
        machine.note_reset(range(core.num_members))
        return call

    def _begin_step(self, actions: Any) -> PendingCall:
        core = self.core
        self.machine.require_idle("step_async")
        core.require_steppable(core.everyone)
        acting = [row for row in self._all_rows if row not in self._ended]
        if self._ended:
            core.plan.actions.columns(actions, len(self._all_rows))  # Checks the whole batch.
            actions = core.plan.actions.take(actions, len(self._all_rows), acting, "actions")
        chosen, orders = self._envs_in(acting), []
        if acting:
            orders = core.maker.step_orders(core.plan, core.buffers, actions, chosen, self._holding)
        call = core.begin(PendingCall(AsyncState.WAITING_STEP, orders, chosen))
        self._standby.work()
        return call

    def _finish(self, call: PendingCall, timeout: float | None) -> StepResult:
        core = self.core
        deadline = core.scheduler.deadline(timeout)
        if not self._second_stage:
            core.wait_for_rows(call, timeout)
            result = core.batches.result(self._envs_in(self._all_rows), True, self._ended)
            self._second_stage = result, self._give_rows_to_spares(result)
        result, taking = self._second_stage
        if self._ended:
            left = None if timeout is None else max(0.0, deadline - core.backend.clock())
            core.wait_for_rows(taking, left)
        if failure := self._standby.take_failure(self._standby.in_rows):
            self.machine.note_lost(self._standby.in_rows)
            self.machine.finish()
            raise failure
        result.rows = self._all_rows
        self.lost_rows = result.restarted = result.records.restarted if result.records else ()
        if self._ended:
            self._show_new_episodes(result, taking.results())
        self._ended = [] if self._is_same_step else _ended_rows(result)
        self._second_stage = None
        self.machine.finish()
        return result

    def _give_rows_to_spares(self, result: StepResult) -> PendingCall:
        """Returns a call that ends when those spares are ready, or finds that one has died."""
        if self._is_same_step:
            self._ended = _ended_rows(result)
        self._standby.replace(self._ended)
        chosen = self._envs_in(self._ended)
        orders = self.core.maker.orders(chosen.members, lambda _: BeginEpisode(returns_info=True))
        call = PendingCall(AsyncState.WAITING_STEP, orders, chosen)
        self.core.scheduler.submit(orders, call)
        return call

    def _show_new_episodes(self, result: StepResult, first_infos: dict[int, Any]) -> None:
        """Edit the result to look like an autoreset's. A same-step one keeps reward and flags."""
        in_rows, entries = self._standby.in_rows, dict(enumerate(result.infos()))
        result.observations = self.core.buffers.batch(list(in_rows))
        for row in self._ended:
            entries[row] = first_infos[in_rows[row]]
            if self._is_same_step:
                entries[row][ENDING_OBS], entries[row][ENDING_INFO] = result.endings[row]
            else:
                result.rewards[row] = result.terminated[row] = result.truncated[row] = 0
        for row in result.restarted:
            entries[row][WAS_RESTARTED] = True
        result.records = Infos(entries, len(in_rows))


def _ended_rows(result: StepResult) -> list[int]:
    rows: list[int] = (result.terminated | result.truncated).nonzero()[0].tolist()
    return rows


def _keywords_for_spares(keywords: Mapping[int, Keywords], num_envs: int) -> dict[int, Keywords]:
    """Env `i` gets the first seed plus `i`, and all get the same options."""
    first = keywords[0]

    def of_env(env: int) -> Keywords:
        return first if first.get("seed") is None else {**first, "seed": first["seed"] + env}

    for row, own in keywords.items():
        if own.get("seed") != of_env(row).get("seed"):
            _refuse("a seed for each row", "Pass one integer, and env `i` gets that plus `i`.")
        if own.get("options") is not first.get("options"):
            _refuse("options for each row", "Pass one dict for all the envs.")
    return {env: of_env(env) for env in range(len(keywords), num_envs)}


class _Calls(Part, CallHook):
    """Stands in for `EnvCalls`. A call that names no rows is for the spares too."""

    def __init__(self, core: Core, standby: Standby) -> None:
        super().__init__(core)
        self._standby, self._calls = standby, EnvCalls(core)
        self._jobs: list[Job] = []
        """The spares' part of the latest call."""
        core.hooks.add(self)

    def call_all(
        self, function: Callable[..., Any], *arguments: Any, members: Sequence[int] | None = None
    ) -> list[Any]:
        def ask(envs: list[int]) -> list[Any]:
            return self._calls.call_all(function, *arguments, members=envs)

        return self._call(ask, function, arguments, members)  # type: ignore[no-any-return]

    def call_async(
        self, function: Callable[..., Any], *arguments: Any, members: Sequence[int] | None = None
    ) -> None:
        def ask(envs: list[int]) -> None:
            self._calls.call_async(function, *arguments, members=envs)

        self._call(ask, function, arguments, members)
        self._count_failures(False)  # `call_wait` turns this on if the rows succeed.

    def call_wait(self, timeout: float | None = None) -> list[Any]:
        results = self._calls.call_wait(timeout)
        self._count_failures(True)
        return results

    def set_attr(self, name: str, value: Any, members: Sequence[int] | None = None) -> None:
        if members is not None and len(set(members)) < len(self._standby.in_rows):
            _refuse("`set_attr` for some of the rows", "Set it for all the envs.")
        self._ask_all(
            lambda envs: self._calls.set_attr(name, value, envs),
            lambda: SetAttribute(attribute=name, values=[value]),
        )

    def set_attr_each(self, name: str, values: Any) -> None:
        _refuse(
            "`set_attr` with a value for each row",
            "Pass one value. To give every env the same list, make it an array or a dict.",
        )

    def call_each(self, function: Any, arguments: Any) -> NoReturn:
        _refuse("arguments for each row", "Use `call`, with the same arguments for all the envs.")

    def set_autoreset(self, keywords: Any, options: Any) -> None:
        _refuse("`set_autoreset`", "Give all the envs their task with `set_attr` or `call`.")

    def _call(
        self,
        ask: Callable[[list[int]], Any],
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        rows: Sequence[int] | None,
    ) -> Any:
        if rows is not None:
            result = ask([self._standby.in_rows[row] for row in rows])
            self._jobs = []
            return result
        notes = self.core.recovery.restarts and getattr(function, "calls_by_name", False)
        quiet = _WithoutResult(function)
        return self._ask_all(
            ask, lambda: Call(function=quiet, arguments=[arguments], notes_assignments=notes)
        )

    def _ask_all(self, ask: Callable[[list[int]], Any], make_request: Callable[[], Request]) -> Any:
        """The spares get the call if and only if it has begun in the rows."""
        self.machine.require_open()
        jobs = self._standby.new_jobs(self._standby.spares, make_request)
        calls_before, has_succeeded = self.machine.calls_begun, False
        try:
            result = ask(list(self._standby.in_rows))
            has_succeeded = True
            return result
        finally:
            if self.machine.calls_begun != calls_before:
                self._jobs = jobs
                self._count_failures(has_succeeded)
                self._standby.add(jobs)

    def _count_failures(self, counts: bool) -> None:
        """If a call has failed in the rows, a later step must not raise it again for a spare."""
        for job in self._jobs:
            job.failure_counts = counts

    def before_close(self, may_ask_workers: bool) -> None:
        """A last call, such as one that writes each env's log, must reach the spares too."""
        if may_ask_workers and not self.core.supervisor.fatal and self._standby.envs_with_calls():
            self._finish_calls()

    @guarded
    def _finish_calls(self) -> None:
        self.machine.begin()
        self._standby.work()
        deadline = self.core.scheduler.deadline(CLOSE_GRACE)
        while self._standby.envs_with_calls() and self.core.scheduler.advance(deadline):
            pass
        self.machine.finish()


class _WithoutResult:
    """Runs a call in a spare, and drops the result there, so that it need not be sent."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, env: Any, *arguments: Any) -> Any:
        result = self._function(env, *arguments)
        return result if inspect.iscoroutine(result) else None
