"""Gathering episodes from a vector env, through its `step` and any vector wrappers."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from vecenv._data.values import Array
from vecenv._engine import Keywords, frozen, normalisers
from vecenv._layers import wrapped_layers
from vecenv._policy.actions import as_arrays
from vecenv._policy.batch import Batch
from vecenv._policy.loop import Blocking, Loop, Steps
from vecenv.envs._arguments import OPTIONS_PER_ENV
from vecenv.envs._base import PoolVectorEnv, overridden_methods

_GAMES_TO_WAIT_FOR_AN_AGENT = 100


class LockStepLoop(Loop):
    """Envs that have no more to do rest, if they are ours: the pool leaves them out of a step."""

    def run(self, seed: int | None) -> Steps:
        envs, goal = self._envs, self.goal
        self._all_ids = np.arange(envs.num_envs)
        self._is_unwrapped = isinstance(envs, PoolVectorEnv) and not overridden_methods(
            envs, "reset", "step"
        )
        self._normalisers = normalisers(envs)
        self._statistics = [
            layer for layer in wrapped_layers(envs) if isinstance(layer, RecordEpisodeStatistics)
        ]
        self._reset_keys: set[Any] = set()
        self._last_actions: tuple[Any, int] | None = None
        """The policy's latest actions, and how many rows they have."""
        self._has_played = np.zeros(envs.num_envs, np.bool_)
        self._games_played = np.zeros(envs.num_envs, int)

        tasks = goal.hand_out(range(envs.num_envs))
        self._let_unwanted_rest(have_played=False)
        keywords = _reset_keywords(tasks, envs.num_envs) if tasks else {"seed": seed}
        lost = yield from self._reset(None, keywords)
        yield from self._start_episodes(lost)
        while not goal.is_met:
            actions = yield from self._ask_policy()
            yield from self._step(actions)

    def _step(self, actions: Any) -> Steps:
        rows = self._rows
        self._hold_last_autoresets()
        outcome = yield Blocking(self._call, (self._envs.step, (actions,), {}))
        self._observations, rewards, terminated, truncated, infos = outcome
        if self._statistics and self._step_options.resting is not None:
            self._uncount_step(self._step_options.resting)
        terminated, truncated = as_arrays(terminated), as_arrays(truncated)
        done = np.logical_or(terminated, truncated)
        acted = rows.after_step(done, infos)
        if self._step_options.holds:
            rows.stop(done & self._held)
        batch = self._batch(infos)
        ended = self._record_step(batch, self._all_ids, rewards, terminated, truncated)
        # With autoreset disabled, even an episode that we did not record needs a reset.
        has_endings = bool(ended) or (rows.mode is AutoresetMode.DISABLED and done.any())
        yield from self._yield_finished(ended)
        if self._actor.reads_infos:
            self._actor.note_infos(batch, rows.playing.nonzero()[0].tolist())
        self._record_starts(batch, self._all_ids)
        if has_endings:
            yield from self._start_episodes(done.nonzero()[0].tolist())
        if self._envs.metadata.get("black_death"):
            self._require_agents_to_enter(acted, done)

    def _uncount_step(self, resting: Array) -> None:
        """A wrapper cannot tell that an env rests, and would add that to its next episode."""
        for wrapper in self._statistics:
            wrapper.episode_lengths[resting] = 0
            wrapper.prev_dones = wrapper.prev_dones | resting  # The env's next step is a reset.

    def _call(self, method: Any, arguments: Any, keywords: Any) -> Any:
        """Call `step` or `reset`. Our options reach the pool past any wrappers in between."""
        self._require_own_generators()
        try:
            if self.pool:
                self.pool.lockstep.step_options = self._step_options
            if self._normalisers and (self._runs_tasks or self._step_options.awake):
                with frozen(self._normalisers, keeps_returns=self._runs_tasks):
                    return method(*arguments, **keywords)
            return method(*arguments, **keywords)
        finally:
            if self.pool:
                self.pool.lockstep.step_options = None

    def _batch(self, infos: Any) -> Batch:
        self._require_own_generators()
        result, self._step_options.result = self._step_options.result, None
        return Batch(
            self._builder.observations,
            range(len(self._all_ids)),
            self._observations,
            None if self._is_unwrapped else infos,
            result,
            self._reset_keys,
        )

    def _let_unwanted_rest(self, have_played: bool = True) -> None:
        wanted, options = self.goal.wanted, self._step_options
        num_awake = len(options.awake.rows) if options.awake else len(wanted)
        if self.pool and self._can_rest and 0 < np.count_nonzero(wanted) < num_awake:
            options.let_rest(self.pool.select(wanted.nonzero()[0]), len(wanted), have_played)

    def _ask_policy(self) -> Steps:
        """Returns an action for every row, though the policy sees only the rows that need one."""
        layout, count = self._builder.observations, len(self._all_ids)
        # An agent whose episodes we no longer want must still play against the others.
        needs_action = self._builder.is_running if self._can_rest else self._rows.playing
        asked = needs_action.nonzero()[0]
        if len(asked):
            observations = self._observations
            if len(asked) < count:
                observations = layout.take(observations, count, asked, "observations")
            answer, memory = self._actor.ask(asked, observations, self._rows.starts)
            if type(answer) is not np.ndarray and inspect.isawaitable(answer):
                answer = yield answer
            actions = self._record_answer(asked, answer, memory)
            # Envs that give tensors, or another library's arrays, expect their actions as such.
            if type(layout.leaves[0].pick(observations, "", "")) in (np.ndarray, tuple):
                actions = as_arrays(actions)
            self._last_actions = actions, len(asked)
            if len(asked) == count:
                return actions
        if not self._last_actions:
            return self._envs.action_space.sample()
        # The other rows ignore their action, so each gets a copy of the first.
        places = np.zeros(count, np.intp)
        places[asked] = np.arange(len(asked))
        return self._builder.actions.take(*self._last_actions, places, "actions")

    def _start_episodes(self, env_ids: list[int]) -> Steps:
        """These envs' episodes have ended. Start their next, as the autoreset mode requires."""
        goal, mode = self.goal, self._rows.mode
        while env_ids and not goal.is_met:
            resets = goal.hand_out(env_ids)
            self._let_unwanted_rest()
            if mode is AutoresetMode.NEXT_STEP:
                # Wrappers expect the reset in the next step, so that one gets the task's seed.
                if resets and self.pool:
                    yield Blocking(self.pool.calls.set_next_reset, (resets,))
                return
            if mode is AutoresetMode.DISABLED and not self._runs_tasks:
                resets = {i: {} for i in env_ids if goal.wanted[i] or not self._can_rest}
            if not resets:
                return
            mask = np.zeros(len(self._all_ids), np.bool_)
            mask[list(resets)] = True
            env_ids = yield from self._reset(mask, _masked_reset_keywords(resets, mask))

    def _reset(self, mask: Array | None, keywords: Keywords) -> Steps:
        """Returns the envs that were lost in this reset, and so need another."""
        self._observations, infos = yield Blocking(self._call, (self._envs.reset, (), keywords))
        if isinstance(infos, dict):
            self._reset_keys.update(infos)
        else:  # Gymnasium's DictInfoToList has made a list.
            self._reset_keys.update(*infos)
        begun = self._rows.after_reset(mask, infos)
        batch = self._batch(infos)
        lost = sorted(batch.lost) if self._step_options.retries else []
        self._rows.stop(lost)
        yield from self._yield_finished(
            [self._builder.lost_in_reset(batch, i, self.goal.seed_of(i)) for i in lost]
        )
        if self._actor.reads_infos:
            self._actor.note_infos(batch, begun.nonzero()[0].tolist())
        self._record_starts(batch, self._all_ids)
        return lost

    def _require_agents_to_enter(self, acted: Array, done: Array) -> None:
        """A game may list an agent that it never lets in, whose episodes would never come."""
        self._has_played |= self._rows.playing | acted
        self._games_played += acted & done
        if self._games_played.max() > _GAMES_TO_WAIT_FOR_AN_AGENT and not self.goal.is_met:
            awaited = self.goal.wanted.nonzero()[0].tolist()
            if not self._has_played[awaited].any():
                raise RuntimeError(f"The agents of rows {awaited} never enter the game.")


def _reset_keywords(resets: dict[int, Keywords], num_envs: int) -> Keywords:
    """Join each env's keywords into those of one `reset`. Envs that are not reset get None."""
    by_env = [resets.get(env_id, {}) for env_id in range(num_envs)]
    options = [each.get("options") for each in resets.values()]
    keywords: Keywords = {"options": options[0]}
    if any(each is not options[0] for each in options):
        keywords["options"] = [each.get("options") for each in by_env]
    seeds = [each.get("seed") for each in by_env]
    if any(seed is not None for seed in seeds):
        keywords["seed"] = seeds
    return keywords


def _masked_reset_keywords(resets: dict[int, Keywords], mask: Array) -> Keywords:
    keywords = _reset_keywords(resets, len(mask))
    options = keywords["options"] or {}
    if isinstance(options, list):  # The mask needs a dict to stand in.
        options = {OPTIONS_PER_ENV: [each or {} for each in options]}
    return {**keywords, "options": {**options, "reset_mask": mask.copy()}}
