"""What the pool and its shards say to each other.

Members and rows are numbered across the whole pool. A request's `members` is None for all of its
shard's, and its lists have one entry for each member that it is for.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv._data.buffers import Buffers, Memory, Rows
from vecenv._data.layout import Layout
from vecenv._data.values import Array

EnvFn = Callable[[], Any]
Keywords = dict[str, Any]
Failures = dict[int | None, BaseException]
"""By member. None is the key of a failure that is no one member's."""


class Description(NamedTuple):
    """What the caller needs to know of a member that it never sees."""

    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    num_rows: int = 1
    reward_space: Space[Any] | None = None
    is_async: bool = False
    overwrites: str | None = None
    """The wrapper that would empty a file of this run, if the env were built again."""


class Plan(NamedTuple):
    """How shards fill the batch. Decided by the front, once it has every Description."""

    observations: Layout
    actions: Layout
    autoreset_mode: AutoresetMode | None
    """None is like DISABLED, but allows a step after the end."""
    reward_shape: tuple[int, ...] | None = None
    """The shape of one env's reward, if that is a vector."""
    broadcasts: bool = False
    """Whether an observation may have any shape that NumPy can assign to its space's."""
    infos_as_list: bool = False
    """Whether the front gives out each env's own dict, and serves no rollout.

    A shard in the caller's process then gives its dicts away, which spares a copy of each.
    """
    # The pool fills in the rest.
    row_starts: Sequence[int] = ()
    """Each member's first row, then the number of rows."""
    step_timeout: float | None = None
    lends: bool = False
    restarts: bool = False

    def rows_of(self, members: Sequence[int]) -> Rows:
        starts = self.row_starts
        if isinstance(members, range):
            return slice(starts[members.start], starts[members.stop])
        return self.row_list(members)

    def row_list(self, members: Sequence[int]) -> list[int]:
        starts = self.row_starts
        return [row for member in members for row in range(starts[member], starts[member + 1])]

    def buffers(self, num_rows: int, memory: Memory | None) -> Buffers:
        """Only actions that consist of arrays get room, and only where that can be shared."""
        actions = self.actions if memory and self.actions.has_only_arrays else None
        keeps_endings = self.autoreset_mode is AutoresetMode.SAME_STEP
        return Buffers(
            self.observations, num_rows, memory, actions, self.reward_shape, keeps_endings
        )


@dataclass
class Memo:
    """What the user has told an env. If that env is rebuilt, the new one is told the same."""

    seed: Any = None
    options: Any = None
    """The seed and the options are those of its last reset."""
    next_autoreset: Keywords = dataclasses.field(default_factory=dict)
    """For its next autoreset alone."""
    autoreset_options: Any = None
    """The options of all its autoresets."""
    settings: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """By name for `set_attr`; by the wrapper's depth and the name for what a `call` assigned."""
    rebuilds: int = 0
    statistics: Any = None
    """Those of its normalisers, from a recent step."""


def lasting_options(options: Any, earlier: Any) -> Any:
    """What a memo keeps of a reset's options. A bare `reset_mask` leaves the `earlier` ones."""
    if not isinstance(options, dict):
        return options
    return {key: value for key, value in options.items() if key != "reset_mask"} or earlier


# Requests


@dataclass
class Request:
    """What a shard is asked to do, and what the pool must know in order to repeat it."""

    members: list[int] | None = None
    name: ClassVar[str] = "call"
    """For error messages."""
    writes_rows: ClassVar[bool] = False
    is_one_step: ClassVar[bool] = False
    """Whether the rows of the envs that did not fail are final, even if others are rebuilt."""
    is_remembered: ClassVar[bool] = False
    """Whether it changes what a rebuilt env must be told."""
    moves_envs: ClassVar[bool] = False
    """Whether it may leave an episode elsewhere than it was, though it writes no row."""

    def seconds_allowed(self, step_timeout: float) -> float:
        return step_timeout if self.writes_rows else math.inf

    def again(self, members: list[int], worker_was_lost: bool) -> Request:
        """What is left of this request, now that these of its members have been rebuilt."""
        return self

    def rest(self, reply: Reply) -> Request | None:
        """For a request that is repeated in parts: the part that follows this reply."""
        return None


class Greeting(Request):
    """Never sent. It stands for a worker's start, which the worker answers when it is up."""

    name = "start"


class Build(Request):
    """Call the factories, and describe the envs."""

    name = "start"


class Ping(Request):
    """Goes before a call that may take any time, to find out whether the worker can begin it."""

    def seconds_allowed(self, step_timeout: float) -> float:
        return step_timeout


class Close(Request):
    """Close the envs. The worker then exits."""


