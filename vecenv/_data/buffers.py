"""The batch buffers: one row per env, in memory that the workers may share."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv._data.infos import (
    Info,
    InfoWriter,
    ListReader,
    ListWriter,
    Table,
    TableReader,
    TableWriter,
)
from vecenv._data.layout import Layout, Leaf
from vecenv._data.values import Array, fit, object_array, snapshot

Rows = slice | list[int]
Memory = Callable[[int], Any]
"""Gives a writable buffer of so many bytes, zeroed when it is first asked for."""

_CACHE_LINE = 64
_WIDEST_ACTION = 8
_ROOM_FOR_INFO, _ROOM_WITH_ENDING = 1 << 11, 1 << 13
"""In bytes for each row. Only the pages that are written take any memory."""
_OUTCOMES = ("rewards", "terminated", "truncated", "gives_vectors", "reward_vectors")


class PrivateMemory:
    """Memory of this process alone. Everyone who asks gets the same block."""

    def __init__(self) -> None:
        self._block: Array | None = None
        self.infos: list[Info | None] = []
        """For each row. Within one process they need not become bytes."""

    def __call__(self, size: int) -> Array:
        if self._block is None:
            self._block = np.zeros(size, np.uint8)
        return self._block


def _padded(size: int) -> int:
    return -(-size // _CACHE_LINE) * _CACHE_LINE


def _canonical(dtype: Any) -> np.dtype[Any]:
    """NumPy's one instance of this dtype. An unpickled dtype is a copy, and slower to compare."""
    code: str = np.dtype(dtype).str
    return np.dtype(code)


class _Carver:
    """Cuts arrays from a piece of memory, one after another."""

    def __init__(self, memory: Any) -> None:
        self._memory, self._used = memory, 0

    def take(self, shape: tuple[int, ...], dtype: Any) -> Array:
        array: Array = np.ndarray(shape, _canonical(dtype), self._memory, self._used)
        self._used += _padded(array.nbytes)
        return array


