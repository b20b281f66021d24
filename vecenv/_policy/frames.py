"""The arrays of a rollout's observations, laid out alike by the caller and by every worker."""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np

from vecenv._data.layout import Layout
from vecenv._data.values import Array


class Frames:
    """For `num_steps + 1` batches of `num_rows`. A leaf that is no array has no place here."""

    def __init__(self, layout: Layout, num_steps: int, num_rows: int) -> None:
        self._forms: list[Any] = []
        self.size = 0
        """In bytes."""
        for leaf in layout.leaves:
            shape = (num_steps + 1, num_rows, *(leaf.space.shape or ()))
            self._forms.append((shape, leaf.space.dtype, self.size) if leaf.is_array else None)
            size = math.prod(shape) * np.dtype(leaf.space.dtype).itemsize if leaf.is_array else 0
            self.size += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE

    def in_memory(self, memory: Any) -> list[Array | None]:
        return [form and np.ndarray(form[0], form[1], memory, form[2]) for form in self._forms]

    def allocate(self) -> list[Array | None]:
        return [form and np.empty(*form[:2]) for form in self._forms]
