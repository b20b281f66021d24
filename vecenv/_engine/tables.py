"""The short way for the commonest infos: every env has the same keys, and every value is a number.

Such infos travel as a table: one bytes object, holding a heading and then a record per env. The
heading is made, and read, only when it differs from the last one.
"""

from __future__ import annotations

import functools
import pickle
import struct
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from vecenv._engine.columns import DTYPES, KINDS

_PREFIX = struct.Struct("=II")
"""The table's first row, and where its records start."""


class _Form(NamedTuple):
    """The keys and value types of all the rows in turn, and how a table of those is written."""

    keys: list[Any]
    types: list[type]
    heading: bytes
    records: struct.Struct


class TableWriter:
    def __init__(self, first_row: int) -> None:
        self._first_row = first_row
        self._form: _Form | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return TableWriter, (self._first_row,)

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
        if not all(type(name) is str and name[:1] != "_" and name != "final_obs" for name in names):
            return None
        codes = [KINDS[kind] for kind in kinds]
        heading = pickle.dumps(list(zip(names, codes, strict=True)))
        prefix = _PREFIX.pack(self._first_row, _PREFIX.size + len(heading))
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


def join_tables(tables: Sequence[Any], full_mask: Any) -> dict[Any, Any] | None:
    """Gymnasium's infos, if these are all tables, alike, and hold every row in order."""
    if type(tables[0]) is not bytes:
        return None
    start = _PREFIX.unpack_from(tables[0])[1]
    heading, records = tables[0][_PREFIX.size : start], b""
    for table in tables:
        if type(table) is not bytes or not table.startswith(heading, _PREFIX.size):
            return None
        records += table[start:]
    dtype, columns = _read_heading(heading)
    rows = np.frombuffer(records, dtype)
    if len(rows) != len(full_mask):
        return None
    infos = {}
    for field, key, _ in columns:
        infos[key], infos["_" + key] = rows[field].copy(), full_mask.copy()
    return infos


def as_columns(table: bytes) -> dict[Any, tuple[list[int], Any, Any]]:
    """The table in the general form of `infos.pack`."""
    first_row, start = _PREFIX.unpack_from(table)
    dtype, columns = _read_heading(table[_PREFIX.size : start])
    records = np.frombuffer(table, dtype, offset=start)
    rows = list(range(first_row, first_row + len(records)))
    return {key: (rows, kind, records[field].tobytes()) for field, key, kind in columns}
