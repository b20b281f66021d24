"""A shard runs its members' episodes. No other file resets, steps or autoresets an env."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._checkpoint.capture import records_video
from vecenv._data.actions import as_given
from vecenv._data.values import Array, as_reward, snapshot, snapshot_info
from vecenv._engine import messages
from vecenv._engine.host import RUNNING
from vecenv._engine.messages import QUIET, Keywords, Memo, Plan, Reply
from vecenv._engine.normalisers import finite_statistics, frozen, set_statistics
from vecenv._engine.shard import assignments
from vecenv._engine.shard.output import Output
from vecenv._engine.shard.roster import Roster
from vecenv._engine.shard.runner import EnvCoroutine
from vecenv._engine.shard.turns import RESETTING, STEPPING
from vecenv._surroundings.sharing import copy_of
from vecenv._surroundings.streams import Streams

# What a member's next step will do.
STEP, AUTORESET, REPORT_LOSS = range(3)
_ACTIVITY = (STEPPING, RESETTING, RESETTING)
"""Of a turn, by what the member's next step will do."""
_STEPS_BETWEEN_LOOKS = 256
_STEPS_BETWEEN_REPORTS = 32
"""Of the normalisers' statistics, for when the worker dies."""
_WHOLE = slice(None)
_NO_TERMS = contextlib.nullcontext()
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class _Deferred:
    """Returned in place of a step's result: a coroutine that will write the row itself."""

    def __init__(self, coroutine: EnvCoroutine) -> None:
        self.coroutine = coroutine


