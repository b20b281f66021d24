"""The records of all rows: a shard writes them, and the caller copies those of a result."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np

from vecenv._data.infos.batch import Ending, Group, Infos
from vecenv._data.infos.forms import (
    HAS_ENDING,
    NARROWEST,
    WAS_RESTARTED,
    Form,
    Outline,
    flatten,
    form_of,
)
from vecenv._data.infos.rows import FINAL_INFO, FINAL_OBS, Info
from vecenv._data.values import Array, snapshot

Notes = dict[int, tuple[Any, bytes | None, list[Any] | None]]
"""By row, for a reply: the form if it is new and else its id; the record, if the caller cannot see
it; and the loose values."""

_MOST_FORMS = 256
"""For each shard. Past that, as when keys never repeat, a new form is loose as a whole."""


def table_widths(room: int) -> list[int]:
    """Those of the tables that take records of up to `room` bytes."""
    return [NARROWEST << table for table in range(((room - 1) // NARROWEST).bit_length() + 1)]


class InfoSheet:
    """`form_ids` and each of the `tables` have a row for each env."""

    def __init__(self, form_ids: Array, tables: list[Array]) -> None:
        self.form_ids, self._tables, self.room = form_ids, tables, tables[-1].shape[1]
        self.ids: Any = form_ids.data
        self.memories: list[Any] = [table.reshape(-1).data for table in tables]
        self.forms: dict[int, Form] = {}
        self.loose: dict[int, list[Any]] = {}
        self._rows = np.arange(len(form_ids))

    def absorb(self, notes: Notes) -> None:
        for row, (form, record, loose) in notes.items():
            if type(form) is int:
                form = self.forms[form]
            else:
                self.forms[form.id] = form
            if record is not None:
                self.ids[row], start = form.id, row * form.width
                self.memories[form.table][start : start + form.size] = record
            if loose:
                self.loose[row] = loose

    def take(self, index: Any, form_ids: Array | None = None) -> Infos | None:
        """A copy of the rows that `index` picks, unless none has an info."""
        ids = self.form_ids[index] if form_ids is None else form_ids
        raw, count = ids.tobytes(), len(ids)
        if raw == raw[:8] * count:
            if not (count and (form_id := ids.item(0))):
                return None
            return Infos([self._group(form_id, range(count), index)], count)
        rows, groups = self._rows[index], []
        for form_id in dict.fromkeys(ids.tolist()):
            if form_id:
                places = (ids == form_id).nonzero()[0]
                groups.append(self._group(form_id, places, rows[places]))
        return Infos(groups, count)

    def _group(self, form_id: int, places: Any, index: Any) -> Group:
        form = self.forms[form_id]
        loose = [self.loose[row] for row in self._rows[index].tolist()] if form.loose else ()
        table = self._tables[form.table]
        records = table[index] if type(index) is slice else table.take(index, 0)
        return Group(form, places, records.tobytes(), loose)


class InfoWriter:
    """A shard's side, whose rows are numbered from 0."""

    def __init__(self, sheet: InfoSheet, is_shared: bool) -> None:
        self._sheet, self._is_shared = sheet, is_shared
        self._ids, self._memories, self._room = sheet.ids, sheet.memories, sheet.room
        self._no_ids = np.zeros_like(sheet.form_ids).data
        self._forms: dict[Outline, Form] = {}
        self._flat: dict[tuple[Any, ...], Form] = {}
        """By keys and types, the forms of infos that hold only numbers and arrays."""
        self._told: set[int] = set()
        self._need_no_note: set[Form] = set()
        self.latest: dict[int, Form | None] = dict.fromkeys(range(len(self._ids)))
        """The form of each row's info, which outlasts its id in the sheet. At first the sheet may
        hold the ids of a worker that was lost."""
        self.unsent: list[int] = []
        """The rows of which the next reply must say something."""

    def clear(self, rows: Iterable[int] | None) -> None:
        """These rows, or all, are about to get new observations."""
        if rows is None:
            self._ids[:], self.latest = self._no_ids, {}
        for row in rows or ():
            self._ids[row] = 0
            self.latest.pop(row, None)

    def hide(self, rows: Iterable[int]) -> None:
        """The next result shows no info in these rows, though each keeps its latest."""
        for row in rows:
            self._ids[row] = 0

    def write_all(self, infos: dict[int, Info]) -> None:
        """By row. The commonest info needs no `flatten`, and `write` is written out for it."""
        ids, latest, memories, flat = self._ids, self.latest, self._memories, self._flat
        for row, info in infos.items():
            values: Any = info.values()
            form = flat.get(shortcut := (*info, *map(type, values)))
            if form and (not form.arrays or (values := form.with_bytes(values))):
                try:
                    form.pack_into(memories[form.table], row * form.width, *values)
                    ids[row], latest[row] = form.id, form
                    if form not in self._need_no_note:
                        self.unsent.append(row)
                    continue
                except struct.error:
                    pass
            form = self.write(row, info)
            if not (form.loose or dict in shortcut or str in shortcut):
                flat[shortcut] = form

    def write(
        self, row: int, info: Info, ending: Ending | None = None, was_restarted: bool = False
    ) -> Form:
        """Loose values are kept as they are, so the info must be a copy."""
        marks = HAS_ENDING * bool(ending) | WAS_RESTARTED * was_restarted
        dicts = [{FINAL_OBS: ending.observation, FINAL_INFO: ending.info}] if ending else []
        dicts.append(info)
        outline, values = [marks], []  # type: ignore[var-annotated]
        for each in dicts:
            flatten(each, outline, values)
        form = self._forms.get(key := tuple(outline)) or self._add_form(key, info)
        if not (form and self._pack(row, form, values)):
            form = form_of((marks, *[object] * len(dicts)), self._room)
            self._sheet.forms[form.id] = form
            self._pack(row, form, dicts)
        return form

    def _add_form(self, outline: Outline, info: Info) -> Form | None:
        if len(self._forms) >= _MOST_FORMS or any(type(key) is not str for key in info):
            return None
        form = form_of(outline, self._room)
        self._forms[outline] = self._sheet.forms[form.id] = form
        return form

    def _pack(self, row: int, form: Form, values: list[Any]) -> bool:
        if form.loose:
            self._sheet.loose[row] = [values[place] for place in form.loose]
            for place in form.loose:
                values[place] = b""
        for place, encode in form.encoders:
            values[place] = encode(values[place])
        try:
            form.pack_into(self._memories[form.table], row * form.width, *values)
        except struct.error:
            return False  # An int wider than 64 bits.
        self._ids[row], self.latest[row] = form.id, form
        if form not in self._need_no_note:
            self.unsent.append(row)
        return True

    def notes(self, first_row: int, copies: bool) -> Notes:
        """`copies` keeps the caller from changing our latest infos through its result."""
        notes: Notes = {}
        for row in self.unsent:
            if form := self.latest.get(row):
                start, loose = row * form.width, self._sheet.loose[row] if form.loose else None
                record = self._memories[form.table][start : start + form.size]
                notes[first_row + row] = (
                    form.id if form.id in self._told else form,
                    None if self._is_shared else record.tobytes(),
                    snapshot(loose) if copies else loose,
                )
                self._told.add(form.id)
                if self._is_shared and not form.loose:
                    self._need_no_note.add(form)
        self.unsent = []
        return notes

    def tell_forms_again(self) -> None:
        """The caller may have dropped a reply."""
        self._told, self._need_no_note = set(), set()

    def groups(self, first_row: int) -> tuple[Group, ...]:
        """A copy of what the last step has written, with the places that it has in the pool."""
        groups = infos.groups if (infos := self._sheet.take(slice(None))) else []
        for group in groups:
            places, group.loose = group.places, group.loose and snapshot(group.loose)
            is_all = type(places) is range
            group.places = (
                range(first_row, first_row + len(places)) if is_all else places + first_row
            )
        return tuple(groups)

    def latest_infos(self) -> Infos:
        """Those that came with the rows' observations, for a rollout or a save."""
        forms = map(self.latest.get, range(count := len(self._ids)))
        ids = np.array([form.id if form else 0 for form in forms], np.int64)
        infos = self._sheet.take(slice(None), ids) or Infos([], count)
        for group in infos.groups:
            group.loose = snapshot(group.loose)
        return infos
