"""Keeping each env's rows until its episode ends, at the cost of a few NumPy calls a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array

_MOST_ROWS, _MOST_BYTES = 256, 1 << 14
"""The size of one env's buffer."""


class History:
    """An env's latest rows are in its buffer. They are set aside whenever that is full."""

    def __init__(self, num_envs: int) -> None:
        self._buffers: list[Array] = []
        """For each column, an array whose first two axes are the env and the step."""
        self._form: list[Any] = []
        self._room = 0
        self._counts = np.zeros(num_envs, np.intp)
        self._earlier: dict[int, list[list[Array]]] = {}

    def add(self, env_ids: Array, columns: list[Array]) -> None:
        """One more row for each of these envs."""
        if (form := [(column.shape[1:], column.dtype) for column in columns]) != self._form:
            self._set_aside(self._counts.nonzero()[0])
            row_bytes = sum(column[:1].nbytes for column in columns)
            self._room = max(1, min(_MOST_ROWS, _MOST_BYTES // max(row_bytes, 1)))
            start = len(self._counts), self._room
            self._buffers = [np.empty((*start, *shape), dtype) for shape, dtype in form]
            self._form = form
        counts = self._counts[env_ids]
        for buffer, column in zip(self._buffers, columns, strict=True):
            buffer[env_ids, counts] = column
        self._counts[env_ids] = counts = counts + 1
        self._set_aside(env_ids[counts == self._room])

    def _set_aside(self, env_ids: Array) -> None:
        for env_id in env_ids.tolist():
            self._earlier.setdefault(env_id, []).append(self._take_latest(env_id))

    def _take_latest(self, env_id: int) -> list[Array]:
        count, self._counts[env_id] = self._counts[env_id], 0
        return [buffer[env_id, :count].copy() for buffer in self._buffers]

    def take(self, env_id: int, first: Sequence[Array] = ()) -> list[Array]:
        """Remove all of an env's rows, and return them by column. `first` go before some."""
        parts = self._earlier.pop(env_id, None)
        count, self._counts[env_id] = self._counts[env_id], 0
        by_column = [[buffer[env_id, :count]] for buffer in self._buffers]
        for at, column in enumerate(by_column):
            column[:0] = [*first[at : at + 1], *(part[at] for part in parts or ())]
        del parts
        return [_join_rows(column) for column in by_column]


def _join_rows(parts: list[Array]) -> Array:
    """Empties `parts` as it goes, so that a long episode is never held twice."""
    if len(parts) <= 2 and parts[0].dtype == parts[-1].dtype:
        return np.concatenate(parts)
    parts[:] = [part for part in parts if len(part)]
    dtype = np.result_type(*{part.dtype for part in parts})
    joined = np.empty((stop := sum(map(len, parts)), *parts[0].shape[1:]), dtype)
    while parts:
        part = parts.pop()
        joined[stop - len(part) : stop] = part
        stop -= len(part)
    return joined
