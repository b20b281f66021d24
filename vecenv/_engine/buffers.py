"""The batch buffers: one row per env, in memory that the workers may share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv._engine.layout import Layout, Leaf
from vecenv._engine.values import Array, fit, object_array, snapshot
from vecenv.utils import create_empty_array

Rows = slice | list[int]
Memory = Callable[[int], Any]
"""Gives a writable buffer of so many bytes, zeroed when it is first asked for."""

_CACHE_LINE = 64
_WIDEST_ACTION = 8


class PrivateMemory:
    """Memory of this process alone. Everyone who asks gets the same block."""

    def __init__(self) -> None:
        self._block: Array | None = None

    def __call__(self, size: int) -> Array:
        if self._block is None:
            self._block = np.zeros(size, np.uint8)
        return self._block


def _padded(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def _canonical(dtype: Any) -> np.dtype[Any]:
    """NumPy's own instance. An unpickled dtype is only equal to it, which is slower to compare."""
    code: str = np.dtype(dtype).str
    return np.dtype(code)


class Buffers:
    """Observations by leaf, rewards, flags, and room for actions.

    The same arguments give the same arrangement in every process. Leaves that are not arrays are
    kept as objects, outside `memory`.
    """

    def __init__(
        self,
        layout: Layout,
        num_rows: int,
        memory: Memory | None = None,
        action_space: Any = None,
    ) -> None:
        memory = memory or PrivateMemory()
        self._arguments = (layout, num_rows, memory, action_space)
        self.layout = layout
        self._action_shape = (0,) if action_space is None else (num_rows, *action_space.shape)
        self._action_views: dict[np.dtype[Any], Array] = {}
        action_bytes = math.prod(self._action_shape) * _WIDEST_ACTION
        row_bytes = [
            math.prod(leaf.space.shape or ()) * np.dtype(leaf.space.dtype).itemsize
            for leaf in layout.leaves
            if leaf.is_array
        ]
        sizes = [action_bytes, *(num_rows * width for width in (8, 2, *row_bytes))]
        self._free = np.frombuffer(memory(sum(map(_padded, sizes))), np.uint8)

        self._action_bytes = self._take((action_bytes,), np.uint8)
        self.plain_actions = None if action_space is None else self.actions(action_space.dtype)
        self.rewards = self._take((num_rows,), np.float64)
        self.flags = self._take((2, num_rows), np.bool_)
        self.terminated, self.truncated = self.flags
        self.observations: list[Array] = [
            create_empty_array(leaf.space, n=num_rows, fn=self._take)
            if leaf.is_array
            else np.full(num_rows, None)
            for leaf in layout.leaves
        ]
        self._arrays = [self.rewards, self.terminated, self.truncated, *self.observations]

    def __reduce__(self) -> tuple[Any, ...]:
        # Views would be copied apart, so make them anew over a copy of the memory.
        return Buffers, self._arguments, self.export(slice(None), arrays=False)

    def __setstate__(self, objects: list[Any]) -> None:
        self.absorb(slice(None), objects)

    def _take(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        taken, self._free = self._free[:size], self._free[_padded(size) :]
        return np.ndarray(shape, _canonical(dtype), taken.data)

    def actions(self, dtype: np.dtype[Any]) -> Array | None:
        """The room for actions, typed as the caller typed them so that none is ever cast."""
        view = self._action_views.get(dtype)
        fits = dtype.kind in "biuf" and dtype.itemsize <= _WIDEST_ACTION
        if view is None and fits and self._action_bytes.size:
            view = np.ndarray(self._action_shape, _canonical(dtype), self._action_bytes.data)
            self._action_views[dtype] = view
        return view

    def store(self, row: int, observation: Any, env_id: Any) -> None:
        """Check one env's observation and write it to its row."""
        for leaf, column in zip(self.layout.leaves, self.observations, strict=True):
            value = leaf.pick(observation, "observation", env_id) if leaf.path else observation
            if not leaf.is_array:
                column[row] = snapshot(value)
            else:
                column[row] = fit(value, column.shape[1:], column.dtype, _title(leaf, env_id))

    def store_batch(self, rows: slice, batch: Any, owner: str) -> None:
        """Check an inner vector env's observations and write them to its rows."""
        for leaf, column in zip(self.layout.leaves, self.observations, strict=True):
            value, target = leaf.pick(batch, "observation", owner), column[rows]
            if not leaf.is_array:
                value = object_array([snapshot(item) for item in leaf.unbatch(value, len(target))])
            target[...] = fit(value, target.shape, target.dtype, _title(leaf, owner))

    def sample(self, row: int) -> Any:
        """A copy of one row's observation."""
        return self.layout.nest([snapshot(column[row]) for column in self.observations])

    def batch(self, rows: Rows | None = None, copy: bool = True) -> Any:
        """The observations of these rows, or of all, as the caller receives them."""
        if rows is not None:
            return self.layout.batch([column[rows].copy() for column in self.observations])
        if self.layout.is_one_array:
            return self.observations[0].copy() if copy else self.observations[0]
        return self.layout.batch([c.copy() if copy else c for c in self.observations])

    def export(self, rows: Rows, arrays: bool) -> list[Any]:
        """These rows, for a reader who cannot see them. Arrays are left out unless `arrays`."""
        return [
            _pack_objects(array[rows].tolist())
            if array.dtype.hasobject
            else (array[rows].tobytes() if arrays else None)
            for array in self._arrays
        ]

    def absorb(self, rows: Rows, exported: list[Any]) -> None:
        for array, data in zip(self._arrays, exported, strict=True):
            if array.dtype.hasobject:
                array[rows] = object_array(data)
            elif data:
                array[rows] = np.frombuffer(data, array.dtype).reshape(-1, *array.shape[1:])


def _title(leaf: Leaf, owner: Any) -> str:
    return f"The {leaf.name('observation')} of {owner}"


def _pack_objects(values: list[Any]) -> Any:
    """Like arrays pickle far faster as one, and iterating it gives them back."""
    first = values[0]
    if type(first) is np.ndarray and first.ndim:
        form = (np.ndarray, first.dtype, first.shape)
        if all(type(v) is np.ndarray and (np.ndarray, v.dtype, v.shape) == form for v in values):
            return np.array(values, first.dtype)
    return values
