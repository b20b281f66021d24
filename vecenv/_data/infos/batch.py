"""The infos of one result, copied out of the sheet. They become dicts only if someone asks."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.infos.forms import Field, Form, Loose, Node
from vecenv._data.infos.rows import (
    FINAL_INFO,
    FINAL_OBS,
    RESTARTED,
    Info,
    blank,
    exact_dtype,
    join_rows,
    join_values,
)
from vecenv._data.values import Array

_ALL = slice(None)


class Ending(NamedTuple):
    """An episode's last observation and info, when its row already holds the next episode's."""

    observation: Any
    info: Info


class Group:
    """The records of one form. `places` are those of their rows in the result, ascending."""

    __slots__ = ("data", "form", "loose", "places", "records")

    def __init__(self, form: Form, places: Any, data: bytes, loose: Sequence[Any]) -> None:
        self.form, self.places, self.data, self.loose = form, places, data, loose
        self.records: Any = np.frombuffer(data, form.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.form, self.listed_places(), self.data, self.loose)

    def listed_places(self) -> Sequence[int]:
        return self.places.tolist() if type(self.places) is np.ndarray else self.places  # type: ignore[no-any-return]

    def values(self, node: Node) -> list[Any]:
        """For each of its rows, what the env gave."""
        if isinstance(node, Field):
            return node.values(self.records)
        if isinstance(node, Loose):
            return [own[node.place] for own in self.loose]
        if not node:
            return [{} for _ in self.places]
        rows = zip(*map(self.values, node.values()), strict=True)
        return [dict(zip(node, row)) for row in rows]  # noqa: B905 - a keyword makes `zip` slow

    def by_place(self, node: Node) -> Iterable[tuple[int, Any]]:
        return zip(self.listed_places(), self.values(node), strict=True)


class Infos:
    """Those of `count` rows. The groups are in the order of their first rows."""

    def __init__(self, groups: list[Group], count: int) -> None:
        self.groups, self._count = groups, count

    @classmethod
    def of_shards(cls, groups: Iterable[Group], count: int) -> Infos:
        """From the groups of one shard after another."""
        by_form: dict[int, list[Group]] = {}
        for group in groups:
            by_form.setdefault(group.form.id, []).append(group)
        merged = [
            Group(
                alike[0].form,
                np.array([place for group in alike for place in group.listed_places()]),
                b"".join([group.data for group in alike]),
                [own for group in alike for own in group.loose],
            )
            for alike in by_form.values()
        ]
        return cls(merged, count)

    def restarted(self) -> list[int]:
        """The places whose truncation only reports that their env was lost."""
        places: list[int] = []
        for group in self.groups:
            if group.form.was_restarted:
                places = sorted([*places, *group.listed_places()])
        return places

    def own(self) -> list[Info]:
        """Each row's info as its env gave it. After an ending, that is the info of the reset."""
        infos: list[Any] = [None] * self._count
        for group in self.groups:
            for place, info in group.by_place(group.form.info):
                infos[place] = info
        return [info or {} for info in infos]

    def endings(self) -> dict[int, Ending]:
        """By place, under same-step autoreset."""
        return {
            place: Ending(final[FINAL_OBS], final[FINAL_INFO])
            for group in self.groups
            if group.form.ending
            for place, final in group.by_place(group.form.ending)
        }

    def shown(self) -> list[Info]:
        """Each row's info with its ending and its restart, in Gymnasium's words."""
        infos, restarted = self.own(), self.restarted()
        endings = self.endings()
        for place, (observation, info) in endings.items():
            final = {FINAL_OBS: observation, FINAL_INFO: info}
            infos[place] = {**final, **infos[place], **final}
        for place in restarted:
            infos[place] = {**infos[place], RESTARTED: True}
            if place in endings:
                infos[place][FINAL_INFO] = {**endings[place].info, RESTARTED: True}
        return infos

    def named_values(self, first_row: int = 0) -> Iterator[tuple[str, Any]]:
        """To find out which one cannot be pickled."""
        last_infos = ((place, ending.info) for place, ending in self.endings().items())
        for place, info in [*enumerate(self.own()), *last_infos]:
            for key, value in info.items():
                yield f"info[{key!r}] of env {first_row + place}", value

    def joined(self, only_own: bool = False) -> Info:
        """The same as `join_rows` makes of `shown`, or of `own`, but with no work for each row."""
        plan = _plan_of(only_own, *[group.form for group in self.groups])
        if plan is None:
            return join_rows(self.own() if only_own else self.shown())
        return self._join(plan, {})

    def _join(self, plan: list[_Key], masks: dict[tuple[int, ...], Array]) -> Info:
        joined: Info = {}
        for key, mask_key, owners, column, parts in plan:
            joined[key] = self._join(parts, masks) if column is None else column(self, key, parts)
            if owners not in masks:
                masks[owners] = self._mask(owners)
            # An env's own `_key` is data, so the mask of its `key` must not replace it.
            joined.setdefault(mask_key, masks[owners].copy())
        return joined

    def _mask(self, owners: tuple[int, ...]) -> Array:
        mask = np.zeros(self._count, np.bool_)
        for owner in owners:
            places = self.groups[owner].places
            mask[_ALL if type(places) is range else places] = True
        return mask

    # Three ways to a key's column. `parts` has each group's number, and its node for that key.

    def _of_alike_fields(self, key: str, parts: list[tuple[int, Field]]) -> Array:
        column = None
        for owner, field in parts:
            group = self.groups[owner]
            values = field.stacked(group.records) if field.is_boxed else group.records[field.name]
            if len(values) == self._count:
                return values.copy()
            if column is None:
                column = blank(self._count, values.shape[1:], values.dtype)
            column[group.places] = values
        return column  # type: ignore[return-value]

    def _of_mixed_fields(self, key: str, parts: list[tuple[int, Field]]) -> Any:
        arrays = [field.stacked(self.groups[owner].records) for owner, field in parts]
        is_alike = len({(array.shape[1:], array.dtype.hasobject) for array in arrays}) == 1
        if not is_alike or (dtype := exact_dtype(arrays)) is None:
            return self._of_values(key, parts)
        column = blank(self._count, arrays[0].shape[1:], dtype)
        for (owner, _), array in zip(parts, arrays, strict=True):
            column[self.groups[owner].places] = array
        return column

    def _of_values(self, key: str, parts: list[tuple[int, Any]]) -> Any:
        pairs = [pair for owner, node in parts for pair in self.groups[owner].by_place(node)]
        places, values = zip(*sorted(pairs, key=operator.itemgetter(0)), strict=True)
        return join_values(key, list(places), values, self._count)


