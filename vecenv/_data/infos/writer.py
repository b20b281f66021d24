"""A shard's side of infos: it keeps its rows' latest entries, and sends them to the caller.

An *entry* is one row's info. Its values go into the columns of a table, each with its *rank*, which
is its position in the entry. A *loose* value has no column, and travels in the reply.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos.entries import Entries, Infos
from vecenv._data.infos.reader import Packed
from vecenv._data.infos.rows import NUMBER_TYPES, Info
from vecenv._data.infos.table import HIGHEST_RANK, ROOT, Column, Loose, Table, is_short_text
from vecenv._data.values import snapshot


class _Target:
    """One shard's rows of a column."""

    __slots__ = ("cells", "children", "column", "next", "number_type", "numbers", "ranks")

    def __init__(self, table: Table, column: Column, rows: slice) -> None:
        self.column = column
        self.cells = column.cells(table.cells, table.num_rows)[rows]
        self.ranks: Any = table.ranks[column.number, rows].data
        is_number = column.kind in NUMBER_TYPES and column.kind is not np.bool_
        self.number_type = column.kind if is_number else None
        self.numbers: Any = self.cells.data if self.number_type else None
        """The cells as a memoryview, which takes a number faster than NumPy does."""
        self.children: dict[str, _Target] = {}
        self.next: _Target | None = None
        """Another column of the same key, for values of another type or shape."""

    def store(self, row: int, value: Any) -> bool:
        """Returns whether the value fits. A dict's items have columns of their own."""
        kind, cells = type(value), self.cells
        if kind is not self.column.kind:
            return False
        if kind is np.ndarray:
            dtype = value.dtype
            if value.shape != self.column.shape or dtype != cells.dtype or dtype.metadata:
                return False
        elif kind is np.bool_:
            value = 2 if value else 1  # See `BOXED_BOOLS`.
        elif kind is dict:
            return True
        elif kind is str and not is_short_text(value):
            return False
        try:
            cells[row] = value
        except OverflowError:  # An int that is wider than its cell.
            return False
        return True

    def erase(self, row: int) -> None:
        self.ranks[row] = 0
        self.cells[row] = "" if self.column.kind is str else 0


class _ColumnWriter:
    """Writes entries to some rows of a table, which it numbers from 0."""

    def __init__(self, table: Table, rows: slice) -> None:
        self._table, self._rows = table, rows
        self._root = _Target(table, table.columns[ROOT], rows)
        self._targets = [self._root]
        self.follow_columns()
        # A lost worker may have left values in any column, so we start as if all were written. The
        # padding makes this list differ from every real one, so the first write sets all ranks.
        unknown = self._targets + [self._root] * HIGHEST_RANK
        self._written = [unknown] * len(self._root.cells)
        """For each row, the column of each of its values. The root stands for a loose one."""

    def follow_columns(self) -> None:
        for column in self._table.columns[len(self._targets) :]:
            target = _Target(self._table, column, self._rows)
            self._targets.append(target)
            last = self._targets[column.parent].children.setdefault(column.key, target)
            if last is not target:
                target.next, last.next = last.next, target

    def write(self, rows: Iterable[int], entries: Entries) -> dict[int, list[Loose]]:
        """Returns the loose values, by row. A row that has no entry is left blank."""
        loose: dict[int, list[Loose]] = {}
        root, before = self._root, self._written
        for row in rows:
            written: list[_Target] = []
            if row in entries:
                self._write_dict(row, entries[row], root, written, loose)
            if len(written) > HIGHEST_RANK:
                # A rank must fit in a byte, so the whole of such a long entry travels loose.
                before[row], written = before[row] + written, [root]
                items = enumerate(entries[row].items())
                loose[row] = [(rank, ROOT, key, value) for rank, (key, value) in items]
            # Writing unchanged ranks again would evict them from the CPU cache of the caller.
            if written != before[row]:
                for target in set(before[row]).difference(written):
                    target.erase(row)
                for rank, target in enumerate(written, 1):
                    target.ranks[row] = rank
                before[row] = written
        return loose

    def _write_dict(
        self, row: int, info: Info, parent: _Target, written: list[_Target], loose: Any
    ) -> None:
        targets = parent.children
        for key, value in info.items():
            target = targets.get(key) if type(key) is str else None
            if target is not None and type(value) is target.number_type:
                try:
                    target.numbers[row] = value
                    written.append(target)
                    continue
                except ValueError:  # An int that is wider than its cell.
                    pass
            while target is not None and not target.store(row, value):
                target = target.next
            written.append(target or self._root)
            if target is None:
                loose.setdefault(row, []).append((len(written), parent.column.number, key, value))
            elif type(value) is dict:
                self._write_dict(row, value, target, written, loose)


