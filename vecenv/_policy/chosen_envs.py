"""`collect`'s loops that step only the envs with work to do, and so need a bare pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.values import Array, as_numpy
from vecenv._engine import Keywords, StepResult
from vecenv._policy.builder import Batch
from vecenv._policy.goals import Tasks
from vecenv._policy.run import Run
from vecenv.envs._infos import row_infos


class _ChosenEnvs(Run):
    """What the two loops below do with a result."""

    def _take_in(self, result: StepResult) -> Batch:
        builder, ids = self._builder, result.rows
        batch = Batch(builder.observations, ids, result.observations, row_infos(result))
        flags = result.terminated, result.truncated
        self._note_results(batch, result.rewards, *flags, result.restarted)
        may_begin = ~np.logical_or(*flags) | self._is_same_step
        starts = may_begin & np.array([env_id not in builder.running for env_id in ids], np.bool_)
        self._actor.observe(batch, range(len(ids)), starts)
        begun = self._begin(batch, starts.nonzero()[0].tolist())
        if self._is_same_step:
            self._cover_autoresets(begun)
        return batch

    def _next_tasks(self, env_ids: Sequence[int]) -> dict[int, Keywords]:
        return self._goal.hand_out(env_ids) if isinstance(self._goal, Tasks) else {}

    def _act(self, stepping: list[int], columns: list[Array], row_of: Any) -> Any:
        """`row_of[env_id]` is where `columns` has that env's observation."""
        running = self._builder.running
        asked = [env_id for env_id in stepping if self._asks_about_all or env_id in running]
        rows = [row_of[env_id] for env_id in asked]
        observations = asked and self._builder.observations.batch([each[rows] for each in columns])
        return self._actions(stepping, asked, observations)


class InLockStep(_ChosenEnvs):
    """For a lock-step vector env of single envs. The policy gets all busy envs in one batch."""

    def run(self, seed: int | None) -> None:
        pool, goal, running = self._envs._pool, self._goal, self._builder.running
        keywords, how = self._envs._addressing.reset(
            **{"options": None, "seed": None, **self._first_reset(seed)}
        )
        latest = [
            column.copy() for column in self._take_in(pool.lockstep.reset(keywords, **how)).columns
        ]

        def keep(result: StepResult) -> None:
            for column, new in zip(latest, self._take_in(result).columns, strict=True):
                column[result.rows] = new

        stepping = list(self._everyone)
        while stepping := [env_id for env_id in stepping if goal.wants(env_id)]:
            actions = as_numpy(self._act(stepping, latest, self._everyone))
            keep(pool.lockstep.step(actions, pool.select(stepping)))
            resets = self._next_tasks(stepping)
            if self._mode is AutoresetMode.DISABLED and not isinstance(goal, Tasks):
                ended = (i for i in stepping if i not in running and goal.wants(i))
                resets = {env_id: {"seed": None, "options": None} for env_id in ended}
            if resets:
                keep(pool.lockstep.reset(resets, chosen=pool.select(list(resets))))


class FirstReady(_ChosenEnvs):
    """For an `AsyncPool`. The policy gets whichever envs are ready."""

    def run(self, seed: int | None) -> None:
        front, goal, pool = self._envs, self._goal, self._envs._pool
        front.async_reset(**self._first_reset(seed))
        while not goal.is_met:
            batch = self._take_in(pool.first_ready.receive(1, front.batch_size, None))
            stepping = [env_id for env_id in batch.ids if goal.wants(env_id)]
            if resets := self._next_tasks(batch.ids):
                pool.first_ready.send_reset(resets, drops_all=False)
            if stepping:
                place = {env_id: at for at, env_id in enumerate(batch.ids)}
                front.send(as_numpy(self._act(stepping, batch.columns, place)), stepping)
        front.drain()