class Episodes:
    """The episode logic of a shard: resets, steps, autoresets, and episodes lost in a restart."""

    def __init__(self, roster: Roster, plan: Plan) -> None:
        self.roster, self.plan, self.runner = roster, plan, roster.runner
        self.all, self.members, self.apis = roster.all, roster.members, roster.apis
        self.output = Output(plan, roster.host, roster.member_ids)
        self.upcoming = [STEP] * len(self.all)
        """For each member, what its next step will do."""
        starts = plan.row_starts[roster.first : roster.first + len(self.all) + 1]
        self._rows = [range(a - starts[0], b - starts[0]) for a, b in itertools.pairwise(starts)]
        self.is_plain = roster.dialect.kind.has_one_row and not plan.reward_shape
        self.is_revoked, self.turns, self._steps = False, self.runner.turns, 0
        self.runner.shows_progress = plan.restarts or plan.step_timeout is not None
        self._resets_next_step = plan.autoreset_mode is _NEXT_STEP
        self._holds: Collection[int] = ()
        self._runs_tasks = False
        self._keeps_statistics = plan.restarts and any(m and m.normalisers for m in self.members)
        self._borrowed_streams: Streams | None = None
        roster.take_rows(self.output, self._rows)

    def rows_of(self, indices: Sequence[int]) -> list[int] | None:
        """The shard's rows that these members fill. None stands for all of them."""
        return None if indices is self.all else [row for i in indices for row in self._rows[i]]

    def on_terms(
        self, indices: Sequence[int], runs_tasks: bool, holds: Collection[int]
    ) -> contextlib.AbstractContextManager[None]:
        """What `collect` asks for lasts one request, so no error can leave it in force."""
        return self._on_terms(indices, runs_tasks, holds) if runs_tasks or holds else _NO_TERMS

    @contextlib.contextmanager
    def _on_terms(
        self, indices: Sequence[int], runs_tasks: bool, holds: Collection[int]
    ) -> Iterator[None]:
        borrows = runs_tasks and self.roster.host.is_callers_thread
        wrappers = [w for index in indices for w in self.members[index].normalisers]
        try:
            self._runs_tasks, self._holds = runs_tasks, frozenset(holds)
            if borrows:
                self._borrowed_streams = self._borrowed_streams or Streams(len(self.all), None)
                self.turns.borrow(self._borrowed_streams)
            if runs_tasks:
                self.turns.watch_next_step(indices)
            with frozen(wrappers) if runs_tasks and wrappers else _NO_TERMS:
                yield
        finally:
            self._runs_tasks, self._holds = False, ()
            if borrows:
                self.turns.borrow(None)

    # Episodes

    def reset(self, indices: Sequence[int], request: messages.Reset) -> Reply:
        self.output.clear_flags(self.rows_of(indices))
        records = self.output.records
        if request.follows_loss:
            records.tell_forms_again()
        for index in indices:
            self.members[index].write_no_reward()
            keywords = request.keywords[self.roster.first + index]
            records.hide(self._rows[index])
            records.clear(self.members[index].rows_to_reset(keywords))
            self.runner.start(index, self._reset(index, keywords), RESETTING)
        return self._reply(indices, exports=True)

    def step(self, indices: Sequence[int], actions: Iterable[Any], exports: bool = True) -> Reply:
        """The hot loop. For speed, the usual step of a single env is written out here in full.

        Any other case, such as an async env or a same-step reset, goes to the coroutines below.
        """
        output, upcoming, records = self.output, self.upcoming, self.output.records
        if not output.flags_are_clear:
            output.clear_flags(None if indices is self.all else self.rows_of(indices))
        if records.latest:
            records.clear(self.rows_of(indices))
        self._steps += 1
        # A lone env has the process's generators to itself anyway.
        if not self._steps % _STEPS_BETWEEN_LOOKS and len(self.all) > 1:
            self.turns.look()
        if not self.is_plain:
            for index, action in zip(indices, actions, strict=True):
                self.runner.start(index, self._advance(index, action), _ACTIVITY[upcoming[index]])
            return self._reply(indices, exports)
        envs, infos, rewards = self.apis, output.infos, output.rewards
        vectors, begin_turn = output.writer.vectors, self.turns.begin
        has_news = begin_turn is not None or self._keeps_statistics
        board = self.runner.board if self.runner.shows_progress else None
        for index, action in zip(indices, actions):  # noqa: B905 - ending an array's iterator is slow
            try:
                if board is not None:
                    board[RUNNING] = index + 1
                if begin_turn:
                    begin_turn(index, _ACTIVITY[upcoming[index]])
                result = (
                    self._step_without_action(index)
                    if upcoming[index]
                    else envs[index].step(action)
                )
                try:
                    observation, reward, terminated, truncated, info = result
                except (TypeError, ValueError, RuntimeError):  # Most likely a coroutine or future.
                    has_news = self._finish_by_coroutine(index, result)
                    begin_turn = self.turns.begin
                    continue
                if isinstance(reward, float) or type(reward) is int:
                    rewards[index] = reward
                else:
                    rewards[index] = as_reward(reward, self.members[index].name)
                if terminated or truncated:
                    if not self._resets_next_step:
                        has_news = self._finish_by_coroutine(index, result)
                        begin_turn = self.turns.begin  # A seeded reset is watched.
                        continue
                    output.flag(index, bool(terminated), bool(truncated))
                    upcoming[index] = AUTORESET
                if vectors:
                    try:  # One C call, so this `except` can catch no signal handler's error.
                        vectors[index][_WHOLE] = observation
                    except Exception:
                        vectors = []  # This env's neighbours are likely to need a cast too.
                if not vectors and not output.writer.write(index, observation):
                    output.cast(index, observation, self.members[index].name)
                if info:  # Copied now: the next env may reuse what is in it.
                    infos[index] = snapshot_info(info, output.names[index])
            except BaseException as error:
                self.runner.fail(index, error)
                has_news = True
        if infos and not has_news:
            output.write_infos()
        if has_news or output.exports or records.unsent:
            return self._reply(indices, exports)
        if board is not None:
            board[RUNNING] = 0
        return QUIET

    def _step_without_action(self, index: int) -> Any:
        """An autoreset, or the report of a lost env. Returns a step's result, or a `_Deferred`."""
        member = self.members[index]
        has_keywords = (
            member.next_autoreset or member.next_reset or member.autoreset_options is not None
        )
        if has_keywords or member.spare_info or self.upcoming[index] != AUTORESET:
            return _Deferred(self._advance(index, None))
        self.upcoming[index] = STEP
        result = self.apis[index].reset()
        if type(result) is tuple and len(result) == 2:
            self.output.mark_start(index)
            return result[0], 0.0, False, False, result[1]
        member.write_no_reward()
        return _Deferred(self._finish_reset(index, result, {}))

    def _finish_by_coroutine(self, index: int, result: Any) -> bool:
        is_deferred = type(result) is _Deferred
        self.runner.go_on(index, result.coroutine if is_deferred else self._conclude(index, result))
        return True

    async def _advance(self, index: int, action: Any) -> None:
        member, upcoming = self.members[index], self.upcoming[index]
        if upcoming == STEP:
            await self._conclude(index, member.step(action))
        elif upcoming == AUTORESET:
            member.write_no_reward()
            await self._reset(index, None)
        else:
            member.write_loss()
            if self._end(index):
                await self._reset(index, None)

    async def _conclude(self, index: int, result: Any) -> None:
        if type(result) is not tuple or self.is_revoked:
            result = await self.runner.result(result)
        if self.members[index].write_step(result) and self._end(index):
            await self._reset(index, None)

    def _end(self, index: int) -> bool:
        """Apply the autoreset mode. Returns whether it asks for a reset at once."""
        mode = self.plan.autoreset_mode
        if mode is _SAME_STEP and self.roster.first + index in self._holds:
            mode = _NEXT_STEP
        self.upcoming[index] = AUTORESET if mode is _NEXT_STEP else STEP
        if mode is AutoresetMode.DISABLED:
            self.output.halted.update(self._rows[index])
        return mode is _SAME_STEP

    async def _reset(self, index: int, keywords: Keywords | None) -> None:
        """With no `keywords`, an autoreset."""
        member = self.members[index]
        self.upcoming[index] = STEP
        given = member.autoreset_keywords() if keywords is None else keywords
        if self.turns.stopwatch:
            self.turns.stopwatch.begin(index, RESETTING)
        if given.get("seed") is not None and self._runs_tasks:
            self.turns.follow_seed(index, given["seed"])
        elif given.get("seed") is not None:
            self.turns.watch(index)
        await self._finish_reset(index, member.reset(given), given)
        if keywords is None and member.next_autoreset and "seed" not in member.next_reset:
            member.next_autoreset = {}
            self.output.reseeded.append(member.number)
        if member.next_reset:
            member.next_reset = {}

    async def _finish_reset(self, index: int, result: Any, keywords: Keywords) -> None:
        if type(result) is not tuple or self.is_revoked:
            result = await self.runner.result(result)
        self.members[index].write_reset(result, keywords)
        self.members[index].spare_info = {}

    def finish_held(self) -> Reply:
        """Make the same-step autoresets that `collect` has left undone."""
        is_due = (i for i in self.all if self.upcoming[i] == AUTORESET)
        held = list(is_due) if self.output.keeps_endings else []
        return self.step(held, [None] * len(held), exports=False) if held else QUIET

    def _reply(self, indices: Sequence[int], exports: bool) -> Reply:
        failures = self.runner.finish(self.plan.step_timeout)
        reply = self.output.reply(failures, self.rows_of(indices), exports)
        if self._keeps_statistics and (statistics := self._note_statistics(indices)):
            return reply._replace(statistics=statistics)
        return reply

    def _note_statistics(self, indices: Sequence[int]) -> dict[int, Any]:
        """Returns those that the caller is due to get: often at first, when they change most."""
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
        if self.roster.dialect.kind.has_one_row:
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
            env = await self.roster.build_one(index, memo.rebuilds)
            self.members[index].statistics = statistics
            self._keeps_statistics |= bool(self.members[index].normalisers)
            for recorder in filter(records_video, assignments.layers_of(env)):
                recorder.name_prefix += f"-restart-{memo.rebuilds}"  # It numbers its films anew.

        async def start_one(index: int, memo: Memo, seed: int, rows: slice) -> None:
            await self.start_afresh(index, memo, seed)
            saved = request.observations
            self.members[index].stand_in(saved and [column[rows] for column in saved])

        for index in indices:
            self.runner.start(index, self.roster.close_one(index))
        self.runner.finish()  # The env has failed already, so its `close` may fail too.
        self.runner.retire(indices)
        for place, index in enumerate(indices):
            if request.env_fns:
                self.roster.env_fns[index] = request.env_fns[place]
            self.runner.start(index, build_one(index, request.memos[place]))
        if not (failures := self.runner.finish()):
            self.roster.survey()  # Before any reset, as at the first start.
            start = 0
            for index, memo, seed in zip(indices, request.memos, request.seeds, strict=True):
                rows = slice(start, start := start + len(self._rows[index]))
                self.runner.start(index, start_one(index, memo, seed, rows))
            failures = self.runner.finish()
        self.output.forget_news()
        return Reply(failures=failures)

    async def start_afresh(self, index: int, memo: Memo, seed: int | None) -> None:
        """Give a member its predecessor's task, and reset it so that it can render."""
        member = self.members[index]
        self.replay_settings(index, memo)
        set_statistics(member.normalisers, member.statistics or [])
        member.next_autoreset, member.next_reset = snapshot(memo.next_autoreset), {}
        if memo.autoreset_options is not None:
            member.set_autoreset({}, snapshot(memo.autoreset_options))
        elif memo.options is not None:
            member.next_reset = {"options": memo.options}
        keywords = {"seed": seed, **snapshot(member.autoreset_keywords())}
        member.note_spare_reset(await self.runner.result(member.reset(keywords)))
        self.upcoming[index] = REPORT_LOSS

    def replay_settings(self, index: int, memo: Memo) -> None:
        roster = self.roster
        # Where the old env shared an object with the program, so must this one.
        given = roster.host.commons.given.get(roster.first + index)
        for key, value in memo.settings.items():
            name = key[1] if type(key) is tuple else key
            own = given[name] if given and name in given else copy_of(value)
            if type(key) is tuple:
                assignments.repeat(roster.envs[index], key[0], name, own)
            else:
                roster.dialect.setter(roster.envs[index], name, own)
            if roster.host.isolated and type(name) is str:
                roster.note_given(index, name, own)
