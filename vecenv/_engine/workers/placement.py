"""Keeping workers on separate cores (Linux), without pinning them.

With a worker per core the caller is one process too many, and the kernel often settles on two
workers sharing a core while the caller has one to itself. A pin would cure that, but whatever an
env starts would inherit it.
"""

from __future__ import annotations

from time import monotonic

from vecenv._engine.workers import resources
from vecenv._engine.workers.platform import system

_current_core = system.current_core
_SECONDS_BETWEEN_MOVES = 0.01


def home_core(index: int, num_workers: int) -> int | None:
    """A worker has none if there are cores to spare, because the kernel then places it well."""
    cores = resources.own_cores()
    return cores[index] if _current_core and len(cores) == num_workers > 1 else None


class Home:
    """The core that one worker returns to, whenever the kernel has moved it."""

    def __init__(self, core: int) -> None:
        self._core = core
        self._next_move = 0.0

    def go_back(self) -> None:
        if _current_core() != self._core and monotonic() > self._next_move:
            self._next_move = monotonic() + _SECONDS_BETWEEN_MOVES
            allowed = system.allowed_cores()
            if self._core in allowed:  # Unless the user has placed this worker elsewhere.
                system.allow_cores([self._core])
                system.allow_cores(allowed)
