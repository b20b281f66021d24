"""A worker that is a process on this machine. A subclass for each channel talks to it."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing.process
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from vecenv._engine.host import CLOSING, ENDING, PARENT, Board
from vecenv._engine.workers.base import Worker
from vecenv._engine.workers.platform import system
from vecenv._interrupts import pass_on_interrupt
from vecenv.errors import WorkerDiedError

TERMINATE_GRACE = 1.0
_CHILDREN_GRACE = 5.0
"""Seconds for what an env has started, such as a video encoder, to end by itself."""
MAIN_GUARD_HINT = (
    "It never started. Under spawn and forkserver each worker imports the main script, so the "
    'script must create its vector env under `if __name__ == "__main__":`.'
)
_SECONDS_FOR_A_STACK = 0.1
_SECONDS_BETWEEN_NOTES = 0.01


class ProcessWorker(Worker):
    """Watches the process, asks it for its stack, and ends it."""

    # Set by the backend.
    lifeline: Connection
    """A pipe that carries nothing. The worker dies when this end closes."""
    notes: Connection
    """Where the worker's `faulthandler` writes. To the worker, it carries descriptors."""
    process: BaseProcess | None = None
    imports_main = False

    _is_released = False

    def adopt(self, process: BaseProcess) -> None:
        self.process = process
        process.terminate = functools.partial(_terminate, self.board, process.terminate)  # type: ignore[method-assign]

    def has_ended(self) -> bool:
        # End-of-file would prove nothing: an env's own child may hold the worker's descriptors.
        return self._is_released or not self.process or system.has_ended(self.process)

    @property
    def has_closed(self) -> bool:
        """Whether it has closed its envs, and exited by itself."""
        return bool(self.board[CLOSING]) and not self.busy and self.has_ended()

    def failure(self, env_ids: Sequence[int]) -> BaseException | None:
        if not self.has_ended():
            return None
        parent = self.board[PARENT]
        exitcode = system.exit_status(self.process, parent) if self.process else None
        was_up = bool(parent)
        if exitcode == 1 and self.imports_main and not was_up:
            return WorkerDiedError(env_ids, exitcode, MAIN_GUARD_HINT)
        crash = self._read_notes(0)
        return WorkerDiedError(env_ids, exitcode, crash and f"Its last words:\n\n{crash}")

    def stack(self) -> str:
        if not self.process or self.has_ended():
            return ""
        self._read_notes(0)  # An earlier stack that came too late.
        system.ask_for_stack(self.process, self.lifeline)
        return self._read_notes(_SECONDS_FOR_A_STACK)

    def _read_notes(self, timeout: float) -> str:
        text = b""
        try:
            while self.notes.poll(timeout) and (more := system.read_notes(self.notes)):
                text += more
                timeout = _SECONDS_BETWEEN_NOTES
        except (OSError, EOFError) as error:
            pass_on_interrupt(error)
        return text.decode(errors="replace").strip()

    def terminate(self) -> None:
        self.board[ENDING] = 1
        if self.process and not self.has_ended():
            system.end_group(self.process, kill=False)

    def kill(self) -> None:
        if self.process and not self._is_released:
            system.end_group(self.process, kill=True)
            await_exit([self], TERMINATE_GRACE)
            if self.has_ended():
                self._is_released = True
                _release_sentinel(self.process)
                # Its successor may need what an env's child still holds, such as a port.
                await_children([self], TERMINATE_GRACE)
        self.close_descriptors()

    def close_descriptors(self) -> None:
        self.lifeline.close()
        self.notes.close()

    def forget(self) -> None:
        """After a bare `os.fork`, `multiprocessing` would end the parent's children at exit."""
        multiprocessing.process._children.discard(self.process)  # type: ignore[attr-defined]


def _terminate(board: Board, terminate: Callable[[], None]) -> None:
    """`Process.terminate`, for a worker that outlives the SIGTERM of anyone but its caller."""
    board[ENDING] = 1
    terminate()


def _release_sentinel(process: BaseProcess) -> None:
    """`Process.close` would do, but makes `is_alive` and `exitcode` raise from then on."""
    popen = process._popen  # type: ignore[attr-defined]
    if popen.returncode is None:
        popen.returncode = 255  # Unknown. Nothing may wait on the closed sentinel.
    with contextlib.suppress(AttributeError):  # loky's has no `close`.
        popen.close()


def await_exit(workers: Sequence[ProcessWorker], timeout: float) -> None:
    # Not `join`, which watches a pipe that an env's child may be keeping open.
    deadline = time.monotonic() + timeout
    for worker in workers:
        while not worker.has_ended() and time.monotonic() < deadline:
            time.sleep(0.001)


def await_children(workers: Sequence[ProcessWorker], timeout: float) -> None:
    deadline = time.monotonic() + min(timeout, _CHILDREN_GRACE)
    for worker in workers:
        while worker.process and system.has_group(worker.process) and time.monotonic() < deadline:
            time.sleep(0.005)
