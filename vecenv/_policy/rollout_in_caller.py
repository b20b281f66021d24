"""The caller's side of a rollout: starting every worker, and joining the steps that they send."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import multiprocessing
import weakref
from collections.abc import Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv._engine.clock import SLICE
from vecenv._engine.exceptions import transfer_error
from vecenv._engine.messages import Request
from vecenv._engine.pickling import dumps
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.core import Core, Part, guarded
from vecenv._engine.pool.state import TIMED_OUT, AsyncState
from vecenv._engine.workers.platform import system
from vecenv._policy.memory import memory_rows
from vecenv._policy.observation_arrays import ObservationArrays
from vecenv._policy.rollout_part import RolloutPart, join_in_time, join_workers
from vecenv._policy.rollout_requests import Begin, FinishHeld, ListEnvModules, Proceed
from vecenv._policy.sending import pickle_policy

_LEAST_BYTES_TO_SHARE = 1 << 20
"""Fewer observations are sent faster than shared memory is set up for them."""
_SECONDS_PER_REPLY_ON_RAY = 2.0
"""An actor cannot see that we have given up, so it has to come back and ask."""
_SECONDS_BETWEEN_POLLS = 0.002
_OUTLINES_TO_KEEP = 64


class _Known:
    """What earlier rollouts have found out about one pool of worker processes."""

    def __init__(self, core: Core) -> None:
        modules = core.ask("rollout", core.maker.orders(None, lambda _: ListEnvModules()))
        self.env_modules: set[str] = set().union(*modules.values())
        self.passed_trial = collections.deque[int](maxlen=_OUTLINES_TO_KEEP)
        """The outlines of the policies that do not change themselves."""


_known: weakref.WeakKeyDictionary[Core, _Known] = weakref.WeakKeyDictionary()


class Rollouts(Part):
    """Workers on this machine write their observations straight into the result."""

    @guarded
    def rollout(self, request: Begin) -> RolloutPart:
        """`request` is for the whole pool, and holds the caller's own policy and memory."""
        self.machine.require_idle("rollout")
        self.core.require_steppable(self.core.everyone)
        try:
            if self.core.plan.autoreset_mode is AutoresetMode.SAME_STEP:
                self._finish_held_autoresets()
            return self._run(request)
        except multiprocessing.TimeoutError:
            if self.machine.phase is TIMED_OUT:
                self.machine.give_up()  # There is no `rollout_wait` to come back with.
            raise

    def _finish_held_autoresets(self) -> None:
        core = self.core
        orders = core.maker.orders(None, lambda _: FinishHeld())
        call = core.begin(PendingCall(AsyncState.WAITING_STEP, orders), lend=False)
        core.wait_for_rows(call, None)
        self.machine.finish()

    def _run(self, request: Begin) -> RolloutPart:
        core, backend = self.core, self.core.backend
        request = self._for_this_pool(request)
        layout = ObservationArrays(core.plan.observations, request.num_steps, core.num_rows)
        written: Any = None
        outline = 0
        if backend.isolates:
            outline = self._attach_policy(request)
        else:
            written = request.result_arrays = layout.allocate()

        with contextlib.ExitStack() as stack:
            segment = None
            if backend.isolates and backend.memory and layout.nbytes >= _LEAST_BYTES_TO_SHARE:
                segment = stack.enter_context(contextlib.closing(system.Segment()))
                segment.reserve(layout.nbytes)
                request.result_memory = segment.name
            # Each message holds the whole policy, so it is encoded only when it is sent.
            orders = core.maker.orders(
                None, lambda members: self._for_worker(request, members), encode_now=False
            )
            if segment:
                stack.enter_context(backend.sharing(segment))
            first_starts = self._begin(orders)
            if request.runs_trial:
                _known[core].passed_trial.append(outline)
            whole = self._proceed(orders, request.seconds_per_reply)
            if segment:  # The map is private, so that a forked child's edits stay its own.
                written = layout.in_memory(segment.map(layout.nbytes, private=True))

        whole.starts[0] = first_starts  # A worker that replaces a lost one does not know them.
        rewards = core.batches.choose_rewards(whole.rewards, whole.reward_vectors)
        self.machine.finish()
        observations = [
            written[leaf] if sent is None else sent for leaf, sent in enumerate(whole.observations)
        ]
        return whole._replace(observations=observations, rewards=rewards)

    def _for_this_pool(self, request: Begin) -> Begin:
        core, seconds_per_reply = self.core, math.inf
        if core.config.step_timeout:  # Each reply shows that the worker's steps are in time.
            seconds_per_reply = core.config.step_timeout / 4
        if not core.backend.shares_boards:
            seconds_per_reply = min(seconds_per_reply, _SECONDS_PER_REPLY_ON_RAY)
        return dataclasses.replace(
            request,
            may_resume=core.recovery.restarts,
            seconds_per_reply=seconds_per_reply,
            draw_watch=None if core.backend.has_workers else core.draw_watch,
        )

    def _attach_policy(self, request: Begin) -> int:
        """Put the pickled policy in the place of the policy itself, and return its outline."""
        core = self.core
        if core not in _known:
            _known[core] = _Known(core)
        known = _known[core]
        pickled = pickle_policy(request.policy, known.env_modules, core.backend.first_variables)
        request.policy, request.attachment = None, pickled.data
        request.runs_trial = pickled.outline not in known.passed_trial
        return pickled.outline

    def _for_worker(self, request: Begin, members: Sequence[int]) -> Begin:
        memory = memory_rows(request.memory, self.core.plan.rows_of(members))
        if request.attachment:
            try:
                memory = dumps(memory)
            except Exception as error:
                raise transfer_error("`memory` cannot be pickled for the workers", error) from error
        runs_trial = request.runs_trial and members[0] == 0  # One worker's trial is enough.
        return dataclasses.replace(request, memory=memory, runs_trial=runs_trial)

    def _begin(self, orders: list[Order]) -> list[bool]:
        """Returns which rows are at the start of an episode."""
        core = self.core
        core.batches.prepare(for_lending=False)
        call = core.begin(PendingCall(AsyncState.WAITING_STEP, orders))
        core.wait(call, None)
        self.machine.finish()
        if _has_failed(call):
            # Any other request makes the workers that are ready drop their policy and memory.
            core.ask("rollout", core.maker.orders(None, lambda _: Request()))
            core.raise_failure(call)
        return [start for order in orders for start in call.replies[order.lane].results or ()]

    def _proceed(self, begun: list[Order], seconds_per_reply: float) -> RolloutPart:
        core = self.core
        begin_of: dict[int, Any] = {order.members[0]: order.request for order in begun}
        orders = core.maker.orders(None, lambda members: Proceed(begin=begin_of[members[0]]))
        call = core.begin(PendingCall(AsyncState.WAITING_STEP, orders), lend=False)
        # A worker that has sent a part of its steps is idle until we ask it for the next.
        self._wait_or_fail(call, SLICE if seconds_per_reply == math.inf else _SECONDS_BETWEEN_POLLS)
        core.wait_for_rows(call, None)
        return join_workers(
            [join_in_time(call.replies[order.lane].results or []) for order in orders]
        )

    def _wait_or_fail(self, call: PendingCall, seconds_between_polls: float) -> None:
        """Unlike a step, it does not wait for the other workers once one has failed."""
        core = self.core
        try:
            while not call.is_done:
                if _has_failed(call):
                    core.abandon()
                    core.raise_failure(call)
                core.scheduler.advance(core.scheduler.deadline(seconds_between_polls))
        except multiprocessing.TimeoutError as error:
            if self.machine.call:
                core.note_overrun(error)
            raise


def _has_failed(call: PendingCall) -> bool:
    return any(reply.failures for reply in call.replies.values())
