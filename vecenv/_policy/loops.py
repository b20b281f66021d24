"""The two loops that gather episodes: in lock-step, and on an `AsyncPool`.

Each is a generator that waits for nothing itself. It yields a `Blocking` call or an awaitable, and
is sent the outcome; and it yields each episode that is `Finished`. So one loop serves `for` and
`async for` alike. No env is left in any special state between two yields.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.rows import RowTracker
from vecenv._data.values import Array, itself
from vecenv._engine import Keywords, Pool, StepOptions, StepResult, frozen, normalisers
from vecenv._policy.actor import Actor
from vecenv._policy.builder import Batch, EpisodeBuilder
from vecenv._policy.episodes import Episode
from vecenv._policy.goals import Quotas, Tasks
from vecenv._policy.signature import action_columns, as_arrays, as_numbers
from vecenv.envs._arguments import OPTIONS_PER_ENV, expand_seeds
from vecenv.envs._base import PoolVectorEnv, overridden_methods

Steps = Generator[Any, Any, Any]

_GAMES_TO_WAIT_FOR_AN_AGENT = 100
_SECONDS_BETWEEN_POLLS = 0.001
"""While both envs and calls of the policy are under way."""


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
        self.calls_under_way: dict[Any, tuple[Array, Any]] = {}
        """The policy's, as asyncio tasks, each with its envs and the memory that it was given."""
        self._envs, self._actor, self._rows = envs, actor, RowTracker.of(envs)
        self._is_same_step = self._rows.mode is AutoresetMode.SAME_STEP
        self._builder = EpisodeBuilder(envs, self._is_same_step, keeps_infos)
        self._can_rest = bool(pool and pool.has_single_envs)
        self._runs_tasks = isinstance(goal, Tasks)
        self._step_options = StepOptions(
            self._runs_tasks, getattr(goal, "retries", None) is not None
        )
        self._held = np.zeros(envs.num_envs, np.bool_)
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

    def _hold_last_episodes(self) -> None:
        """An env must not start an episode that nobody wants: it might use up a question."""
        if self._is_same_step and self._can_rest:
            held = self.goal.on_last_episode(self._builder.lengths)
            if (held != self._held).any():
                self._held, self._step_options.holds = held, tuple(held.nonzero()[0].tolist())

    def _take_in(
        self, batch: Batch, env_ids: Array, rewards: Any, terminated: Array, truncated: Array
    ) -> list[Episode]:
        """The episodes that have ended in this step, or were lost before they began."""
        goal, builder = self.goal, self._builder
        unbegun = [i for i in sorted(batch.lost) if goal.wanted[i] and i not in builder.running]
        ended = builder.note_results(batch, env_ids, rewards, terminated, truncated)
        return ended + [builder.unbegun(batch, i, goal.seed_of(i)) for i in unbegun]

    def _accept(self, episodes: list[Episode]) -> Steps:
        """Empties the list, so that no episode is kept once it has been yielded."""
        episodes.reverse()
        core = self.pool and self.pool.core
        while episodes:
            is_bystander = bool(core and episodes[-1].env_id in core.recovery.bystanders)
            if finished := self.goal.accept(episodes.pop(), is_bystander):
                self.on_progress(finished.amount)
                moves = core and core.machine.moves
                yield finished
                if core and core.machine.moves != moves and not self.goal.is_met:
                    raise ValueError(
                        "These envs were reset, stepped or loaded inside a loop over their "
                        "episodes, which has spoilt those that were running. Use other envs there."
                    )

    def _begin(self, batch: Batch, env_ids: Array) -> None:
        """Record the episodes that begin in this batch, if they are wanted."""
        goal, builder = self.goal, self._builder
        begins = (self._rows.starts & goal.wanted & ~builder.is_running)[env_ids]
        for place in begins.nonzero()[0].tolist():
            builder.begin(batch, place, goal.seed_of(batch.ids[place]))

    def _note_actions(self, env_ids: Array, result: Any, memory: Any) -> Any:
        """Returns the actions as the policy gave them."""
        layout = self._builder.actions
        actions, extras = self._actor.take_in(env_ids, result, memory)
        columns = action_columns(layout, actions, len(env_ids))
        self._builder.note_actions(env_ids, as_numbers(layout, columns), extras)
        return actions


