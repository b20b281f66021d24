"""The memory that holds infos: a column for each key, with a cell and a rank for each row.

A value's *rank* is its position in its row's entry, counted from 1 through all nested dicts. So the
ranks keep the order of each env's keys, and are the masks too: a row that lacks the key has rank 0,
and zeros in its cell.
"""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.infos.rows import NUMBER_TYPES
from vecenv._data.values import Array, object_array

ROOT = 0
"""The number of the column that stands for whole entries. It marks those with loose values."""
HIGHEST_RANK = 255
BOXED_BOOLS = object_array([None, np.False_, np.True_])
"""Gymnasium keeps NumPy's bools in an array of objects. So their cells hold an index into this."""
_LONGEST_TEXT = 48
_MOST_COLUMNS = 256
_MOST_COLUMNS_OF_A_KEY = 3
"""A key has a column for each type of value. An array whose length varies must not take all."""
_DESCRIPTION_BYTES = 256
_ALIGNMENT = 8

Loose = tuple[int, int, Any, Any]
"""A value that has no column: its rank, the number of its dict's column, its key, and itself."""


class Column(NamedTuple):
    """The values of one key that are of one type. A dict has a column too, with no cells."""

    number: int
    parent: int
    """The number of the column of the dict that has this key."""
    key: str
    kind: type
    dtype: Any
    shape: tuple[int, ...]
    start: int
    stop: int
    """Its cells lie between these offsets, each multiplied by the number of rows."""

    def cells(self, memory: Any, num_rows: int) -> Array:
        return np.ndarray((num_rows, *self.shape), self.dtype, memory, self.start * num_rows)


def column_of(description: tuple[Any, ...]) -> Column:
    """From a column's fields, with a code for its dtype: an unpickled dtype is a slower copy."""
    column = Column(*description)
    return column._replace(dtype=np.dtype(column.dtype))


def _cell_for(value: Any) -> tuple[str, tuple[int, ...]] | None:
    """The code of the dtype and the shape of a cell that gives this value back unchanged."""
    kind = type(value)
    if kind is np.bool_:
        return np.dtype(np.intp).char, ()
    if kind in NUMBER_TYPES:
        return np.dtype(kind).char, ()
    if kind is dict:
        return "B", (0,)
    if kind is str and is_short_text(value):
        return f"S{_LONGEST_TEXT}", ()
    if kind is np.ndarray and value.size and value.dtype.char in "?bhilqBHILQefdFD":
        is_plain = value.dtype.isnative and value.dtype.metadata is None
        return (value.dtype.char, value.shape) if is_plain else None
    return None


def is_short_text(text: str) -> bool:
    return len(text) <= _LONGEST_TEXT and text.isascii() and "\0" not in text


class Table:
    """The same arguments give the same arrangement in every process. `room` is in bytes a row.

    One side alone adds columns, and a column never changes. In shared memory that side is the
    caller. It describes each column there, and later tells a worker, in `offered`, how many it may
    read. It does so only while that worker is idle, so no description is read half written.
    """

    def __init__(self, num_rows: int, room: int, memory: Array | None = None) -> None:
        if memory is None:
            memory = np.zeros(self.size(num_rows, room), np.uint8)
        self.num_rows, self.room = num_rows, room
        ends = np.cumsum([num_rows * room, num_rows * _MOST_COLUMNS, num_rows])
        self.cells, ranks, self.offered, descriptions = np.split(memory, ends)
        self.ranks = ranks.reshape(_MOST_COLUMNS, num_rows)
        self._descriptions = descriptions.reshape(_MOST_COLUMNS, _DESCRIPTION_BYTES)
        self.columns = [Column(ROOT, ROOT, "", dict, np.dtype("B"), (0,), 0, 0)]
        self._of_key: dict[tuple[int, str], dict[Any, Column]] = {}

    @staticmethod
    def size(num_rows: int, room: int) -> int:
        return num_rows * (room + _MOST_COLUMNS + 1) + _MOST_COLUMNS * _DESCRIPTION_BYTES

    def make_room_for(self, rows: Iterable[list[Loose]]) -> None:
        """Add the columns that the loose values of these rows lack."""
        for values in rows:
            if len(self.columns) == _MOST_COLUMNS:
                return
            for _, parent, key, value in values:
                self.make_room(parent, key, value)

    def make_room(self, parent: int, key: Any, value: Any) -> None:
        """Add the columns that this value lacks, if it can have any and there is room."""
        if type(key) is not str or not (cell := _cell_for(value)):
            return
        siblings, kind = self._of_key.get((parent, key), {}), type(value)
        column = siblings.get((kind, cell))
        if not column and len(siblings) < _MOST_COLUMNS_OF_A_KEY:
            column = self._add(parent, key, kind, *cell)
            if column:
                self._of_key[parent, key] = {**siblings, (kind, cell): column}
        if column and kind is dict:
            for inner_key, inner_value in value.items():
                self.make_room(column.number, inner_key, inner_value)

    def _add(self, parent: int, key: str, kind: type, code: str, shape: Any) -> Column | None:
        number, start = len(self.columns), self.columns[-1].stop
        size = np.dtype(code).itemsize * math.prod(shape)
        stop = start + math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        if number == _MOST_COLUMNS or stop > self.room:
            return None
        description = number, parent, key, kind, code, shape, start, stop
        pickled = pickle.dumps(description)
        if len(pickled) > _DESCRIPTION_BYTES:
            return None
        self._descriptions[number].data[: len(pickled)] = pickled
        self.columns.append(column_of(description))
        return self.columns[number]

    def read_columns(self, last: int) -> None:
        """Learn of the columns that the other side has added, up to the number `last`."""
        for number in range(len(self.columns), last + 1):
            self.columns.append(column_of(pickle.loads(self._descriptions[number].data)))