class _Key(NamedTuple):
    """How to join one key. For a dict there is no `column`, and `parts` is the plan of its keys."""

    key: str
    mask_key: str
    owners: tuple[int, ...]
    column: Any
    parts: Any


@functools.lru_cache(maxsize=256)
def _plan_of(only_own: bool, *forms: Form) -> list[_Key] | None:
    if any(form.was_restarted or type(form.info) is not dict for form in forms):
        return None
    return _plan(forms, [(at, f.info if only_own else f.shown) for at, f in enumerate(forms)])


def _plan(forms: Sequence[Form], branches: list[tuple[int, Any]]) -> list[_Key]:
    by_key: dict[str, list[tuple[int, Any]]] = {}
    for owner, branch in branches:
        for key, node in branch.items():
            by_key.setdefault(key, []).append((owner, node))
    plan = []
    for key, parts in by_key.items():
        kinds = {type(node) for _, node in parts} if key != FINAL_OBS else None
        how: tuple[Any, Any] = Infos._of_values, parts
        if kinds == {dict}:
            how = None, _plan(forms, parts)
        elif kinds == {Field}:
            types = {(forms[at].dtype[node.name], node.is_boxed) for at, node in parts}
            how = Infos._of_alike_fields if len(types) == 1 else Infos._of_mixed_fields, parts
        plan.append(_Key(key, "_" + key, tuple(owner for owner, _ in parts), *how))
    return plan
