"""Working out the keys of a result's info dict, their order and their masks.

They follow from the *ranks*: each value's position in its env's info, or 0 where the env lacks the
key. Most results have the same ranks as an earlier one, so this is worked out once for them all.
A *place* is the index of a row in the result, and a *loose* value is one that has no column.
"""

from __future__ import annotations

import collections
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.infos.entries import ENDING_INFO, ENDING_OBS, WAS_RESTARTED
from vecenv._data.infos.rows import FINAL_INFO, FINAL_OBS, Info
from vecenv._data.infos.table import ROOT, Column, Loose
from vecenv._data.values import Array

_AS_MASKS = bytes([0] + [1] * 255)
"""For `bytes.translate`: it turns every rank but 0 into 1."""
_SHOWN_KEYS = {(ROOT, ENDING_OBS): FINAL_OBS, (ROOT, ENDING_INFO): FINAL_INFO}
_MOST_REMEMBERED = 64
_MOST_WITH_LOOSE = 8
"""Fewer of these patterns are remembered, because each grows with its loose values."""

Frame = dict[int, Info]
"""Gymnasium's dict with its masks but no values yet, and the dicts in it, by their columns."""
LooseKeys = tuple[tuple[int, int, int, int, Any], ...]
"""For each loose value: its place, its index among that row's, its rank, its parent and its key."""


class Key(NamedTuple):
    """One key of Gymnasium's dict, or of a dict in it."""

    parent: int
    key: Any
    mask_key: str
    columns: list[Column]
    loose: dict[int, int]
    """By place, the index of this key's value among that row's loose ones."""
    is_one_column: bool
    """Whether its array can be made of one column's cells, with no look at each value."""


class Run(NamedTuple):
    """Values of one key that have the same rank: those of a column, or else one loose value."""

    rank: int
    key: Any
    column: Column | None
    places: Sequence[int]
    loose_index: int = 0


class Outline:
    """The keys of a result, in the order in which a walk through its rows meets them."""

    def __init__(self, in_use: list[tuple[int, int, Column]], loose: LooseKeys) -> None:
        """`in_use` has for each column the first place that has a value, and its rank there."""
        self.columns = [column for _, _, column in in_use]
        self.with_cells = [each.number for each in self.columns if each.kind is not dict]
        """The numbers of the columns that hold values. A nested dict's column has no cells."""
        self.loose = loose
        met: list[Any] = [(place, rank, c.parent, c.key, c, 0) for place, rank, c in in_use]
        for place, index, rank, parent, key in loose:
            met.append((place, rank, parent, key, None, index))
        found: dict[tuple[int, Any], tuple[list[Column], dict[int, int]]] = {}
        for place, _, parent, key, column, index in sorted(met, key=operator.itemgetter(0, 1)):
            columns, by_place = found.setdefault((parent, key), ([], {}))
            if column:
                columns.append(column)
            else:
                by_place[place] = index

        self.keys: list[Key] = []
        parents = {ROOT}
        for (parent, key), (columns, by_place) in found.items():
            if parent in parents:
                key = _SHOWN_KEYS.get((parent, key), key)
                is_one_column = len(columns) == 1 and not by_place and key != FINAL_OBS
                self.keys.append(Key(parent, key, f"_{key}", columns, by_place, is_one_column))
                if is_one_column:
                    parents.add(columns[0].number)
        self.plain: list[tuple[int, Any, int]] = []
        """The parent, the key and the column's number, where the cells are the key's array."""
        self.others: list[Key] = []
        """The keys whose arrays take more work."""
        for each in self.keys:
            if not each.is_one_column or each.columns[0].kind in (str, np.bool_):
                self.others.append(each)
            elif each.columns[0].kind is not dict:
                self.plain.append((each.parent, each.key, each.columns[0].number))

        self.has_endings = (ROOT, ENDING_OBS) in found
        self.has_restarts = (ROOT, WAS_RESTARTED) in found
        has_final_keys = (ROOT, FINAL_OBS) in found or (ROOT, FINAL_INFO) in found
        self.needs_rows = self.has_restarts or (self.has_endings and has_final_keys)
        """Whether a reserved key may meet an env's own, which only `Infos.shown` sorts out."""


