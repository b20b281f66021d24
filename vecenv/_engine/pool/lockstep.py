"""Resets and steps in which the caller waits for all the envs that it asked."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from vecenv._data.values import check_seconds
from vecenv._engine.exceptions import ResetRequired
from vecenv._engine.messages import QUIET, Keywords, Request, Reset
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.core import Core, Part, guarded
from vecenv._engine.pool.results import StepResult
from vecenv._engine.pool.selection import Selection
from vecenv._engine.pool.state import TIMED_OUT, AsyncState
from vecenv._engine.pool.step_options import StepOptions

_RESET, _STEP = AsyncState.WAITING_RESET, AsyncState.WAITING_STEP
_LOCAL_RESET, _LOCAL_STEP = PendingCall(_RESET, ()), PendingCall(_STEP, ())
"""They only tell the state machine what kind of call is running."""


class LockStep(Part):
    """Each call can be made whole, or as an `_async` half and then `wait`."""

    steps_envs = True

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.step_options: StepOptions | None = None
        self._hidden: Sequence[int] = ()
        """The places of the rows that the pending call will show, though it leaves them alone."""
        self.lost_rows: Sequence[int] = ()
        """Those that the last call reported as restarted. An env's own info could fake that key."""
        self._local_lane: Any = None if core.backend.has_workers else core.scheduler.lanes[0]

    @guarded
    def reset(
        self,
        keywords: Mapping[int, Keywords],
        chosen: Selection | None = None,
        masked: bool = False,
        keeps_rows: bool = False,
        cancel: bool = False,
        copy: bool = True,
    ) -> StepResult:
        """Reset these members, each with its own keywords, and report `chosen` or else all rows.

        `keeps_rows` says that some of the rows to report are not reset. `cancel` drops a pending
        call, as any reset does with one that has timed out.
        """
        if self._local_lane and keywords and self._may_run_here():
            request = Reset(keywords=keywords, is_partial=masked or chosen is not None)
            if len(keywords) < self.core.num_members:
                request.members = sorted(keywords)
            chosen = chosen or self.core.everyone
            hidden = self._places_outside(chosen, keywords) if keeps_rows else ()
            return self._run_here(_LOCAL_RESET, request, chosen, copy, hidden)
        call = self._begin_reset(keywords, chosen, masked, keeps_rows, cancel, copy)
        return self._finish_rows(call, None, copy)

    @guarded
    def reset_async(self, /, keywords: Mapping[int, Keywords], **how: Any) -> None:
        """It takes the arguments of `reset`."""
        self._begin_reset(keywords, **how)
        self.machine.hand_back()

    @guarded
    def step(self, actions: Any, chosen: Selection | None = None, copy: bool = True) -> StepResult:
        if self._local_lane and self._may_run_here():
            core = self.core
            chosen = chosen or core.everyone
            if self.machine.halted:
                core.require_steppable(chosen)
            if orders := core.maker.step_orders(core.plan, core.buffers, actions, chosen, None):
                return self._run_here(_LOCAL_STEP, orders[0].request, chosen, copy, ())
        return self._finish_rows(self._begin_step(actions, chosen, copy), None, copy)

    @guarded
    def step_async(self, actions: Any, copy: bool = True) -> None:
        self._begin_step(actions, None, copy)
        self.machine.hand_back()

    @guarded
    def wait(
        self, state: AsyncState, timeout: float | None = None, copy: bool = True
    ) -> StepResult:
        """Finish the pending reset or step."""
        if timeout is not None:
            check_seconds(timeout)
        return self._finish_rows(self.machine.resume(state), timeout, copy)

    # Envs in the caller's own thread can be neither late nor lost, and so need no scheduler.

    def _may_run_here(self) -> bool:
        machine = self.machine
        if machine.call or machine.needs_reset or machine.underway or self.step_options:
            return False
        return not (self._local_lane.worker.busy or self.core.scheduler.on_submit)

    def _run_here(
        self,
        stand_in: PendingCall,
        request: Request,
        chosen: Selection,
        copy: bool,
        hidden: Sequence[int],
    ) -> StepResult:
        machine, batches, lane = self.machine, self.core.batches, self._local_lane
        machine.begin(stand_in)
        if batches.lender:
            batches.prepare(
                for_lending=copy and chosen.is_everyone and not (hidden or request.members)
            )
        lane.worker.send(request)
        reply = lane.worker.receive(0)
        if reply is not QUIET or machine.halted or machine.closed_because:
            machine.require_open()  # A signal handler or an env may have closed the pool.
            call = PendingCall(stand_in.state, [Order(lane, request)], chosen)
            self.core.scheduler.accept(call, reply)
            self.core.wait_for_rows(call, None)
        result = batches.result(chosen, copy, hidden)
        self.lost_rows = result.restarted
        machine.finish()
        return result

    # Through the scheduler

    def _begin_reset(
        self,
        keywords: Mapping[int, Keywords],
        chosen: Selection | None = None,
        masked: bool = False,
        keeps_rows: bool = False,
        cancel: bool = False,
        copy: bool = True,
    ) -> PendingCall:
        machine = self.machine
        has_timed_out = machine.phase is TIMED_OUT
        if (step_options := self.step_options) and step_options.resting is not None:
            keywords = {m: own for m, own in keywords.items() if not step_options.resting[m]}
            keeps_rows = True
        elif keeps_rows and (machine.needs_reset or has_timed_out):
            raise ResetRequired(
                "The last call failed or was abandoned, so the envs outside `reset_mask` have no "
                "observation to report. Reset all of them."
            )
        if machine.call and not (cancel or has_timed_out):
            machine.require_idle("reset_async")
        if machine.underway:
            self.core.require_not_underway(keywords)
        orders = self.core.maker.reset_orders(keywords, masked or chosen is not None, step_options)
        if machine.call:
            self.core.abandon()
        chosen = chosen or self.core.everyone
        lend = copy and chosen.is_everyone and not keeps_rows
        self.core.recovery.copy_arguments(call := PendingCall(_RESET, orders, chosen))
        self.core.begin(call, lend)
        if machine.needs_reset:
            machine.note_reset(keywords)
        self._hidden = self._places_outside(chosen, keywords) if keeps_rows else ()
        return call

    def _begin_step(self, actions: Any, chosen: Selection | None, copy: bool) -> PendingCall:
        machine, chosen = self.machine, chosen or self.core.everyone
        core, step_options, stepping = self.core, self.step_options, chosen
        if step_options and step_options.awake:
            stepping = step_options.awake
            actions = core.plan.actions.take(actions, core.num_rows, stepping.rows, "actions")
        if machine.call or machine.needs_reset or machine.halted or machine.underway:
            machine.require_idle("step_async")
            core.require_steppable(stepping)
        orders = core.maker.step_orders(core.plan, core.buffers, actions, stepping, step_options)
        self._hidden = () if stepping is chosen else self._places_outside(chosen, stepping.members)
        call = core.begin(PendingCall(_STEP, orders, chosen), copy and stepping.is_everyone)
        if core.batches.infos.builds_ahead:
            core.batches.infos.build_ahead()  # type: ignore[union-attr]
        return call

    def _places_outside(self, chosen: Selection, members: Iterable[int]) -> list[int]:
        rows = set(self.core.plan.row_list(list(members)))
        return [place for place, row in enumerate(chosen.rows) if row not in rows]

    def _finish_rows(self, call: PendingCall, timeout: float | None, copy: bool) -> StepResult:
        core = self.core
        core.wait_for_rows(call, timeout)
        result = core.batches.result(call.chosen or core.everyone, copy, self._hidden)
        self.lost_rows = result.restarted
        if step_options := self.step_options:
            step_options.result = result
            if step_options.resting is not None:
                for outcome in (result.rewards, result.terminated, result.truncated):
                    outcome[step_options.resting] = 0
            if step_options.shown is not None:
                result.observations = core.buffers.batch(step_options.shown.tolist())
        self.machine.finish()
        return result
