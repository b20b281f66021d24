"""A worker that is a process on this machine. A subclass for each channel talks to it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from vecenv._engine.workers import lifetime
from vecenv._engine.workers.base import Worker
from vecenv.errors import WorkerDiedError

TERMINATE_GRACE = 1.0
_MAIN_GUARD_HINT = (
    "It never started. Under spawn and forkserver each worker imports the main script, so the "
    'script must create its vector env under `if __name__ == "__main__":`.'
)


class ProcessWorker(Worker):
    # Set by the backend.
    lifeline: Connection
    process: BaseProcess | None = None
    imports_main = False

    _has_replied = False

    def failure(self, env_ids: Sequence[int]) -> BaseException | None:
        # End-of-file would prove nothing: an env's own child may hold the worker's descriptors.
        if self.process and not lifetime.has_ended(self.process):
            return None
        exitcode = self.process.exitcode if self.process else None
        lacks_guard = exitcode == 1 and self.imports_main and not self._has_replied
        return WorkerDiedError(env_ids, exitcode, _MAIN_GUARD_HINT if lacks_guard else "")

    def kill(self) -> None:
        if self.process:
            lifetime.end_group(self.process, kill=True)
            await_exit([self.process], TERMINATE_GRACE)
            if lifetime.has_ended(self.process):
                lifetime.release_sentinel(self.process)
        self.close_descriptors()

    def close_descriptors(self) -> None:
        self.lifeline.close()


def await_exit(processes: Sequence[BaseProcess], timeout: float) -> None:
    # Not `join`, which watches a pipe that an env's child may be keeping open.
    deadline = time.monotonic() + timeout
    for process in processes:
        while not lifetime.has_ended(process) and time.monotonic() < deadline:
            time.sleep(0.001)
