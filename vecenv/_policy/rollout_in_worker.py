"""Running a policy on a shard's own rows for many steps, with no word to the caller."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.infos import Info, Joiner
from vecenv._data.values import Array, as_numpy, snapshot
from vecenv._engine.host import CANCELLED
from vecenv._engine.messages import QUIET, Errand, Reply, Request
from vecenv._engine.shard.episodes import Episodes
from vecenv._policy.frames import Frames
from vecenv._policy.signature import Extras, Signature, join_extras, memory_rows
from vecenv._surroundings import generators


@dataclass(kw_only=True)
class Roll(Errand):
    """Run a policy on all of a shard's envs for `num_steps`."""

    policy: Callable[..., Any] | bytes
    signature: Signature
    hidden_keys: tuple[str, ...]
    """Info keys that the policy does not get."""
    num_steps: int
    seed: int | None
    memory: Any = None
    """The policy's, for this shard's rows."""
    frames: list[Array | None] | str | None = None
    """The result's own arrays of observations, by leaf; or the name of the shared memory that
    holds them. With None, observations go in the reply."""
    may_resume: bool = False
    """Whether an env that fails may be rebuilt, so that the shard should keep its steps."""
    resumed: list[int] | None = None
    """The members that failed in the step at which the shard has stopped."""
    done: int | None = None
    """After the loss of a worker, steps come one to a reply so that no crash undoes them again.
    Then this counts them."""
    name, writes_rows = "rollout", True

    @property
    def num_timeouts(self) -> int:
        return self.num_steps

    def again(self, members: list[int], worker_was_lost: bool) -> Request:
        if worker_was_lost:
            return dataclasses.replace(self, resumed=None, done=self.done or 0)
        return dataclasses.replace(self, resumed=members)

    def rest(self, reply: Reply) -> Roll | None:
        if self.done is None or self.done + 1 == self.num_steps or not reply.results:
            return None
        memory = reply.results[0].memory  # For the next worker, should this one be lost too.
        return dataclasses.replace(self, resumed=None, done=self.done + 1, memory=memory)

    def run(self, shard: Any, unfinished: Any) -> Reply:
        goes_on = (self.resumed or self.done) and isinstance(unfinished, ShardRollout)
        run = unfinished if goes_on else ShardRollout(shard.episodes, self)
        reply = run.run(self)
        shard.unfinished = run if run.is_unfinished else None
        return reply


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
    replies: list[tuple[Reply, ...]]
    """For each step, those that hold its infos."""
    memory: Any
    """The policy's, after the last step."""


class StepLog:
    """The steps that one reply is to hold: all of a rollout's, or one after a lost worker.

    `frames` are the shard's rows of the result's own arrays, from this log's first step on.
    """

    def __init__(self, shard: Episodes, num_steps: int, frames: list[Array | None]) -> None:
        self.num_steps, self.step, self._frames = num_steps, 0, frames
        buffers, starts = shard.output.buffers, np.asarray(shard.output.starts)
        outcomes = [buffers.rewards, buffers.terminated, buffers.truncated]
        outcomes += [buffers.reward_vectors] * bool(shard.plan.reward_shape)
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
        self.replies: list[tuple[Reply, ...]] = [()] * num_steps

    def note(self, reply: Reply) -> None:
        """A step in which an env has failed is not complete until that env has been rebuilt."""
        step = self.step
        if reply is not QUIET:
            self.replies[step] += (reply._replace(failures={}) if reply.failures else reply,)
        if not reply.failures:
            for kept, source in self._copies:
                kept[step] = source
            self.step = step + 1

    def part(self, memory: Any) -> RolloutPart:
        rewards, terminated, truncated, *vectors = self._outcomes
        own = zip(self.observations, self._frames, strict=True)
        steps = [{key: rows[None] for key, rows in extras.items()} for extras in self.extras]
        return RolloutPart(
            [kept if given is None else None for kept, given in own],
            self._starts,
            [np.array(leaf) for leaf in zip(*self.actions, strict=True)],
            rewards,
            vectors[0] if vectors else rewards[..., None][..., :0],
            terminated,
            truncated,
            join_extras(steps or [{}], axis=0),
            self.replies,
            memory,
        )


def _room(length: int, like: Array) -> Array:
    return np.empty((length, *like.shape), like.dtype)


