"""Having each worker run a policy on its own envs, with no message between the steps."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from typing import Any

from vecenv._engine import messages, wire
from vecenv._engine.messages import Recording
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.pool import PoolCore, guarded
from vecenv._engine.pool.results import join_recordings
from vecenv._engine.pool.state import TIMED_OUT, AsyncState


class Rollouts(PoolCore):
    @guarded
    def roll(
        self, policy: Callable[[Any], Any], num_steps: int, extras: bool, seed: int | None
    ) -> Recording:
        self._machine.require_idle("rollout")
        self._require_steppable(self.everyone)
        travelling = wire.pickle_policy(policy) if self.backend.isolates else policy
        request = messages.Roll(policy=travelling, num_steps=num_steps, extras=extras, seed=seed)
        message = self.backend.encode(request)
        orders = [Order(lane, request, message) for lane in self._scheduler.lanes]
        call = self._begin(PendingCall(AsyncState.WAITING_STEP, orders), lend=False)
        try:
            replies = self._wait_for_rows(call, None)
        except multiprocessing.TimeoutError:
            if self._machine.phase is TIMED_OUT:
                self._machine.give_up()  # There is no `rollout_wait` to come back with.
            raise
        recording = join_recordings([reply.results or [] for reply in replies])
        rewards = self._batches.choose_rewards(recording.rewards, recording.reward_vectors)
        self._machine.finish()
        return recording._replace(rewards=rewards)
