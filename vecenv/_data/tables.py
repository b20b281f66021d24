"""The short way for the commonest infos: every env has the same keys, and every value is a number.

Such infos travel as a table: one bytes object, holding a heading and then a record per env. The
heading is made, and read, only when it differs from the last one.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Collection, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.columns import DTYPES, KINDS
from vecenv._data.values import Array

_PREFIX = struct.Struct("=III")
"""The table's first row, its number of rows, and where its records start."""


class _Form(NamedTuple):
    """The keys and value types of all the rows in turn, and how a table of those is written."""

    keys: list[Any]
    types: list[type]
    heading: bytes
    records: struct.Struct


class TableWriter:
    def __init__(self, first_row: int, whole_keys: Collection[str] = ()) -> None:
        self._first_row, self._whole_keys = first_row, whole_keys
        self._form: _Form | None = None

    def write(self, infos: Collection[dict[Any, Any]]) -> bytes | None:
        """The table of consecutive rows' infos, if they make one."""
        keys = [*chain.from_iterable(infos)]
        values = [*chain.from_iterable(map(dict.values, infos))]
        types = [*map(type, values)]
        form = self._form
        if form is None or keys != form.keys or types != form.types:
            form = self._find_form(keys, types, len(infos))
            if form is None:
                return None
            self._form = form
        try:
            return form.heading + form.records.pack(*values)
        except struct.error:
            return None  # An int wider than 64 bits.

    def _find_form(self, keys: list[Any], types: list[type], count: int) -> _Form | None:
        names, kinds = keys[: len(keys) // count], types[: len(keys) // count]
        if not keys or keys != names * count or types != kinds * count or set(kinds) - KINDS.keys():
            return None
        # Leave the keys that get special treatment to the general way.
        if any(
            type(name) is not str or name[:1] == "_" or name in self._whole_keys for name in names
        ):
            return None
        codes = [KINDS[kind] for kind in kinds]
        heading = pickle.dumps(list(zip(names, codes, strict=True)))
        prefix = _PREFIX.pack(self._first_row, count, _PREFIX.size + len(heading))
        records = struct.Struct("=" + "".join(map(_standard_code, codes)) * count)
        return _Form(keys, types, prefix + heading, records)


def _standard_code(kind: str) -> str:
    """Without padding, `struct` gives a C long four bytes whatever its size is here."""
    return {"l": "q", "L": "Q"}.get(kind, kind[-1]) if DTYPES[kind].itemsize == 8 else kind[-1]


@functools.lru_cache(maxsize=64)
def _read_heading(heading: bytes) -> tuple[np.dtype[Any], list[tuple[str, str, str]]]:
    """The records' dtype, and each column's field name, key and kind."""
    columns = [(f"f{at}", key, kind) for at, (key, kind) in enumerate(pickle.loads(heading))]
    return np.dtype([(field, DTYPES[kind]) for field, _, kind in columns]), columns


class TableJoiner:
    """Copies tables into one array of records, whose columns it has found beforehand."""

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._slots: list[tuple[bytes, int, memoryview]] = []
        self._columns: dict[str, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TableJoiner, (self._num_rows,)

    def join(self, tables: Sequence[Any]) -> dict[str, Array] | None:
        """Gymnasium's infos, if these are all tables, alike, and hold every row in order."""
        if len(tables) != len(self._slots):
            return self._join_anew(tables)
        for table, (heading, start, room) in zip(tables, self._slots, strict=True):
            if type(table) is not bytes or table[:start] != heading:
                return self._join_anew(tables)
            room[:] = table[start:]
        return {key: column.copy() for key, column in self._columns.items()}

    def _join_anew(self, tables: Sequence[Any]) -> dict[str, Array] | None:
        if not all(type(table) is bytes for table in tables):
            return None
        starts = [_PREFIX.unpack_from(table)[2] for table in tables]
        headings = [table[:start] for table, start in zip(tables, starts, strict=True)]
        dtype, columns = _read_heading(headings[0][_PREFIX.size :])
        bounds = [*accumulate((_PREFIX.unpack_from(table)[1] for table in tables), initial=0)]
        if bounds[-1] != self._num_rows or len({h[_PREFIX.size :] for h in headings}) > 1:
            return None
        records, mask = np.empty(self._num_rows, dtype), np.ones(self._num_rows, np.bool_)
        rooms = [records[low:high].view(np.uint8).data for low, high in pairwise(bounds)]
        named = {}
        for field, key, _ in columns:
            named[key], named["_" + key] = records[field], mask
        self._slots, self._columns = list(zip(headings, starts, rooms, strict=True)), named
        return self.join(tables)


def as_columns(table: bytes) -> dict[Any, tuple[list[int], Any, Any]]:
    """The table in the general form of `infos.pack`."""
    first_row, count, start = _PREFIX.unpack_from(table)
    dtype, columns = _read_heading(table[_PREFIX.size : start])
    records = np.frombuffer(table, dtype, offset=start)
    rows = list(range(first_row, first_row + count))
    return {key: (rows, kind, records[field].tobytes()) for field, key, kind in columns}
