"""A shard runs its members' episodes. No other file resets, steps or autoresets an env.

A *task* here is one episode of `collect(episode_seeds=...)`, and not a task of asyncio. `holds`
names the members whose same-step autoreset is put off until their next step. With `exports` false,
as within a rollout, the reply carries no rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.actions import as_given
from vecenv._data.values import Array, as_reward, snapshot, snapshot_info
from vecenv._engine import messages
from vecenv._engine.hooks import RESETTING, STEPPING
from vecenv._engine.host import RUNNING
from vecenv._engine.messages import QUIET, Keywords, Memo, Plan, Reply
from vecenv._engine.normalisers import finite_statistics, frozen, set_statistics
from vecenv._engine.shard.envs import ShardEnvs
from vecenv._engine.shard.member import Member
from vecenv._engine.shard.output import Output
from vecenv._engine.shard.runner import EnvCoroutine
from vecenv._engine.streams import Streams, derived_origin
from vecenv._layers import layers_of, records_video

# What a member's next step will do.
STEP, AUTORESET, REPORT_LOSS = range(3)
_ACTIVITY = (STEPPING, RESETTING, RESETTING)
"""For each of those three, what the hooks are told that the env is doing."""
_STEPS_BETWEEN_REPORTS = 32
"""The caller gets the normalisers' statistics this often, in case the worker dies."""
_WHOLE = slice(None)
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class _Deferred:
    """Returned in place of a step's result: a coroutine that will write the row itself."""

    def __init__(self, coroutine: EnvCoroutine) -> None:
        self.coroutine = coroutine


