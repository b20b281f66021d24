"""Infos as columns: packed by each shard, joined by the caller into Gymnasium's layout.

A packed column is `(rows, kind, data)`. Values of one numeric type travel as raw bytes, and `kind`
says what they were. Anything else travels as it is, so the dtype of a mixed column is decided
once, from all its values, and never depends on how the envs are split over workers.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from vecenv._data.columns import DTYPES, KINDS, PYTHON_KINDS, merge, spread
from vecenv._data.tables import TableJoiner, as_columns, as_rows
from vecenv._data.values import Array, object_array

Info = dict[Any, Any]
Column = tuple[list[int], Any, Any]
Columns = dict[Any, Column]

_OBJECTS, _NESTED = "objects", "nested"
"""The kinds of column beside those of scalars, and an array's, which is (dtype, shape)."""


def pack(rows: list[int], infos: Sequence[Info], whole_keys: Collection[str] = ()) -> Columns:
    """The columns of these rows' infos. The values of `whole_keys` are never stacked."""
    keys = list(infos[0])
    if all(list(info) == keys for info in infos):
        dense = zip(keys, zip(*[info.values() for info in infos], strict=True), strict=True)
        return {key: (rows, *_pack_values(key, rows, values, whole_keys)) for key, values in dense}
    sparse = by_key(rows, infos)
    return {
        key: (at, *_pack_values(key, at, values, whole_keys))
        for key, (at, values) in sparse.items()
    }


def by_key(rows: Sequence[int], infos: Sequence[Info]) -> dict[Any, tuple[list[int], list[Any]]]:
    """For each key, the rows that have it and their values."""
    gathered: dict[Any, tuple[list[int], list[Any]]] = {}
    for row, info in zip(rows, infos, strict=True):
        for key, value in info.items():
            key_rows, values = gathered.setdefault(key, ([], []))
            key_rows.append(row)
            values.append(value)
    return gathered


def _pack_values(
    key: Any, rows: list[int], values: Sequence[Any], whole_keys: Collection[str]
) -> tuple[Any, Any]:
    first = values[0]
    if key not in whole_keys and len(set(map(type, values))) == 1:
        if kind := KINDS.get(type(first)):
            try:
                return kind, struct.pack(f"{len(values)}{kind[-1]}", *values)
            except struct.error:
                pass  # An int wider than 64 bits.
        elif type(first) is dict:
            return _NESTED, pack(rows, values, whole_keys)
        elif type(first) is np.ndarray and first.dtype.kind in "biufc" and first.size:
            dtype, shape = first.dtype, first.shape
            if all(value.dtype == dtype and value.shape == shape for value in values):
                return (dtype.str, shape), b"".join([value.tobytes() for value in values])
    return _OBJECTS, values


def _dense(kind: Any, chunks: Sequence[bytes]) -> Array:
    data = bytearray().join(chunks)
    if type(kind) is str:
        return np.frombuffer(data, DTYPES[kind])
    return np.frombuffer(data, kind[0]).reshape(-1, *kind[1])


def unpack(columns: Columns | bytes) -> dict[int, Info]:
    """The infos that were packed, by row."""
    if isinstance(columns, bytes):
        return as_rows(columns)
    by_row: dict[int, Info] = {}
    for key, column in columns.items():
        for row, value in _unpack(column):
            by_row.setdefault(row, {})[key] = value
    return by_row


def infos_by_row(part: Any, is_by_row: bool) -> dict[int, Info]:
    """The infos of a reply. Unless they are a table, the plan's `is_by_row` gives their form."""
    return part if is_by_row and type(part) is dict else unpack(part)


def _unpack(column: Column) -> Iterator[tuple[int, Any]]:
    """Each row, with the value that its env gave."""
    rows, kind, data = column
    if kind == _NESTED:
        by_row = unpack(data)
        data = [by_row.get(row, {}) for row in rows]
    elif kind != _OBJECTS:
        data = _dense(kind, [data])
        if kind in PYTHON_KINDS.values():
            data = data.tolist()
        elif type(kind) is tuple:
            data = [data[index, ...] for index in range(len(rows))]
    return zip(rows, data, strict=True)


