"""The worker that is no worker: its shard runs in the caller's process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv._engine.buffers import PrivateMemory
from vecenv._engine.protocol import QUIET, Reply, Request
from vecenv._engine.shard import Shard
from vecenv._engine.workers.base import Backend, Worker


class LocalWorker(Worker):
    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._reply: Reply | None = QUIET

    @property
    def busy(self) -> bool:
        return self._reply is not None

    def send(self, message: Request) -> None:
        self._shard.follow_replaced_envs()
        self._reply = self._shard.handle(message)

    def receive(self, timeout: float) -> Reply | None:
        reply, self._reply = self._reply, None
        return reply


class LocalBackend(Backend):
    isolates = False

    def __init__(self) -> None:
        self.memory = PrivateMemory()
        self.workers: dict[int, LocalWorker] = {}
        self.envs: list[Any] = []

    def prepare(self, num_members: int, num_workers: int | None) -> int:
        return 1

    def start(self, index: int, shard: Shard) -> Worker:
        shard.shared_memory, shard.in_callers_process = self.memory, True
        self.envs = shard.envs
        self.workers = {index: LocalWorker(shard)}
        return self.workers[index]

    def encode(self, request: Request) -> Request:
        return request

    def wait(self, workers: Sequence[Worker], timeout: float) -> Sequence[Worker]:
        return workers

    def stop(self, patience: float) -> None:
        pass
