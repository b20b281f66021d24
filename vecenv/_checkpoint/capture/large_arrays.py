"""Arrays of 1 MiB or more, such as a data set: each is stored once, and loaded once per process.

What is stored for one is an *entry*: its bytes in chunks, whether several envs shared it, and
whether any of them could write to it. All the envs that held the array refer to the same entry.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from vecenv._checkpoint.capture.definitions import reachable
from vecenv._checkpoint.capture.in_place import Loading, Saving
from vecenv._data.values import Array, address, owner_of

Entry = dict[str, Any]
Geometry = tuple[tuple[int, ...], Any, int, tuple[int, ...], bool]
"""A view's shape, dtype, offset and strides within some memory, and whether it is writable."""

LARGE_BYTES = 1 << 20
_NEIGHBOURS_TO_ASK = 2


def geometry_of(view: Array, start: int) -> Geometry:
    return view.shape, view.dtype, address(view) - start, view.strides, view.flags.writeable


def view_of(memory: Any, geometry: Geometry) -> Array:
    shape, dtype, offset, strides, is_writable = geometry
    view: Array = np.ndarray(shape, dtype, memory, offset, strides)
    if not is_writable:
        view.flags.writeable = False
    return view


def bytes_of(owner: Array) -> Array | None:
    """Its memory as a flat array of bytes, unless that has gaps or holds objects."""
    plain = np.ndarray.view(owner, np.ndarray)
    in_memory_order = plain.transpose(np.argsort(plain.strides)[::-1]) if plain.ndim > 1 else plain
    if owner.dtype.hasobject or not in_memory_order.flags.c_contiguous:
        return None
    return in_memory_order.reshape(-1).view(np.uint8)


def entry_for(owner: Array, memory: Array, holder: Any, saving: Saving) -> Entry:
    with saving.lock:
        if id(owner) not in saving.large_arrays:
            entry = {
                "chunks": saving.split(memory, LARGE_BYTES),
                "shared": False,
                "writable": False,
            }
            saving.large_arrays[id(owner)] = owner, entry, holder
    _, entry, first_holder = saving.large_arrays[id(owner)]
    entry["shared"] = entry["shared"] or holder is not first_holder
    return entry


def note_sharing(saving: Saving, unsaved_envs: Iterable[Any]) -> None:
    """After saving some envs: see whether others hold their arrays too.

    Only a few are searched, so that the cost does not grow with the vector env.
    """
    if not all(entry["shared"] for _, entry, _ in list(saving.large_arrays.values())):
        for env in itertools.islice(unsaved_envs, _NEIGHBOURS_TO_ASK):
            for array in _arrays_in(env):
                if known := saving.large_arrays.get(id(owner_of(array))):
                    known[1]["shared"] = True


def _arrays_in(env: Any) -> Iterable[Array]:
    return (value for value in reachable(env) if issubclass(type(value), np.ndarray))


class ArrayLoader:
    """Gives one target env its large arrays."""

    def __init__(self, root: Any, entries: list[Entry], loading: Loading) -> None:
        self._root, self._entries, self._loading = root, entries, loading
        self._loaded: dict[int, tuple[Array, dict[Geometry, Array]]] = {}

    def view(self, index: int, geometry: Geometry) -> Array:
        if index not in self._loaded:
            entry = self._entries[index]
            with self._loading.lock:
                self._loaded[index] = self._targets_own(entry) or self._copy(entry)
        memory, views = self._loaded[index]
        if geometry not in views:
            views[geometry] = view_of(memory, geometry)
        return views[geometry]

    def _targets_own(self, entry: Entry) -> tuple[Array, dict[Geometry, Array]] | None:
        """An equal read-only array stays, as it may be mapped from a file or shared by a fork."""
        held = [] if entry["writable"] else list(_arrays_in(self._root))
        size = sum(map(len, entry["chunks"]))
        for owner in (owner_of(array) for array in held if not array.flags.writeable):
            if owner.nbytes == size and (memory := bytes_of(owner)) is not None:
                key, known = (id(owner), id(entry)), self._loading.large_arrays
                if key not in known:
                    known[key] = _holds(memory, entry["chunks"]), owner
                if known[key][0]:
                    views = (array for array in held if owner_of(array) is owner)
                    return memory, {geometry_of(view, address(memory)): view for view in views}
        return None

    def _copy(self, entry: Entry) -> tuple[Array, dict[Geometry, Array]]:
        # Each worker's copy of a read-only array has an entry of its own, with the same chunks.
        key = id(entry) if entry["writable"] else tuple(map(id, entry["chunks"]))
        known = self._loading.large_arrays if entry["shared"] else {}
        if key not in known:
            memory = np.empty(sum(map(len, entry["chunks"])), np.uint8)
            for at, chunk in enumerate(entry["chunks"]):
                memory.data[at * LARGE_BYTES : (at + 1) * LARGE_BYTES] = chunk
            known[key] = memory, {}
        return known[key]  # type: ignore[no-any-return]


def _holds(memory: Array, chunks: list[bytes]) -> bool:
    pieces = (memory[at : at + LARGE_BYTES] for at in range(0, len(memory), LARGE_BYTES))
    return all(piece.tobytes() == chunk for piece, chunk in zip(pieces, chunks, strict=True))