class LockStepLoop(Loop):
    """Goes through `step` and any vector wrappers. Envs that are done rest, if they are ours."""

    def run(self, seed: int | None) -> Steps:
        envs, goal, rows = self._envs, self.goal, self._rows
        self._everyone = np.arange(envs.num_envs)
        self._is_bare = isinstance(envs, PoolVectorEnv) and not overridden_methods(
            envs, "reset", "step"
        )
        self._normalisers, self._reset_keys = normalisers(envs), set[Any]()
        self._last_actions: tuple[Any, int] | None = None
        has_played, endings = np.zeros((2, envs.num_envs), int)
        tasks = goal.hand_out(range(envs.num_envs))
        self._let_rest(have_played=False)
        first = _as_lists(tasks, envs.num_envs) if tasks else {"seed": seed}
        yield from self._start_episodes((yield from self._reset(None, first)))
        while not goal.is_met:
            actions = yield from self._ask()
            self._hold_last_episodes()
            outcome = yield Blocking(self._call, (envs.step, (actions,), {}))
            self._observations, rewards, *flags, infos = outcome
            terminated, truncated = map(as_arrays, flags)
            done = np.logical_or(terminated, truncated)
            acted, batch = rows.after_step(done, infos), self._batch(infos)
            if self._step_options.holds:
                rows.stop(done & self._held)
            ended = self._take_in(batch, self._everyone, rewards, terminated, truncated)
            has_ended = bool(ended) or (rows.mode is AutoresetMode.DISABLED and done.any())
            yield from self._accept(ended)
            if self._actor.reads_infos:
                self._actor.observe(batch, rows.playing.nonzero()[0].tolist())
            self._begin(batch, self._everyone)
            if has_ended:
                yield from self._start_episodes(done.nonzero()[0].tolist())
            if envs.metadata.get("black_death"):
                has_played += rows.playing | acted
                endings += acted & done
                _require_agents(goal, has_played, endings)

    def _call(self, method: Any, arguments: Any, keywords: Any) -> Any:
        self._require_own_generators()
        lockstep, step_options = self.pool and self.pool.lockstep, self._step_options
        try:
            if lockstep:
                lockstep.step_options = step_options
            if not (self._normalisers and (self._runs_tasks or step_options.awake)):
                return method(*arguments, **keywords)
            with frozen(self._normalisers, keeps_returns=self._runs_tasks):
                return method(*arguments, **keywords)
        finally:
            if lockstep:
                lockstep.step_options = None

    def _batch(self, infos: Any) -> Batch:
        self._require_own_generators()
        result, self._step_options.result = self._step_options.result, None
        layout, ids = self._builder.observations, range(len(self._everyone))
        given = None if self._is_bare else infos
        return Batch(layout, ids, self._observations, given, result, self._reset_keys)

    def _let_rest(self, have_played: bool = True) -> None:
        wanted, step_options = self.goal.wanted, self._step_options
        count = len(step_options.awake.rows) if step_options.awake else len(wanted)
        if self.pool and self._can_rest and 0 < np.count_nonzero(wanted) < count:
            step_options.let_rest(self.pool.select(wanted.nonzero()[0]), len(wanted), have_played)

    def _ask(self) -> Steps:
        """Rows that need no action get another's, which reaches no env of ours."""
        layout, count = self._builder.observations, len(self._everyone)
        # An idle agent still plays against the others.
        asked = (self._builder.is_running if self._can_rest else self._rows.playing).nonzero()[0]
        if len(asked):
            seen = self._observations
            if len(asked) < count:
                seen = layout.take(seen, count, asked, "observations")
            result, memory = self._actor.ask(asked, seen, self._rows.starts)
            if type(result) is not np.ndarray and inspect.isawaitable(result):
                result = yield result
            actions = self._note_actions(asked, result, memory)
            # Envs that give tensors, or another library's arrays, expect the same.
            gives_numpy = type(layout.leaves[0].pick(seen, "", "")) in (np.ndarray, tuple)
            actions = (as_arrays if gives_numpy else itself)(actions)
            self._last_actions = actions, len(asked)
            if len(asked) == count:
                return actions
        if not self._last_actions:
            return self._envs.action_space.sample()
        places = np.zeros(count, np.intp)
        places[asked] = np.arange(len(asked))
        return self._builder.actions.take(*self._last_actions, places, "actions")

    def _start_episodes(self, env_ids: list[int]) -> Steps:
        """After these envs' episodes have ended, in the way that the mode's wrappers expect."""
        goal, mode = self.goal, self._rows.mode
        while env_ids and not goal.is_met:
            resets = goal.hand_out(env_ids)
            self._let_rest()
            if mode is AutoresetMode.NEXT_STEP:
                if resets and self.pool:
                    yield Blocking(self.pool.calls.set_next_reset, (resets,))
                return
            if mode is AutoresetMode.DISABLED and not self._runs_tasks:
                resets = {i: {} for i in env_ids if goal.wanted[i] or not self._can_rest}
            if not resets:
                return
            mask = np.zeros(len(self._everyone), np.bool_)
            mask[list(resets)] = True
            env_ids = yield from self._reset(mask, _with_mask(resets, mask))

    def _reset(self, mask: Array | None, keywords: Keywords) -> Steps:
        """Returns the envs that were lost in it."""
        self._observations, infos = yield Blocking(self._call, (self._envs.reset, (), keywords))
        self._reset_keys.update(*([infos] if isinstance(infos, dict) else infos))
        begun, batch = self._rows.after_reset(mask, infos), self._batch(infos)
        lost = sorted(batch.lost) if self._step_options.retries else []
        self._rows.stop(lost)
        seed_of = self.goal.seed_of
        yield from self._accept([self._builder.unbegun(batch, i, seed_of(i)) for i in lost])
        if self._actor.reads_infos:
            self._actor.observe(batch, begun.nonzero()[0].tolist())
        self._begin(batch, self._everyone)
        return lost


