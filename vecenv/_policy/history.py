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
        self._row_types: list[tuple[Any, Any]] = []
        """For each column, the shape and the dtype of a row in its buffer."""
        self._capacity = 0
        self._counts = np.zeros(num_envs, np.intp)
        """How many rows each env has in the buffers."""
        self._set_aside_rows: dict[int, list[list[Array]]] = {}

    def add(self, env_ids: Array, columns: list[Array]) -> None:
        """Add one row for each of these envs."""
        row_types = [(column.shape[1:], column.dtype) for column in columns]
        if row_types != self._row_types:
            self._make_buffers(row_types, sum(column[:1].nbytes for column in columns))
        counts = self._counts[env_ids]
        for buffer, column in zip(self._buffers, columns, strict=True):
            buffer[env_ids, counts] = column
        counts += 1
        self._counts[env_ids] = counts
        self._set_aside(env_ids[counts == self._capacity])

    def _make_buffers(self, row_types: list[tuple[Any, Any]], row_bytes: int) -> None:
        """At the first step, and again if a policy or a wrapper changes its dtype."""
        self._set_aside(self._counts.nonzero()[0])
        self._capacity = max(1, min(_MOST_ROWS, _MOST_BYTES // max(row_bytes, 1)))
        self._buffers = [
            np.empty((len(self._counts), self._capacity, *shape), dtype)
            for shape, dtype in row_types
        ]
        self._row_types = row_types

    def _set_aside(self, env_ids: Array) -> None:
        for env_id in env_ids.tolist():
            rows = [buffer[env_id, : self._counts[env_id]].copy() for buffer in self._buffers]
            self._set_aside_rows.setdefault(env_id, []).append(rows)
            self._counts[env_id] = 0

    def take(self, env_id: int, first: Sequence[Array] = ()) -> list[Array]:
        """Remove all of an env's rows, and return them by column.

        `first` has a row to put in front of each of the first few columns.
        """
        pieces: list[list[Array]] = [[] for _ in self._buffers]
        for column, row in zip(pieces, first, strict=False):
            column.append(row)
        for rows in self._set_aside_rows.pop(env_id, ()):
            for column, piece in zip(pieces, rows, strict=True):
                column.append(piece)
        for column, buffer in zip(pieces, self._buffers, strict=True):
            column.append(buffer[env_id, : self._counts[env_id]])
        self._counts[env_id] = 0
        return [_join_rows(column) for column in pieces]


def _join_rows(pieces: list[Array]) -> Array:
    """Empties `pieces` as it goes, so that a long episode is never held twice."""
    if len(pieces) <= 2 and pieces[0].dtype == pieces[-1].dtype:
        return np.concatenate(pieces)
    pieces[:] = [piece for piece in pieces if len(piece)]
    dtype = np.result_type(*{piece.dtype for piece in pieces})
    stop = sum(map(len, pieces))
    joined = np.empty((stop, *pieces[0].shape[1:]), dtype)
    while pieces:
        piece = pieces.pop()
        joined[stop - len(piece) : stop] = piece
        stop -= len(piece)
    return joined