class _Packer:
    """Makes bytes of entries, by way of a table of its own. NumPy's scalars pickle slowly."""

    def __init__(self, num_rows: int, room: int) -> None:
        self._table = Table(num_rows, room)
        self._writer = _ColumnWriter(self._table, slice(None))
        self._columns = pickle.dumps(self._table.columns)

    def pack(self, entries: Entries, first_row: int) -> Packed:
        table, known = self._table, len(self._table.columns)
        loose = self._writer.write(range(table.num_rows), entries)
        if loose:
            table.make_room_for(loose.values())
        if len(table.columns) > known:
            self._writer.follow_columns()
            self._columns = pickle.dumps(table.columns)
        ranks = table.ranks[:known].tobytes()
        cells = table.cells[: table.columns[known - 1].stop * table.num_rows].tobytes()
        return first_row, table.num_rows, self._columns, ranks, cells, loose


class InfoWriter:
    """Keeps the latest entries of a shard, which fills `rows` of the pool and numbers them from 0.

    This class packs them for the reply. Its subclasses use memory that the caller can read.
    """

    def __init__(self, rows: range, room: int) -> None:
        self._first_row, self._all, self._room = rows.start, range(len(rows)), room
        self._packer: _Packer | None = None
        self.latest: Entries = {}
        """The entries that came with the rows' present observations, for a rollout or a save."""
        self.is_blank = False
        """Whether no row has an entry, for us or for the caller. Then an empty step sends none."""

    def clear(self, rows: Iterable[int] | None) -> None:
        """These rows, or all, are about to get new observations."""
        if rows is None:
            self.latest = {}
        else:
            for row in rows:
                self.latest.pop(row, None)

    def keep(self, entries: Entries) -> None:
        """For entries that no result will show, as within a rollout."""
        if entries:
            self.is_blank = False
            self.latest.update(entries)

    def send(self, rows: Sequence[int] | None, entries: Entries) -> Any:
        """Keep the entries of these rows, or of all. Returns what the reply must carry of them."""
        if self.is_blank and not entries:
            return None
        self.is_blank = False
        self.latest.update(entries)
        carried = self._deliver(self._all if rows is None else rows, entries)
        self.is_blank = rows is None and not (entries or self.latest)
        return carried

    def _deliver(self, rows: Sequence[int], entries: Entries) -> Any:
        return self._pack(entries) if entries else None

    def _pack(self, entries: Entries) -> Packed:
        # We put the packer back only afterwards, so that an interrupted one is never used again.
        packer, self._packer = self._packer or _Packer(len(self._all), self._room), None
        packed = packer.pack(entries, self._first_row)
        self._packer = packer
        return packed

    def packed(self) -> Packed:
        """A copy of the latest entries, small and quick to pickle, for `unpack`."""
        *fixed, loose = self._pack(self.latest)
        return *fixed, snapshot(loose)  # type: ignore[return-value]

    def latest_infos(self) -> Infos:
        return Infos(self.latest, len(self._all), are_borrowed=True)


class TableWriter(InfoWriter):
    """For a worker process that shares the caller's table. The reply carries only loose values."""

    def __init__(self, rows: range, table: Table) -> None:
        super().__init__(rows, table.room)
        self._table, self._offered = table, table.offered[rows.start : rows.stop].data
        table.read_columns(max(self._offered))
        self._columns = _ColumnWriter(table, slice(rows.start, rows.stop))
        self._expects_offer = False

    def _deliver(self, rows: Sequence[int], entries: Entries) -> Any:
        if self._expects_offer:  # The caller may have added columns for our last loose values.
            self._table.read_columns(max(self._offered))
            self._columns.follow_columns()
        loose = self._columns.write(rows, entries)
        self._expects_offer = bool(loose)
        return {self._first_row + row: values for row, values in loose.items()} if loose else None


class ListWriter(InfoWriter):
    """For a shard in the caller's process, which puts its entries in a list of all rows.

    It only lends them, unless it `gives_away`. It then keeps no latest entries.
    """

    def __init__(self, rows: range, room: int, shown: list[Info | None], gives_away: bool) -> None:
        super().__init__(rows, room)
        self._gives_away = gives_away
        self._shown, self._span = shown, slice(rows.start, rows.stop)

    def _deliver(self, rows: Sequence[int], entries: Entries) -> None:
        if self._gives_away:
            self.latest = {}
        if rows is self._all:
            self._shown[self._span] = map(entries.get, rows)
        else:
            for row in rows:
                self._shown[self._first_row + row] = entries.get(row)
