"""Gathering episodes from an `AsyncPool`, whose envs do not wait for each other."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from vecenv._data.values import Array
from vecenv._engine import Keywords, Pool, StepResult
from vecenv._policy.actions import as_arrays
from vecenv._policy.batch import Batch
from vecenv._policy.loop import Blocking, Loop, Steps
from vecenv.envs._arguments import expand_seeds

_SECONDS_BETWEEN_POLLS = 0.001
"""We cannot wait for envs and for calls of the policy at once, so then we poll the envs."""


class FirstReadyLoop(Loop):
    """The policy gets whichever envs are ready. An async one has many calls under way."""

    pool: Pool

    def run(self, seed: int | None) -> Steps:
        calls, first_ready = self.policy_calls, self.pool.first_ready
        resets = self._first_resets(seed)
        self._rows.stop(slice(None))
        self._require_own_generators()
        yield Blocking(first_ready.send_reset, (resets, True, self._step_options))
        self._num_busy = len(resets)
        """How many envs are resetting or stepping."""
        while not self.goal.is_met:
            for task in [task for task in calls if task.done()]:
                env_ids, memory = calls.pop(task)
                yield from self._send_actions(env_ids, task.result(), memory)
            if not self._num_busy:
                yield _wait_for_any(list(calls), None)
                continue
            timeout = 0 if calls else None
            arguments = 1, self._envs.batch_size, timeout, self._step_options
            result = yield Blocking(first_ready.receive, arguments)
            self._require_own_generators()
            if result.rows:
                self._num_busy -= len(result.rows)
                yield from self._go_on_from(result)
            else:
                yield _wait_for_any(list(calls), _SECONDS_BETWEEN_POLLS)

    def _first_resets(self, seed: int | None) -> dict[int, Keywords]:
        num_envs = len(self.goal.wanted)
        if self._runs_tasks:
            return self.goal.hand_out(range(num_envs))
        return {
            env_id: {"seed": own_seed, "options": None}
            for env_id, own_seed in enumerate(expand_seeds(seed, num_envs))
            if self.goal.wanted[env_id]
        }

    def _go_on_from(self, result: StepResult) -> Steps:
        """Record the envs that are ready, and give each of them its next piece of work."""
        builder = self._builder
        env_ids = np.array(result.rows, np.intp)
        batch = Batch(builder.observations, result.rows, result.observations, None, result)
        done = result.terminated | result.truncated
        self._rows.after_step(done, {}, env_ids)
        self._rows.stop(env_ids[done & self._held[env_ids]])
        yield from self._yield_finished(
            self._record_step(batch, env_ids, result.rewards, result.terminated, result.truncated)
        )
        if self._actor.reads_infos:
            self._actor.note_infos(batch, range(len(env_ids)))
        self._record_starts(batch, env_ids)
        is_running = builder.is_running[env_ids]
        yield from self._start_episodes(env_ids[~is_running].tolist())
        if is_running.any():
            columns = [column[is_running] for column in batch.columns]
            yield from self._ask_policy(env_ids[is_running], builder.observations.batch(columns))

    def _start_episodes(self, env_ids: list[int]) -> Steps:
        first_ready = self.pool.first_ready
        if resets := self.goal.hand_out(env_ids):
            self._rows.stop(list(resets))
            yield Blocking(first_ready.send_reset, (resets, False, self._step_options))
            self._num_busy += len(resets)
        elif wanted := [env_id for env_id in env_ids if self.goal.wanted[env_id]]:
            yield Blocking(first_ready.send_autoreset, (wanted, self._step_options))
            self._num_busy += len(wanted)

    def _ask_policy(self, env_ids: Array, observations: Any) -> Steps:
        answer, memory = self._actor.ask(env_ids, observations, self._rows.starts)
        if inspect.isawaitable(answer):
            yield self._start_call(answer, env_ids, memory)
        else:
            yield from self._send_actions(env_ids, answer, memory)

    async def _start_call(self, answer: Any, env_ids: Array, memory: Any) -> None:
        """This is a coroutine so that it runs on the event loop that is to run the task."""
        import asyncio

        self.policy_calls[asyncio.ensure_future(answer)] = env_ids, memory

    def _send_actions(self, env_ids: Array, answer: Any, memory: Any) -> Steps:
        actions = as_arrays(self._record_answer(env_ids, answer, memory))
        self._hold_last_autoresets()
        chosen = self.pool.select(env_ids)
        yield Blocking(self.pool.first_ready.send, (actions, chosen, self._step_options))
        self._num_busy += len(env_ids)


async def _wait_for_any(tasks: list[Any], timeout: float | None) -> None:
    import asyncio

    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
