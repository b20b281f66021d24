"""The arrays of a rollout's observations, laid out alike by the caller and by every worker."""

from __future__ import annotations

import math
import mmap
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.layout import Layout
from vecenv._data.values import Array


class _Place(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    offset: int


class ObservationArrays:
    """Where `num_steps + 1` batches of `num_rows` lie in one block of memory.

    Its methods give an array for each leaf of the space, or None if that leaf holds no arrays.
    """

    def __init__(self, layout: Layout, num_steps: int, num_rows: int) -> None:
        self._places: list[_Place | None] = []
        self.nbytes = 0
        for leaf in layout.leaves:
            if not leaf.is_array:
                self._places.append(None)
                continue
            shape = (num_steps + 1, num_rows, *(leaf.space.shape or ()))
            self._places.append(_Place(shape, leaf.space.dtype, self.nbytes))
            nbytes = math.prod(shape) * np.dtype(leaf.space.dtype).itemsize
            self.nbytes += math.ceil(nbytes / mmap.PAGESIZE) * mmap.PAGESIZE

    def in_memory(self, memory: Any) -> list[Array | None]:
        return [
            np.ndarray(place.shape, place.dtype, memory, place.offset) if place else None
            for place in self._places
        ]

    def allocate(self) -> list[Array | None]:
        return [np.empty(place.shape, place.dtype) if place else None for place in self._places]
