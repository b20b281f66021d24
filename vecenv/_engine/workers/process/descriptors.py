"""Passing the descriptors in a worker's factories, of which a fork server passes only 252.

Each shared tensor has one, so one network can be too many. They go over the worker's own socket.
"""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator, Sequence
from multiprocessing import context
from multiprocessing.connection import Connection
from typing import Any

from vecenv._engine.workers.platform import posix

_MOST_PER_MESSAGE = 250
"""Linux allows 253."""

_received: list[int] = []


class _Passed:
    """Stands for a descriptor in a pickle. The worker has received it before it unpickles that."""

    def __init__(self, place: int) -> None:
        self._place = place

    def detach(self) -> int:
        return _received[self._place]


class _Collector:
    """Has the two names that `multiprocessing` asks a start method for when it pickles a file."""

    DupFd = _Passed

    def __init__(self, descriptors: list[int]) -> None:
        self._descriptors = descriptors

    def duplicate_for_child(self, descriptor: int) -> int:
        self._descriptors.append(descriptor)
        return len(self._descriptors) - 1


@contextlib.contextmanager
def collected_in(descriptors: list[int]) -> Iterator[None]:
    """Take over the descriptors of whatever this thread pickles meanwhile."""
    collector: Any = _Collector(descriptors)
    usual = context.get_spawning_popen()
    context.set_spawning_popen(collector)
    try:
        yield
    finally:
        context.set_spawning_popen(usual)


def send(descriptors: Sequence[int], notes: Connection, num_workers: int) -> None:
    # Linux counts those that no worker has received yet against the sender's limit.
    posix.reserve_descriptors(len(descriptors) * num_workers, may_fall_short=True)
    # If the worker has died already, its exit status will say why.
    with contextlib.suppress(ConnectionError), posix.as_socket(notes) as channel:
        for start in range(0, len(descriptors), _MOST_PER_MESSAGE):
            socket.send_fds(channel, [b"."], descriptors[start : start + _MOST_PER_MESSAGE])


def receive(count: int, notes: Connection) -> None:
    # The worker has the fork server's limit, which may be lower than the caller's is by now.
    posix.reserve_descriptors(2 * count, may_fall_short=True)
    with posix.as_socket(notes) as channel:
        for _ in range(0, count, _MOST_PER_MESSAGE):
            _received.extend(socket.recv_fds(channel, 1, _MOST_PER_MESSAGE)[1])
