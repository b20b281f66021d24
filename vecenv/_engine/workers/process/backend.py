"""Starting worker processes on this machine, and ending them."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import threading
from collections.abc import Iterable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._engine import wire
from vecenv._engine.host import clear_board
from vecenv._engine.messages import Request
from vecenv._engine.shard.shard import Shard
from vecenv._engine.signals import handlers_deferred
from vecenv._engine.streams import new_origin
from vecenv._engine.workers import resources
from vecenv._engine.workers.base import Backend, Worker
from vecenv._engine.workers.placement import home_core
from vecenv._engine.workers.platform import system
from vecenv._engine.workers.process import environ
from vecenv._engine.workers.process.serve import Setup, ShardToFollow, Shared, serve
from vecenv._engine.workers.process.worker import (
    MAIN_GUARD_HINT,
    TERMINATE_GRACE,
    ProcessWorker,
    await_children,
    await_exit,
)
from vecenv._interrupts import pass_on_interrupt
from vecenv.errors import WorkerDiedError
from vecenv.utils import clear_mpi_env_vars

_START_METHODS = ("fork", "spawn", "forkserver")
_DESCRIPTORS_PER_WORKER = 5
_SPARE_DESCRIPTORS = 16


_start_lock = threading.RLock()
"""Starting workers changes the caller for a moment, so only one thread at a time may do it."""


def _renew_start_lock() -> None:
    global _start_lock
    _start_lock = threading.RLock()


system.on_fork(after_in_child=_renew_start_lock)


class _ShardPickler:
    """As an argument of a process, it pickles the shard during the start, but keeps the bytes.

    Locks and events in a factory's closure pickle at no other time. Yet a long message sent then
    would block `Process.start` for good if the worker died before reading it.
    """

    def __init__(self, shard: Shard, start_method: str) -> None:
        self._shard, self._start_method = shard, start_method
        self.pickled = b""
        self.descriptors: list[int] = []
        """Those in the pickle that the start method does not pass on."""

    def __reduce__(self) -> tuple[Any, ...]:
        with contextlib.ExitStack() as stack:
            if self._start_method == "forkserver":
                from vecenv._engine.workers.process import descriptors

                stack.enter_context(descriptors.collected_in(self.descriptors))
            self.pickled = wire.pickle_shard(self._shard, is_local=True)
        return ShardToFollow, (len(self.descriptors),)


class ProcessBackend(Backend):
    """`first_ready` says that the caller will wait for any of the workers, not for each in turn."""

    def __init__(
        self,
        shared_memory: bool = True,
        context: str | None = None,
        daemon: bool = True,
        first_ready: bool = False,
        per_core: bool = False,
        worker_environ: environ.WorkerEnviron | None = None,
    ) -> None:
        if worker_environ is not None:
            environ.check_keyword(worker_environ, context)
            context = "spawn"
        self._worker_environ = worker_environ
        self._context: Any = multiprocessing.get_context(context)
        self._method: str = self._context.get_start_method()
        self.forks = self._method == "fork"
        self._shares_memory = shared_memory
        self._uses_mailboxes = shared_memory and system.HAS_MAILBOXES
        self._first_ready = first_ready
        self._mailboxes: Any = None
        self._daemon = daemon
        self.per_core = per_core
        self._segments: list[system.Segment] = []
        self.workers: dict[int, ProcessWorker] = {}
        self._on_offer: system.Segment | None = None
        self._started = 0
        self._forking: ProcessWorker | None = None

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self.workers.values() if worker.process]

    def prepare(self, num_members: int, num_workers: int | None) -> int:
        if multiprocessing.current_process().daemon:
            raise _DaemonError(
                "This process is daemonic, so it cannot start workers. If it is a vector env's "
                "worker, pass that vector env `daemon=False`. If it belongs to a "
                "`multiprocessing.Pool`, use joblib or ProcessPoolExecutor instead. "
                "SyncVectorEnv and ThreadVectorEnv work anywhere."
            )
        cores = resources.usable_cores()
        count = num_workers or (min(cores, num_members) if self.per_core else num_members)
        self._own_variables: list[environ.Variables] = [{}] * count
        if self._worker_environ is not None:
            self._own_variables = [
                environ.variables_of(self._worker_environ, index) for index in range(count)
            ]
        system.reserve_descriptors(count * _DESCRIPTORS_PER_WORKER + _SPARE_DESCRIPTORS)
        self._spins = resources.may_spin(count)
        batch = spare = None
        if self._shares_memory:
            batch, spare = system.Segment(), system.Segment()
            self.memory, self.spare = batch.map, spare
        threads = resources.ThreadCap(max(1, cores // count), self._method)
        self._shared = Shared(
            os.getpid(), count, system.Segment(), batch, spare, threads, new_origin()
        )
        self._segments = [segment for segment in (self._shared.boards, batch, spare) if segment]
        if self._uses_mailboxes:
            from vecenv._engine.workers.process.mailbox import Mailboxes

            self._mailboxes = mailboxes = Mailboxes(count, self._spins, self._first_ready)
            self.send_all, self.receive_all = mailboxes.send_all, mailboxes.receive_all  # type: ignore[method-assign]
            self._segments.append(mailboxes.doors)
        self._boards = self._shared.map_boards(range(count))
        return count

    def _channel_pair(self, index: int) -> tuple[ProcessWorker, Any]:
        if not self._uses_mailboxes:
            from vecenv._engine.workers.process.stream import stream_pair

            return stream_pair()
        core = home_core(index, self._shared.num_workers) if self._spins else None
        return self._mailboxes.new_pair(index, core)  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        # An interrupt anywhere in here could leave a worker unrecorded, or the caller changed.
        with handlers_deferred(), _start_lock, clear_mpi_env_vars(), _known_default(self._method):
            if self.first_variables is None:
                self.first_variables = dict(os.environ)
            system.start_helpers(self._method)
            with system.signals_blocked(), self._shared.threads.inherited():
                yield

    def start(self, index: int, shard: Shard) -> Worker:
        is_restart = index in self.workers
        if is_restart:
            self.workers[index].kill()
        worker, server = self._channel_pair(index)
        with contextlib.ExitStack() as stack:
            stack.callback(server.close_in_caller)
            lifeline, worker.lifeline = self._context.Pipe(duplex=False)
            worker.notes, notes = self._context.Pipe()
            stack.callback(lifeline.close)
            stack.callback(notes.close)
            worker.board, worker.imports_main = self._boards[index], not self.forks
            clear_board(worker.board)
            self.workers[index] = worker

            self._started += 1
            # A fork server still has the environment of its own start.
            inherits_variables = not is_restart and self._method != "forkserver"
            variables = None if inherits_variables else self.first_variables
            own_variables = self._own_variables[index]
            setup = Setup(index, self._started, server, lifeline, notes, variables, own_variables)
            self._launch(worker, setup, shard)
        return worker

    def _launch(self, worker: ProcessWorker, setup: Setup, shard: Shard) -> None:
        pickler = _ShardPickler(shard, self._method)
        process = self._context.Process(
            target=serve,
            args=(self._shared, setup, shard if self.forks else pickler),
            name=f"vecenv-worker-{setup.index}",
            daemon=self._daemon,
        )
        self._forking = worker
        try:
            with environ.exported(setup.own_variables):
                process.start()
        except (EOFError, ConnectionError) as error:
            pass_on_interrupt(error)
            # From Python 3.14 on, it is the fork server that dies of a missing guard.
            raise WorkerDiedError(shard.member_ids, 1, MAIN_GUARD_HINT) from error
        finally:
            self._forking = None
        worker.adopt(process)
        if pickler.descriptors:
            from vecenv._engine.workers.process import descriptors

            descriptors.send(pickler.descriptors, worker.notes, self._shared.num_workers)
        if self._on_offer:
            system.offer(self._on_offer, worker.notes)
        worker.send(pickler.pickled)

    @contextlib.contextmanager
    def sharing(self, segment: system.Segment) -> Iterator[None]:
        self._on_offer = segment
        try:
            for worker in self.workers.values():
                system.offer(segment, worker.notes)
            yield
        finally:
            self._on_offer = None

    def encode(self, request: Request) -> bytes:
        return wire.encode_request(request, self.forks, is_local=True)

    def wait(self, workers: Iterable[Any], timeout: float) -> Iterable[Worker]:
        busy = list(workers)
        if not self._uses_mailboxes:
            return system.wait_readable(busy, timeout)
        return self._mailboxes.wait(busy, timeout)  # type: ignore[no-any-return]

    def stop(self, patience: float) -> None:
        workers = list(self.workers.values())
        try:
            await_exit(workers, patience)
            await_children([worker for worker in workers if worker.has_closed], patience)
            for worker in workers:
                worker.terminate()
            await_exit(workers, TERMINATE_GRACE)
        finally:
            with handlers_deferred():
                for worker in workers:
                    worker.kill()
                for segment in self._segments:
                    segment.close()
                super().stop(patience)

    def disown(self) -> None:
        # The lifelines matter most: a child that held one open would keep its worker alive.
        for worker in self.workers.values():
            if worker is self._forking:
                ProcessWorker.close_descriptors(worker)  # The new worker needs its mailbox.
            else:
                worker.close_descriptors()
            worker.forget()
        if self._on_offer:
            self._on_offer.close()
        if not self._forking:
            for segment in self._segments:
                segment.close()


class _DaemonError(RuntimeError, AssertionError):
    """Also an AssertionError, because that is what `multiprocessing` raises."""


@contextlib.contextmanager
def _known_default(start_method: str) -> Iterator[None]:
    """A spawned child takes over the default start method, and would not know joblib's "loky"."""
    default = multiprocessing.get_start_method(allow_none=True)
    is_foreign = default not in (None, *_START_METHODS) and start_method in _START_METHODS
    if is_foreign:
        multiprocessing.set_start_method(start_method, force=True)
    try:
        yield
    finally:
        if is_foreign:
            multiprocessing.set_start_method(default, force=True)
