"""Keeping a dead agent's steps out of the lengths that episode statistics report.

Gymnasium's `RecordEpisodeStatistics` and SB3's `VecMonitor` count every step of every row, and a
vector env has no way to tell them of a row that is absent. So it finds them among its callers.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

import numpy as np

from vecenv._data.rows import RowTracker
from vecenv._data.values import Array

_COUNTERS = {"RecordEpisodeStatistics", "VecMonitor"}
_STEP_METHODS = ("step", "step_wait")


class Absences(RowTracker):
    """Follows which agents are in their game, and corrects the counters for those that are not."""

    def note_reset(self, infos: Any) -> None:
        # The infos of a game that was reset say who is in it, and the other rows stay as they are.
        self.playing = self._living(self.playing, infos)

    def note_step(self, terminated: Array, truncated: Array, infos: Any) -> None:
        absent = ~self.after_step(np.logical_or(terminated, truncated), infos)
        frame: FrameType | None = sys._getframe(1) if absent.any() else None
        while frame:
            caller = frame.f_locals.get("self") if frame.f_code.co_name in _STEP_METHODS else None
            if any(cls.__name__ in _COUNTERS for cls in type(caller).__mro__):
                lengths = getattr(caller, "episode_lengths", None)
                if lengths is not None and lengths.shape == absent.shape and self._is_under(caller):
                    lengths[absent] = -1  # It is about to count this step.
            frame = frame.f_back

    def _is_under(self, wrapper: Any) -> bool:
        """A counter further up the stack may be stepping other envs, which hold a game of ours."""
        attributes = getattr(wrapper, "__dict__", {})
        inner = attributes.get("venv", attributes.get("env"))
        return attributes.get("_absences") is self or (inner is not None and self._is_under(inner))
