"""The observations that stand in for an env that is lost, out of reach of a worker that dies."""

from __future__ import annotations

import numpy as np

from vecenv._data.buffers import Buffers, Rows
from vecenv._data.values import Array


class LastGood:
    """A batch that has a block to itself stays where it is. Any other is copied."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._own = [np.zeros(column.shape, column.dtype) for column in buffers.observations]
        self._kept: tuple[int | None, list[Array] | None] = None, None
        """The block and its columns. One attribute, so that no interrupt can part them."""

    @property
    def block(self) -> int | None:
        """The one that must not be written to."""
        return self._kept[0]

    def keep_block(self) -> None:
        """After a call that wrote every row to a free block."""
        # All blocks have the same column for a leaf of objects.
        columns = [c.copy() if c.dtype.hasobject else c for c in self._buffers.observations]
        self._kept = self._buffers.block[0], columns

    def leave_block(self) -> None:
        if self.block is not None:
            for own, column in zip(self._own, self._kept[1] or (), strict=True):
                own[...] = column
            self._kept = None, self._own

    def keep(self, rows: Rows) -> None:
        self.leave_block()
        for own, column in zip(self._own, self._buffers.observations, strict=True):
            own[rows] = column[rows]
        self._kept = None, self._own

    def of_rows(self, rows: Rows) -> list[Array] | None:
        return self._kept[1] and [column[rows].copy() for column in self._kept[1]]
