"""The infos of one result, as a dict for each row.

A row's *entry* is its env's info, with reserved keys for an ending and for a restart. So whatever
carries infos carries plain dicts, and knows nothing of episodes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vecenv._data.infos.rows import FINAL_INFO, FINAL_OBS, RESTARTED, Info, join_rows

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

    restarted: Sequence[int] = ()
    """The places whose truncation only reports that their env was lost."""

    def __init__(self, entries: Entries, count: int) -> None:
        """The entries are by place, and are changed here."""
        if type(entries) is list:  # TEMPORARY, until rollouts use `unpack`.
            entries = Infos.of_shards(entries, count, as_entries=True)
        self._own: list[Any] = [None] * count
        self._endings: dict[int, Ending] = {}
        for place, entry in entries.items():
            self._own[place] = entry
            if ENDING_OBS in entry:
                self._endings[place] = Ending(entry.pop(ENDING_OBS), entry.pop(ENDING_INFO))
            if WAS_RESTARTED in entry:
                del entry[WAS_RESTARTED]
                self.restarted = sorted([*self.restarted, place])

    @staticmethod
    def of_shards(groups: Any, count: int, as_entries: bool = False) -> Any:  # TEMPORARY
        from vecenv._data.infos import unpack

        entries = unpack(group.packed for group in groups)
        return entries if as_entries else Infos(entries, count)

    def own(self) -> list[Info]:
        """Each row's info as its env gave it. After an ending, that is the info of the reset."""
        return [info or {} for info in self._own]

    def endings(self) -> dict[int, Ending]:
        """By place, under same-step autoreset."""
        return self._endings

    def shown(self) -> list[Info]:
        """Each row's info with its ending and its restart, in Gymnasium's words."""
        infos, endings = self.own(), self.endings()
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
        return join_rows(self.own() if only_own else self.shown())

    def named_values(self, first_row: int = 0) -> Iterator[tuple[str, Any]]:
        """To find out which one cannot be pickled."""
        last_infos = ((place, ending.info) for place, ending in self.endings().items())
        for place, info in [*enumerate(self.own()), *last_infos]:
            for key, value in info.items():
                yield f"info[{key!r}] of env {first_row + place}", value
