"""The time that counts against time limits."""

from __future__ import annotations

from time import monotonic, thread_time

SLICE = 0.05
"""No wait lasts longer than this many seconds without a look at the clock and the workers."""


class Clock:
    """A clock in seconds that stands still while the job is suspended, as by Slurm or Ctrl-Z.

    Code that waits reads it at least once a slice. So a longer gap between two readings means that
    the job was stopped or that this thread was computing, and only the computing is counted.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last = monotonic(), thread_time()

    def __call__(self) -> float:
        (wall, cpu), now = self._last, (monotonic(), thread_time())
        self._last = now
        self._seconds += min(now[0] - wall, 2 * SLICE + max(0.0, now[1] - cpu))
        return self._seconds