class Joiner:
    """Joins shards' columns into a dict of arrays with `_key` masks."""

    def __init__(self, num_rows: int, whole_keys: Collection[str] = ()) -> None:
        self._whole_keys = whole_keys
        self._all_rows = list(range(num_rows))
        self._full_mask = np.ones(num_rows, np.bool_)
        self.tables = TableJoiner(num_rows)

    def join(
        self, parts: Sequence[Columns | bytes], leading: dict[int, Info] | None = None
    ) -> Info:
        """`leading` adds keys to some rows. They come first, and replace keys of the same name."""
        if leading:
            as_leading = pack(list(leading), list(leading.values()), self._whole_keys)
            parts = [as_leading, *parts]
        elif parts and (joined := self.tables.join(parts)):
            return joined
        gathered: dict[Any, list[Column]] = {}
        for part in parts:
            for key, column in (as_columns(part) if isinstance(part, bytes) else part).items():
                gathered.setdefault(key, []).append(column)
        if leading:
            for key in as_leading:
                first, *others = gathered[key]
                pairs = (pair for column in others for pair in _unpack(column))
                own = {row: {key: value} for row, value in pairs if row not in leading}
                others = [pack(list(own), list(own.values()), self._whole_keys)[key]] if own else []
                gathered[key] = [first, *others]
            # Keys go in the order in which a walk through the rows would meet them.
            gathered = dict(sorted(gathered.items(), key=lambda item: item[1][0][0][0]))
        infos: Info = {}
        for key, columns in gathered.items():
            infos[key], mask = self._join_column(key, columns)
            # An env's own `_key` is data, so the mask of its `key` must not replace it.
            infos.setdefault(f"_{key}", mask)
        return infos

    def from_rows(self, infos: Sequence[Info]) -> Info:
        return self.join([pack(self._all_rows, infos, self._whole_keys)]) if any(infos) else {}

    def _join_column(self, key: Any, columns: list[Column]) -> tuple[Any, Array]:
        row_lists, kinds, chunks = zip(*columns, strict=True)
        kind = kinds[0]
        rows = [row for part in row_lists for row in part] if len(kinds) > 1 else row_lists[0]
        if kind == _OBJECTS or kinds.count(kind) < len(kinds):
            pairs = sorted(
                (pair for c in columns for pair in _unpack(c)), key=operator.itemgetter(0)
            )
            rows, values = [row for row, _ in pairs], [value for _, value in pairs]
            if key in self._whole_keys:
                joined: Any = object_array(values)
            elif all(isinstance(value, dict) for value in values):
                joined = self.join([pack(rows, values, self._whole_keys)])
            else:
                joined = merge(values)
        else:
            joined = self.join(chunks) if kind == _NESTED else _dense(kind, chunks)

        if rows == self._all_rows:
            return joined, self._full_mask.copy()
        mask = np.zeros_like(self._full_mask)
        mask[rows] = True
        return (joined if type(joined) is dict else spread(joined, rows, len(mask))), mask


def split(infos: Any, num_rows: int) -> list[Info]:
    """One dict per row, from a vector env's infos in either layout."""
    if not isinstance(infos, dict):
        return list(infos)
    by_row: list[Info] = [{} for _ in range(num_rows)]
    for key, column in infos.items():
        if _is_mask(key, infos):
            continue
        read = _row_reader(column, num_rows)
        mask = infos.get(f"_{key}")
        for row in range(num_rows) if mask is None else np.flatnonzero(mask).tolist():
            by_row[row][key] = read(row)
    return by_row


def _is_mask(key: Any, infos: Info) -> bool:
    if not isinstance(key, str) or not key.startswith("_"):
        return False
    return key[1:] in infos or key[1:] in map(str, infos)


def _row_reader(column: Any, num_rows: int) -> Callable[[int], Any]:
    if isinstance(column, dict):
        return split(column, num_rows).__getitem__
    is_sequence = isinstance(column, list | tuple) or (
        isinstance(column, np.ndarray) and column.ndim
    )
    if is_sequence and len(column) == num_rows:
        # Gymnasium would put NumPy's bools and strs in an array of objects.
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "bU":
            column = column.tolist()
        return lambda row: column[row]
    return lambda row: column
