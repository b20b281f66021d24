"""Keeping workers on separate cores (Linux), without pinning them.

With a worker per core the caller is one process too many, and the kernel often settles on two
workers sharing a core while the caller has one to itself. A pin would cure that, but whatever an
env starts would inherit it.
"""

from __future__ import annotations

import ctypes
from time import monotonic

from vecenv._engine.workers.platform.posix import allow_cores, allowed_cores

_current_core = ctypes.PyDLL(None).sched_getcpu
_SECONDS_BETWEEN_MOVES = 0.01


class Home:
    def __init__(self, core: int) -> None:
        self._core = core
        self._next_move = 0.0

    def go_back(self) -> None:
        if _current_core() != self._core and monotonic() > self._next_move:
            self._next_move = monotonic() + _SECONDS_BETWEEN_MOVES
            allowed = allowed_cores()
            if self._core in allowed:  # Unless the user has placed this worker elsewhere.
                allow_cores([self._core])
                allow_cores(allowed)
