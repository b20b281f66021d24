"""The form of an info: its keys, and the type and the place of each value in a record."""

from __future__ import annotations

import functools
import hashlib
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from vecenv._data.infos.rows import PYTHON_NUMBERS
from vecenv._data.values import Array, object_array

Outline = tuple[Any, ...]
"""Marks, and then each dict of a record as `flatten` describes it. Cheap to make and to look up."""
HAS_ENDING, WAS_RESTARTED = 1, 2
"""The marks. A record with an ending has two dicts: the ending's, and then the row's own info."""

NARROWEST = 32
"""Records lie in tables whose widths double from this one, so short ones lie close together."""
_LONGEST_TEXT = 48
_MOST_LEVELS = 8
_NUMBERS = frozenset({*PYTHON_NUMBERS, *(np.dtype(code).type for code in "?bhilqBHILQfd")})
_STRUCT_CODES = {np.dtype(code): code for code in "?bhiqBHIQfd"}
_ONLY_TEXT = frozenset({str})
_NUMPY_BOOLS = object_array([np.False_, np.True_])


def flatten(info: Any, outline: list[Any], values: list[Any], level: int = 1) -> None:
    """Add a dict's keys and types to `outline`, and its values to `values`, depth first."""
    outline.append(tuple(info))
    for value in info.values():
        kind: Any = type(value)
        if kind in _NUMBERS:
            outline.append(kind)
        elif kind is np.ndarray and value.dtype.kind in "biufc":
            outline += value.dtype, value.shape
        elif kind is dict and level < _MOST_LEVELS and _ONLY_TEXT.issuperset(map(type, value)):
            flatten(value, outline, values, level + 1)
            continue
        elif kind is str and len(value) <= _LONGEST_TEXT and value.isascii() and "\0" not in value:
            outline.append(str)
        else:
            outline.append(object)
        values.append(value)


class Field(NamedTuple):
    """A value in the record. `kind` is the type that the env gave it."""

    name: str
    kind: type
    is_boxed: bool
    """Whether Gymnasium stacks it in an array of objects, as it does text and NumPy's bools."""

    def stacked(self, records: Array) -> Array:
        column: Array = records[self.name]
        if self.kind is str:
            if (raw := column.tobytes()) != raw[:_LONGEST_TEXT] * len(column):
                return object_array([*map(bytes.decode, column.tolist())])
            return object_array([column.item(0).decode()]).repeat(len(column))
        return _NUMPY_BOOLS.take(column) if self.kind is np.bool_ else column

    def values(self, records: Array) -> list[Any]:
        column = self.stacked(records)
        if self.kind is np.ndarray:
            return [column[row, ...].copy() for row in range(len(column))]
        return column.tolist() if self.kind in PYTHON_NUMBERS else list(column)


class Loose(NamedTuple):
    """A value that is not in the record, but at this place among its row's loose values."""

    place: int


Node: TypeAlias = "Field | Loose | dict[str, Node]"


class Form:
    """Every process derives the same form, and the same `id`, from an outline."""

    def __init__(self, outline: Outline, room: int) -> None:
        self._outline, self._room = outline, room
        digest = hashlib.blake2b(repr(outline).encode(), digest_size=7).digest()
        self.id = int.from_bytes(digest, "little") | 1  # Zero stands for no info.
        self.size, self._count = 0, 0
        self._fields: list[tuple[str, Any]] = []
        self._codes = ["="]
        self.encoders: list[tuple[int, Any]] = []
        """For the values that must become bytes first: each one's place, and a function."""
        self.arrays: list[tuple[int, Any, Any]] = []
        """The place, the dtype and the shape of each array."""
        self.loose: list[int] = []
        """The place of each loose value."""
        tokens = iter(outline[1:])
        self.was_restarted = bool(outline[0] & WAS_RESTARTED)
        self.ending = self._node(tokens) if outline[0] & HAS_ENDING else None
        self.info = self.shown = self._node(tokens)
        """`shown` is the info with its ending, as Gymnasium shows it."""
        if self.ending:
            are_dicts = isinstance(self.ending, dict) and isinstance(self.info, dict)
            self.shown = {**self.ending, **self.info, **self.ending} if are_dicts else self.ending  # type: ignore[dict-item]
        self.table = (max(self.size - 1, 0) // NARROWEST).bit_length()
        self.width = NARROWEST << self.table
        self.dtype = np.dtype([*self._fields, ("padding", f"V{self.width - self.size}")])
        self.pack_into = struct.Struct("".join(self._codes)).pack_into

    def __reduce__(self) -> tuple[Any, ...]:
        return form_of, (self._outline, self._room)

    def with_bytes(self, given: Iterable[Any]) -> list[Any] | None:
        """These values with their arrays as bytes, unless one of those is unlike the form's."""
        values = [*given]
        for place, dtype, shape in self.arrays:
            array = values[place]
            if array.dtype != dtype or array.shape != shape:
                return None
            values[place] = array.tobytes()
        return values

    def _node(self, tokens: Iterator[Any]) -> Node:
        token = next(tokens)
        if type(token) is tuple:
            return {key: self._node(tokens) for key in token}
        place, self._count = self._count, self._count + 1
        shape, encode = (), None
        if isinstance(token, np.dtype):
            kind, dtype, shape, encode = np.ndarray, token, next(tokens), np.ndarray.tobytes
        elif token is str:
            kind, dtype, encode = token, np.dtype(f"S{_LONGEST_TEXT}"), str.encode  # type: ignore[assignment]
        else:
            kind, dtype = token, np.dtype(token)
        size = dtype.itemsize * math.prod(shape)
        if kind is object or not 0 < size <= self._room - self.size:  # type: ignore[comparison-overlap]
            self.loose.append(place)
            self._codes.append("0s")
            return Loose(len(self.loose) - 1)
        self.size += size
        self._fields.append((name := f"f{place}", (dtype, shape)))
        self._codes.append(f"{size}s" if encode else _STRUCT_CODES[dtype])
        if encode:
            self.encoders.append((place, encode))
        if kind is np.ndarray:
            self.arrays.append((place, dtype, shape))
        return Field(name, kind, token is str or token is np.bool_)


@functools.lru_cache(maxsize=1024)
def form_of(outline: Outline, room: int) -> Form:
    return Form(outline, room)
