"""Running a policy on a shard's own rows for many steps, with no word to the caller between them.

    Begin -> Proceed -> Proceed -> ...

`Begin` only gets the policy ready, so that a refusal comes before any env steps. Each `Proceed`
replies with the steps that it took. One is usually enough. There are more if the caller must see
signs of life, if an env has to be rebuilt, or after a worker was lost.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import pickle
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from vecenv import _generators as generators
from vecenv._data.infos import Group, Info, Infos, join_rows
from vecenv._data.values import Array, snapshot
from vecenv._engine.hooks import OTHER
from vecenv._engine.host import CANCELLED
from vecenv._engine.messages import QUIET, FeatureRequest, Reply, Request
from vecenv._engine.pool.draw_watch import DrawWatch
from vecenv._engine.shard.episodes import Episodes
from vecenv._engine.streams import POLICY, SEEDED_POLICY, derived_origin
from vecenv._policy.frames import Frames
from vecenv._policy.parcel import SentPolicy
from vecenv._policy.signature import (
    Extras,
    Signature,
    action_columns,
    as_numbers,
    join_extras,
    memory_rows,
)
from vecenv._policy.trial import require_constant

_SECONDS_TO_IMPORT = 60.0
_STEPS_BETWEEN_LOOKS = 16
"""In one step of so many, the envs get the process's streams back, to see if they now draw."""
_Failures = Mapping[int | None, BaseException]


class RolloutPart(NamedTuple):
    """Some steps of some rows, time first. Observations and actions are by leaf."""

    observations: list[Any]
    """With one step more than the actions. None for a leaf that is in the result already."""
    starts: Array
    """With one step more too."""
    actions: list[Array]
    rewards: Array
    reward_vectors: Array
    terminated: Array
    truncated: Array
    extras: Extras
    infos: list[tuple[Group, ...]]
    """For each step. Their places are rows of the whole pool."""
    memory: Any
    """The policy's, after the last step."""


@dataclasses.dataclass(kw_only=True)
class Begin(FeatureRequest):
    """For a worker process, the policy is the attachment, and the memory is pickled."""

    signature: Signature
    num_steps: int
    seed: int | None
    policy: Callable[..., Any] | None = None
    memory: Any = None
    """For this shard's rows."""
    attachment: bytes | None = None
    hidden_keys: tuple[str, ...] = ()
    """Info keys that the policy does not get."""
    own_frames: list[Array | None] | None = None
    """In the caller's process: the result's arrays of observations, by leaf."""
    shared_frames: str | None = None
    """Or the name of the memory that holds those. With neither, they go in the replies."""
    draw_watch: DrawWatch | None = None
    tries_policy: bool = False
    may_resume: bool = False
    """Whether an env that fails may be rebuilt, so that the shard should keep its steps."""
    seconds_per_reply: float = math.inf
    done: int | None = None
    """For a worker that replaces a lost one: how many steps the caller has already."""
    name = "rollout"

    def seconds_allowed(self, step_timeout: float) -> float:
        return step_timeout + _SECONDS_TO_IMPORT

    def run(self, shard: Any, unfinished: Any) -> Reply:
        shard.unfinished = ShardRollout(shard.episodes, self)
        is_first = self.done is None
        return Reply(results=shard.episodes.output.starts.tolist()) if is_first else QUIET

    def rest(self, reply: Reply) -> Request | None:
        return None if self.done is None else Proceed(begin=self, done=self.done)


@dataclasses.dataclass(kw_only=True)
class Proceed(FeatureRequest):
    """Take the next steps."""

    begin: Begin
    """It stays with the caller, in case the worker is lost."""
    done: int = 0
    rebuilt: list[int] | None = None
    """The members that failed in the step at which the shard has stopped."""
    name, writes_rows = "rollout", True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "begin": None}

    def seconds_allowed(self, step_timeout: float) -> float:
        return self.begin.seconds_per_reply + step_timeout

    def run(self, shard: Any, unfinished: Any) -> Reply:
        run: ShardRollout = unfinished
        reply = run.proceed(self.rebuilt or [])
        shard.unfinished = run if run.is_unfinished else None
        return reply

    def again(self, members: list[int], worker_was_lost: bool) -> Request:
        if not worker_was_lost:
            return dataclasses.replace(self, rebuilt=members)
        # Steps now come one to a reply, so that no crash undoes them again.
        return dataclasses.replace(
            self.begin, done=self.done, seconds_per_reply=0.0, tries_policy=False
        )

    def rest(self, reply: Reply) -> Request | None:
        if not reply.results:
            return None
        part, memory = reply.results[0], reply.results[0].memory
        if (done := self.done + len(part.rewards)) == self.begin.num_steps:
            return None
        if self.begin.attachment:
            memory = pickle.dumps(memory)
        return Proceed(begin=dataclasses.replace(self.begin, memory=memory), done=done)

    def parts(self, reply: Reply) -> Iterator[tuple[str, Any]]:
        for part in reply.results or ():
            yield from ((f"The policy's extra {key!r}", rows) for key, rows in part.extras.items())
            yield from (("The policy's memory", part.memory), ("An action", part.actions))
            for groups in filter(None, part.infos):
                count = 1 + max(group.places[-1] for group in groups)
                yield from Infos([*groups], count).named_values()


