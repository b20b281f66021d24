"""A shard's envs as objects: building them, calling into them, and closing them."""

from __future__ import annotations

import contextlib
import gc
import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from vecenv._data.values import is_plain
from vecenv._engine.host import CLOSING, Host
from vecenv._engine.messages import Argument, Call, EnvFn, Reply, SetAttribute, arguments_in
from vecenv._engine.normalisers import MOMENTS
from vecenv._engine.shard import assignments
from vecenv._engine.shard.member import Adapter, Member
from vecenv._engine.shard.output import Output
from vecenv._engine.shard.runner import Runner
from vecenv._engine.shard.turns import RESETTING
from vecenv._surroundings import generators
from vecenv._surroundings.objects import is_value
from vecenv._surroundings.reach import reached_by
from vecenv._surroundings.sharing import copy_of, separate_generators, shared_parts
from vecenv._surroundings.snapshot import Snapshot
from vecenv._surroundings.streams import HELD

_NO_SETTERS = ("reset", "step", "render", "close")
"""What these assign belongs to an episode or a window."""


_BUFFERED_FILES = frozenset({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})


class Dialect(NamedTuple):
    """What a front's envs are, how to call them, and how to set their attributes."""

    kind: type[Member] = Member
    adapter: Adapter | None = None
    setter: Callable[[Any, str, Any], Any] = setattr


class Roster:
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
            owner = self.host.commons.owners.setdefault(id(getattr(env, "unwrapped", env)), number)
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
        if not failures:
            self.survey()
        return Reply(results=None if failures else descriptions, failures=failures)

    def survey(self) -> None:
        """In a worker, after the factories. They may need to draw alike, as for a common map."""
        host = self.host
        if host.origin:
            layers = [layer for env in self.envs for layer in assignments.layers_of(env)]
            reached = reached_by(layers, self.env_fns)
            separate_generators(self.env_fns, layers, reached, host.origin[HELD], host.worker_key)
            host.commons.snapshot = host.commons.snapshot or snapshot_of([self], reached)

    async def build_one(self, index: int, rebuilds: int) -> Any:
        self.runner.turns.start_life(index, rebuilds)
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
                # As in a process of its own, no env shares a mutable argument with another.
                arguments = copy_of(arguments)
            env = self.envs[index]
            is_noted = request.is_users and arguments[0] not in _NO_SETTERS
            before = (
                assignments.before_call(env, request.restarts or any(arguments[1:]))
                if is_noted
                else None
            )
            if is_noted and any(arguments[1:]):
                self.note_given(index, f"call {arguments[0]}", arguments[1:])
            result = request.function(env, *arguments)
            # Only a coroutine is awaited. An attribute that is a task is returned as it is.
            is_async = inspect.iscoroutine(result)
            results[place] = await self.runner.result(result) if is_async else result
            given = arguments_in(arguments) if before else []
            if before and (changed := assignments.since(before, self.host, given)):
                assigned[self.first + index] = changed
                for (_, name), value in changed.items():
                    if type(name) is str:
                        kept = given[value.place] if type(value) is Argument else None
                        self.note_given(index, name, kept)

        for place, (index, arguments) in enumerate(zip(indices, request.arguments, strict=True)):
            self.runner.start(index, call_one(place, index, arguments))
        return Reply(results=results, failures=self.runner.finish(), assigned=assigned)

    def note_given(self, index: int, name: str, value: Any) -> None:
        """A checkpoint must not cut the link to it. In a worker, most values are mere copies."""
        given = self.host.commons.given.setdefault(self.first + index, {})
        given.pop(name, None)
        if (
            not is_plain(value) and shared_parts(value)
            if self.host.isolated
            else not is_value(value)
        ):
            given[name] = value

    def set_attribute(self, indices: Sequence[int], request: SetAttribute) -> Reply:
        arguments: list[tuple[Any, ...]] = [(request.attribute, value) for value in request.values]
        reply = self.call(indices, Call(function=self.dialect.setter, arguments=arguments))
        for index, value in zip(indices, request.values, strict=True):
            self.note_given(index, request.attribute, value)
            if request.attribute in MOMENTS:
                self.members[index].statistics = None
            if request.attribute == "np_random" and generators.is_generator(value):
                # This is how copies of one env are made to differ, whatever they draw from.
                seed = generators.derived_seed(generators.state_of(value))
                if self.host.isolated:
                    self.runner.turns.follow_seed(index, seed)
        return Reply(failures=reply.failures)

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
        # In a cycle, the collector may close a file's descriptor before it flushes the buffer.
        for file in [each for each in gc.get_objects() if type(each) in _BUFFERED_FILES]:
            with contextlib.suppress(OSError, ValueError):  # It is closed, or its reader has gone.
                file.flush()
        gc.collect()

    async def close_one(self, index: int) -> None:
        if close := getattr(self.envs[index], "close", None):
            await self.runner.result(close())


def snapshot_of(rosters: Sequence[Roster], reached: dict[int, Any] | None = None) -> Snapshot:
    layers, env_fns = {}, {}
    for roster in rosters:
        for member, env, env_fn in zip(roster.member_ids, roster.envs, roster.env_fns, strict=True):
            layers[member], env_fns[member] = assignments.layers_of(env), env_fn
    return Snapshot(layers, env_fns, reached)
