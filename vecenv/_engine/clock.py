"""The time that counts against time limits."""

from __future__ import annotations

from time import monotonic, thread_time

SLICE = 0.05
"""No wait lasts longer than this many seconds without a look at the clock and the workers."""


class Clock:
    """Stands still while the job is stopped, as by a scheduler that suspends it.

    Whoever waits reads it at least once a slice. So of a longer gap, only as much counts as this
    thread has spent computing.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last = monotonic(), thread_time()

    def __call__(self) -> float:
        (wall, cpu), now = self._last, (monotonic(), thread_time())
        self._last = now
        self._seconds += min(now[0] - wall, 2 * SLICE + max(0.0, now[1] - cpu))
        return self._seconds
