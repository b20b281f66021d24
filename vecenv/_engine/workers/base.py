"""What the pool needs of a worker, and of the backend that starts workers."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._data.buffers import Memory
from vecenv._engine.clock import Clock
from vecenv._engine.host import Board
from vecenv._engine.messages import QUIET, Reply, Request
from vecenv._engine.shard.shard import Shard
from vecenv._engine.workers.platform import system

DEFAULT_STARTUP_TIMEOUT = 60.0
"""Seconds for Ray to start an actor."""


class Worker(ABC):
    """Runs one shard, one request at a time. A new one is busy until it has started.

    An interrupt may land anywhere in any method: `busy` must stay true to what the other side was
    sent, and `receive` must still work afterwards.
    """

    board: Board
    """The same board as the shard's, if the backend `shares_boards`."""
    members: range = range(0)
    """Those of its shard. The scheduler sets this."""

    @property
    @abstractmethod
    def busy(self) -> bool:
        """Whether a reply is still to be received."""

    @abstractmethod
    def send(self, message: Any) -> None:
        """Start a request that the backend has encoded. Never waits for it, nor fails."""

    @abstractmethod
    def receive(self, timeout: float) -> Reply | None:
        """The reply, or None if it has not come in about `timeout` seconds."""

    def failure(self, env_ids: Sequence[int]) -> BaseException | None:
        """Why no reply will ever come, if that is so."""
        return None

    def stack(self) -> str:
        """Where it is now, as a Python stack, if that can be had."""
        return ""


class _LazySegment:
    """Shared memory that is made on first use, so that small batches cost no descriptor."""

    _segment: system.Segment | None = None

    def map(self, size: int, offset: int, private: bool) -> Any:
        self._segment = self._segment or system.Segment()
        return self._segment.map(size, offset, private)

    def close(self) -> None:
        if self._segment:
            self._segment.close()


class Backend(ABC):
    """Starts workers of one type, and ends them."""

    workers: dict[int, Any]
    """The current worker of each index."""
    memory: Memory | None = None
    """The memory that shards share with the caller, if there is any."""
    isolates = True
    """Whether envs run outside the caller's process."""
    has_workers = True
    """Whether envs run outside the caller's thread, so that they can be left behind and rebuilt."""
    forks = False
    """Whether workers start as copies of the caller."""
    shares_boards = True
    first_variables: dict[str, str] | None = None
    """The caller's environment when local processes first started. Their successors get it too."""

    @property
    def can_start(self) -> bool:
        """Whether a worker that is lost can still be replaced."""
        return True

    @property
    def processes(self) -> list[BaseProcess]:
        """The workers' processes, if they are children of the caller."""
        return []

    @functools.cached_property
    def spare(self) -> system.Segment | _LazySegment:
        """Memory for the blocks of observations that are lent to the caller."""
        return _LazySegment()

    @functools.cached_property
    def clock(self) -> Callable[[], float]:
        return Clock()

    @abstractmethod
    def prepare(self, num_members: int, num_workers: int | None) -> int:
        """Get ready for this many workers, or for the backend's default. Returns the number."""

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds calls to `start`, for what is cheaper to arrange once for all of them."""
        return contextlib.nullcontext()

    @abstractmethod
    def start(self, index: int, shard: Shard) -> Worker:
        """Start worker `index`, ending the one that had that place before."""

    def sharing(self, segment: system.Segment) -> contextlib.AbstractContextManager[None]:
        """Offer memory to the processes on this machine. Each must map it, or its pipe fills up."""
        raise NotImplementedError

    def encode(self, request: Request) -> Any:
        """The message for a request. Raises WorkerError if it cannot travel."""
        return request

    def send_all(self, messages: list[Any]) -> None:
        """A message for each worker. They must all be idle."""
        for worker, message in zip(self.workers.values(), messages):  # noqa: B905 - for speed
            worker.send(message)

    def receive_all(self, timeout: float) -> dict[int, Reply | None]:
        """After `send_all`: by worker, the replies that are not QUIET, and None for a late one."""
        others = {}
        for index, worker in self.workers.items():
            if (reply := worker.receive(timeout)) is not QUIET:
                others[index] = reply
                if not reply:
                    timeout = 0  # The time is up for the remaining workers too.
        return others

    def wait(self, workers: Iterable[Any], timeout: float) -> Iterable[Worker]:
        """Those of these busy workers that may have replied, as soon as there is one."""
        return list(workers)

    def stop(self, patience: float) -> None:
        """End every worker and release everything. Those that have closed get time to exit."""
        self.spare.close()

    def disown(self) -> None:  # noqa: B027
        """In a forked child of the caller: let go of the workers without disturbing them."""