@dataclass(kw_only=True)
class Open(Request):
    """Take up the buffers, now that the front has planned them."""

    plan: Plan
    name = "start"


@dataclass(kw_only=True)
class Rebuild(Request):
    """Replace these members with new ones, which take over their memos."""

    memos: list[Memo]
    seeds: list[int]
    observations: list[Array] | None
    """The last observations that the old envs finished writing, by leaf."""
    env_fns: list[EnvFn] | None
    """The factories as they first were, for a thread: the caller may have changed its own."""
    is_planned: bool = False
    """Whether the old env lost no episode. The new one is then not reset until its next step."""
    name = "restart"


@dataclass(kw_only=True)
class Reset(Request):
    """Reset each of these members with its own keywords."""

    keywords: Mapping[int, Keywords]
    is_partial: bool
    """Whether it stands in for an autoreset, so that a failure deserves a restart."""
    runs_tasks: bool = False
    """As for `Step`."""
    reports_losses: bool = False
    """Whether an env that is lost in it reports that, as in a step, and is not reset again."""
    name, writes_rows, is_one_step, is_remembered = "reset", True, True, True

    def again(self, members: list[int], worker_was_lost: bool) -> Request:
        if self.reports_losses:
            return Step(members, [], holds=tuple(members))
        return dataclasses.replace(self, members=members)


@dataclass
class Step(Request):
    """Give each of these members its action, or the autoreset that is due."""

    columns: list[Array] | None = None
    """The actions. None if they are in the buffers; empty if the members only report a loss."""
    dtypes: tuple[str, ...] = ()
    """Those of the actions in the buffers, by leaf, unless they are all their spaces'."""
    given_as: tuple[str, ...] = ()
    """By leaf, what the envs must get, unless that is always NumPy's values."""
    holds: tuple[int, ...] = ()
    """Members whose same-step autoreset is left to their next step, which may never come."""
    runs_tasks: bool = False
    """For `episode_seeds`: normalisers learn nothing, and a seed fixes the global generators."""
    reports_losses: bool = False
    """For `retries`, which then limit the restarts in place of `max_restarts`."""
    name, writes_rows, is_one_step = "step", True, True

    def again(self, members: list[int], worker_was_lost: bool) -> Request:
        return Step(members, [], holds=self.holds, runs_tasks=self.runs_tasks)


PLAIN_STEP = Step()


class FeatureRequest(Request):
    """A request of a feature outside the engine, which brings its own code."""

    attachment: bytes | None = None
    """What is large, and the same for every worker. Ray stores it once for all of them."""

    def run(self, shard: Any, unfinished: Any) -> Reply:
        """`unfinished` is what the last request left in the shard's attribute of that name."""
        raise NotImplementedError

    def parts(self, reply: Reply) -> Iterator[tuple[str, Any]]:
        """What this reply holds, by name, to say which part of it cannot be pickled."""
        return iter(())


@dataclass(kw_only=True)
class SetAutoreset(Request):
    """The user's seeds and options for these members' autoresets."""

    next_autoreset: list[Keywords]
    autoreset_options: list[Any]
    """None leaves a member's as they are."""
    is_remembered = True


@dataclass(kw_only=True)
class SetNextReset(Request):
    """`collect`'s arguments for one autoreset of each of these members."""

    keywords: list[Keywords]
    """For each member's next autoreset, unless another reset comes first."""


# Replies


class Reply(NamedTuple):
    """A shard's answer to one request: all that is not in the buffers."""

    infos: Any = None
    results: list[Any] | None = None
    rows: list[Any] | None = None
    """What the shard wrote to buffers that the caller cannot see."""
    failures: Mapping[int | None, BaseException] = {}
    restarted: Sequence[int] = ()
    """Rows whose truncation only reports that their env was lost."""
    halted: Sequence[int] = ()
    """Those of the request's rows that wait for a reset, because autoreset is disabled."""
    reseeded: Sequence[int] = ()
    """Members that have used up the keywords for their next autoreset."""
    assigned: Mapping[int, dict[Any, Any]] = {}
    """By member, for `Memo.settings`."""
    statistics: Mapping[int, Any] = {}


QUIET = Reply()
"""The usual reply to a step: the buffers hold the whole result."""


def merge_replies(replies: Sequence[Reply], plan: Plan) -> Reply:
    """One reply for an order that took several, whose rows and infos have been absorbed."""
    halted: set[int] = set()
    for reply in replies:
        # The envs that failed were asked again, so a later reply has the last word on them.
        halted |= {*reply.halted} - {*plan.row_list([m for m in reply.failures if m is not None])}
    results = [result for reply in replies for result in reply.results or ()]
    return Reply(results=results, failures=replies[-1].failures, halted=list(halted))
