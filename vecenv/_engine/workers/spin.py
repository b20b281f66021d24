"""Waiting a short while without going to sleep."""

from __future__ import annotations

from collections.abc import Callable
from os import sched_yield
from time import perf_counter
from typing import Any

_LONGEST_SPIN = 0.002


class Spinner:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled

    def spin(self, fails: Callable[[Any], int], argument: Any) -> bool:
        if not self._enabled:
            return False
        deadline = perf_counter() + _LONGEST_SPIN
        while True:
            sched_yield()
            if not fails(argument):
                return True
            if perf_counter() > deadline:
                return False
