"""The infos of one result, as a dict for each row.

A row's *entry* is its env's info, with reserved keys for an ending and for a restart. So whatever
carries infos carries plain dicts, and knows nothing of episodes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from vecenv._data.infos.rows import FINAL_INFO, FINAL_OBS, RESTARTED, Info, join_rows
from vecenv._data.values import snapshot

Entries = dict[int, Info]
"""By row, for the rows that have one."""
ENDING_OBS, ENDING_INFO, WAS_RESTARTED = "\0final_obs", "\0final_info", "\0restarted"
"""The reserved keys. They differ from Gymnasium's, which an env may use in its own info."""


class Ending(NamedTuple):
    """An episode's last observation and info, when its row already holds the next episode's."""

    observation: Any
    info: Info


class Infos:
    """Those of `count` rows. A *place* is the index of a row in the result."""

    _are_borrowed = False
    restarted: Sequence[int] = ()
    """The places whose truncation only reports that their env was lost."""

    def __init__(
        self, entries: Mapping[int, Info | None], count: int, are_borrowed: bool = False
    ) -> None:
        """The entries are by place. Borrowed ones stay their shard's, so we give out copies."""
        self._are_borrowed = are_borrowed
        self._own: list[Any] = [None] * count
        self._endings: dict[int, Ending] = {}
        restarted = []
        for place, entry in entries.items():
            if entry and (ENDING_OBS in entry or WAS_RESTARTED in entry):
                entry = entry.copy()
                if ENDING_OBS in entry:
                    self._endings[place] = Ending(entry.pop(ENDING_OBS), entry.pop(ENDING_INFO))
                if entry.pop(WAS_RESTARTED, False):
                    restarted.append(place)
            self._own[place] = entry
        if restarted:
            self.restarted = sorted(restarted)

    def own(self) -> list[Info]:
        """Each row's info as its env gave it. After an ending, that is the info of the reset."""
        if self._are_borrowed:
            return [snapshot(info) if info else {} for info in self._own]
        return [info or {} for info in self._own]

    def endings(self) -> dict[int, Ending]:
        """By place, under same-step autoreset. A shard has no more use for these."""
        return self._endings

    def shown(self) -> list[Info]:
        """Each row's info with its ending and its restart, in Gymnasium's words."""
        return self._with_endings(self.own())

    def _with_endings(self, infos: list[Info]) -> list[Info]:
        endings = self.endings()
        for place, (observation, info) in endings.items():
            final = {FINAL_OBS: observation, FINAL_INFO: info}
            infos[place] = {**final, **infos[place], **final}
        for place in self.restarted:
            infos[place] = {**infos[place], RESTARTED: True}
            if place in endings:
                infos[place][FINAL_INFO] = {**endings[place].info, RESTARTED: True}
        return infos

    def joined(self, only_own: bool = False) -> Info:
        """What `shown` gives, or `own`, as Gymnasium's dict of arrays."""
        # Stacking copies most values, so only those that stay objects need a copy of their own.
        infos = [info or {} for info in self._own] if self._are_borrowed else self.own()
        if not only_own:
            infos = self._with_endings(infos)
        return join_rows(infos, self._are_borrowed)

    def named_values(self, first_row: int = 0) -> Iterator[tuple[str, Any]]:
        """To find out which one cannot be pickled."""
        last_infos = ((place, ending.info) for place, ending in self.endings().items())
        for place, info in [*enumerate(self.own()), *last_infos]:
            for key, value in info.items():
                yield f"info[{key!r}] of env {first_row + place}", value
