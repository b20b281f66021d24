"""Noticing which global generators the envs of the sync and thread classes draw from.

Those generators are the program's own. A save must know whether the envs depend on them.
"""

from __future__ import annotations

from typing import Any

from vecenv import _generators as generators
from vecenv._engine.hooks import CallHook, HookSlot
from vecenv._engine.streams import STEPS_TO_WATCH

_CALLS_TO_WATCH = 1 + 2 * (1 + STEPS_TO_WATCH)
"""Enough for the construction, a reset and the first steps, even if each is made in two halves."""


class DrawWatch(CallHook):
    """Compares the generators before and after the first resets and steps, and then retires."""

    def __init__(self, slot: HookSlot) -> None:
        self.seen: set[str] = set()
        """The names of the generators that have moved while only the envs ran."""
        self.is_suspended = False
        """Set this while the caller's own code may run during a call."""
        self._slot = slot
        self._before: dict[generators.GlobalGenerator, Any] | None = None
        self.start_over()

    def start_over(self) -> None:
        """Watch the next calls as if they were the first."""
        self.calls_left = _CALLS_TO_WATCH
        self._slot.add(self)

    def before_call(self, steps_envs: bool) -> None:
        self._before = None
        if steps_envs and self.calls_left > 0 and not self.is_suspended:
            unseen = (each for each in generators.loaded() if each.name not in self.seen)
            self._before = {generator: generator.now() for generator in unseen}

    def after_call(self, result: Any) -> None:
        if self._before is None:
            return
        before, self._before = self._before, None
        self.seen.update(each.name for each, state in before.items() if each.now() != state)
        self.calls_left -= 1
        if self.calls_left <= 0:
            self._slot.remove(self)
