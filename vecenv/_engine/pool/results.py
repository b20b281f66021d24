"""What a pool gives back for a reset or a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv._data.infos import Ending, Info, Infos
from vecenv._data.values import Array


class StepResult:
    """What a reset or a step gave for `rows`. The arrays are the caller's to keep."""

    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    rows: Sequence[int]
    # Defaults, so that a result with no infos is cheap to make.
    restarted: Sequence[int] = ()
    """Rows whose truncation only reports that their env was lost."""
    records: Infos | None = None
    _endings: dict[int, Ending] | None = None

    @property
    def endings(self) -> dict[int, Ending]:
        """By row, under same-step autoreset. The row's own info is then that of its reset."""
        if self._endings is None:
            by_place = sorted(self.records.endings().items()) if self.records else ()
            self._endings = {self.rows[place]: ending for place, ending in by_place}
        return self._endings

    def infos(self) -> list[Info]:
        """The dict that each env gave."""
        return self.records.own() if self.records else [{} for _ in self.rows]

    def shown_infos(self) -> list[Info]:
        """The same with its ending and its restart, in Gymnasium's words."""
        return self.records.shown() if self.records else [{} for _ in self.rows]

    def joined_infos(self) -> Info:
        """The same as Gymnasium's dict of arrays."""
        return self.records.joined() if self.records else {}
