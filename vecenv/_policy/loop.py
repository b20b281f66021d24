"""What the two loops that gather episodes have in common.

A loop is a generator that never waits, so that it can serve both `for` and `async for`. It yields
three kinds of thing to its `EpisodeStream`:

    a `Blocking` call   The stream makes the call, and sends back the result.
    an awaitable        The stream awaits it, and sends back the result.
    a `Finished`        The stream gives the episode to the user.

The user may leave at any yield, so the envs are never in a special state there.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.rows import RowTracker
from vecenv._data.values import Array, itself
from vecenv._engine import Pool, StepOptions
from vecenv._policy.actions import action_columns, as_numbers
from vecenv._policy.actor import Actor
from vecenv._policy.batch import Batch
from vecenv._policy.builder import EpisodeBuilder
from vecenv._policy.episodes import Episode
from vecenv._policy.goals import Quotas, Tasks

Steps = Generator[Any, Any, Any]


class Blocking(NamedTuple):
    """A call into the envs."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Loop:
    """One call of `collect` or `iter_episodes`. `pool` is None for another library's envs."""

    def __init__(
        self, envs: Any, pool: Pool | None, actor: Actor, goal: Quotas | Tasks, keeps_infos: bool
    ) -> None:
        self.pool, self.goal = pool, goal
        self.on_progress: Callable[[int], Any] = itself
        self.policy_calls: dict[Any, tuple[Array, Any]] = {}
        """The asyncio tasks that await the policy, each with its envs and their memory."""
        self._envs, self._actor, self._rows = envs, actor, RowTracker.of(envs)
        self._is_same_step = self._rows.mode is AutoresetMode.SAME_STEP
        self._builder = EpisodeBuilder(envs, self._is_same_step, keeps_infos)
        self._can_rest = bool(pool and pool.has_single_envs)
        """Whether an env can be left out of a step. One agent of a game cannot."""
        self._runs_tasks = isinstance(goal, Tasks)
        self._step_options = StepOptions(
            self._runs_tasks, getattr(goal, "retries", None) is not None
        )
        self._held = np.zeros(envs.num_envs, np.bool_)
        """The envs whose same-step autoreset is held back."""
        # Threads cannot be given streams, so we watch whether their envs need any.
        is_on_threads = pool and pool.backend.has_workers and self._runs_tasks
        self._draw_watch = pool.core.draw_watch if pool and is_on_threads else None

    def run(self, seed: int | None) -> Steps:
        raise NotImplementedError

    def _require_own_generators(self) -> None:
        if not self._draw_watch:
            return
        self._draw_watch.start_over()  # Every call is watched, as an env may draw only at its end.
        if self._draw_watch.seen:
            raise ValueError(
                f"These envs draw from the global generator of {min(self._draw_watch.seen)}, or "
                "another thread does while they step. Threads share it, so the episodes might not "
                "follow from `episode_seeds`. Draw from `self.np_random` or another generator, or "
                "use SharedMemoryVectorEnv."
            )

    def _hold_last_autoresets(self) -> None:
        """Keep an env from starting an episode that nobody wants.

        Its reset could have a cost, such as taking the next item of a data set.
        """
        if not (self._is_same_step and self._can_rest):
            return
        held = self.goal.on_last_episode(self._builder.lengths)
        if (held != self._held).any():
            self._held = held
            self._step_options.holds = tuple(held.nonzero()[0].tolist())

    def _record_step(
        self, batch: Batch, env_ids: Array, rewards: Any, terminated: Array, truncated: Array
    ) -> list[Episode]:
        """Returns the episodes that have ended in this step, or were lost before they began."""
        goal, builder = self.goal, self._builder
        lost_in_reset = [
            builder.lost_in_reset(batch, env_id, goal.seed_of(env_id))
            for env_id in sorted(batch.lost)
            if goal.wanted[env_id] and env_id not in builder.running
        ]
        return builder.note_results(batch, env_ids, rewards, terminated, truncated) + lost_in_reset

    def _yield_finished(self, episodes: list[Episode]) -> Steps:
        """Yield those that count. It empties the list, so that the user alone holds them."""
        bystanders = self.pool.core.recovery.bystanders if self.pool else ()
        episodes.reverse()
        while episodes:
            is_bystander = episodes[-1].env_id in bystanders
            if finished := self.goal.accept(episodes.pop(), is_bystander):
                self.on_progress(finished.amount)
                yield finished

    def _record_starts(self, batch: Batch, env_ids: Array) -> None:
        """Record the episodes that begin in this batch, if they are wanted."""
        goal, builder = self.goal, self._builder
        begins = (self._rows.starts & goal.wanted & ~builder.is_running)[env_ids]
        for place in begins.nonzero()[0].tolist():
            builder.begin(batch, place, goal.seed_of(batch.ids[place]))

    def _record_answer(self, env_ids: Array, answer: Any, given_memory: Any) -> Any:
        """Record what the policy has returned for these envs. Returns the actions as they are."""
        layout = self._builder.actions
        actions, extras = self._actor.split_answer(env_ids, answer, given_memory)
        columns = action_columns(layout, actions, len(env_ids))
        self._builder.note_actions(env_ids, as_numbers(layout, columns), extras)
        return actions
