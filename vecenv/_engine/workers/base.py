"""What the pool needs of a worker, and of the backend that starts workers."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from vecenv._engine.buffers import Memory
from vecenv._engine.protocol import Reply, Request
from vecenv._engine.shard import Shard


class Worker(ABC):
    """Runs one shard, one request at a time. It is born busy, and replies once it is up.

    An interrupt may land anywhere in any method: `busy` must stay true to what the other side was
    sent, and `receive` must still work afterwards.
    """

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


class Backend(ABC):
    """Starts workers of one type, and ends them."""

    workers: dict[int, Any]
    """The current worker of each index."""
    memory: Memory | None = None
    """The memory that shards share with the caller, if there is any."""
    isolates = True
    """Whether envs run outside the caller's process."""

    @abstractmethod
    def prepare(self, num_members: int, num_workers: int | None) -> int:
        """Get ready for this many workers, or for the backend's default. Returns the number."""

    def starting(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds calls to `start`, for what is cheaper to arrange once for all of them."""
        return contextlib.nullcontext()

    @abstractmethod
    def start(self, index: int, shard: Shard) -> Worker:
        """Start worker `index`, ending the one that had that place before."""

    @abstractmethod
    def encode(self, request: Request) -> Any:
        """The message for a request. Raises WorkerError if it cannot travel."""

    @abstractmethod
    def wait(self, workers: Sequence[Worker], timeout: float) -> Sequence[Worker]:
        """Those of these busy workers that may have replied, as soon as there is one."""

    @abstractmethod
    def stop(self, patience: float) -> None:
        """End every worker and release everything. Those that have closed get time to exit."""

    def disown(self) -> None:  # noqa: B027
        """In a forked child of the caller: let go of the workers without disturbing them."""
