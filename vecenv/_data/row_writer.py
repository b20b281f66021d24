"""Writing observations that already have their space's shape and dtype, at little cost.

A memoryview checks both as it copies, and is no slower than NumPy's unchecked assignment.
"""

from __future__ import annotations

from typing import Any

from vecenv._data.buffers import Buffers
from vecenv._data.values import snapshot
from vecenv._interrupts import pass_on_interrupt

_VECTOR, _INTEGER, _ARRAY, _OBJECT = range(4)
_WHOLE = slice(None)


class RowWriter:
    """Holds a ready view of each row, so that writing one needs no indexing by NumPy."""

    def __init__(self, buffers: Buffers) -> None:
        self._targets: list[tuple[tuple[Any, ...], int, Any]] = []
        for leaf, column in zip(buffers.layout.leaves, buffers.observations, strict=True):
            if not leaf.is_array:
                self._targets.append((leaf.path, _OBJECT, column))
            elif column.ndim == 2:
                self._targets.append((leaf.path, _VECTOR, [row.data for row in column]))
            elif column.ndim == 1 and column.dtype.kind in "iu":
                self._targets.append((leaf.path, _INTEGER, column.data))
            else:
                self._targets.append((leaf.path, _ARRAY, column))
        is_one_vector = buffers.layout.is_one_array and self._targets[0][1] == _VECTOR
        self.vectors: list[Any] = self._targets[0][2] if is_one_vector else []
        """The rows, if an observation is just one vector."""

    def write(self, index: int, observation: Any) -> bool:
        """Returns False if it does not fit exactly. `Buffers.store` then checks and casts it."""
        try:
            if self.vectors:
                self.vectors[index][_WHOLE] = observation
                return True
            for path, kind, target in self._targets:
                value = observation
                for key in path:
                    value = value[key]
                if kind == _VECTOR:
                    target[index][_WHOLE] = value
                elif kind == _OBJECT:
                    target[index] = snapshot(value)
                elif kind == _INTEGER or (
                    value.dtype == target.dtype and value.shape == target.shape[1:]
                ):
                    target[index] = value
                else:
                    return False
        except Exception as error:
            pass_on_interrupt(error)
            return False
        return True
