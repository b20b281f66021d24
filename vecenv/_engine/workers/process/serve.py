"""What runs inside a worker process."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from vecenv._engine import wire
from vecenv._engine.host import BOARD_BYTES, Board, Host
from vecenv._engine.shard.shard import Shard
from vecenv._engine.streams import Origin
from vecenv._engine.workers import resources
from vecenv._engine.workers.platform import system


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


def serve(shared: Shared, setup: Setup, shard: Shard | None) -> None:
    """Answer requests until the shard closes. Unless forked, the first message is the shard."""
    gc.freeze()  # A collection would write to, and so copy, every page that came with a fork.
    (board,) = shared.map_boards([setup.index])
    terminal = system.bind_to_caller(
        shared.caller, setup.lifeline, setup.notes, board, shared.boards
    )
    shared.threads.apply_in_worker()
    channel = setup.channel
    channel.open()
    receive, send, answer = channel.receive, channel.send, wire.answer
    with contextlib.suppress(ConnectionError):  # The caller has gone.
        pickled = receive()
        shard, greeting = (shard, b"") if shard else wire.unpickle_shard(pickled)
        send(greeting)
        if not shard:  # Answer the next request with the same error: an exit would hide it.
            receive()
            return send(greeting)  # type: ignore[no-any-return]
        batch, spare = (each.map if each else None for each in (shared.batch, shared.spare))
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