class _StepLog:
    """The steps that one reply is to hold, `num_steps` at most.

    `frames` are the shard's rows of the result's own arrays, from this log's first step on.
    """

    def __init__(self, episodes: Episodes, num_steps: int, frames: list[Array | None]) -> None:
        self.num_steps, self.step, self._frames = num_steps, 0, frames
        buffers, starts = episodes.output.buffers, np.asarray(episodes.output.starts)
        outcomes = [buffers.rewards, buffers.terminated, buffers.truncated]
        outcomes += [buffers.reward_vectors] * bool(episodes.plan.reward_shape)
        self._outcomes = [_room(num_steps, source) for source in outcomes]
        self.observations = [
            _room(num_steps + 1, column) if given is None else given
            for given, column in zip(frames, buffers.observations, strict=True)
        ]
        self._starts = _room(num_steps + 1, starts)
        self._copies = list(zip(self._outcomes, outcomes, strict=True))
        sources = [*buffers.observations, starts]
        for kept, source in zip([*self.observations, self._starts], sources, strict=True):
            kept[0] = source
            self._copies.append((kept[1:], source))
        self.actions: list[list[Array]] = []
        self.extras: list[Extras] = []
        self._infos: list[tuple[Group, ...]] = [()] * num_steps
        self._records, self._first_row = episodes.output.records, episodes.output.first_row
        self.replies: list[Reply] = []
        """Those since the shard's last, if they say anything."""

    def note(self, reply: Reply) -> None:
        """A step in which an env has failed is not complete until that env has been rebuilt."""
        step = self.step
        if reply is not QUIET:
            self.replies.append(reply._replace(failures={}))
        if not reply.failures:
            if self._records.latest:
                self._infos[step] = self._records.groups(self._first_row)
            for kept, source in self._copies:
                kept[step] = source
            self.step = step + 1

    def part(self, memory: Any) -> RolloutPart:
        count = self.step
        rewards, terminated, truncated, *vectors = (each[:count] for each in self._outcomes)
        own = zip(self.observations, self._frames, strict=True)
        steps = [{key: rows[None] for key, rows in extras.items()} for extras in self.extras]
        return RolloutPart(
            [kept[: count + 1] if given is None else None for kept, given in own],
            self._starts[: count + 1],
            [np.array(leaf) for leaf in zip(*self.actions, strict=True)],
            rewards,
            vectors[0] if vectors else rewards[..., None][..., :0],
            terminated,
            truncated,
            join_extras(steps or [{}], axis=0),
            self._infos[:count],
            memory,
        )


def _room(length: int, like: Array) -> Array:
    return np.empty((length, *like.shape), like.dtype)


