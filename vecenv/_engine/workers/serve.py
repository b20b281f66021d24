"""What runs inside a worker process."""

from __future__ import annotations

import contextlib
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from vecenv._engine import wire
from vecenv._engine.shard import Shard
from vecenv._engine.workers import lifetime, resources


class Setup(NamedTuple):
    channel: Any
    lifeline: Connection
    segment: Any
    """The shared batch buffers, or None."""
    threads: resources.ThreadCap
    entropy: int
    random_stream: tuple[int, ...]


def serve(setup: Setup, shard: Shard | None) -> None:
    """Answer requests until the shard closes. Unless forked, the first message is the shard."""
    lifetime.bind_to_caller(setup.lifeline)
    setup.threads.apply_in_worker()
    resources.seed_global_random(setup.entropy, setup.random_stream)
    channel = setup.channel
    channel.open()
    receive, send, answer = channel.receive, channel.send, wire.answer
    with contextlib.suppress(ConnectionError):  # The caller has gone.
        pickled = receive()
        shard, greeting = (shard, b"") if shard else wire.unpickle_shard(pickled)
        send(greeting)
        if not shard:
            return
        shard.shared_memory = setup.segment.map if setup.segment else None
        while not shard.closed:
            send(answer(shard, receive()))
