"""Windows. The names are those of `posix.py`, which says what each is for."""

# ruff: noqa: E402
from __future__ import annotations

import sys

assert sys.platform == "win32"  # Elsewhere, mypy skips the rest.

import _signal
import _winapi
import contextlib
import ctypes
import faulthandler
import mmap
import msvcrt
import os
import secrets
import select
import signal
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._engine.host import PARENT, Board

HAS_MAILBOXES = False
_PIPE_NOWAIT = 1
_MOST_SOCKETS = 500
"""`select` takes 512. Before Python 3.13, `multiprocessing.connection.wait` takes only 63."""

signals_blocked = contextlib.nullcontext
swap_handler = _signal.signal
current_core = allow_cores = None


def on_fork(**hooks: Any) -> None:
    """Nothing forks here."""


def yield_core() -> None:
    time.sleep(0)


class Segment:
    """A section of the paging file for each offset. It lasts while some process maps it."""

    def __init__(self, name: str | None = None) -> None:
        self.name = name or f"vecenv-{secrets.token_hex(16)}"

    def reserve(self, size: int) -> None:
        self._reserved: mmap.mmap | None = self.map(size)

    def map(self, size: int, offset: int = 0, private: bool = False) -> mmap.mmap:
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
        return mmap.mmap(-1, max(size, 1), f"{self.name}-{offset}", access)

    def close(self) -> None:
        """Each map has a handle of its own."""
        self._reserved = None


def offer(segment: Segment, notes: Connection) -> None:
    """A worker finds a segment by its name."""


def map_offered(notes: Connection, name: str, size: int, start: int, stop: int) -> mmap.mmap:
    return Segment(name).map(size)


class EditCounter:
    """Windows cannot tell, but there even a new map is faster than a copy.

    So this reports one edit beyond the lender's own, which makes it map each batch anew.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        pass

    def __call__(self) -> int:
        return 2


def allowed_cores(pid: int = 0) -> list[int]:
    """Windows reports an affinity only within one group of at most 64 processors.

    A process that may use the whole of that group has not been restricted, so its workers may run
    in the other groups too. Another process is taken to be unrestricted.
    """
    own, whole = ctypes.c_size_t(), ctypes.c_size_t()
    if not pid:
        process = ctypes.c_void_p(_winapi.GetCurrentProcess())
        kernel32 = ctypes.WinDLL("kernel32")
        kernel32.GetProcessAffinityMask(process, ctypes.byref(own), ctypes.byref(whole))
    if own.value in (whole.value, 0):  # It is zero if our threads are in several groups.
        return list(range(os.cpu_count() or 1))
    return [core for core in range(64) if own.value >> core & 1]


def reserve_descriptors(count: int) -> None:
    """Handles have no limit that matters."""


def wait_readable(sockets: Sequence[Any], timeout: float) -> list[Any]:
    groups = [sockets[at : at + _MOST_SOCKETS] for at in range(0, len(sockets), _MOST_SOCKETS)]
    each = timeout if len(groups) == 1 else min(timeout, 0.001)
    return [ready for group in groups for ready in select.select(group, [], [], each)[0]]


def start_helpers(start_method: str) -> None:
    """`multiprocessing` has none here."""


def bind_to_caller(
    caller: int, lifeline: Connection, notes: Connection, board: Board, lock: Segment
) -> None:
    board[PARENT] = caller
    signal.signal(signal.SIGINT, lambda number, frame: None)
    signal.signal(signal.SIGBREAK, lambda number, frame: None)
    # `faulthandler` reports even the faults that a library handles, and a JVM causes thousands.
    # Nobody reads those notes meanwhile, so a full pipe must drop them rather than block.
    _winapi.SetNamedPipeHandleState(notes.fileno(), _PIPE_NOWAIT, None, None)
    descriptor = msvcrt.open_osfhandle(notes.fileno(), os.O_WRONLY)
    faulthandler.enable(descriptor)
    threading.Thread(target=_obey, args=(lifeline, notes, descriptor), daemon=True).start()


def _obey(lifeline: Connection, notes: Connection, descriptor: int) -> None:
    """A message asks for the stack, and the end of the pipe for the end. Holds `notes` open."""
    with contextlib.suppress(OSError, EOFError):
        while lifeline.recv_bytes():
            faulthandler.dump_traceback(descriptor)
    os._exit(1)


def ask_for_stack(process: BaseProcess, lifeline: Connection) -> None:
    with contextlib.suppress(OSError):
        lifeline.send_bytes(b"stack")


def read_notes(notes: Connection) -> bytes:
    return notes.recv_bytes()


def has_ended(process: BaseProcess) -> bool:
    return process.exitcode is not None


def exit_status(process: BaseProcess, parent: int) -> int | None:
    return process.exitcode


def has_group(process: BaseProcess) -> bool:
    return False


def end_group(process: BaseProcess, kill: bool) -> None:
    process.kill()
