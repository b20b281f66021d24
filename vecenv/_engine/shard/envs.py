"""A shard's envs as objects: building them, calling into them, and closing them."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import Any, NamedTuple

from vecenv import _generators as generators
from vecenv._engine.arguments import load_copy
from vecenv._engine.bullet import BulletCheck
from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.hooks import OTHER, RESETTING
from vecenv._engine.host import CLOSING, RUNNING, Host
from vecenv._engine.messages import QUIET, EnvFn, Memo, Reply
from vecenv._engine.normalisers import MOMENTS
from vecenv._engine.shard.member import Adapter, Member
from vecenv._engine.shard.output import Output
from vecenv._engine.shard.runner import Runner
from vecenv._engine.streams import STEPS_TO_WATCH, Streams, derived_origin

_BUFFERED_FILES = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})


class Dialect(NamedTuple):
    """What a front's envs are, how to call them, and how to set their attributes."""

    kind: type[Member] = Member
    adapter: Adapter | None = None
    setter: Callable[[Any, str, Any], Any] = setattr


class ShardEnvs:
    """Holds one member for each factory, numbered from `first`. An *index* counts from 0 here."""

    def __init__(self, env_fns: Sequence[EnvFn], first: int, dialect: Dialect, host: Host) -> None:
        self.env_fns, self.host = list(env_fns), host
        self.first, self.dialect = first, dialect
        self.member_ids = range(first, first + len(env_fns))
        self.all, self.runner = range(len(env_fns)), Runner(host, self.member_ids)
        self.members: list[Any] = [None] * len(env_fns)
        self.envs: list[Any] = [None] * len(env_fns)
        self.adopted, self.apis = list(self.envs), list(self.envs)
        self.closed = False
        self._given = [host.process.given.setdefault(member, {}) for member in self.member_ids]
        self._places: tuple[Output, list[range]] | None = None
        hooks = self.runner.hooks
        self.streams = None
        if host.origin:
            origin = derived_origin(host.origin, "worker", host.worker_key)
            self.streams = Streams.of_worker(hooks, len(env_fns), origin)
        if len(env_fns) > 1 or not host.isolated:
            hooks.add(BulletCheck(hooks, self.member_ids, host.process.bullet_worlds))

    def take_rows(self, output: Output, rows: list[range]) -> None:
        """Tell each member, and each that replaces it later, where to write."""
        self._places = output, rows
        for member, own in zip(self.members, rows, strict=True):
            if member:  # A worker that replaces another is opened first, and then built.
                member.take_rows(output, own)

    @property
    def by_member(self) -> dict[int, Any]:
        return dict(zip(self.member_ids, self.envs, strict=True))

    def indices(self, members: Sequence[int] | None) -> Sequence[int]:
        return self.all if members is None else [member - self.first for member in members]

    def follow_replaced_envs(self, indices: Sequence[int]) -> None:
        """The user of a SyncVectorEnv may have assigned another env to an item of `envs`."""
        for index in indices:
            if self.envs[index] is not self.adopted[index]:
                self._adopt(index, self.envs[index])

    def build(self) -> Reply:
        descriptions: list[Any] = [None] * len(self.all)

        async def build_and_describe(index: int) -> None:
            env = await self.build_one(index, rebuilds=0)
            number = self.first + index
            owner = self.host.process.owners.setdefault(id(getattr(env, "unwrapped", env)), number)
            if owner != number:
                self.envs[index] = self.adopted[index] = None
                raise ValueError(
                    f"The factories of envs {min(owner, number)} and {max(owner, number)} "
                    "returned the same object. Each must build an env of its own, as "
                    '`lambda: gymnasium.make("CartPole-v1")` does.'
                )
            descriptions[index] = self.members[index].describe()

        for index in self.all:
            if not self.runner.failures:
                self.runner.start(index, build_and_describe(index), RESETTING)
        failures = self.runner.finish()
        return Reply(results=None if failures else descriptions, failures=failures)

    async def build_one(self, index: int, rebuilds: int) -> Any:
        if self.streams and self.host.origin:
            origin = derived_origin(self.host.origin, self.first + index, rebuilds)
            self.streams.start_env(index, origin, STEPS_TO_WATCH)
        env = await self.runner.result(self.env_fns[index]())
        if not hasattr(env, "step") or not hasattr(env, "reset"):
            raise TypeError(
                f"The factory of env {self.first + index} returned {env!r}, not an env."
            )
        self._adopt(index, env)
        return env

    def _adopt(self, index: int, env: Any) -> None:
        self.envs[index] = self.adopted[index] = env
        member = self.dialect.kind(env, self.dialect.adapter, self.first + index)
        if self._places:
            member.take_rows(self._places[0], self._places[1][index])
        if predecessor := self.members[index]:
            member.next_autoreset = predecessor.next_autoreset
            member.autoreset_options = predecessor.autoreset_options
        self.members[index], self.apis[index] = member, member.api

    def call(self, indices: Sequence[int], request: Call) -> Reply:
        function, envs, runner = request.function, self.envs, self.runner
        is_watched = request.notes_assignments or runner.shows_progress or runner.hooks.before
        if is_watched or request.handles is not None:
            return self._call_in_general(indices, request)
        # The usual call in the caller's process is written out, as its methods may be very cheap.
        results: list[Any] = []
        for index, arguments in zip(indices, request.arguments):  # noqa: B905 - for speed
            try:
                result = function(envs[index], *arguments)
            except BaseException as error:
                runner.fail(index, error)
                result = None
            results.append(result)
            if type(result) is CoroutineType:
                runner.go_on(index, self._await_result(results, len(results) - 1))
        return Reply(results=results, failures=runner.finish())

    def _call_in_general(self, indices: Sequence[int], request: Call) -> Reply:
        function, envs = request.function, self.envs
        assigned: dict[int, dict[Any, Any]] = {}

        def call_one(index: int, arguments: tuple[Any, ...]) -> Any:
            return function(envs[index], *arguments)

        work: Any = call_one
        if request.notes_assignments:
            work = functools.partial(self._call_and_note, function, assigned)
        results = self._run_each(work, indices, request.arguments, request.handles)
        return Reply(results=results, failures=self.runner.finish(), assigned=assigned)

    def _call_and_note(
        self, function: Callable[..., Any], assigned: dict[int, Any], index: int, arguments: Any
    ) -> Any:
        """With restarts: what the call assigns to the env's attributes goes into `assigned`."""
        from vecenv._engine.shard.assignments import AssignmentWatch

        def note(result: Any) -> Any:
            if changed := watch.assignments():
                assigned[self.first + index] = changed
            return result

        async def note_later(coroutine: Any) -> Any:
            return note(await coroutine)

        watch = AssignmentWatch(self, index, arguments)
        result = function(self.envs[index], *arguments)
        return note_later(result) if type(result) is CoroutineType else note(result)

    def given(self, index: int) -> dict[str, Any]:
        """What `set_attr` has handed this env, by name, in the order of the latest values."""
        return self._given[index]

    def set_attribute(self, indices: Sequence[int], request: SetAttribute) -> Reply:
        name, setter, envs, given = request.attribute, self.dialect.setter, self.envs, self._given
        concerns_engine = name == "np_random" or name in MOMENTS

        def set_one(index: int, value: Any) -> None:
            setter(envs[index], name, value)
            settings = given[index]
            settings.pop(name, None)
            settings[name] = value
            if concerns_engine:
                self._follow_setting(index, name, value)

        self._run_each(set_one, indices, request.values, request.handles)
        failures = self.runner.finish()
        return Reply(failures=failures) if failures else QUIET

    def _follow_setting(self, index: int, name: str, value: Any) -> None:
        if name in MOMENTS:
            self.members[index].statistics = None  # A restart must not bring the older ones back.
        elif self.streams and generators.is_generator(value):
            # A new `np_random` is how copies of one env are made to differ, so the env's streams in
            # the global generators start afresh from it too.
            seed = generators.derived_seed(generators.state_of(value))
            self.streams.start_env(index, derived_origin(seed))

    def _run_each(
        self,
        work: Callable[[int, Any], Any],
        indices: Sequence[int],
        entries: list[Any],
        handles: list[Any] | None,
    ) -> list[Any]:
        """Run `work(index, entry)` for each env. The results are complete after `runner.finish`."""
        runner, hooks = self.runner, self.runner.hooks
        board = runner.board if runner.shows_progress else None
        if len(entries) == 1:
            entries = entries * len(indices)
        results: list[Any] = []
        for index, entry in zip(indices, entries):  # noqa: B905 - a keyword makes `zip` slow
            if board is not None:
                board[RUNNING] = index + 1
            if hooks.before:
                hooks.before(index, OTHER)
            try:
                result = work(index, entry if handles is None else load_copy(entry, handles))
            except BaseException as error:
                runner.fail(index, error)
                result = None
            results.append(result)
            # Only a coroutine is awaited. An attribute that is a task is returned as it is.
            if type(result) is CoroutineType:
                runner.go_on(index, self._await_result(results, len(results) - 1))
        return results

    async def _await_result(self, results: list[Any], place: int) -> None:
        coroutine, results[place] = results[place], None
        results[place] = await self.runner.result(coroutine)

    def memo(self, index: int) -> Memo:
        """What the user has told this env, for a save. With restarts, the pool's memo has more."""
        member = self.members[index]
        told = member.seed, member.options, member.next_autoreset, member.autoreset_options
        return Memo(*told, settings=dict(self.given(index)))

    def close(self) -> Reply:
        self.closed = self.runner.shows_progress = True
        self.runner.board[CLOSING] = 1
        for index in self.all:
            self.runner.start(index, self.close_one(index))
        with contextlib.closing(self.runner):
            failures = self.runner.finish()
        return Reply(failures={who: error for who, error in failures.items() if who is not None})

    def drop_envs(self) -> None:
        """A worker exits without finalizers, so this is what flushes an env's open files.

        What came with a fork is still referred to, or frozen, and so is never finalised twice.
        """
        for objects in (self.members, self.envs, self.adopted, self.apis):
            objects.clear()
        for settings in self._given:
            settings.clear()
        # In a cycle, the collector may close a file's descriptor before it flushes the buffer.
        for file in [each for each in gc.get_objects() if type(each) in _BUFFERED_FILES]:
            with contextlib.suppress(OSError, ValueError):  # It is closed, or its reader has gone.
                file.flush()
        gc.collect()

    async def close_one(self, index: int) -> None:
        if close := getattr(self.envs[index], "close", None):
            await self.runner.result(close())
