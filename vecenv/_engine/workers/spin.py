"""Waiting a short while without going to sleep, for as long as that pays.

Waking a sleeping process costs more than a cheap env's step. But a spinner that yields its core to
a busy stranger loses it for a whole time slice, where a sleeper would be woken at once.
"""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from vecenv._engine.workers.platform import system

yield_core = system.yield_core

_LONGEST_SPIN = 0.002
_LONGEST_REST = 4096
_SPINS_TO_FORGIVE = 32
_SPINS_PER_TIMED_ONE = 8


class Spinner:
    """Polls for up to 2 ms, yielding the core between tries.

    If a message is found only after that time, another process had taken the core. The spinner
    then *rests*: it lets the next waits sleep at once, and twice as many each time it recurs.
    """

    def __init__(self, enabled: bool) -> None:
        self._resting = 0 if enabled else float("inf")
        self._next_rest = 0
        self._good_spins = 0
        self._spins = 0

    def spin(self, fails: Callable[[Any], int], argument: Any) -> bool:
        """Try `fails(argument)` until it returns zero. Returns whether it did."""
        if self._resting:
            self._resting -= 1
            return False
        self._spins += 1
        if self._spins % _SPINS_PER_TIMED_ONE and not self._next_rest:
            # One yield is mostly enough, and timing it would add 4% to a step of a few cheap envs.
            yield_core()
            if not fails(argument):
                return True
        deadline = perf_counter() + _LONGEST_SPIN
        while True:
            yield_core()
            failed = fails(argument)
            if perf_counter() > deadline:
                if failed:
                    return False  # The other side is just slow, as in a learner's update.
                self._resting, self._good_spins = self._next_rest, 0
                self._next_rest = min(2 * self._next_rest + 1, _LONGEST_REST)
                return True
            if not failed:
                if self._next_rest:
                    self._good_spins += 1
                    if self._good_spins % _SPINS_TO_FORGIVE == 0:
                        self._next_rest //= 2
                return True
