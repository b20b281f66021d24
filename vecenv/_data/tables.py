"""A fast form for the commonest infos: all have the same keys, with numbers or small arrays.

Such infos travel as a table: one bytes object, holding a heading and then a record per env. An
info may stop short of the last keys, as that of a MuJoCo reset does. Its record then ends in zeros,
and after the records comes each row's *width*, the number of keys that it has.
"""

from __future__ import annotations

import functools
import math
import pickle
import struct
from collections.abc import Collection, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.columns import DTYPES, KINDS, PYTHON_KINDS
from vecenv._data.values import Array

_PREFIX = struct.Struct("=III")
"""The table's first row, its number of rows, and where its records start."""
_AFTER_FIRST_ROW = 4
_MOST_KEYS, _MOST_BYTES = 255, 4096
"""The limits for one info. A larger one would gain nothing as a table."""


class _Form(NamedTuple):
    """The keys and value types of all the rows in turn, and how a table of those is written."""

    keys: list[Any]
    types: list[Any]
    heading: bytes
    records: struct.Struct
    widths: bytes
    """Empty if they are all the same."""


class TableWriter:
    """A worker's side. It remembers the last form, as most steps repeat it."""

    def __init__(self, first_row: int, whole_keys: Collection[str] = ()) -> None:
        self._first_row, self._whole_keys = first_row, frozenset(whole_keys)
        self._form: _Form | None = None

    def write(self, infos: Collection[dict[Any, Any]]) -> bytes | None:
        """The table of consecutive rows' infos, if they make one."""
        keys = [*chain.from_iterable(infos)]
        values = [*chain.from_iterable(map(dict.values, infos))]
        types: list[Any] = [*map(type, values)]
        form = self._form
        if form is None or keys != form.keys or types != form.types:
            arrays = [at for at, kind in enumerate(types) if kind is np.ndarray]
            for at in arrays:
                types[at] = values[at].dtype, values[at].shape
            if form is None or keys != form.keys or types != form.types:
                form = self._find_form(keys, types, [*map(len, infos)])
            if form is None:
                return None
            if not form.widths:  # Only then do the keys alone prove where each row ends.
                self._form = form
            for at in arrays:
                values[at] = values[at].tobytes()
        try:
            return form.heading + form.records.pack(*values) + form.widths
        except struct.error:
            return None  # An int wider than 64 bits.

    def _find_form(self, keys: list[Any], types: list[Any], widths: list[int]) -> _Form | None:
        widest = max(widths)
        start = sum(widths[: widths.index(widest)])
        names, kinds = keys[start : start + widest], types[start : start + widest]
        if not (
            0 < widest <= _MOST_KEYS
            and all(type(name) is str for name in names)
            and (found := _write_heading(tuple(names), tuple(kinds), self._whole_keys))
            and keys == [*chain.from_iterable([names[:width] for width in widths])]
            and types == [*chain.from_iterable([kinds[:width] for width in widths])]
        ):
            return None
        heading, formats = found
        prefix = _PREFIX.pack(self._first_row, len(widths), _PREFIX.size + len(heading))
        records = struct.Struct("=" + "".join([formats[width] for width in widths]))
        ragged = bytes(widths) if min(widths) < widest else b""
        return _Form(keys, types, prefix + heading, records, ragged)


@functools.lru_cache(maxsize=64)
def _write_heading(
    names: tuple[str, ...], types: tuple[Any, ...], whole_keys: frozenset[str]
) -> tuple[bytes, list[str]] | None:
    """The heading, and for each width the format of a record."""
    # Leave the keys that get special treatment to the general way.
    if any(name[:1] == "_" or name in whole_keys for name in names):
        return None
    kinds: list[Any] = []
    codes = []
    for each in types:
        if each in KINDS:
            kinds.append(KINDS[each])
            codes.append(_standard_code(KINDS[each]))
        elif type(each) is tuple and each[0].kind in "biufc" and all(each[1]):
            kinds.append((each[0].str, each[1]))
            codes.append(f"{each[0].itemsize * math.prod(each[1])}s")
        else:
            return None
    parts = [*accumulate(codes, initial="")]
    sizes = [struct.calcsize("=" + part) for part in parts]
    formats = [f"{part}{sizes[-1] - size}x" for part, size in zip(parts, sizes, strict=True)]
    heading = pickle.dumps(list(zip(names, kinds, strict=True)))
    return (heading, formats) if sizes[-1] <= _MOST_BYTES else None