class Buffers:
    """Observations by leaf, rewards, flags, infos, and room for actions.

    The same arguments give the same arrangement in every process. Leaves that are not arrays are
    kept as objects, outside `memory`.
    """

    def __init__(
        self,
        layout: Layout,
        num_rows: int,
        memory: Memory | None = None,
        actions: Layout | None = None,
        reward_shape: tuple[int, ...] | None = None,
        keeps_endings: bool = False,
    ) -> None:
        self.layout = layout
        spaces: list[Any] = [leaf.space for leaf in actions.leaves] if actions else []
        self.action_shapes = [space.shape for space in spaces]
        self._action_views: dict[tuple[Any, ...], list[Array]] = {}
        action_bytes = [math.prod(shape) * _WIDEST_ACTION for shape in self.action_shapes]
        self._forms = [
            ((num_rows, *leaf.space.shape), _canonical(leaf.space.dtype))  # type: ignore[misc]
            if leaf.is_array
            else None
            for leaf in layout.leaves
        ]
        self.observation_bytes = sum(
            _padded(math.prod(form[0]) * form[1].itemsize) for form in self._forms if form
        )
        vector_shape = (num_rows, *(reward_shape or (0,)))
        self._info_room = _ROOM_WITH_ENDING if keeps_endings else _ROOM_FOR_INFO
        self._info_list = memory.infos if isinstance(memory, PrivateMemory) else None
        if self._info_list is not None and not self._info_list:
            self._info_list.extend([None] * num_rows)
        has_table = memory is not None and self._info_list is None
        info_bytes = Table.size(num_rows, self._info_room) if has_table else 0
        per_row = [*action_bytes, 8, 3, 4 * math.prod(vector_shape[1:])]
        sizes = [8, info_bytes, *(num_rows * size for size in per_row)]
        size = sum(map(_padded, sizes)) + self.observation_bytes
        carver = _Carver((memory or PrivateMemory())(size))

        self.block: Any = carver.take((1,), np.int64).data
        """Where observations are to be written: see `lending`."""
        self._action_bytes = [carver.take((num_rows, size), np.uint8) for size in action_bytes]
        self.plain_actions = self.actions(tuple(space.dtype for space in spaces))
        self.rewards = carver.take((num_rows,), np.float64)
        self.terminated, self.truncated, self.gives_vectors = carver.take((3, num_rows), np.bool_)
        self.reward_vectors = carver.take(vector_shape, np.float32)
        """The rewards of the rows that `gives_vectors` marks."""
        self._info_memory = carver.take((info_bytes,), np.uint8)
        self.observations: list[Array] = [
            carver.take(*form) if form else np.full(num_rows, None) for form in self._forms
        ]

    def observations_in(self, memory: Any) -> list[Array]:
        """Columns like `observations`, with their arrays in other memory."""
        carver = _Carver(memory)
        columns = zip(self._forms, self.observations, strict=True)
        return [carver.take(*form) if form else column for form, column in columns]

    def info_writer(self, rows: range, gives_away: bool) -> InfoWriter:
        """For the shard that fills these rows of the pool."""
        if self._info_list:
            return ListWriter(rows, self._info_room, self._info_list, gives_away)
        if self._info_memory.size:
            return TableWriter(rows, Table(len(self.rewards), self._info_room, self._info_memory))
        return InfoWriter(rows, self._info_room)

    def info_reader(self, gives_away: bool) -> ListReader | TableReader:
        if self._info_memory.size:
            return TableReader(Table(len(self.rewards), self._info_room, self._info_memory))
        return ListReader(len(self.rewards), self._info_list, gives_away)

    def part(self, rows: slice) -> Buffers:
        """A view of these rows' results, which it numbers from 0."""
        part = copy.copy(self)
        for name in _OUTCOMES:
            setattr(part, name, getattr(self, name)[rows])
        part.observations = [column[rows] for column in self.observations]
        return part

    @property
    def _arrays(self) -> list[Array]:
        if self.reward_vectors.size:
            return [*(getattr(self, name) for name in _OUTCOMES), *self.observations]
        return [self.rewards, self.terminated, self.truncated, *self.observations]

    def actions(self, dtypes: tuple[Any, ...]) -> list[Array] | None:
        """The room for each leaf of the actions, typed as the caller typed it so that none is cast.

        A row is in the same place for every dtype, so envs under way can have different ones.
        """
        if dtypes not in self._action_views:
            canonical = [*map(_canonical, dtypes)]
            fits = all(
                each.kind in "biuf" and each.itemsize <= _WIDEST_ACTION for each in canonical
            )
            if not (fits and self._action_bytes and all(each.size for each in self._action_bytes)):
                return None
            leaves = zip(self._action_bytes, canonical, self.action_shapes, strict=True)
            self._action_views[dtypes] = [
                room.view(dtype)[:, : math.prod(shape)].reshape(len(room), *shape)
                for room, dtype, shape in leaves
            ]
        return self._action_views[dtypes]

    def store(self, row: int, observation: Any, env_id: Any, broadcasts: bool = False) -> None:
        """Check one env's observation and write it to its row."""
        for leaf, column in zip(self.layout.leaves, self.observations, strict=True):
            value = leaf.pick(observation, "observation", env_id) if leaf.path else observation
            if not leaf.is_array:
                column[row] = snapshot(value)
            else:
                shape, title = column.shape[1:], _title(leaf, env_id)
                column[row] = fit(value, shape, column.dtype, title, broadcasts)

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
            return self.layout.batch([_own(column, rows) for column in self.observations])
        if self.layout.is_one_array:
            return self.observations[0].copy() if copy else self.observations[0]
        return self.layout.batch([c.copy() if copy else c for c in self.observations])

    def export(self, rows: Rows, arrays: bool, travels: bool = True) -> list[Any]:
        """These rows, for a reader who cannot see them. Arrays are left out unless `arrays`."""
        return [
            (_pack_objects if travels else list)(array[rows].tolist())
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


def _own(column: Array, rows: Rows) -> Array:
    return column[rows].copy() if isinstance(rows, slice) else column[rows]


def _title(leaf: Leaf, owner: Any) -> str:
    return f"The {leaf.name('observation')} of {owner}"


def _pack_objects(values: list[Any]) -> Any:
    """Arrays of one shape and dtype pickle far faster as one, whose rows give them back."""
    first = values[0] if values else None
    if type(first) is np.ndarray and first.ndim:
        form = (np.ndarray, first.dtype, first.shape)
        if all(type(v) is np.ndarray and (np.ndarray, v.dtype, v.shape) == form for v in values):
            return np.array(values, first.dtype)
    return values
