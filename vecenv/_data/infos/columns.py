"""The infos of one result, as a copy of their columns. They become dicts only if someone asks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos.entries import Ending, Entries, Infos
from vecenv._data.infos.patterns import Key, Pattern
from vecenv._data.infos.rows import PYTHON_NUMBERS, Info, join_values
from vecenv._data.infos.table import BOXED_BOOLS, ROOT, Column, Loose
from vecenv._data.values import Array, object_array


class ColumnInfos(Infos):
    """`cells` are by the number of their column. `joined` gives those very arrays away."""

    _rows: Infos | None = None

    def __init__(
        self, pattern: Pattern, cells: dict[int, Array], loose: Mapping[int, list[Loose]]
    ) -> None:
        """`loose` is by place."""
        self._pattern, self._cells, self._loose = pattern, cells, loose
        if pattern.outline.has_restarts:
            self.restarted = self._by_row().restarted

    # As Gymnasium's dict of arrays

    def joined(self, only_own: bool = False) -> Info:
        pattern, cells = self._pattern, self._cells
        outline = pattern.outline
        if only_own or outline.needs_rows:
            return super().joined(only_own)
        frame, pattern.spare_frame = pattern.spare_frame or pattern.new_frame(), None
        pattern.is_joined = True
        for parent, key, number in outline.plain:
            frame[parent][key] = cells[number]
        for each in outline.others:
            frame[each.parent][each.key] = (
                self._boxed(each) if each.is_one_column else self._mixed(each)
            )
        return frame[ROOT]

    def _boxed(self, key: Key) -> Array:
        """Gymnasium keeps text and NumPy's bools in arrays of objects."""
        column, pattern = key.columns[0], self._pattern
        cells = self._cells[column.number]
        if column.kind is np.bool_:
            return BOXED_BOOLS.take(cells)
        raw, last = cells.tobytes(), pattern.last_text.get(column.number)
        if not last or last[0] != raw:
            boxed = object_array([*map(bytes.decode, cells.tolist())])
            boxed[~pattern.masks[column.number]] = None
            last = pattern.last_text[column.number] = raw, boxed
        return last[1].copy()

    def _mixed(self, key: Key) -> Any:
        by_place = {place: self._loose[place][index][-1] for place, index in key.loose.items()}
        for column in key.columns:
            own = self._pattern.places_of(column)
            by_place.update(zip(own, self._values(column, own), strict=True))
        places = sorted(by_place)
        values = [by_place[place] for place in places]
        return join_values(key.key, places, values, self._pattern.count)

    # As a dict for each row

    def own(self) -> list[Info]:
        return self._by_row().own()

    def endings(self) -> dict[int, Ending]:
        return self._by_row().endings() if self._pattern.outline.has_endings else {}

    def _by_row(self) -> Infos:
        if not self._rows:
            self._rows = Infos(self.entries(), self._pattern.count)
        return self._rows

    def entries(self) -> Entries:
        return self._dicts(ROOT, self._pattern.places_with_entry)

    def _dicts(self, parent: int, places: Sequence[int]) -> dict[int, Info]:
        """Those of this column, at places that have one."""
        dicts: dict[int, Info] = {place: {} for place in places}
        for _, key, column, own_places, index in self._pattern.runs.get(parent, ()):
            if parent != ROOT:
                own_places = [place for place in own_places if place in dicts]
            if not own_places:
                continue
            if not column:
                (place,) = own_places
                dicts[place][key] = self._loose[place][index][-1]
                continue
            values = self._values(column, own_places)
            for place, value in zip(own_places, values):  # noqa: B905 - a keyword makes `zip` slow
                dicts[place][key] = value
        return dicts

    def _values(self, column: Column, places: Sequence[int]) -> Iterable[Any]:
        """What the envs at these places gave."""
        if column.kind is dict:
            return self._dicts(column.number, places).values()
        cells = self._cells[column.number]
        if column.kind is np.ndarray:
            return [cells[place, ...].copy() for place in places]
        if column.kind is str:
            return [cells.item(place).decode() for place in places]
        if column.kind is np.bool_:
            cells = BOXED_BOOLS.take(cells)
        if len(places) < len(cells):
            cells = cells.take(places)
        return cells.tolist() if column.kind in PYTHON_NUMBERS else cells.flat