def _standard_code(kind: str) -> str:
    """Without padding, `struct` gives a C long four bytes whatever its size is here."""
    return {"l": "q", "L": "Q"}.get(kind, kind[-1]) if DTYPES[kind].itemsize == 8 else kind[-1]


@functools.lru_cache(maxsize=64)
def _read_heading(heading: bytes) -> tuple[np.dtype[Any], list[tuple[str, str, Any]]]:
    """The records' dtype, and each column's field name, key and kind."""
    columns = [(f"f{at}", key, kind) for at, (key, kind) in enumerate(pickle.loads(heading))]
    return np.dtype([(field, DTYPES.get(kind, kind)) for field, _, kind in columns]), columns


class TableJoiner:
    """Copies tables into one array of records, whose columns it has found beforehand."""

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self._slots: list[tuple[bytes, int, int, memoryview]] = []
        self._columns: dict[str, Array] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return TableJoiner, (self._num_rows,)

    def join(self, tables: Sequence[Any]) -> dict[str, Array] | None:
        """Gymnasium's infos, if these are all tables, alike, and together hold every row."""
        if len(tables) != len(self._slots):
            return self._join_anew(tables)
        is_ragged = False
        for table, (heading, start, stop, room) in zip(tables, self._slots, strict=True):
            if type(table) is not bytes or table[_AFTER_FIRST_ROW:start] != heading:
                return self._join_anew(tables)
            room[:] = table[start:stop]
            is_ragged = is_ragged or len(table) > stop
        joined = {key: column.copy() for key, column in self._columns.items()}
        if is_ragged:
            widths = np.frombuffer(b"".join(map(_widths, tables)), np.uint8)
            masks = [*joined][1::2]
            for at in range(widths.min(), len(masks)):
                joined[masks[at]] = widths > at
        return joined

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
        pairs = zip(headings, rooms, strict=True)
        slots = [
            (head[_AFTER_FIRST_ROW:], len(head), len(head) + len(room), room)
            for head, room in pairs
        ]
        self._slots, self._columns = slots, named
        return self.join(tables)


def _widths(table: bytes) -> bytes:
    _, count, start = _PREFIX.unpack_from(table)
    dtype, columns = _read_heading(table[_PREFIX.size : start])
    return table[start + count * dtype.itemsize :] or bytes([len(columns)]) * count


def as_columns(table: bytes) -> dict[Any, tuple[list[int], Any, Any]]:
    """The table in the general form of `infos.pack`."""
    first_row, count, start = _PREFIX.unpack_from(table)
    dtype, columns = _read_heading(table[_PREFIX.size : start])
    whole, widths = np.frombuffer(table, dtype, count, start), _widths(table)
    records, rows, packed = whole, list(range(first_row, first_row + count)), {}
    for at, (field, key, kind) in enumerate(columns):
        if at in widths:  # Some rows end here.
            kept = [place for place, width in enumerate(widths) if width > at]
            records, rows = whole[kept], [first_row + place for place in kept]
        packed[key] = rows, kind, records[field].tobytes()
    return packed


def as_rows(table: bytes) -> dict[int, dict[Any, Any]]:
    """The infos that were written, by row."""
    first_row, count, start = _PREFIX.unpack_from(table)
    dtype, columns = _read_heading(table[_PREFIX.size : start])
    records, keys, values = np.frombuffer(table, dtype, count, start), [], []
    for field, key, kind in columns:
        column = records[field]
        keys.append(key)
        if type(kind) is tuple:
            values.append([column[row, ...].copy() for row in range(count)])
        else:
            values.append(column.tolist() if kind in PYTHON_KINDS.values() else list(column))
    rows = zip(zip(*values, strict=True), _widths(table), strict=True)
    return {
        first_row + place: dict(zip(keys[:width], row, strict=False))
        for place, (row, width) in enumerate(rows)
    }
