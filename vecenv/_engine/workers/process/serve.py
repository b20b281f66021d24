"""What runs inside a worker process."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from vecenv._engine import wire
from vecenv._engine.host import BOARD_BYTES, Board, Host
from vecenv._engine.shard.shard import Shard
from vecenv._engine.streams import Origin
from vecenv._engine.workers import resources
from vecenv._engine.workers.platform import system
from vecenv._engine.workers.process import environ


class Shared(NamedTuple):
    """What all the workers of a backend start with."""

    caller: int
    num_workers: int
    boards: system.Segment
    batch: system.Segment | None
    spare: system.Segment | None
    threads: resources.ThreadCap
    origin: Origin

    def map_boards(self, indices: Iterable[int]) -> list[Board]:
        memory = memoryview(self.boards.map(self.num_workers * BOARD_BYTES))
        return [memory[at * BOARD_BYTES :][:BOARD_BYTES].cast("q") for at in indices]


class Setup(NamedTuple):
    """What one worker process starts with."""

    index: int  # type: ignore[assignment]
    serial: int
    """How many workers the backend has started, so that a successor gets new random streams."""
    channel: Any
    lifeline: Connection
    notes: Connection
    all_variables: environ.Variables | None
    """The whole environment that it must have, unless it starts with that."""
    own_variables: environ.Variables
    """Those from `worker_environ`."""


class ShardToFollow(NamedTuple):
    """Stands for the shard of a worker that is not forked. The first message has the real one."""

    num_descriptors: int
    """How many come with it over `notes`."""


def serve(shared: Shared, setup: Setup, given: Shard | ShardToFollow) -> None:
    """Answer requests until the shard closes."""
    gc.freeze()  # A collection would write to, and so copy, every page that came with a fork.
    (board,) = shared.map_boards([setup.index])
    terminal = system.bind_to_caller(
        shared.caller, setup.lifeline, setup.notes, board, shared.boards
    )
    if setup.all_variables is not None:
        environ.replace_all(setup.all_variables, is_fork_of_caller=isinstance(given, Shard))
    if setup.own_variables:
        os.environ.update(setup.own_variables)  # The top of the main script may have set some too.
    shared.threads.apply_in_worker(setup.own_variables)
    setup.channel.open()
    receive, send, answer = setup.channel.receive, setup.channel.send, wire.answer
    with contextlib.suppress(ConnectionError):  # The caller has gone.
        shard = _greet(setup, given)
        if not shard:
            return
        batch = shared.batch.map if shared.batch else None
        spare = shared.spare.map if shared.spare else None
        map_shared = functools.partial(system.map_offered, setup.notes)
        key = setup.index, setup.serial
        shard.settle_in(
            Host(board, batch, spare, origin=shared.origin, worker_key=key, map_shared=map_shared)
        )
        while not shard.envs.closed:
            reply = answer(shard, receive())
            if terminal and terminal.is_held:
                terminal.release()
            if shard.envs.closed:
                shard.envs.drop_envs()
            send(reply)
            del reply  # It may be large, and the next request may be long in coming.


def _greet(setup: Setup, given: Shard | ShardToFollow) -> Shard | None:
    """Answer the first message. The pickled shard in it, which may be large, is freed on return."""
    channel = setup.channel
    pickled = channel.receive()
    if not isinstance(given, ShardToFollow):
        channel.send(b"")
        return given
    if given.num_descriptors:
        from vecenv._engine.workers.process import descriptors

        descriptors.receive(given.num_descriptors, setup.notes)
    shard, greeting = wire.unpickle_shard(pickled)
    channel.send(greeting)
    if not shard:  # Answer the next request with the same error: an exit would hide it.
        channel.receive()
        channel.send(greeting)
    return shard