class ShardRollout:
    """One rollout in one shard, with its copy of the policy. A restart makes it span requests."""

    def __init__(self, shard: Episodes, request: Roll) -> None:
        self._shard, self._request = shard, request
        # A copy, as a tensor made under the caller's `inference_mode` is read-only in a thread.
        self._memory = memory_rows(request.memory, slice(None))
        output, host = shard.output, shard.roster.host
        self._rows = range(output.first_row, output.first_row + output.num_rows)
        self._frames = self._own_frames()
        key = (shard.roster.member_ids.start, request.done or 0)
        self._policy: Any = request.policy
        if isinstance(self._policy, bytes):
            self._policy, held, serial = pickle.loads(self._policy)
            for generator in held:
                generators.branch(
                    generator, key, -1 - serial if request.seed is None else request.seed
                )
        self._stream = (
            contextlib.nullcontext
            if request.seed is None
            else generators.Replacement(generators.loaded(), request.seed, key).installed
        )
        # Threads share the policy and the global generators, so each has them only for its turn.
        self._takes_turns = not host.isolated and not host.is_callers_thread
        self._joiner = Joiner(len(self._rows))
        self.is_unfinished = False
        """Whether another request may come for it."""

    def _own_frames(self) -> list[Array | None]:
        frames, plan = self._request.frames, self._shard.plan
        if isinstance(frames, str):
            num_rows = plan.row_starts[-1]
            layout = Frames(plan.observations, self._request.num_steps, num_rows)
            share = [layout.size * row // num_rows for row in (self._rows.start, self._rows.stop)]
            frames = layout.in_memory(
                self._shard.roster.host.map_shared(frames, layout.size, *share)
            )
        span = slice(self._rows.start, self._rows.stop)
        return [
            None if each is None else each[:, span]
            for each in frames or [None] * len(plan.observations.leaves)
        ]

    def run(self, request: Roll) -> Reply:
        if not request.resumed:
            first, length = request.done or 0, request.num_steps if request.done is None else 1
            frames = [None if f is None else f[first : first + length + 1] for f in self._frames]
            self._log = StepLog(self._shard, length, frames)
        log, first_step = self._log, self._log.step
        with contextlib.nullcontext() if self._takes_turns else self._stream():
            failures = self._report_losses(request.resumed or []) or self._step_on()
        replies = [reply for step in log.replies[first_step:] for reply in step]
        news = Reply(
            failures=failures,
            restarted=[
                row for reply in replies for row in reply.restarted if log.step > first_step
            ],
            reseeded=[member for reply in replies for member in reply.reseeded],
        )
        if failures or log.step < log.num_steps:
            self.is_unfinished = bool(failures) and request.may_resume and None not in failures
            return news
        self.is_unfinished = request.done is not None and request.done + 1 < request.num_steps
        return news._replace(results=[log.part(self._memory)], rows=self._shard.output.export(None))

    def _report_losses(self, members: list[int]) -> Mapping[int | None, BaseException]:
        """Complete the step in which these members failed, now that they have been rebuilt."""
        if not members:
            return {}
        shard, log, indices = self._shard, self._log, self._shard.roster.indices(members)
        for member in (shard.members[index] for index in indices):
            member.stand_in([kept[log.step, member.rows] for kept in log.observations])
        log.note(reply := shard.step(indices, [None] * len(indices), exports=False))
        return reply.failures

    def _step_on(self) -> Mapping[int | None, BaseException]:
        shard, log = self._shard, self._log
        board, everyone = shard.roster.host.board, shard.all
        while log.step < log.num_steps and not board[CANCELLED]:
            try:
                columns = self._act_in_turn() if self._takes_turns else self._act()
            except Exception as error:
                shard.runner.raise_if_callers(error)
                return {None: error}
            log.actions.append([snapshot(column) for column in columns])  # An env may edit its own.
            reply = shard.step(everyone, shard.split_actions(everyone, columns), exports=False)
            log.note(reply)
            if reply.failures:
                return reply.failures
        return {}

    def _act_in_turn(self) -> list[Array]:
        with self._shard.roster.host.commons.turn, self._stream():
            return self._act()

    def _act(self) -> list[Array]:
        """Returns the columns of the actions. All is copied, as the policy may reuse its arrays."""
        signature, count = self._request.signature, len(self._rows)
        inputs = {name: self._input(name) for name in signature.inputs}
        if signature.has_memory:
            inputs["memory"] = self._memory
        actions = self._policy(self._shard.output.buffers.batch(), **inputs)
        layout = self._shard.plan.actions
        if inspect.iscoroutine(actions):
            actions.close()
            raise TypeError("`rollout` cannot await its policy. Use `collect`, which can.")
        if signature.has_memory or signature.has_extras:
            actions, self._memory, extras = signature.split(actions, count, self._memory)
            self._log.extras.append(extras)
        elif layout.is_one_array and type(actions) is tuple and isinstance(actions[-1], Mapping):
            raise TypeError("The policy returned actions and a dict, so pass `extras=True`.")
        if layout.is_one_array and type(actions) is np.ndarray and actions.shape[:1] == (count,):
            return [actions.copy()]
        return layout.columns(as_numpy(actions), count, "the policy's actions")

    def _input(self, name: str) -> Any:
        if name == "infos":
            return self._infos()
        return np.array(self._shard.output.starts if name == "starts" else self._rows)

    def _infos(self) -> Info:
        shard, hidden = self._shard, self._request.hidden_keys
        latest = (shard.output.latest_infos.get(row, {}) for row in range(len(self._rows)))
        rows = [{key: item for key, item in info.items() if key not in hidden} for info in latest]
        # A lost env has no info. If all of ours are lost, the policy must still find its keys.
        spare = next((m.spare_info for m in shard.members if m.spare_info), None)
        if not spare:
            return self._joiner.from_rows(rows)
        return _without_last_row(Joiner(len(rows) + 1).from_rows([*rows, spare]))


def _without_last_row(infos: Info) -> Info:
    return {k: _without_last_row(v) if type(v) is dict else v[:-1] for k, v in infos.items()}
