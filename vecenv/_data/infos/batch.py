"""The infos of one result, copied out of the sheet. They become dicts only if someone asks."""

from __future__ import annotations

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


class Ending(NamedTuple):
    """An episode's last observation and info, when its row already holds the next episode's."""

    observation: Any
    info: Info


class Group:
    """The records of one form. `places` are those of their rows in the result, ascending."""

    __slots__ = ("data", "form", "loose", "places", "records")

    def __init__(self, form: Form, places: Any, data: bytes, loose: Sequence[Any]) -> None:
        self.form, self.places, self.data, self.loose = form, places, data, loose
        self.records: Any = np.frombuffer(data, form.dtype) if data else None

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
        lost = [group for group in self.groups if group.form.was_restarted]
        return sorted(place for group in lost for place in group.listed_places()) if lost else []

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
        parts = []
        for group in self.groups:
            form = group.form
            if form.was_restarted or type(form.info) is not dict:
                return join_rows(self.own() if only_own else self.shown())
            parts.append((group, form.info if only_own else form.shown))
        return self._join(parts)

    def _join(self, parts: list[tuple[Group, Any]]) -> Info:
        by_key: dict[str, list[tuple[Group, Node]]] = {}
        for group, branch in parts:
            for key, node in branch.items():
                by_key.setdefault(key, []).append((group, node))
        joined: Info = {}
        owners, mask = None, None
        for key, nodes in by_key.items():
            if (groups := [group for group, _ in nodes]) != owners:
                owners, mask = groups, self._mask(groups)
            joined[key] = self._column(key, nodes)
            # An env's own `_key` is data, so the mask of its `key` must not replace it.
            joined.setdefault("_" + key, mask.copy())  # type: ignore[union-attr]
        return joined

    def _mask(self, groups: list[Group]) -> Array:
        mask = np.zeros(self._count, np.bool_)
        if len(groups[0].places) == self._count:
            mask.fill(True)
        else:
            for group in groups:
                mask[group.places] = True
        return mask

    def _column(self, key: str, nodes: list[tuple[Group, Any]]) -> Any:
        kinds = {type(node) for _, node in nodes} if key != FINAL_OBS else None
        if kinds == {dict}:
            return self._join(nodes)
        if kinds == {Field}:
            arrays = [node.stacked(group.records) for group, node in nodes]
            if len(arrays[0]) == self._count:
                return arrays[0].copy()
            shape = arrays[0].shape[1:]
            is_alike = len({(each.shape[1:], each.dtype.hasobject) for each in arrays}) == 1
            if is_alike and (dtype := exact_dtype(arrays)) is not None:
                column = blank(self._count, shape, dtype)
                for (group, _), array in zip(nodes, arrays, strict=True):
                    column[group.places] = array
                return column
        pairs = [pair for group, node in nodes for pair in group.by_place(node)]
        places, values = zip(*sorted(pairs, key=operator.itemgetter(0)), strict=True)
        return join_values(key, list(places), values, self._count)
