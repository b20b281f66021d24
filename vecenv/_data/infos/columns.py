"""The infos of one result, as a copy of their columns. They become dicts only if someone asks."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos.entries import (
    ENDING_INFO,
    ENDING_OBS,
    WAS_RESTARTED,
    Ending,
    Entries,
    Infos,
)
from vecenv._data.infos.rows import FINAL_INFO, FINAL_OBS, PYTHON_NUMBERS, Info, join_values
from vecenv._data.infos.table import LONGEST_TEXT, ROOT, Column, Loose
from vecenv._data.values import Array, object_array

_AS_MASKS = bytes([0] + [1] * 255)
"""Translates ranks."""
_BOXED_BOOLS = object_array([None, np.False_, np.True_])
_SHOWN_KEYS = {(ROOT, ENDING_OBS): FINAL_OBS, (ROOT, ENDING_INFO): FINAL_INFO}
_FIRST = operator.itemgetter(0)


def columns_in_use(ranks: bytes, count: int) -> list[tuple[int, int, int]]:
    """For each column that any of `count` rows has: the first such place, its rank, the number."""
    masks, found = ranks.translate(_AS_MASKS), []
    at = masks.find(1, count)
    while at >= 0:
        number, place = divmod(at, count)
        found.append((place, ranks[at], number))
        at = masks.find(1, (number + 1) * count)
    return sorted(found)


class Outline:
    """The keys of a result, in the order in which a walk through its rows meets them.

    Most results have the same outline as the one before.
    """

    is_joined = False
    """Whether anyone has asked for Gymnasium's dict of such a result."""

    def __init__(
        self,
        columns: Sequence[Column],
        in_use: list[tuple[int, int, int]],
        loose: Mapping[int, list[Loose]],
    ) -> None:
        self.columns = [columns[number] for _, _, number in in_use]
        self.start = min((column.start for column in self.columns), default=0)
        self.stop = max((column.stop for column in self.columns), default=0)
        met: list[tuple[tuple[int, int], tuple[int, Any], Column | None]] = [
            ((place, rank), (column.parent, column.key), column)
            for (place, rank, _), column in zip(in_use, self.columns, strict=True)
        ]
        for place, values in loose.items():
            met += [((place, rank), (parent, key), None) for rank, parent, key, _ in values]
        self.sources: dict[tuple[int, Any], dict[Column | None, None]] = {}
        """By parent and key, the columns that hold its values. None stands for loose ones."""
        for _, name, source in sorted(met, key=_FIRST):
            self.sources.setdefault(name, {})[source] = None
        self.has_endings = (ROOT, ENDING_OBS) in self.sources
        self.has_restarts = (ROOT, WAS_RESTARTED) in self.sources
        has_final_keys = (ROOT, FINAL_OBS) in self.sources or (ROOT, FINAL_INFO) in self.sources
        self.needs_rows = self.has_restarts or (self.has_endings and has_final_keys)
        """Whether a reserved key may meet an env's own, which only `Infos.shown` sorts out."""

    @functools.cached_property
    def keys(self) -> list[tuple[tuple[int, Any], Any, str, Column | None]]:
        """For Gymnasium's dict: each name, key and mask's key, and the column that has it all."""
        keys, parents = [], {ROOT}
        for name, sources in self.sources.items():
            if name[0] in parents:
                key = _SHOWN_KEYS.get(name, name[1])
                column = next(iter(sources)) if len(sources) == 1 and key != FINAL_OBS else None
                keys.append((name, key, f"_{key}", column))
                if column and column.kind is dict:
                    parents.add(column.number)
        return keys


