"""Having each worker run a policy on its own envs, with no message between the steps."""

from __future__ import annotations

import contextlib
import dataclasses
import multiprocessing
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array
from vecenv._engine import wire
from vecenv._engine.messages import Reply
from vecenv._engine.pool.calls import PendingCall
from vecenv._engine.pool.core import Part, guarded
from vecenv._engine.pool.state import TIMED_OUT, AsyncState
from vecenv._policy.frames import Frames
from vecenv._policy.rollout_in_worker import Roll, RolloutPart
from vecenv._policy.signature import join_extras, join_memories, memory_rows

_LEAST_BYTES_TO_SHARE = 1 << 20
"""Fewer observations are sent faster than memory is set up for them."""


class Rollouts(Part):
    """Local workers write their observations into the result itself."""

    @guarded
    def rollout(self, request: Roll) -> RolloutPart:
        """`request` is for the whole pool, and holds the caller's own policy and memory."""
        self.machine.require_idle("rollout")
        self.core.require_steppable(self.core.everyone)
        backend, frames = (
            self.core.backend,
            Frames(self.core.plan.observations, request.num_steps, self.core.num_rows),
        )
        request = dataclasses.replace(request, may_resume=self.core.recovery.restarts)
        if backend.isolates:
            request.policy = wire.pickle_policy(request.policy, backend.forks)
        written: Any = None if backend.isolates else frames.allocate()
        request.frames, segment = written, None
        with contextlib.ExitStack() as stack:
            if backend.isolates and backend.memory and frames.size >= _LEAST_BYTES_TO_SHARE:
                segment = stack.enter_context(backend.sharing(frames.size))
                request.frames = segment.name
            replies = self._run_workers(request)
            if segment:  # A private map, so that a forked child's edits stay its own.
                written = frames.in_memory(segment.map(frames.size, private=True))
        whole = _joined([_joined(reply.results or [], axis=0) for reply in replies], axis=1)
        rewards = self.core.batches.choose_rewards(whole.rewards, whole.reward_vectors)
        self.machine.finish()
        observations = [
            written[at] if own is None else own for at, own in enumerate(whole.observations)
        ]
        return whole._replace(observations=observations, rewards=rewards)

    def _run_workers(self, request: Roll) -> list[Reply]:
        def with_own_memory(members: Sequence[int]) -> Roll:
            memory = memory_rows(request.memory, self.core.plan.rows_of(members))
            return dataclasses.replace(request, memory=memory)

        # Each message holds the policy, so it is made late, unless it may fail to pickle.
        orders = self.core.maker.orders(
            None, with_own_memory, encode_now=request.signature.has_memory
        )
        call = self.core.begin(PendingCall(AsyncState.WAITING_STEP, orders), lend=False)
        try:
            return self.core.wait_for_rows(call, None)
        except multiprocessing.TimeoutError:
            if self.machine.phase is TIMED_OUT:
                self.machine.give_up()  # There is no `rollout_wait` to come back with.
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

    steps = [part.replies for part in parts]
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
