"""Running a policy on a shard's own rows for many steps, with no word to the caller."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv._data.values import Array, as_numpy, snapshot
from vecenv._engine.exceptions import transfer_error
from vecenv._engine.host import CANCELLED, Host
from vecenv._engine.messages import QUIET, Recording, Reply, Roll
from vecenv._engine.randomness import Stream, branch
from vecenv._engine.shard.episodes import Episodes

_Decide = Callable[[], list[Array]]
"""Runs the policy once, and gives the columns of its actions."""


class Tape:
    """The steps that a shard has taken so far, of those that one reply is to hold."""

    def __init__(self, shard: Episodes, request: Roll) -> None:
        key = (shard.member_ids.start, request.done or 0)
        self.policy: Any = request.policy
        if isinstance(self.policy, bytes):
            self.policy = _unpickled(self.policy, key, request.seed)
        self.num_steps, self.step = request.num_timeouts, 0
        self.stream = None if request.seed is None else Stream(request.seed, key)
        buffers = shard.output.buffers
        self._sources = [buffers.rewards, buffers.terminated, buffers.truncated]
        if shard.plan.reward_shape:
            self._sources.append(buffers.reward_vectors)
        self._outcomes = [_room(self.num_steps, source) for source in self._sources]
        self.observations = [_room(self.num_steps + 1, column) for column in buffers.observations]
        for kept, column in zip(self.observations, buffers.observations, strict=True):
            kept[0] = column
        following = zip((kept[1:] for kept in self.observations), buffers.observations, strict=True)
        self._copies = [*zip(self._outcomes, self._sources, strict=True), *following]
        self.actions: list[list[Array]] = []
        self.extras: list[dict[Any, Array]] = []
        self.replies: list[tuple[Reply, ...]] = [()] * self.num_steps

    def note(self, reply: Reply) -> bool:
        """Returns whether the step is complete."""
        step = self.step
        if reply is not QUIET:
            self.replies[step] += (reply._replace(failures={}) if reply.failures else reply,)
            if reply.failures:
                return False
        for kept, source in self._copies:
            kept[step] = source
        self.step = step + 1
        return True

    def recording(self) -> Recording:
        rewards, terminated, truncated, *vectors = self._outcomes
        if any(extras.keys() != self.extras[0].keys() for extras in self.extras):
            raise ValueError("The policy's extras must have the same keys in every step.")
        keys = self.extras[0] if self.extras else ()
        return Recording(
            self.observations,
            [np.array(leaf) for leaf in zip(*self.actions, strict=True)],
            rewards,
            vectors[0] if vectors else rewards[..., None][..., :0],
            terminated,
            truncated,
            {key: np.array([extras[key] for extras in self.extras]) for key in keys},
            self.replies,
        )


def _unpickled(pickled: bytes, key: tuple[int, ...], seed: int | None) -> Any:
    try:
        policy, generators, serial = pickle.loads(pickled)
    except Exception as error:
        raise transfer_error("A worker cannot unpickle the policy", error) from error
    # As mere copies, they would draw the same in every worker and every call.
    for generator in generators:
        branch(generator, (*key, -1 - serial if seed is None else seed))
    return policy


def _room(length: int, like: Array) -> Array:
    return np.empty((length, *like.shape), like.dtype)


def roll(shard: Episodes, request: Roll) -> Reply:
    """If an env fails, the tape waits in the shard, and goes on once that env has been rebuilt."""
    tape, shard._rollout = (shard._rollout if request.resumed else Tape(shard, request)), None
    assert tape
    first_step = tape.step
    # Threads share the policy and the generators, so each takes them only for its turn.
    takes_turns = not shard.host.isolated and not shard.host.is_callers_thread
    stream = tape.stream.installed if tape.stream else contextlib.nullcontext
    decide = _decider(shard, tape, request.extras)
    if takes_turns:
        decide = _in_turn(shard.host, stream, decide)
    with contextlib.nullcontext() if takes_turns else stream():
        reply = _resume(shard, tape, request.resumed) if request.resumed else QUIET
        failures = reply.failures or _run(shard, tape, decide)
    replies = [reply for step in tape.replies[first_step:] for reply in step]
    news = Reply(
        failures=failures,
        restarted=[row for reply in replies for row in reply.restarted if tape.step > first_step],
        reseeded=[member for reply in replies for member in reply.reseeded],
    )
    if failures or tape.step < tape.num_steps:
        shard._rollout = tape if None not in failures else None
        return news
    return news._replace(results=[tape.recording()], rows=shard.output.export(None))


def _decider(shard: Episodes, tape: Tape, has_extras: bool) -> _Decide:
    """What the policy returns is copied at once, as it may reuse its arrays."""
    policy, observe = tape.policy, shard.output.buffers.batch
    layout, count = shard.plan.actions, shard.output.num_rows
    is_one_array = layout.is_one_array

    def decide() -> list[Array]:
        actions = policy(observe())
        if has_extras:
            actions, extras = _split_extras(actions, count)
            tape.extras.append(extras)
        elif is_one_array and type(actions) is tuple and isinstance(actions[-1], Mapping):
            raise TypeError("The policy returned actions and a dict, so pass `extras=True`.")
        if is_one_array and type(actions) is np.ndarray and actions.shape[:1] == (count,):
            return [actions.copy()]
        return layout.columns(as_numpy(actions), count, "the policy's actions")

    return decide


def _in_turn(host: Host, context: Callable[[], Any], decide: _Decide) -> _Decide:
    def wrapped() -> list[Array]:
        with host.commons.turn, context():
            return decide()

    return wrapped


def _resume(shard: Episodes, tape: Tape, members: list[int]) -> Reply:
    indices = shard.indices(members)
    for index in indices:
        member = shard.members[index]
        member.stand_in([kept[tape.step, member.rows] for kept in tape.observations])
    reply = shard.step(indices, [None] * len(indices), exports=False)
    tape.note(reply)
    return reply


def _run(shard: Episodes, tape: Tape, decide: _Decide) -> Mapping[int | None, BaseException]:
    board, everyone = shard.host.board, shard.all
    while tape.step < tape.num_steps and not board[CANCELLED]:
        try:
            columns = decide()
        except Exception as error:
            shard.runner.raise_if_callers(error)
            return {None: error}
        # An env may edit its action.
        tape.actions.append([snapshot(column) for column in columns])
        reply = shard.step(everyone, shard.split_actions(everyone, columns), exports=False)
        if not tape.note(reply):
            return reply.failures
    return {}


def _split_extras(result: Any, count: int) -> tuple[Any, dict[Any, Array]]:
    if not (
        isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping)
    ):
        raise TypeError(
            "With `extras=True` the policy must return a pair: the actions, and a dict of arrays."
        )
    extras = {key: np.array(as_numpy(value)) for key, value in result[1].items()}
    for key, value in extras.items():
        if value.shape[:1] != (count,):
            raise ValueError(
                f"The policy's extra {key!r} must have a row for each of the {count} observations "
                f"that it was given, but has shape {value.shape}."
            )
    return result[0], extras
