"""The caller's side: it takes what replies carry, and copies out the infos of each result."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos.columns import ColumnInfos, Outline, columns_in_use
from vecenv._data.infos.entries import Entries, Infos
from vecenv._data.infos.table import ROOT, Column, Loose, Table

Packed = tuple[int, int, bytes, bytes, bytes, dict[int, list[Loose]]]
"""A shard's entries: its first row, the number of rows, the columns, ranks, cells, loose values."""

_MOST_OUTLINES = 256


def unpack(parts: Iterable[Packed]) -> Entries:
    """The entries that these shards have packed, by row of the pool."""
    entries: Entries = {}
    for first_row, count, columns, ranks, cells, loose in parts:
        if loose:
            outline = Outline(_unpickled(columns), columns_in_use(ranks, count), loose)
        else:
            outline = _packed_outline(columns, ranks, count)
        infos = ColumnInfos(outline, count, 0)
        infos.cells[:] = cells[outline.start * count : outline.stop * count]
        infos.ranks, infos.loose = ranks, loose
        for place, entry in infos.entries().items():
            entries[first_row + place] = entry
    return entries


@functools.lru_cache(maxsize=_MOST_OUTLINES)
def _unpickled(columns: bytes) -> list[Column]:
    return pickle.loads(columns)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=_MOST_OUTLINES)
def _packed_outline(columns: bytes, ranks: bytes, count: int) -> Outline:
    return Outline(_unpickled(columns), columns_in_use(ranks, count), {})


class EntryReader:
    """For entries that come whole in the replies: from this process, or with no shared memory."""

    def __init__(self, table: Table, are_packed: bool) -> None:
        self._are_packed = are_packed
        self._has_entry = table.ranks[ROOT]
        """It tells an entry from one that an earlier call left here when it failed."""
        self._entries: Entries = {}
        self.has_any = False

    def absorb(self, rows: Any, carried: Any) -> None:
        """What the reply for these rows has carried."""
        if self._are_packed:
            self._has_entry[rows] = 0
            if carried:
                carried = unpack([carried])
                self._has_entry[list(carried)] = 1
        if carried:
            self.has_any = True
            self._entries.update(carried)

    def prepare(self) -> None:
        """Nothing can be done before the entries are here."""

    def take(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        """Those of `rows`, which `index` picks. The places in `hidden` show none."""
        entries, has_entry = {}, self._has_entry.data
        for place, row in enumerate(rows):
            if has_entry[row] and row in self._entries:
                entries[place] = self._entries.pop(row)
        for place in hidden:
            entries.pop(place, None)
        self.has_any = bool(self._entries)
        return Infos(entries, len(rows)) if entries else None


class ColumnReader:
    """For entries in a table that worker processes share.

    The first value of a key comes loose in a reply, and we then add a column for the next ones. A
    worker learns of columns from the table alone, so a reply that is lost leaves no disagreement.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._loose: dict[int, list[Loose]] = {}
        self._outlines: dict[tuple[int, ...], Outline] = {}
        self._usual: tuple[bytes, Outline | None] = b"", None
        """The ranks and the outline of the last result that had all rows and no loose value."""
        self._draft: ColumnInfos | None = None
        self._cells, self._ranks = table.cells.data, table.ranks.reshape(-1).data
        self.has_any = False

    def absorb(self, rows: Any, carried: dict[int, list[Loose]] | None) -> None:
        """What the reply for these rows has carried. Their worker is idle."""
        if carried:
            table, self.has_any = self._table, True
            self._loose.update(carried)
            for values in carried.values():
                for _, parent, key, value in values:
                    table.make_room(parent, key, value)
            table.offered[rows] = len(table.columns) - 1

    def prepare(self) -> None:
        """While all envs step, make their result on the guess that it is like the last one."""
        ranks, outline = self._usual
        if outline and outline.is_joined:
            draft = ColumnInfos(outline, self._table.num_rows, len(ranks))
            draft.lay_out()
            self._draft = draft

    def take(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        """A copy of those of `rows`, which `index` picks. The places in `hidden` show none."""
        table, count = self._table, len(rows)
        if hidden or type(rows) is not range:
            return self._take_some(rows, index, hidden)
        ranks = self._ranks[: len(table.columns) * count].tobytes()
        usual_ranks, outline = self._usual
        loose = None
        if ranks != usual_ranks:
            loose = self._loose_of(rows, ranks)
            outline = self._outline_of(ranks, count, loose)
            self._usual = (b"", None) if loose else (ranks, outline)
        if not outline:
            return None
        infos, self._draft = self._draft, None
        if not infos or infos.outline is not outline or len(infos.masks) != len(ranks):
            infos = ColumnInfos(outline, count, len(ranks))
        infos.cells[:] = self._cells[outline.start * count : outline.stop * count]
        infos.ranks = ranks
        if loose:
            infos.loose = loose
        if outline.has_restarts:
            infos.note_restarts()
        return infos

    def _take_some(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        table, count = self._table, len(rows)
        picked = np.array(table.ranks[: len(table.columns), index], order="C")
        if hidden:
            picked[:, hidden] = 0
        ranks = picked.tobytes()
        loose = self._loose_of(rows, ranks)
        if not count or not (outline := self._outline_of(ranks, count, loose)):
            return None
        infos = ColumnInfos(outline, count, len(ranks))
        for column in outline.columns:
            cells = infos.cells_of(column)
            cells[...] = column.cells(table.cells, table.num_rows)[index]
            if hidden:
                cells[hidden] = np.zeros((), cells.dtype)
        infos.ranks, infos.loose = ranks, loose
        if outline.has_restarts:
            infos.note_restarts()
        return infos

    def _loose_of(self, rows: Sequence[int], ranks: bytes) -> dict[int, list[Loose]]:
        """By place. The root's ranks come first."""
        marks = ranks[: len(rows)]
        if marks.count(0) == len(rows):
            return {}
        return {place: self._loose[rows[place]] for place, mark in enumerate(marks) if mark}

    def _outline_of(self, ranks: bytes, count: int, loose: Any) -> Outline | None:
        in_use = columns_in_use(ranks, count)
        if loose:
            return Outline(self._table.columns, in_use, loose)
        if not in_use:
            return None
        numbers = tuple([number for _, _, number in in_use])
        if numbers not in self._outlines:
            if len(self._outlines) >= _MOST_OUTLINES:
                self._outlines.clear()
            self._outlines[numbers] = Outline(self._table.columns, in_use, {})
        return self._outlines[numbers]
