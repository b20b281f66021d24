"""`vecenv.profile`: timing the caller, and asking the workers for their timings now and then."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from vecenv._engine import AsyncState, Pool, StepResult
from vecenv._engine.hooks import CallHook
from vecenv._engine.pool.calls import PendingCall
from vecenv._engine.pool.core import Core, Part, guarded
from vecenv._engine.pool.state import IDLE, TIMED_OUT
from vecenv._interrupts import pass_on_interrupt
from vecenv._measure.report import Report
from vecenv._measure.stopwatch import ReadStopwatch
from vecenv._wording import not_a
from vecenv.wrappers._rollout_support import why_rollout_refuses

_SECONDS_BETWEEN_READINGS = 1.0
"""That bounds the timings that a worker holds, and that are lost if it dies."""
_SECONDS_FOR_A_READING = 2.0
"""A worker that is in a long step is not waited for any longer."""


@contextlib.contextmanager
def profile(envs: Any) -> Iterator[Report]:
    """Find out where the time of a `with` block goes. Print the report afterwards.

    Args:
        envs: Any vector env or pool of ours, with or without wrappers. The block may close it.

    The report has `step_seconds` and `reset_seconds`, which are arrays with each env's total, and
    the number `caller_seconds`, which includes the work of vector wrappers. `report.plot(path)`
    draws the last steps.
    """
    core = _pool_of(envs).core
    core.machine.require_open()
    if any(isinstance(hook, Profiler) for hook in core.hooks.added):
        raise ValueError(f"This {core.owner} is being profiled already.")
    can_roll_out = not why_rollout_refuses(envs) and "rollout" not in core.refusals
    profiler = Profiler(core, can_roll_out)
    try:
        profiler.start()
        yield profiler.report
    finally:
        profiler.report.stop()
        profiler.stop_timing()


def _pool_of(envs: Any) -> Pool:
    layer = envs
    while attributes := getattr(layer, "__dict__", None):
        if isinstance(pool := attributes.get("_pool"), Pool):
            return pool
        layer = attributes.get("venv", attributes.get("env"))
    raise TypeError(f"`profile` needs one of vecenv's vector envs or pools, {not_a(envs)}")


class Profiler(Part, CallHook):
    """The pool tells it when a call comes in and returns, and when orders have been sent."""

    def __init__(self, core: Core, can_roll_out: bool) -> None:
        super().__init__(core)
        self.report = Report(core, can_roll_out)
        self._asked: list[tuple[PendingCall, float, int]] = []
        """Each call for readings that is under way, with its time and the pool's abandonments."""
        self._due = 0.0
        self.is_timing = False

    def start(self) -> None:
        self._read(goes_on=True)
        self.report.start()
        self.is_timing, self.core.scheduler.on_submit = True, self._ask_if_due
        self.core.hooks.add(self)

    def stop_timing(self, may_ask: bool = True) -> None:
        if not self.is_timing:
            return
        self.core.hooks.remove(self)
        self.is_timing, self.core.scheduler.on_submit = False, None
        self.after_call(None)
        try:
            if may_ask:
                self._read(goes_on=False)
        except Exception as error:  # The pool's failure is for its user's next call to raise.
            pass_on_interrupt(error)
        self._take_readings()

    def before_close(self, may_ask_workers: bool) -> None:
        self.stop_timing(may_ask_workers)

    def before_call(self, steps_envs: bool) -> None:
        if not self.report.is_inside:
            self.report.moments.append(perf_counter())

    def after_call(self, result: Any) -> None:
        if self.report.is_inside:
            self.report.moments.append(perf_counter())
        if type(result) is StepResult and result.records:
            result.records = _Timed(result.records, self)  # type: ignore[assignment]

    def _ask_if_due(self) -> None:
        """Nobody waits for the answer. It comes in along with the replies to later calls."""
        if perf_counter() > self._due:
            self._take_readings()
            if not self._asked:
                self._ask(goes_on=True)

    def _ask(self, goes_on: bool) -> PendingCall:
        self._due = (now := perf_counter()) + _SECONDS_BETWEEN_READINGS
        orders = self.core.maker.orders(None, lambda _: ReadStopwatch(goes_on=goes_on))
        call = PendingCall(AsyncState.DEFAULT, orders)
        self._asked.append((call, now, self.machine.abandonments))
        self.core.scheduler.submit(orders, call)
        return call

    def _take_readings(self) -> None:
        while self._asked:
            call, asked_at, abandonments = self._asked[0]
            is_dropped = abandonments != self.machine.abandonments or not self.is_timing
            if not (call.is_done or is_dropped):
                return
            del self._asked[0]
            replies = call.replies.items()
            readings = {lane.index: reply.results[0] for lane, reply in replies if reply.results}
            self.report.add(readings, asked_at)

    @guarded
    def _read(self, goes_on: bool) -> None:
        """A call of the user's that is pending stays so."""
        machine, scheduler, phase = self.machine, self.core.scheduler, self.machine.phase
        if phase is IDLE:
            machine.begin()
            machine.note_question()
        else:
            machine.resume(machine.state)
        call, deadline = self._ask(goes_on), scheduler.deadline(_SECONDS_FOR_A_READING)
        try:
            while not call.is_done and scheduler.advance(deadline):
                pass
        except multiprocessing.TimeoutError as error:
            pass_on_interrupt(error)  # The user's own wait will meet this overrun again.
        if phase is IDLE:
            machine.finish()
        elif phase is TIMED_OUT:
            machine.time_out()
        else:
            machine.hand_back()


class _Timed:
    """A front makes dicts of the infos after our call has returned. That is our time too."""

    def __init__(self, records: Any, profiler: Profiler) -> None:
        self._records, self._profiler = records, profiler

    def __getattr__(self, name: str) -> Any:
        def timed() -> Any:
            if not self._profiler.is_timing:
                return getattr(self._records, name)()
            self._profiler.before_call(steps_envs=False)
            try:
                return getattr(self._records, name)()
            finally:
                self._profiler.after_call(None)

        return timed