class ShardRollout:
    """One rollout in one shard, with its copy of the policy."""

    def __init__(self, episodes: Episodes, request: Begin) -> None:
        self._episodes, self._request, self._host = episodes, request, episodes.envs.host
        self._done, self.is_unfinished = request.done or 0, True
        output = episodes.output
        self._rows = range(output.first_row, output.first_row + output.num_rows)
        self._frames = self._own_frames()  # First, as an offer of memory must always be taken.
        self._streams = episodes.envs.streams
        # Threads share the policy and the global generators, so each has them only for its turn.
        self._takes_turns = not self._host.isolated and not self._host.is_callers_thread
        key = episodes.envs.first, self._done
        self._policy: Any = request.policy
        if request.attachment:
            self._memory = pickle.loads(request.memory)
            if request.tries_policy:
                spare = SentPolicy(request.attachment, key, 0)
                for starts in (True, False) if "starts" in request.signature.inputs else (None,):
                    self._require_constant(spare, starts)
            self._policy = SentPolicy(request.attachment, key, request.seed)
        else:  # A copy, as a tensor made under the caller's `inference_mode` is read-only here.
            self._memory = memory_rows(request.memory, slice(None))
        self._seeded: Any = lambda work: work()
        if request.seed is not None:
            unowned = [*(() if self._streams else generators.loaded()), *generators.of_gpus()]
            self._seeded = generators.Replacement(unowned, request.seed, key).run
        if self._streams and request.seed is not None:
            self._streams.start(SEEDED_POLICY, derived_origin(request.seed, key))
        self._owner = POLICY if request.seed is None else SEEDED_POLICY

    def _own_frames(self) -> list[Array | None]:
        request, plan = self._request, self._episodes.plan
        frames = request.own_frames or [None] * len(plan.observations.leaves)
        if name := request.shared_frames:
            num_rows = plan.row_starts[-1]
            layout = Frames(plan.observations, request.num_steps, num_rows)
            share = [layout.size * row // num_rows for row in (self._rows.start, self._rows.stop)]
            frames = layout.in_memory(self._host.map_shared(name, layout.size, *share))
        span = slice(self._rows.start, self._rows.stop)
        return [None if each is None else each[:, span] for each in frames]

    def _require_constant(self, spare: SentPolicy, starts: bool | None) -> None:
        given = {} if starts is None else {"starts": np.full(len(self._rows), starts)}
        buffers = self._episodes.output.buffers

        def ask(policy: Callable[..., Any]) -> Any:
            return self._ask(policy, memory_rows(self._memory, slice(None)), **given)

        require_constant(spare, ask, buffers.layout, buffers.observations)

    def proceed(self, rebuilt: list[int]) -> Reply:
        episodes, request = self._episodes, self._request
        self.is_unfinished = False
        if not rebuilt:
            if (held := episodes.finish_held()).failures:
                return Reply(failures={None: next(iter(held.failures.values()))})
            frames = [None if each is None else each[self._done :] for each in self._frames]
            length = request.num_steps - self._done if request.seconds_per_reply else 1
            self._log = _StepLog(episodes, length, frames)
        log, first_step = self._log, self._log.step

        def run() -> _Failures:
            return self._report_losses(rebuilt) or self._step_on()

        failures = run() if self._takes_turns else self._seeded(run)
        replies, log.replies = log.replies, []
        news = Reply(
            failures=failures,
            restarted=[row for each in replies for row in each.restarted if log.step > first_step],
            reseeded=[member for reply in replies for member in reply.reseeded],
            statistics={m.number: m.statistics for m in episodes.members if m.statistics},
        )
        if failures or self._host.board[CANCELLED]:
            self.is_unfinished = bool(failures) and request.may_resume and None not in failures
            return news
        self._done += log.step
        self.is_unfinished = self._done < request.num_steps
        return news._replace(results=[log.part(self._memory)], rows=episodes.output.export(None))

    def _report_losses(self, members: list[int]) -> _Failures:
        """Complete the step in which these members failed, now that they have been rebuilt."""
        if not members:
            return {}
        episodes, log, indices = self._episodes, self._log, self._episodes.envs.indices(members)
        for member in (episodes.members[index] for index in indices):
            member.stand_in([kept[log.step, member.rows] for kept in log.observations])
        log.note(reply := episodes.step(indices, [None] * len(indices), exports=False))
        return reply.failures

    def _step_on(self) -> _Failures:
        episodes, log, board = self._episodes, self._log, self._host.board
        layout, deadline = episodes.plan.actions, perf_counter() + self._request.seconds_per_reply
        while log.step < log.num_steps and not board[CANCELLED]:
            try:
                columns = self._act_in_turn() if self._takes_turns else self._act()
                recorded = as_numbers(layout, columns)
            except Exception as error:
                episodes.runner.raise_if_callers(error)
                return {None: error}
            log.actions.append([*map(snapshot, recorded)])  # An env may edit its own.
            actions = episodes.split_actions(episodes.all, columns)
            reply = self._step(actions)
            log.note(reply)
            if reply.failures or perf_counter() > deadline:
                return reply.failures
        return {}

    def _step(self, actions: Any) -> Reply:
        episodes, watch = self._episodes, self._request.draw_watch
        if watch:
            watch.before_call(steps_envs=True)
        reply = episodes.step(episodes.all, actions, exports=False)
        if watch:
            watch.after_call(None)
        return reply

    def _act_in_turn(self) -> list[Array]:
        with self._host.process.policy_lock:
            return self._seeded(self._act)  # type: ignore[no-any-return]

    def _act(self) -> list[Array]:
        self._episodes.hooks.before_other_code(OTHER)
        if not self._streams:
            return self._act_now()
        try:
            self._streams.turn_to(self._owner)
            return self._act_now()
        finally:
            self._streams.turn_to_envs()

    def _act_now(self) -> list[Array]:
        columns, self._memory, extras = self._ask(self._policy, self._memory)
        if self._request.signature.has_extras:
            self._log.extras.append(extras)
        return columns

    def _ask(self, policy: Any, memory: Any, **given: Any) -> tuple[list[Array], Any, Extras]:
        """All that it returns is copied, as the policy may reuse its arrays."""
        signature, count = self._request.signature, len(self._rows)
        inputs = {name: self._input(name) for name in signature.inputs} | given
        if signature.has_memory:
            inputs["memory"] = memory
        result = policy(self._episodes.output.buffers.batch(), **inputs)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError("`rollout` cannot await its policy. Use `collect`, which can.")
        actions, memory, extras = signature.split(result, count, memory)
        return action_columns(self._episodes.plan.actions, actions, count), memory, extras

    def _input(self, name: str) -> Any:
        if name == "infos":
            return self._infos()
        return np.array(self._episodes.output.starts if name == "starts" else self._rows)

    def _infos(self) -> Info:
        episodes, hidden = self._episodes, self._request.hidden_keys
        latest = episodes.output.records.latest_infos()
        # A lost env has no info. If all of ours are lost, the policy must still find its keys.
        if spare := next((m.spare_info for m in episodes.members if m.spare_info), None):
            infos = _without_last_row(join_rows([*latest.own(), spare]))
        else:
            infos = latest.joined(only_own=True)
        for key in filter(infos.__contains__, hidden):
            del infos[key], infos["_" + key]
        return infos


def _without_last_row(infos: Info) -> Info:
    return {k: _without_last_row(v) if type(v) is dict else v[:-1] for k, v in infos.items()}