class Pattern:
    """An outline, and which of `count` rows have each column."""

    is_joined = False
    """Whether anyone has asked for Gymnasium's dict of such a result."""
    spare_frame: Frame | None = None
    """Made in advance, for the next result with this pattern."""

    def __init__(self, outline: Outline, ranks: bytes, count: int) -> None:
        self.outline, self.count, self._ranks = outline, count, ranks
        self.last_text: dict[int, tuple[bytes, Array]] = {}
        """By column, the bytes and the strings of the last result. Text seldom changes."""

    def ranks_of(self, column: Column) -> bytes:
        return self._ranks[column.number * self.count : (column.number + 1) * self.count]

    def places_of(self, column: Column) -> list[int]:
        return list(itertools.compress(range(self.count), self.ranks_of(column)))

    @functools.cached_property
    def places_with_entry(self) -> list[int]:
        return np.flatnonzero(self.masks.any(axis=0)).tolist()

    @functools.cached_property
    def runs(self) -> dict[int, list[Run]]:
        """By parent. Dicts that are filled in this order get their keys in their envs' order."""
        runs: dict[int, list[Run]] = collections.defaultdict(list)
        for column in self.outline.columns:
            by_rank = collections.defaultdict(list)
            for place, rank in enumerate(self.ranks_of(column)):
                if rank:
                    by_rank[rank].append(place)
            for rank, places in by_rank.items():
                runs[column.parent].append(Run(rank, column.key, column, places))
        for place, index, rank, parent, key in self.outline.loose:
            runs[parent].append(Run(rank, key, None, [place], index))
        return {parent: sorted(own, key=operator.itemgetter(0)) for parent, own in runs.items()}

    @functools.cached_property
    def masks(self) -> Array:
        """For each column, which rows have a value in it."""
        return np.frombuffer(self._ranks.translate(_AS_MASKS), np.bool_).reshape(-1, self.count)

    @functools.cached_property
    def _frame_items(self) -> list[tuple[int, Any, str, Array, int]]:
        items = []
        masks: Any = self.masks
        for parent, key, mask_key, columns, loose, is_one_column in self.outline.keys:
            if len(columns) == 1 and not loose:
                mask = masks[columns[0].number]
            else:
                mask = masks[[column.number for column in columns]].any(axis=0)
                mask[list(loose)] = True
            is_dict = is_one_column and columns[0].kind is dict
            items.append((parent, key, mask_key, mask, columns[0].number if is_dict else 0))
        return items

    def new_frame(self) -> Frame:
        frame: Frame = {ROOT: {}}
        for parent, key, mask_key, mask, dict_column in self._frame_items:
            joined = frame[parent]
            if dict_column:
                joined[key] = frame[dict_column] = {}
            else:
                joined[key] = None
            # An env's own `_key` is data, so the mask of its `key` must not replace it.
            if mask_key not in joined:
                joined[mask_key] = mask.copy()
        return frame


class Patterns:
    """Finds the pattern of each result that is read from one table, and caches recent ones."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._columns = columns
        self._outlines: dict[tuple[int, ...], Outline] = {}
        self._patterns: dict[tuple[int, bytes], Pattern] = {}
        self._with_loose: dict[tuple[int, bytes, LooseKeys], Pattern] = {}

    def find(self, ranks: bytes, count: int, loose: Mapping[int, list[Loose]]) -> Pattern:
        """`ranks` has one byte for each of `count` rows, for one column after another."""
        if loose:
            return self._find_with_loose(ranks, count, loose)
        if pattern := self._patterns.get((count, ranks)):
            return pattern
        in_use = self._in_use(ranks, count)
        numbers = tuple([column.number for _, _, column in in_use])
        if not (outline := self._outlines.get(numbers)):
            outline = _remember(self._outlines, numbers, Outline(in_use, ()))
        return _remember(self._patterns, (count, ranks), Pattern(outline, ranks, count))  # type: ignore[no-any-return]

    def _find_with_loose(
        self, ranks: bytes, count: int, loose: Mapping[int, list[Loose]]
    ) -> Pattern:
        found, may_remember = [], True
        for place, values in loose.items():
            for index, (rank, parent, key, _) in enumerate(values):
                found.append((place, index, rank, parent, key))
                # Keys of other types can be equal and yet differ, as 1 and True do.
                if type(key) is not str and type(key) is not int:
                    may_remember = False
        keys = tuple(found)
        if may_remember and (pattern := self._with_loose.get((count, ranks, keys))):
            return pattern
        pattern = Pattern(Outline(self._in_use(ranks, count), keys), ranks, count)
        if may_remember:
            _remember(self._with_loose, (count, ranks, keys), pattern, _MOST_WITH_LOOSE)
        return pattern

    def _in_use(self, ranks: bytes, count: int) -> list[tuple[int, int, Column]]:
        masks, in_use = ranks.translate(_AS_MASKS), []
        at = masks.find(1, count)
        while at >= 0:
            number, place = divmod(at, count)
            in_use.append((place, ranks[at], self._columns[number]))
            at = masks.find(1, (number + 1) * count)
        return sorted(in_use)


def _remember(recent: dict[Any, Any], key: Any, value: Any, most: int = _MOST_REMEMBERED) -> Any:
    if len(recent) >= most:
        recent.clear()
    recent[key] = value
    return value
