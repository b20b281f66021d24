"""Workers that are threads of the caller's process."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from typing import Any

from vecenv._data.buffers import PrivateMemory
from vecenv._engine.host import Host, ProcessState, new_board
from vecenv._engine.messages import QUIET, Close, Reply, Request
from vecenv._engine.shard.shard import Shard
from vecenv._engine.workers import resources
from vecenv._engine.workers.base import Backend, Worker
from vecenv._engine.workers.placement import Home, home_core
from vecenv._engine.workers.spin import Spinner


class _Exchange:
    """One request and its reply. The reply stays here, so no interrupt can lose it."""

    def __init__(self, request: Request | None) -> None:
        self.request = request
        self.reply: Reply | None = None

    def answer(self, shard: Shard) -> None:
        try:
            reply = shard.handle(self.request) if self.request else QUIET
        except BaseException as error:
            reply = Reply(failures={None: error})
        self.request = None  # Its arguments may be large, and the call is over with the reply.
        self.reply = reply


def _is_unanswered(exchange: _Exchange) -> bool:
    return exchange.reply is None


class ThreadWorker(Worker):
    """One thread, and the queue of its requests."""

    def __init__(self, name: str, shard: Shard, bell: _Bell, spin: bool, core: int | None) -> None:
        self.shard, self.board = shard, shard.host.board
        self._bell, self._spins, self._spinner = bell, spin, Spinner(spin)
        self._home = None if core is None else Home(core)
        self._requests: queue.SimpleQueue[_Exchange] = queue.SimpleQueue()
        self._exchange: _Exchange | None = _Exchange(None)
        self._exchange.reply = QUIET
        bell.ring(self)
        # A daemon, so that an env that hangs cannot keep the program from exiting.
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        shard, requests, spinner = self.shard, self._requests, Spinner(self._spins)
        while not shard.envs.closed:
            if spinner.spin(queue.SimpleQueue.empty, requests) and self._home:
                self._home.go_back()
            requests.get().answer(shard)
            self._bell.ring(self)

    @property
    def busy(self) -> bool:
        return self._exchange is not None

    def send(self, message: Request) -> None:
        exchange = _Exchange(message)
        # Python runs no signal handler between this assignment and the C call after it.
        self._exchange = exchange
        self._requests.put(exchange)

    def receive(self, timeout: float) -> Reply | None:
        exchange = self._exchange
        assert exchange is not None
        if timeout and not exchange.reply and not self._spinner.spin(_is_unanswered, exchange):
            deadline = time.monotonic() + timeout
            while not exchange.reply and (remaining := deadline - time.monotonic()) > 0:
                self._bell.wait(remaining)
        if reply := exchange.reply:
            self._exchange = None
            self._bell.rung.pop(self, None)
        return reply

    def stack(self) -> str:
        frame = sys._current_frames().get(self.thread.ident or 0)
        return "".join(traceback.format_stack(frame)) if frame else ""

    def retire(self) -> None:
        """A thread cannot be killed. If its env ever returns, it writes nothing, and closes."""
        self.shard.revoke_rows()
        self._requests.put(_Exchange(Close()))


class _Bell:
    """Tells the caller which workers have replied, so that it need not check each in turn."""

    def __init__(self) -> None:
        self.rung: dict[ThreadWorker, None] = {}
        self._sound: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self, worker: ThreadWorker) -> None:
        self.rung[worker] = None
        if self._sound.empty():
            self._sound.put(None)

    def wait(self, timeout: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._sound.get(timeout=timeout)


class ThreadBackend(Backend):
    """Starts threads that share the caller's buffers. Nothing is pickled."""

    isolates = False

    def __init__(self) -> None:
        self.memory = PrivateMemory()
        self.workers: dict[int, ThreadWorker] = {}
        self._bell = _Bell()
        self._process = ProcessState()

    def prepare(self, num_members: int, num_workers: int | None) -> int:
        self._count = count = num_workers or num_members
        # With the GIL, a spinner would only keep it from the threads that it is waiting for.
        self._spins = not resources.has_gil() and resources.may_spin(count)
        return count

    def start(self, index: int, shard: Shard) -> Worker:
        if index in self.workers:
            self.workers[index].retire()
            self._process.policy_lock = threading.Lock()  # It may have hung with the old one.
        shard.settle_in(
            Host(new_board(), self.memory, self.spare.map, isolated=False, process=self._process)
        )
        name = f"vecenv-worker-{index}"
        core = home_core(index, self._count) if self._spins else None
        self.workers[index] = ThreadWorker(name, shard, self._bell, self._spins, core)
        return self.workers[index]

    def wait(self, workers: Iterable[Any], timeout: float) -> Iterable[Worker]:
        rung = self._bell.rung
        if not rung:
            self._bell.wait(timeout)
        ready = list(rung.copy())
        for worker in ready:
            del rung[worker]
        return ready

    def stop(self, patience: float) -> None:
        for worker in self.workers.values():
            if not worker.shard.envs.closed:
                worker.retire()
        deadline = time.monotonic() + patience
        for worker in self.workers.values():
            if not worker.busy and worker.thread is not threading.current_thread():
                worker.thread.join(max(0.0, deadline - time.monotonic()))
        super().stop(patience)