def _as_lists(resets: dict[int, Keywords], num_envs: int) -> Keywords:
    """The keywords of one `reset` for these envs. The others' entries are never used."""
    own = [resets.get(env_id, {}) for env_id in range(num_envs)]
    options, *others = (each.get("options") for each in resets.values())
    if any(each is not options for each in others):
        options = [each.get("options") for each in own]
    seeds = [each.get("seed") for each in own]
    return {"options": options, **({} if seeds.count(None) == num_envs else {"seed": seeds})}


def _with_mask(resets: dict[int, Keywords], mask: Array) -> Keywords:
    keywords = _as_lists(resets, len(mask))
    if isinstance(options := keywords["options"], list):
        options = {OPTIONS_PER_ENV: [each or {} for each in options]}
    return keywords | {"options": {**(options or {}), "reset_mask": mask.copy()}}


def _require_agents(goal: Quotas | Tasks, has_played: Array, endings: Array) -> None:
    """A game may list an agent that it never lets in, whose quota would never be met."""
    if endings.max() > _GAMES_TO_WAIT_FOR_AN_AGENT and not goal.is_met:
        absent = goal.wanted.nonzero()[0].tolist()
        if not has_played[absent].any():
            raise RuntimeError(f"The agents of rows {absent} never enter the game.")


class FirstReadyLoop(Loop):
    """The policy gets whichever envs are ready. If async, it is called for many at once."""

    pool: Pool

    def run(self, seed: int | None) -> Steps:
        goal, calls, first_ready = self.goal, self.calls_under_way, self.pool.first_ready
        resets = goal.hand_out(range(len(goal.wanted))) or {
            env_id: {"seed": own, "options": None}
            for env_id, own in enumerate(expand_seeds(seed, len(goal.wanted)))
            if goal.wanted[env_id]
        }
        self._rows.stop(slice(None))
        self._require_own_generators()
        yield Blocking(first_ready.send_reset, (resets, True, self._step_options))
        busy = len(resets)
        while not goal.is_met:
            for task in [task for task in calls if task.done()]:
                env_ids, memory = calls.pop(task)
                yield from self._send(env_ids, task.result(), memory)
                busy += len(env_ids)
            if busy:
                how = 1, self._envs.batch_size, 0 if calls else None, self._step_options
                result = yield Blocking(first_ready.receive, how)
                self._require_own_generators()
                if result.rows:
                    busy += (yield from self._go_on_from(result)) - len(result.rows)
                    continue
            yield _any_of(list(calls), _SECONDS_BETWEEN_POLLS if busy else None)

    def _go_on_from(self, result: StepResult) -> Steps:
        """Returns how many envs it has set to work."""
        goal, builder, first_ready = self.goal, self._builder, self.pool.first_ready
        env_ids = np.array(result.rows, np.intp)
        batch = Batch(builder.observations, result.rows, result.observations, None, result)
        done = result.terminated | result.truncated
        self._rows.after_step(done, {}, env_ids)
        self._rows.stop(env_ids[done & self._held[env_ids]])
        ended = self._take_in(batch, env_ids, result.rewards, result.terminated, result.truncated)
        yield from self._accept(ended)
        if self._actor.reads_infos:
            self._actor.observe(batch, range(len(env_ids)))
        self._begin(batch, env_ids)
        is_running = builder.is_running[env_ids]
        idle = env_ids[~is_running].tolist()
        if resets := goal.hand_out(idle):
            self._rows.stop(started := list(resets))
            yield Blocking(first_ready.send_reset, (resets, False, self._step_options))
        elif started := [env_id for env_id in idle if goal.wanted[env_id]]:
            yield Blocking(first_ready.send_autoreset, (started, self._step_options))
        if not len(asked := env_ids[is_running]):
            return len(started)
        seen = builder.observations.batch([column[is_running] for column in batch.columns])
        answer, memory = self._actor.ask(asked, seen, self._rows.starts)
        if inspect.isawaitable(answer):
            (task,) = yield _started(answer)
            self.calls_under_way[task] = asked, memory
            return len(started)
        yield from self._send(asked, answer, memory)
        return len(started) + len(asked)

    def _send(self, env_ids: Array, answer: Any, memory: Any) -> Steps:
        actions = self._note_actions(env_ids, answer, memory)
        self._hold_last_episodes()
        how = as_arrays(actions), self.pool.select(env_ids), self._step_options
        yield Blocking(self.pool.first_ready.send, how)


async def _started(awaitable: Any) -> list[Any]:
    import asyncio

    return [asyncio.ensure_future(awaitable)]


async def _any_of(tasks: list[Any], timeout: float | None) -> None:
    import asyncio

    await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
