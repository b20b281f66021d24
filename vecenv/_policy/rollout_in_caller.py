"""Having each worker run a policy on its own envs, with no message between the steps."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import multiprocessing
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array
from vecenv._engine import wire
from vecenv._engine.clock import SLICE
from vecenv._engine.exceptions import transfer_error
from vecenv._engine.messages import Reply, Request
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.core import Core, Part, guarded
from vecenv._engine.pool.state import TIMED_OUT, AsyncState
from vecenv._engine.workers.platform import system
from vecenv._policy.frames import Frames
from vecenv._policy.parcel import pack_policy
from vecenv._policy.rollout_in_worker import Begin, Proceed, RolloutPart
from vecenv._policy.signature import join_extras, join_memories, memory_rows

_LEAST_BYTES_TO_SHARE = 1 << 20
"""Fewer observations are sent faster than memory is set up for them."""
_SECONDS_PER_REPLY_ON_RAY = 2.0
"""An actor cannot be told to stop in any other way."""
_SECONDS_BETWEEN_POLLS = 0.002

_OUTLINES_TO_KEEP = 64

_tried: weakref.WeakKeyDictionary[Core, collections.deque[int]] = weakref.WeakKeyDictionary()
"""For each pool, the outlines of the policies that are known not to change themselves."""


class Rollouts(Part):
    """Local workers write their observations into the result itself."""

    @guarded
    def rollout(self, request: Begin) -> RolloutPart:
        """`request` is for the whole pool, and holds the caller's own policy and memory."""
        core, backend = self.core, self.core.backend
        self.machine.require_idle("rollout")
        core.require_steppable(core.everyone)
        frames, segment = Frames(core.plan.observations, request.num_steps, core.num_rows), None
        request = self._for_this_pool(request)
        outline, tried = 0, _tried.setdefault(core, collections.deque(maxlen=_OUTLINES_TO_KEEP))
        if backend.isolates:
            (request.attachment, outline), request.policy = pack_policy(request.policy), None
            request.tries_policy = outline not in tried
        else:
            request.own_frames = frames.allocate()
        written: Any = request.own_frames
        with contextlib.ExitStack() as stack:
            if backend.isolates and backend.memory and frames.size >= _LEAST_BYTES_TO_SHARE:
                segment = stack.enter_context(contextlib.closing(system.Segment()))
                segment.reserve(frames.size)
                request.shared_frames = segment.name
            # Each message holds the policy, so it is made only when it is sent.
            beginnings = core.maker.orders(None, self._splitter(request), encode_now=False)
            if segment:
                stack.enter_context(backend.sharing(segment))
            starts, replies = self._run_workers(beginnings, lambda: tried.append(outline))
            if segment:  # A private map, so that a forked child's edits stay its own.
                written = frames.in_memory(segment.map(frames.size, private=True))
        whole = _joined([_joined(reply.results or [], axis=0) for reply in replies], axis=1)
        whole.starts[0] = starts  # A worker that replaces a lost one does not know them.
        rewards = core.batches.choose_rewards(whole.rewards, whole.reward_vectors)
        self.machine.finish()
        observations = [
            written[at] if own is None else own for at, own in enumerate(whole.observations)
        ]
        return whole._replace(observations=observations, rewards=rewards)

    def _for_this_pool(self, request: Begin) -> Begin:
        core, step_timeout = self.core, self.core.config.step_timeout
        seconds = step_timeout / 4 if step_timeout else math.inf
        return dataclasses.replace(
            request,
            may_resume=core.recovery.restarts,
            seconds_per_reply=min(
                seconds, math.inf if core.backend.shares_boards else _SECONDS_PER_REPLY_ON_RAY
            ),
            draw_watch=None if core.backend.has_workers else core.draw_watch,
        )

    def _splitter(self, request: Begin) -> Callable[[Sequence[int]], Begin]:
        def for_members(members: Sequence[int]) -> Begin:
            memory = memory_rows(request.memory, self.core.plan.rows_of(members))
            try:
                memory = wire.dumps(memory) if request.attachment else memory
            except Exception as error:
                raise transfer_error("`memory` cannot be pickled for the workers", error) from error
            tries = request.tries_policy and members[0] == 0
            return dataclasses.replace(request, memory=memory, tries_policy=tries)

        return for_members

    def _run_workers(
        self, beginnings: list[Order], on_accepted: Callable[[], Any]
    ) -> tuple[list[bool], list[Reply]]:
        """Returns which rows were at the start of an episode, and each worker's steps."""
        core = self.core
        core.batches.prepare(for_lending=False)
        try:
            starts = self._begin(beginnings)
            on_accepted()
            begin_of: dict[int, Any] = {order.members[0]: order.request for order in beginnings}
            orders = core.maker.orders(None, lambda some: Proceed(begin=begin_of[some[0]]))
            call = core.begin(PendingCall(AsyncState.WAITING_STEP, orders), lend=False)
            self._wait_or_fail(call, begin_of[0].seconds_per_reply)
            core.wait_for_rows(call, None)
            return starts, [call.replies[order.lane] for order in orders]
        except multiprocessing.TimeoutError:
            if self.machine.phase is TIMED_OUT:
                self.machine.give_up()  # There is no `rollout_wait` to come back with.
            raise

    def _begin(self, orders: list[Order]) -> list[bool]:
        core = self.core
        core.wait(call := core.begin(PendingCall(AsyncState.WAITING_STEP, orders)), None)
        self.machine.finish()
        if any(reply.failures for reply in call.replies.values()):
            core.ask("rollout", core.maker.orders(None, lambda _: Request()))  # They drop it.
            core.raise_failure(call)
        return [start for order in orders for start in call.replies[order.lane].results or ()]

    def _wait_or_fail(self, call: PendingCall, seconds_per_reply: float) -> None:
        """One worker's error ends the rollout of all. And one that has paused must not wait."""
        core = self.core
        pause = SLICE if seconds_per_reply == math.inf else _SECONDS_BETWEEN_POLLS
        try:
            while not call.is_done:
                if any(reply.failures for reply in call.replies.values()):
                    core.abandon()
                    core.raise_failure(call)
                core.scheduler.advance(core.scheduler.deadline(pause))
        except multiprocessing.TimeoutError as error:
            if self.machine.call:
                core.note_overrun(error)
            raise


def _joined(parts: list[RolloutPart], axis: int) -> RolloutPart:
    """One worker's parts one after another (axis 0), or the workers' side by side (axis 1)."""
    if len(parts) == 1:
        return parts[0]

    def join(arrays: Iterable[Array]) -> Array:
        return np.concatenate(list(arrays), axis)

    def join_batches(arrays: Sequence[Any]) -> Any:
        # In time, each part begins with the batch that ended the one before.
        later = (array[1:] if axis == 0 else array for array in arrays[1:])
        return None if arrays[0] is None else join([arrays[0], *later])

    steps = [part.infos for part in parts]
    return RolloutPart(
        [*map(join_batches, zip(*(part.observations for part in parts), strict=True))],
        join_batches([part.starts for part in parts]),
        [*map(join, zip(*(part.actions for part in parts), strict=True))],
        join(part.rewards for part in parts),
        join(part.reward_vectors for part in parts),
        join(part.terminated for part in parts),
        join(part.truncated for part in parts),
        join_extras([part.extras for part in parts], axis),
        [sum(step, ()) for step in zip(*steps, strict=True)]
        if axis
        else [s for p in steps for s in p],
        join_memories([part.memory for part in parts]) if axis else parts[-1].memory,
    )
