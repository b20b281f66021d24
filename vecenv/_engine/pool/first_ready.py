"""Resets and steps in which the caller takes whichever envs finish first."""

from __future__ import annotations

import collections
import multiprocessing
from collections.abc import Mapping, Sequence
from typing import Any

from vecenv._data.values import check_seconds
from vecenv._engine.exceptions import ResetRequired
from vecenv._engine.messages import Keywords, Reply
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.core import Part, guarded
from vecenv._engine.pool.results import StepResult
from vecenv._engine.pool.selection import Selection
from vecenv._engine.pool.state import WORKING, AsyncState
from vecenv._engine.pool.step_options import StepOptions
from vecenv._wording import name_envs
from vecenv.errors import NoAsyncCallError


class _ReadyEnvs:
    """The envs that have finished and wait to be received, the earliest first."""

    def __init__(self, abandonments: int) -> None:
        self.abandonments = abandonments
        """How often the pool had dropped all that was under way when this was made."""
        self.finished: collections.deque[tuple[Order, Reply]] = collections.deque()
        """The scheduler's input, not yet looked at for failures."""
        self.members: collections.deque[int] = collections.deque()

    @property
    def count(self) -> int:
        return len(self.members)

    def take(self, count: int) -> list[int]:
        return [self.members.popleft() for _ in range(count)]


class FirstReady(Part):
    """For members of one row each. Idle envs still take any other call."""

    steps_envs = True
    _known = _ReadyEnvs(-1)

    @property
    def _ready(self) -> _ReadyEnvs:
        if self._known.abandonments != self.machine.abandonments:
            self._known = _ReadyEnvs(self.machine.abandonments)
        return self._known

    @property
    def underway(self) -> list[int]:
        return [] if self.machine.phase is WORKING else list(self.machine.underway)

    @guarded
    def send_reset(
        self,
        keywords: Mapping[int, Keywords],
        drops_all: bool,
        step_options: StepOptions | None = None,
    ) -> None:
        if not drops_all:
            self.core.require_not_underway(keywords)
        orders = self.core.maker.reset_orders(keywords, not drops_all, step_options)
        if drops_all:
            self.core.abandon()
        self._send(AsyncState.WAITING_RESET, orders, list(keywords))
        self.machine.note_reset(keywords)
        self.machine.finish()

    @guarded
    def send_autoreset(self, members: Sequence[int], step_options: StepOptions) -> None:
        """For envs whose next step ignores its action."""
        orders = self.core.maker.autoreset_orders(members, step_options)
        self._send(AsyncState.WAITING_STEP, orders, members)
        self.machine.finish()

    @guarded
    def send(
        self, actions: Any, chosen: Selection, step_options: StepOptions | None = None
    ) -> None:
        """With `step_options`, the envs that rest may never have been reset."""
        if self.machine.needs_reset and not step_options:
            self.core.require_not_underway(chosen.members)
            self._require_sound()
        self._send_step(actions, chosen, step_options)
        self.machine.finish()

    @guarded
    def receive(
        self,
        least: int | None,
        most: int | None,
        timeout: float | None,
        step_options: StepOptions | None = None,
    ) -> StepResult:
        """Wait for `least` members, and return `most` at most. For either, None means all.

        Those that have been ready longest come first, so that none starves.
        """
        check_seconds(timeout)
        if not step_options:
            self._require_sound()
        underway = len(self.machine.underway)
        least = underway if least is None else least
        if underway < least:
            raise NoAsyncCallError(
                f"`recv` could never fill a batch of {least}: only {underway} envs are under way. "
                "Call `async_reset` or `send` first, or `drain` for the rest.",
                "step",
            )
        self.machine.require_idle("recv")
        self.machine.begin()
        is_in_time = self._gather(least, timeout)
        if not is_in_time and not step_options:  # `collect` only polls, and takes what there is.
            self.machine.finish()
            raise multiprocessing.TimeoutError(f"The wait has timed out after {timeout} second(s).")
        return self._take(most)

    @guarded
    def exchange(
        self, actions: Any, chosen: Selection | None, count: int, timeout: float | None
    ) -> StepResult:
        """Step `chosen`, and wait until `count` members are ready. Returns all that are ready.

        After `timeout`, one ready member is enough.
        """
        if chosen:
            self._send_step(actions, chosen)
        else:
            self.machine.require_idle("step")
            self.machine.begin()
        if not (underway := len(self.machine.underway)):
            self.machine.finish()
            raise NoAsyncCallError("No env is stepping, so there is nothing to wait for.", "step")
        if not self._gather(min(count, underway), timeout):
            self._gather(1, None)
        return self._take(None)

    def _send_step(
        self, actions: Any, chosen: Selection, step_options: StepOptions | None = None
    ) -> None:
        self.core.require_steppable(chosen)
        orders = self.core.maker.step_orders(
            self.core.plan, self.core.buffers, actions, chosen, step_options
        )
        self._send(AsyncState.WAITING_STEP, orders, chosen.members)

    def _send(self, state: AsyncState, orders: list[Order], members: Sequence[int]) -> None:
        self.machine.require_idle("send")
        self.machine.begin()
        self.core.batches.prepare(for_lending=False)
        call = PendingCall(state, orders)
        if state is AsyncState.WAITING_RESET:
            self.core.recovery.copy_arguments(call)
        call.finished = self._ready.finished
        self.machine.note_started(members)
        self.core.scheduler.submit(orders, call)

    def _gather(self, count: int, timeout: float | None) -> bool:
        """Returns whether `count` members were ready in time."""
        scheduler, ready = self.core.scheduler, self._ready
        deadline, in_time = scheduler.deadline(timeout), True
        try:
            # Even with enough in hand, look once: a worker that has finished may have a queue.
            if ready.count >= count or ready.finished:
                scheduler.advance(0.0)
            while True:
                failure = self._sort_finished()
                if failure or ready.count >= count or not in_time:
                    break
                in_time = scheduler.advance(deadline)
        except multiprocessing.TimeoutError as error:
            self.core.note_overrun(error)
            raise
        if failure:
            self.machine.finish()
            raise self.core.supervisor.blamed(*failure)
        return ready.count >= count

    def _sort_finished(self) -> tuple[int | None, BaseException] | None:
        """Make ready the members that have finished well. Returns the first failure."""
        ready, first = self._ready, None
        while ready.finished:
            order, reply = ready.finished.popleft()
            if not (failures := reply.failures):
                ready.members += order.members
                continue
            first = first or next(iter(failures.items()))
            for member in order.members:
                if member in failures or None in failures:  # None: the whole worker failed.
                    self.machine.note_lost([member])
                    self.machine.note_received([member])
                else:
                    ready.members.append(member)
        return first

    def _take(self, most: int | None) -> StepResult:
        count = self._ready.count
        members = self._ready.take(count if most is None else min(most, count))
        self.machine.note_received(members)
        result = self.core.batches.result(self.core.selector.of_rows(members), copy=True)
        self.machine.finish()
        return result

    def _require_sound(self) -> None:
        if self.machine.needs_reset:
            raise ResetRequired(
                f"The last call to {name_envs(sorted(self.machine.needs_reset))} failed or was "
                "interrupted. Call `async_reset` before going on."
            )