class ColumnInfos(Infos):
    """It is made blank, and then filled. So it can be made while the envs are still stepping."""

    ranks: bytes
    loose: Mapping[int, list[Loose]] = {}
    _joined: Info | None = None
    _rows: Infos | None = None

    def __init__(self, outline: Outline, count: int, num_ranks: int) -> None:
        self.outline, self._count = outline, count
        self.cells = memoryview(bytearray((outline.stop - outline.start) * count))
        self.masks = memoryview(bytearray(num_ranks))

    def cells_of(self, column: Column) -> Array:
        return column.cells(self.cells, self._count, self.outline.start)

    # As Gymnasium's dict of arrays

    def lay_out(self) -> Info:
        """Make that dict, of views of the cells and masks. `joined` completes it."""
        count, start, cells = self._count, self.outline.start, self.cells
        masks: Array = np.ndarray((len(self.masks) // count, count), np.bool_, self.masks)
        dicts: dict[int, Info] = {ROOT: {}}
        self._unfinished: list[tuple[Info, Any, Any, Column | None, Array]] = []
        for name, key, mask_key, column in self.outline.keys:
            joined = dicts[name[0]]
            if column is None:
                joined[key], mask = None, np.zeros(count, np.bool_)
                self._unfinished.append((joined, key, name, column, mask))
            else:
                mask = masks[column.number]
                if column.kind is dict:
                    joined[key] = dicts[column.number] = {}
                else:
                    joined[key] = column.cells(cells, count, start)
                    if column.kind is str or column.kind is np.bool_:
                        self._unfinished.append((joined, key, name, column, mask))
            # An env's own `_key` is data, so the mask of its `key` must not replace it.
            joined.setdefault(mask_key, mask)
        self._joined = dicts[ROOT]
        return self._joined

    def joined(self, only_own: bool = False) -> Info:
        if only_own or self.outline.needs_rows:
            return super().joined(only_own)
        self.outline.is_joined = True
        joined, self._joined = self._joined or self.lay_out(), None
        self.masks[:] = self.ranks.translate(_AS_MASKS)
        for parent, key, name, column, mask in self._unfinished:
            if column is None:
                places, values = self._values_of_key(name)
                parent[key], mask[places] = join_values(key, places, values, self._count), True
            elif column.kind is str:
                parent[key] = _boxed_text(parent[key], mask)
            else:
                parent[key] = _BOXED_BOOLS.take(np.add(mask, parent[key], dtype=np.intp))
        return joined

    def _values_of_key(self, name: tuple[int, Any]) -> tuple[list[int], list[Any]]:
        by_place: dict[int, Any] = {}
        for column in self.outline.sources[name]:
            if column:
                by_place.update(zip(*self._values(column), strict=True))
        for _, place, key, value in self._loose_by_parent.get(name[0], ()):
            if key is name[1] or key == name[1]:
                by_place[place] = value
        places = sorted(by_place)
        return places, [by_place[place] for place in places]

    # As a dict for each row

    def own(self) -> list[Info]:
        return self._by_row().own()

    def endings(self) -> dict[int, Ending]:
        return self._by_row().endings() if self.outline.has_endings else {}

    def note_restarts(self) -> None:
        self.restarted = self._by_row().restarted

    def _by_row(self) -> Infos:
        if not self._rows:
            self._rows = Infos(self.entries(), self._count)
        return self._rows

    def entries(self) -> Entries:
        return self._dicts(ROOT)

    @functools.cached_property
    def _loose_by_parent(self) -> dict[int, list[tuple[int, int, Any, Any]]]:
        by_parent: dict[int, list[tuple[int, int, Any, Any]]] = {}
        for place, values in self.loose.items():
            for rank, parent, key, value in values:
                by_parent.setdefault(parent, []).append((rank, place, key, value))
        return by_parent

    def _dicts(self, parent: int) -> dict[int, Info]:
        """By place, those of this column that are not empty."""
        items = list(self._loose_by_parent.get(parent, ())) if self.loose else []
        for column in self.outline.columns:
            if column.parent == parent:
                ranks = self._ranks_of(column).replace(b"\0", b"")
                places, values = self._values(column)
                items += zip(ranks, places, itertools.repeat(column.key), values)
        items.sort(key=_FIRST)
        dicts: dict[int, Info] = {}
        for _, place, key, value in items:
            if place in dicts:
                dicts[place][key] = value
            else:
                dicts[place] = {key: value}
        return dicts

    def _ranks_of(self, column: Column) -> bytes:
        return self.ranks[column.number * self._count : (column.number + 1) * self._count]

    def _values(self, column: Column) -> tuple[Sequence[int], list[Any]]:
        """The places that have this column, and what their envs gave."""
        places: Any = range(self._count)
        if 0 in (ranks := self._ranks_of(column)):
            places = list(itertools.compress(places, ranks))
        if column.kind is dict:
            dicts = self._dicts(column.number)
            return places, [dicts.get(place) or {} for place in places]
        cells = self.cells_of(column)
        if column.kind is np.ndarray:
            return places, [cells[place, ...].copy() for place in places]
        if column.kind is str:
            return places, [cells.item(place).decode() for place in places]
        read = cells.item if column.kind in PYTHON_NUMBERS else cells.__getitem__
        return places, list(map(read, places))


def _boxed_text(cells: Array, mask: Array) -> Array:
    """Gymnasium keeps text in an array of objects, as it does NumPy's bools."""
    if (raw := cells.tobytes()) == raw[:LONGEST_TEXT] * len(cells):
        boxed = object_array([cells.item(0).decode()]).repeat(len(cells))
    else:
        boxed = object_array([*map(bytes.decode, cells.tolist())])
    if 0 in mask.tobytes():
        boxed[~mask] = None
    return boxed