class Episodes:
    """The episode logic of a shard: resets, steps, autoresets, and episodes lost in a restart."""

    def __init__(self, envs: ShardEnvs, plan: Plan) -> None:
        self.envs, self.plan, self.runner = envs, plan, envs.runner
        self.all, self.members, self.apis = envs.all, envs.members, envs.apis
        self.output = Output(plan, envs.host, envs.member_ids)
        self.upcoming = [STEP] * len(self.all)
        """For each member, what its next step will do."""
        starts = plan.row_starts[envs.first : envs.first + len(self.all) + 1]
        self._rows = [range(a - starts[0], b - starts[0]) for a, b in itertools.pairwise(starts)]
        self.is_plain = envs.dialect.kind.has_one_row and not plan.reward_shape
        self.hooks, self._steps = self.runner.hooks, 0
        self.is_revoked = False
        """Set when the caller has given up on this shard, which must not write."""
        self.runner.shows_progress = plan.restarts or plan.step_timeout is not None
        self._resets_next_step = plan.autoreset_mode is _NEXT_STEP
        self._holds: Collection[int] = ()
        self._runs_tasks = False
        self._keeps_statistics = plan.restarts and any(m and m.normalisers for m in self.members)
        self._streams = envs.streams
        self._task_streams: Streams | None = None
        """In the caller's thread, envs have streams only while they run tasks."""
        envs.take_rows(self.output, self._rows)

    def rows_of(self, indices: Sequence[int]) -> list[int] | None:
        """The shard's rows that these members fill. None stands for all of them."""
        if indices is self.all:
            return None
        if self.is_plain:
            return list(indices)
        return [row for index in indices for row in self._rows[index]]

    def with_options(
        self,
        work: Callable[[], Reply],
        indices: Sequence[int],
        runs_tasks: bool,
        holds: Collection[int],
    ) -> Reply:
        """Run `work` with these options, and then drop them, even after an error."""
        try:
            self._runs_tasks, self._holds = runs_tasks, frozenset(holds)
            if not runs_tasks:
                return work()
            if not self.envs.host.is_callers_thread:
                return self._as_tasks(work, indices)
            self._streams = self._task_streams = self._task_streams or Streams(self.hooks, False)
            return self._streams.run_with_callers_generators(lambda: self._as_tasks(work, indices))
        finally:
            self._runs_tasks, self._holds, self._streams = False, (), self.envs.streams

    def _as_tasks(self, work: Callable[[], Reply], indices: Sequence[int]) -> Reply:
        if self._streams:
            # A task's first draw may come in its last step, and must follow from its seed too.
            for index in indices:
                self._streams.watch(index, 1)
        wrappers = [wrapper for index in indices for wrapper in self.members[index].normalisers]
        if not wrappers:
            return work()
        with frozen(wrappers):
            return work()

    # Episodes

    def reset(self, indices: Sequence[int], request: messages.Reset) -> Reply:
        output, runner, first = self.output, self.runner, self.envs.first
        rows = None if indices is self.all else self.rows_of(indices)
        output.clear_flags(rows)
        output.clear_rewards(rows)
        keywords = request.keywords
        if output.records.latest:
            for index in indices:
                output.records.clear(self.members[index].rows_to_reset(keywords[first + index]))
        if self._are_usual_resets(indices, keywords):
            self._reset_as_usual(indices, keywords)
        else:
            for index in indices:
                runner.start(index, self._reset_fully(index, keywords[first + index]), RESETTING)
        return self._reply(indices, exports=True)

    def _are_usual_resets(self, indices: Sequence[int], keywords: Mapping[int, Keywords]) -> bool:
        """Whether these are single envs with no streams, hooks, progress reports or options."""
        if not self.is_plain or self._streams or self.hooks.before or self.runner.shows_progress:
            return False
        for index in indices:
            member = self.members[index]
            if member.next_reset or member.hidden_reset_info or member.options is not None:
                return False
            if keywords[member.number].get("options") is not None:
                return False
        return True

    def _reset_as_usual(self, indices: Sequence[int], keywords: Mapping[int, Keywords]) -> None:
        """Does what `_reset` would do for such envs. It is written out for speed, as `step` is."""
        output, members, upcoming = self.output, self.members, self.upcoming
        vectors, starts, output.flags_are_clear = output.writer.vectors, output.starts, False
        for index in indices:
            member, upcoming[index] = members[index], STEP
            own = keywords[member.number]
            try:
                result = member.api.reset(**own)
                if type(result) is not tuple or len(result) != 2 or self.is_revoked:
                    self.runner.go_on(index, self._await_reset(index, result, own, own))
                    continue
                observation, info = result
                if vectors:
                    try:  # One C call, so this `except` can catch no signal handler's error.
                        vectors[index][_WHOLE] = observation
                    except Exception:
                        vectors = []
                if not vectors:
                    output.store(index, observation, member.name)
                if info:
                    output.note_info(index, info)
                starts[index] = True
                if output.halted:
                    output.halted.discard(index)
                if (seed := own.get("seed")) is not None:
                    member.seed = seed
            except BaseException as error:
                self.runner.fail(index, error)

    def step(self, indices: Sequence[int], actions: Iterable[Any], exports: bool = True) -> Reply:
        """The hot loop. For speed, the usual step of a single env is written out here in full.

        Any other case, such as an async env or a game, goes to the coroutines below.
        """
        output, upcoming, records = self.output, self.upcoming, self.output.records
        rows = None if indices is self.all else self.rows_of(indices)
        if not output.flags_are_clear:
            output.clear_flags(rows)
        if records.latest:
            records.clear(rows)
        self._steps += 1
        if not self.is_plain:
            for index, action in zip(indices, actions, strict=True):
                self.runner.start(index, self._advance(index, action), _ACTIVITY[upcoming[index]])
            return self._reply(indices, exports)
        apis, infos, rewards = self.apis, output.infos, output.rewards
        vectors, before_env = output.writer.vectors, self.hooks.before
        # If there is more to report than rows and infos, the shortcut after the loop will not do.
        needs_full_reply = before_env is not None or self._keeps_statistics
        board = self.runner.board if self.runner.shows_progress else None
        for index, action in zip(indices, actions):  # noqa: B905 - ending an array's iterator is slow
            try:
                if board is not None:
                    board[RUNNING] = index + 1
                if before_env:
                    before_env(index, _ACTIVITY[upcoming[index]])
                result = (
                    self._step_without_action(index)
                    if upcoming[index]
                    else apis[index].step(action)
                )
                try:
                    observation, reward, terminated, truncated, info = result
                except (TypeError, ValueError, RuntimeError):  # Most likely a coroutine or future.
                    is_deferred = type(result) is _Deferred
                    rest = result.coroutine if is_deferred else self._conclude(index, result)
                    self.runner.go_on(index, rest)
                    needs_full_reply, before_env = True, self.hooks.before
                    continue
                if isinstance(reward, float) or type(reward) is int:
                    rewards[index] = reward
                else:
                    rewards[index] = as_reward(reward, self.members[index].name)
                if vectors:
                    try:  # One C call, so this `except` can catch no signal handler's error.
                        vectors[index][_WHOLE] = observation
                    except Exception:
                        vectors = []  # This env's neighbours are likely to need a cast too.
                if not vectors and not output.writer.write(index, observation):
                    output.cast(index, observation, self.members[index].name)
                if info:  # Copied now: the next env may reuse what is in it.
                    infos[index] = snapshot_info(info, output.names[index])
                if terminated or truncated:
                    output.flag(index, bool(terminated), bool(truncated))
                    if self._resets_next_step:
                        upcoming[index] = AUTORESET
                    else:
                        self._end_without_next_step_reset(index, observation)
                        needs_full_reply = True
                        before_env = self.hooks.before  # A reset may have added a hook.
            except BaseException as error:
                self.runner.fail(index, error)
                needs_full_reply = True
        if needs_full_reply or (exports and output.exports):
            return self._reply(indices, exports)
        if board is not None:
            board[RUNNING] = 0
        if infos or not records.is_blank:
            output.infos = {}
            if not exports:
                records.keep(infos)
            elif carried := records.send(rows, infos):
                return Reply(carried)
        return QUIET

    def _end_without_next_step_reset(self, index: int, observation: Any) -> None:
        """For a single env whose episode has ended, in any mode but next-step autoreset."""
        self.output.note_ending(index, observation)
        if self._end(index) and (rest := self._reset(index, None)):
            self.runner.go_on(index, rest)

    def _step_without_action(self, index: int) -> Any:
        """An autoreset, or the report of a lost env. Returns a step's result, or a `_Deferred`."""
        member = self.members[index]
        has_keywords = (
            member.next_autoreset or member.next_reset or member.autoreset_options is not None
        )
        if has_keywords or member.hidden_reset_info or self.upcoming[index] != AUTORESET:
            return _Deferred(self._advance(index, None))
        self.upcoming[index] = STEP
        result = self.apis[index].reset()
        if type(result) is tuple and len(result) == 2:
            self.output.mark_start(index)
            return result[0], 0.0, False, False, result[1]
        member.write_no_reward()
        return _Deferred(self._await_reset(index, result, None, {}))

    async def _advance(self, index: int, action: Any) -> None:
        member, upcoming = self.members[index], self.upcoming[index]
        if upcoming == STEP:
            await self._conclude(index, member.step(action))
        elif upcoming == AUTORESET:
            member.write_no_reward()
            await self._reset_fully(index, None)
        else:
            member.write_loss()
            if self._end(index):
                await self._reset_fully(index, None)

    async def _conclude(self, index: int, result: Any) -> None:
        if type(result) is not tuple or self.is_revoked:
            result = await self.runner.result(result)
        if self.members[index].write_step(result) and self._end(index):
            await self._reset_fully(index, None)

    def _end(self, index: int) -> bool:
        """Apply the autoreset mode. Returns whether it asks for a reset at once."""
        mode = self.plan.autoreset_mode
        if mode is _SAME_STEP and self.envs.first + index in self._holds:
            mode = _NEXT_STEP
        self.upcoming[index] = AUTORESET if mode is _NEXT_STEP else STEP
        if mode is AutoresetMode.DISABLED:
            self.output.halted.update(self._rows[index])
        return mode is _SAME_STEP

    async def _reset_fully(self, index: int, keywords: Keywords | None) -> None:
        if rest := self._reset(index, keywords):
            await rest

    def _reset(self, index: int, keywords: Keywords | None) -> EnvCoroutine | None:
        """`keywords` is None for an autoreset. For an async env, it returns what is left to do."""
        member = self.members[index]
        self.upcoming[index] = STEP
        given = member.autoreset_keywords() if keywords is None else keywords
        if self.hooks.before and keywords is None:
            self.hooks.before(index, RESETTING)
        if self._streams and (seed := given.get("seed")) is not None:
            if self._runs_tasks:
                self._streams.start_env(index, derived_origin(seed))
            else:
                self._streams.before_seeded_reset(index, seed)
        result = member.reset(given)
        if type(result) is not tuple or self.is_revoked:
            return self._await_reset(index, result, keywords, given)
        self._finish_reset(member, result, keywords, given)
        return None

    async def _await_reset(
        self, index: int, result: Any, keywords: Keywords | None, given: Keywords
    ) -> None:
        self._finish_reset(self.members[index], await self.runner.result(result), keywords, given)

    def _finish_reset(
        self, member: Member, result: Any, keywords: Keywords | None, given: Keywords
    ) -> None:
        member.write_reset(result, given)
        if member.hidden_reset_info:
            member.hidden_reset_info = {}
        if keywords is not None:
            member.remember_reset(keywords)
        elif member.next_autoreset and "seed" not in member.next_reset:
            member.seed = member.next_autoreset.get("seed", member.seed)
            member.next_autoreset = {}
            self.output.reseeded.append(member.number)
        if member.next_reset:
            member.next_reset = {}

    def finish_held(self) -> Reply:
        """Make the same-step autoresets that `collect` has left undone."""
        held = [index for index in self.all if self.upcoming[index] == AUTORESET]
        if not (held and self.output.keeps_endings):
            return QUIET
        return self.step(held, [None] * len(held), exports=False)

    def _reply(self, indices: Sequence[int], exports: bool) -> Reply:
        failures = self.runner.finish(self.plan.step_timeout)
        reply = self.output.reply(failures, self.rows_of(indices), exports)
        if self._keeps_statistics and (statistics := self._note_statistics(indices)):
            return reply._replace(statistics=statistics)
        return reply

    def _note_statistics(self, indices: Sequence[int]) -> dict[int, Any]:
        """Returns the statistics to send. At first they change most, and go with every step."""
        is_due = self._steps < _STEPS_BETWEEN_REPORTS or not self._steps % _STEPS_BETWEEN_REPORTS
        due = {}
        for member in (self.members[index] for index in indices):
            is_first = member.statistics is None
            member.statistics = finite_statistics(member.normalisers) or member.statistics
            if member.statistics and (is_due or is_first):
                due[member.number] = member.statistics
        return due

    def actions(self, indices: Sequence[int], request: messages.Step) -> Any:
        if request.columns is None:
            shared, rows = self.output.actions(request.dtypes), self.rows_of(indices)
            columns = [column.copy() if rows is None else column[rows] for column in shared]
        elif request.columns:
            columns = [np.require(column, requirements="W") for column in request.columns]
        else:
            return [None] * len(indices)
        if request.given_as:
            columns = [*map(as_given, columns, request.given_as)]
        return self.split_actions(indices, columns)

    def split_actions(self, indices: Sequence[int], columns: list[Array]) -> Any:
        """An action for each of these members."""
        if self.envs.dialect.kind.has_one_row:
            return self.plan.actions.samples(columns, len(indices))
        bounds = itertools.accumulate((len(self._rows[index]) for index in indices), initial=0)
        return [
            self.members[index].own_actions([column[start:stop] for column in columns])
            for index, (start, stop) in zip(indices, itertools.pairwise(bounds), strict=True)
        ]

    def set_autoreset(self, indices: Sequence[int], request: messages.SetAutoreset) -> Reply:
        async def set_one(index: int, keywords: Keywords, options: Any) -> None:
            self.members[index].set_autoreset(snapshot(keywords), options)

        for index, *given in zip(
            indices, request.next_autoreset, request.autoreset_options, strict=True
        ):
            self.runner.start(index, set_one(index, *given))
        return self.output.reply(self.runner.finish(), [])

    def set_next_reset(self, indices: Sequence[int], request: messages.SetNextReset) -> Reply:
        for index, keywords in zip(indices, request.keywords, strict=True):
            self.members[index].next_reset = keywords
        return QUIET

    # Lost episodes

    def rebuild(self, indices: Sequence[int], request: messages.Rebuild) -> Reply:
        """Replace these members with new ones, whose next step reports the lost episode."""

        async def build_one(index: int, memo: Memo) -> None:
            statistics = getattr(self.members[index], "statistics", None) or memo.statistics
            env = await self.envs.build_one(index, memo.rebuilds)
            self.members[index].statistics = statistics
            self._keeps_statistics |= bool(self.members[index].normalisers)
            for recorder in filter(records_video, layers_of(env)):
                recorder.name_prefix += f"-restart-{memo.rebuilds}"  # It counts from 0 again.

        async def start_one(index: int, memo: Memo, seed: int, rows: slice) -> None:
            if request.is_planned:
                member = self._hand_over(index, memo)
                if "seed" not in member.next_autoreset:
                    member.next_reset["seed"] = seed
                self.upcoming[index] = AUTORESET
                return
            await self.start_afresh(index, memo, seed)
            saved = request.observations
            self.members[index].stand_in(saved and [column[rows] for column in saved])

        for index in indices:
            self.runner.start(index, self.envs.close_one(index))
        self.runner.finish()  # The env has failed already, so its `close` may fail too.
        self.runner.retire(indices)
        for place, index in enumerate(indices):
            if request.env_fns:
                self.envs.env_fns[index] = request.env_fns[place]
            self.runner.start(index, build_one(index, request.memos[place]), RESETTING)
        if not (failures := self.runner.finish()):
            start = 0
            for index, memo, seed in zip(indices, request.memos, request.seeds, strict=True):
                rows = slice(start, start := start + len(self._rows[index]))
                self.runner.start(index, start_one(index, memo, seed, rows), RESETTING)
            failures = self.runner.finish()
        self.output.forget_news()
        return Reply(failures=failures)

    async def start_afresh(self, index: int, memo: Memo, seed: int | None) -> None:
        """Give a member its predecessor's settings, and reset it so that it can render."""
        member = self._hand_over(index, memo)
        keywords = {"seed": seed, **snapshot(member.autoreset_keywords())}
        member.note_hidden_reset(await self.runner.result(member.reset(keywords)))
        self.upcoming[index] = REPORT_LOSS

    def _hand_over(self, index: int, memo: Memo) -> Member:
        from vecenv._engine.shard.assignments import replay_settings

        member: Member = self.members[index]
        replay_settings(self.envs, index, memo)
        set_statistics(member.normalisers, member.statistics or [])
        member.next_autoreset, member.next_reset = snapshot(memo.next_autoreset), {}
        if memo.autoreset_options is not None:
            member.set_autoreset({}, snapshot(memo.autoreset_options))
        elif memo.options is not None:
            member.next_reset = {"options": memo.options}
        return member
