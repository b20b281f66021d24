"""Starting worker processes on this machine, and ending them."""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import multiprocessing.connection
import os
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._engine import wire
from vecenv._engine.protocol import Request
from vecenv._engine.shard import Shard
from vecenv._engine.workers import lifetime, resources
from vecenv._engine.workers.base import Backend, Worker
from vecenv._engine.workers.process import TERMINATE_GRACE, ProcessWorker, await_exit
from vecenv._engine.workers.serve import Setup, serve
from vecenv._engine.workers.stream import stream_pair
from vecenv.utils import clear_mpi_env_vars


class _Parcel:
    """Pickles a shard while its process is being spawned, but keeps the bytes back.

    Locks and events in a factory's closure pickle at no other time. Yet a long message sent then
    would block `Process.start` for good if the worker died before reading it.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.pickled = b""

    def __reduce__(self) -> tuple[Any, ...]:
        self.pickled = wire.pickle_shard(self._shard)
        return bytes, ()


class ProcessBackend(Backend):
    """`first_ready` asks for workers that can be waited on together, which mailboxes cannot."""

    def __init__(
        self,
        shared_memory: bool = True,
        context: str | None = None,
        daemon: bool = True,
        first_ready: bool = False,
        per_core: bool = False,
    ) -> None:
        self._context: Any = multiprocessing.get_context(context)
        self._forks = self._context.get_start_method() == "fork"
        self._shares_memory = shared_memory and sys.platform != "win32"
        self._uses_mailboxes = shared_memory and not first_ready and sys.platform == "linux"
        self._daemon = daemon
        self._per_core = per_core
        self._segment: Any = None
        self.workers: dict[int, ProcessWorker] = {}
        self._started = 0
        self._forking: ProcessWorker | None = None

    @property
    def processes(self) -> list[BaseProcess]:
        return [worker.process for worker in self.workers.values() if worker.process]

    def prepare(self, num_members: int, num_workers: int | None) -> int:
        cores = resources.usable_cores()
        count = num_workers or (min(cores, num_members) if self._per_core else num_members)
        resources.reserve_descriptors(count)
        self._threads = resources.ThreadCap(max(1, cores // count), self._forks)
        self._count, self._spins = count, count <= cores
        self._entropy = resources.global_random_entropy()
        if self._shares_memory:
            from vecenv._engine.workers.segment import Segment

            self._segment = Segment()
            self.memory = self._segment.map
        self._start_helpers()
        return count

    def _start_helpers(self) -> None:
        """Started with a worker, these would unblock Ctrl-C for it, or block it for others."""
        if not self._forks and sys.platform != "win32":
            from multiprocessing import forkserver, resource_tracker

            with clear_mpi_env_vars():
                resource_tracker.ensure_running()
                if self._context.get_start_method() == "forkserver":
                    forkserver.ensure_running()

    def _channel_pair(self, index: int) -> tuple[ProcessWorker, Any]:
        if not self._uses_mailboxes:
            return stream_pair()
        from vecenv._engine.workers.mailbox import mailbox_pair

        # With cores to spare, the kernel places workers well by itself.
        cores = sorted(os.sched_getaffinity(0))
        return mailbox_pair(self._spins, cores[index] if len(cores) == self._count > 1 else None)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        # Ctrl-C at either end could leave the caller's own threads capped.
        capped = contextlib.ExitStack()
        try:
            with lifetime.interrupts_deferred():
                capped.enter_context(self._threads.inherited())
            yield
        finally:
            with lifetime.interrupts_deferred():
                capped.close()

    def start(self, index: int, shard: Shard) -> Worker:
        with lifetime.interrupts_deferred(), clear_mpi_env_vars(), contextlib.ExitStack() as stack:
            if index in self.workers:
                self.workers[index].kill()
            worker, server = self._channel_pair(index)
            stack.callback(server.close_in_caller)
            workers_lifeline, worker.lifeline = self._context.Pipe(duplex=False)
            stack.callback(workers_lifeline.close)
            worker.imports_main = not self._forks
            self.workers[index] = worker

            self._started += 1
            stream = (index, self._started)
            setup = Setup(
                server, workers_lifeline, self._segment, self._threads, self._entropy, stream
            )
            parcel = _Parcel(shard)
            process = self._context.Process(
                target=serve,
                args=(setup, shard if self._forks else parcel),
                name=f"vecenv-worker-{index}",
                daemon=self._daemon,
            )
            self._forking = worker
            stack.callback(setattr, self, "_forking", None)
            process.start()
            worker.process = process
            worker.send(parcel.pickled)
        return worker

    def encode(self, request: Request) -> bytes:
        return wire.encode_request(request, self._forks)

    def wait(self, workers: Sequence[Any], timeout: float) -> Sequence[Worker]:
        if self._uses_mailboxes:
            workers[0].wait(timeout)
            return workers
        return multiprocessing.connection.wait(workers, timeout)  # type: ignore[return-value]

    def stop(self, patience: float) -> None:
        try:
            await_exit(self.processes, patience)
            # No `if` in the loop: there, Python 3.12 and 3.13 let Ctrl-C skip the `finally`.
            for process in itertools.filterfalse(lifetime.has_ended, self.processes):
                lifetime.end_group(process, kill=False)
            await_exit(self.processes, TERMINATE_GRACE)
        finally:
            with lifetime.interrupts_deferred():
                for worker in self.workers.values():
                    worker.kill()
                if self._segment:
                    self._segment.close()

    def disown(self) -> None:
        # Above all the lifelines: a child that held one would keep a worker alive.
        for worker in self.workers.values():
            if worker is self._forking:
                worker.lifeline.close()  # Its mailbox is the new worker's too.
            else:
                worker.close_descriptors()
            if worker.process:
                lifetime.forget_child(worker.process)
        if self._segment and not self._forking:
            self._segment.close()
