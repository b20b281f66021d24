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
from vecenv._data.infos.rows import Info
from vecenv._data.infos.table import Loose, Table
from vecenv._data.values import Array

Packed = tuple[int, int, bytes, bytes, bytes, dict[int, list[Loose]]]
"""A shard's entries: its first row, the number of rows, the columns, ranks, cells, loose values."""
_LooseByPlace = dict[int, list[Loose]]
_NO_LOOSE: _LooseByPlace = {}


def unpack(parts: Iterable[Packed]) -> Entries:
    """The entries that these shards have packed, by row of the pool."""
    entries: Entries = {}
    for first_row, count, columns, ranks, cells, loose in parts:
        pattern = _patterns_of(columns).find(ranks, count, loose)
        used = (column for column in pattern.outline.columns if column.kind is not dict)
        arrays = {column.number: column.cells(cells, count) for column in used}
        for place, entry in ColumnInfos(pattern, arrays, loose).entries().items():
            entries[first_row + place] = entry
    return entries


@functools.lru_cache(maxsize=256)
def _patterns_of(columns: bytes) -> Patterns:
    return Patterns(pickle.loads(columns))


class ListReader:
    """For entries that come whole, into a list of all rows.

    Shards in this process write to the list `shown` themselves. With no such list, they are in
    other processes that share no memory with us, and their replies carry packed entries.
    """

    builds_ahead = False

    def __init__(self, num_rows: int, shown: list[Info | None] | None, gives_away: bool) -> None:
        self._are_packed = shown is None
        self._are_borrowed = not (self._are_packed or gives_away)
        self._shown: list[Info | None] = shown or [None] * num_rows

    def absorb(self, rows: slice | list[int], carried: Packed | None) -> None:
        """What the reply for these rows has carried."""
        if self._are_packed:
            entries = unpack([carried]) if carried else {}
            for row in range(rows.start, rows.stop) if isinstance(rows, slice) else rows:
                self._shown[row] = entries.get(row)

    def take(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        """Those of `rows`, which `index` picks. The places in `hidden` show none."""
        shown = self._shown
        picked = shown[index] if type(index) is slice else [shown[row] for row in rows]
        for place in hidden:
            picked[place] = None
        if not any(picked):
            return None
        return Infos(dict(enumerate(picked)), len(rows), self._are_borrowed)


class TableReader:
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
        self.builds_ahead = False
        """Whether `build_ahead` is worth a call."""

    def absorb(self, rows: Any, carried: dict[int, list[Loose]] | None) -> None:
        """What the reply for these rows has carried. Their worker is idle."""
        if carried:
            table = self._table
            self._loose.update(carried)
            table.make_room_for(carried.values())
            for column in table.columns[len(self._cells) :]:
                self._cells.append(column.cells(table.cells, table.num_rows))
            self._ranks = table.ranks[: len(table.columns)]
            table.offered[rows] = len(table.columns) - 1

    def build_ahead(self) -> None:
        """While the envs step, build their result's dict, on the guess that it is as before."""
        if self._last and not (pattern := self._last[1]).spare_frame:
            pattern.spare_frame = pattern.new_frame()

    def take(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        """A copy of those of `rows`, which `index` picks. The places in `hidden` show none."""
        if not self._cells:
            return None
        if hidden or type(rows) is not range:
            return self._take_some(rows, index, hidden)
        ranks = self._ranks.tobytes()
        if self._last and self._last[0] == ranks:
            pattern, loose = self._last[1], _NO_LOOSE
        else:
            pattern, loose = self._pattern_of(rows, ranks)
            self._last = None if loose else (ranks, pattern)
        self.builds_ahead = pattern.is_joined
        if not pattern.outline.keys:
            return None
        cells = {}
        for number in pattern.outline.with_cells:
            cells[number] = self._cells[number].copy()
        return ColumnInfos(pattern, cells, loose)

    def _take_some(self, rows: Sequence[int], index: Any, hidden: Sequence[int]) -> Infos | None:
        if not rows:
            return None
        ranks = self._ranks[:, index].copy()
        if hidden:
            ranks[:, hidden] = 0
        pattern, loose = self._pattern_of(rows, ranks.tobytes())
        cells = {}
        for number in pattern.outline.with_cells:
            cells[number] = self._cells[number][index].copy()
            if hidden:
                cells[number][hidden] = np.zeros((), cells[number].dtype)
        return ColumnInfos(pattern, cells, loose) if pattern.outline.keys else None

    def _pattern_of(self, rows: Sequence[int], ranks: bytes) -> tuple[Pattern, _LooseByPlace]:
        marks, loose = ranks[: len(rows)], {}  # The root's ranks come first.
        if marks.count(0) < len(rows):
            loose = {place: self._loose[rows[place]] for place, mark in enumerate(marks) if mark}
        return self._patterns.find(ranks, len(rows), loose), loose
