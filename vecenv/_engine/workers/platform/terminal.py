"""A worker's standard input on POSIX: the caller's terminal, so that a debugger works in an env."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import sys
from multiprocessing.connection import Connection
from typing import Any

from vecenv._engine.host import PAUSED, Board


class Terminal(io.TextIOBase):
    """One worker has it at a time: from its first prompt until it has answered the request."""

    encoding = "utf-8"

    def __init__(self, caller: int, lifeline: Connection, board: Board, lock: int) -> None:
        self.is_held = False
        self._caller, self._lifeline, self._board, self._lock = caller, lifeline, board, lock
        self._stdin, self._hook = sys.stdin, sys.breakpointhook
        sys.stdin = self
        if self._hook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT"):
            sys.breakpointhook = self._break

    def _break(self, *arguments: Any, **keywords: Any) -> None:
        import pdb

        try:
            os.close(os.open("/dev/tty", os.O_RDONLY))
        except OSError:
            raise RuntimeError(
                "`breakpoint()` in a worker needs a terminal, and this program has none. "
                "Debug the env in SyncVectorEnv."
            ) from None
        self._hold()
        pdb.Pdb().set_trace(sys._getframe(1))

    def _hold(self) -> None:
        self._board[PAUSED], self.is_held = 1, True
        fcntl.lockf(self._lock, fcntl.LOCK_EX)  # The kernel frees it if this worker dies.

    def release(self) -> None:
        fcntl.lockf(self._lock, fcntl.LOCK_UN)
        self._board[PAUSED], self.is_held = 0, False

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        """Only the terminal's own group may read, so the worker joins the caller's meanwhile.

        Taking the terminal instead would take Ctrl-C from the caller, for good if the worker died.
        """
        with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
            self._hold()
            try:
                fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, os.getpid())
                os.setpgid(0, os.getpgid(self._caller))
                return terminal.readline().decode(errors="replace")
            finally:
                os.setpgid(0, 0)
                fcntl.fcntl(self._lifeline, fcntl.F_SETOWN, -os.getpid())
        return ""

    def read(self, size: int | None = -1, /) -> str:
        return ""

    def fileno(self) -> int:
        return self._stdin.fileno() if self._stdin else super().fileno()
