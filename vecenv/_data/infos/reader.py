"""The caller's side: it takes what replies carry, and copies out the infos of each result."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos.columns import ColumnInfos
from vecenv._data.infos.entries import Entries, Infos
from vecenv._data.infos.patterns import Pattern, Patterns
from vecenv._data.infos.table import ROOT, Loose, Table
from vecenv._data.values import Array

Packed = tuple[int, int, bytes, bytes, bytes, dict[int, list[Loose]]]
"""A shard's entries: its first row, the number of rows, the columns, ranks, cells, loose values."""


def unpack(parts: Iterable[Packed]) -> Entries:
    """The entries that these shards have packed, by row of the pool."""
    entries: Entries = {}
    for first_row, count, columns, ranks, cells, loose in parts:
        pattern = _patterns_of(columns).find(ranks, count, loose)
        used = (column for column in pattern.outline.columns if column.kind is not dict)
        arrays = {column.number: column.cells(cells, count) for column in used}
        for place, entry in ColumnInfos(pattern, arrays).entries().items():
            entries[first_row + place] = entry
    return entries


@functools.lru_cache(maxsize=256)
def _patterns_of(columns: bytes) -> Patterns:
    return Patterns(pickle.loads(columns))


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
        self._patterns = Patterns(table.columns)
        self._cells: list[Array] = []
        self._ranks = table.ranks[:1]
        """The cells and the ranks of the columns that there are."""
        self._last: tuple[bytes, Pattern] | None = None
        """The ranks and the pattern of the last result, if it had all rows and no loose value."""
        self.has_any = False

    def absorb(self, rows: Any, carried: dict[int, list[Loose]] | None) -> None:
        """What the reply for these rows has carried. Their worker is idle."""
        if carried:
            table, self.has_any = self._table, True
            self._loose.update(carried)
            for values in carried.values():
                for _, parent, key, value in values:
                    table.make_room(parent, key, value)
            for column in table.columns[len(self._cells) :]:
                self._cells.append(column.cells(table.cells, table.num_rows))
            self._ranks = table.ranks[: len(table.columns)]
            table.offered[rows] = len(table.columns) - 1

    def prepare(self) -> None:
        """While the envs step, build their result's dict, on the guess that it is as before."""
        if self._last:
            pattern = self._last[1]
            if pattern.times_joined > 1 and not pattern.spare_frame:
                pattern.spare_frame = pattern.new_frame()

    def take(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        """A copy of those of `rows`, which `index` picks. The places in `hidden` show none."""
        if hidden or type(rows) is not range:
            return self._take_some(rows, index, hidden)
        ranks = self._ranks.tobytes()
        if self._last and self._last[0] == ranks:
            pattern = self._last[1]
        else:
            pattern = self._pattern_of(rows, ranks)
            self._last = None if pattern.outline.loose else (ranks, pattern)
        if not pattern.outline.keys:
            return None
        cells = {}
        for number in pattern.outline.with_cells:
            cells[number] = self._cells[number].copy()
        return ColumnInfos(pattern, cells)

    def _take_some(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        if not rows:
            return None
        ranks = self._ranks[:, index].copy()
        if hidden:
            ranks[:, hidden] = 0
        pattern = self._pattern_of(rows, ranks.tobytes())
        cells = {}
        for number in pattern.outline.with_cells:
            cells[number] = self._cells[number][index].copy()
            if hidden:
                cells[number][hidden] = np.zeros((), cells[number].dtype)
        return ColumnInfos(pattern, cells) if pattern.outline.keys else None

    def _pattern_of(self, rows: Sequence[int], ranks: bytes) -> Pattern:
        marks, loose = ranks[: len(rows)], {}  # The root's ranks come first.
        if marks.count(0) < len(rows):
            loose = {place: self._loose[rows[place]] for place, mark in enumerate(marks) if mark}
        return self._patterns.find(ranks, len(rows), loose)
