"""A shard's envs as objects: building them, calling into them, and closing them."""

from __future__ import annotations

import contextlib
import gc
import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vecenv import _generators as generators
from vecenv._data.values import is_plain, snapshot
from vecenv._engine.bullet import BulletCheck
from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.hooks import RESETTING
from vecenv._engine.host import CLOSING, Host
from vecenv._engine.messages import EnvFn, Memo, Reply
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
        results: list[Any] = [None] * len(indices)
        assigned: dict[int, dict[Any, Any]] = {}

        async def call_one(place: int, index: int, arguments: tuple[Any, ...]) -> None:
            if self.host.isolated and len(indices) > 1:
                arguments = _own_copy(arguments)
            watch = None
            if request.notes_assignments:
                from vecenv._engine.shard.assignments import AssignmentWatch

                watch = AssignmentWatch(self, index, arguments)
            result = request.function(self.envs[index], *arguments)
            # Only a coroutine is awaited. An attribute that is a task is returned as it is.
            is_async = inspect.iscoroutine(result)
            results[place] = await self.runner.result(result) if is_async else result
            if watch and (changed := watch.assignments()):
                assigned[self.first + index] = changed

        for place, (index, arguments) in enumerate(zip(indices, request.arguments, strict=True)):
            self.runner.start(index, call_one(place, index, arguments))
        return Reply(results=results, failures=self.runner.finish(), assigned=assigned)

    def given(self, index: int) -> dict[str, Any]:
        """What `set_attr` has handed this env, by name, in the order of the latest values."""
        return self.host.process.given.setdefault(self.first + index, {})

    def set_attribute(self, indices: Sequence[int], request: SetAttribute) -> Reply:
        name = request.attribute

        async def set_one(index: int, value: Any) -> None:
            if self.host.isolated and len(indices) > 1:
                value = _own_copy(value)
            if inspect.iscoroutine(result := self.dialect.setter(self.envs[index], name, value)):
                await self.runner.result(result)
            given = self.given(index)
            given.pop(name, None)
            given[name] = value
            if name in MOMENTS:
                self.members[index].statistics = None
            if name == "np_random" and self.streams and generators.is_generator(value):
                # This is how copies of one env are made to differ, whatever they draw from.
                seed = generators.derived_seed(generators.state_of(value))
                self.streams.start_env(index, derived_origin(seed))

        for index, value in zip(indices, request.values, strict=True):
            self.runner.start(index, set_one(index, value))
        return Reply(failures=self.runner.finish())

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
        self.host.process.given.clear()
        # In a cycle, the collector may close a file's descriptor before it flushes the buffer.
        for file in [each for each in gc.get_objects() if type(each) in _BUFFERED_FILES]:
            with contextlib.suppress(OSError, ValueError):  # It is closed, or its reader has gone.
                file.flush()
        gc.collect()

    async def close_one(self, index: int) -> None:
        if close := getattr(self.envs[index], "close", None):
            await self.runner.result(close())


def _own_copy(value: Any) -> Any:
    """As in a process of its own, no env shares a mutable argument with another."""
    if is_plain(value):
        return snapshot(value)
    from vecenv._reach.sharing import copy_of

    return copy_of(value)
