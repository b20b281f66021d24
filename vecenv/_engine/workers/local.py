"""Running a shard in the caller's own thread, behind the same interface as any worker."""

from __future__ import annotations

from vecenv._data.buffers import PrivateMemory
from vecenv._engine.host import Host, new_board
from vecenv._engine.messages import QUIET, Reply, Request
from vecenv._engine.shard.shard import Shard
from vecenv._engine.workers.base import Backend, Worker

_MANY_ENVS = 256


class LocalWorker(Worker):
    """Runs a request at once in `send`, and keeps the reply for `receive`."""

    def __init__(self, shard: Shard) -> None:
        self.shard, self.board = shard, shard.host.board
        self._reply: Reply | None = QUIET

    @property
    def busy(self) -> bool:
        return self._reply is not None

    def send(self, message: Request) -> None:
        envs = self.shard.envs
        # One comparison of the lists is the fastest, unless they are long and few envs are asked.
        if (message.members and len(envs.envs) > _MANY_ENVS) or envs.envs != envs.adopted:
            envs.follow_replaced_envs(envs.indices(message.members))
        self._reply = self.shard.handle(message)

    def receive(self, timeout: float) -> Reply | None:
        reply, self._reply = self._reply, None
        return reply


class LocalBackend(Backend):
    """Always has one worker, with all the envs."""

    isolates = has_workers = False

    def __init__(self) -> None:
        self.memory = PrivateMemory()
        self.workers: dict[int, LocalWorker] = {}

    def prepare(self, num_members: int, num_workers: int | None) -> int:
        return 1

    def start(self, index: int, shard: Shard) -> Worker:
        shard.settle_in(
            Host(new_board(), self.memory, self.spare.map, isolated=False, is_callers_thread=True)
        )
        self.workers = {index: LocalWorker(shard)}
        return self.workers[index]
