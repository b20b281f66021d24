"""Storing a survey: keys for the envs' pickles to hold, and copies of what a load may need."""

from __future__ import annotations

import bisect
import ctypes
import functools
import logging
import sys
import threading
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from vecenv import _generators as generators
from vecenv._checkpoint.capture import fields, layers, mujoco
from vecenv._checkpoint.capture.in_place import Saving
from vecenv._checkpoint.capture.large_arrays import LARGE_BYTES
from vecenv._checkpoint.capture.pickling import (
    Packed,
    can_pack,
    can_pack_plainly,
    may_have_effects,
    pack,
    pack_plainly,
)
from vecenv._checkpoint.capture.views import lies_in
from vecenv._checkpoint.outside.literals import stored_literals
from vecenv._checkpoint.outside.process import Process, held_by_cache, is_running_iterator
from vecenv._checkpoint.outside.survey import Survey
from vecenv._data.values import address, owner_of
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach import objects
from vecenv._reach.inventory import Inventory, is_connection
from vecenv._sharing import is_tensor

Key = tuple[Any, ...]

_MEMORY = (np.ndarray, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_BY_VALUE = (tuple, frozenset, functools.partial, logging.Logger)
_MOST_BYTES_IN_CALLER = 1 << 24
"""In the caller's process, nothing shows whether the envs change an object that none of them holds.

So a state has a copy of it, for `force=True`. A larger one is only compared.
"""


def _can_be_linked(value: Any) -> bool:
    """Of anything else, a copy that holds the same objects is as good, or pickle finds it."""
    kind = type(value)
    if objects.is_value(value) or objects.is_code(value) or issubclass(kind, _BY_VALUE):
        return False
    if kind in (object, objects.CACHED) or fields.is_method(value) or mujoco.is_struct(value):
        return False
    return not (generators.global_source(value) or value is sys.stdout or value is sys.stderr)


def _is_shared_memory(value: Any) -> bool:
    """Pickle refuses the other connections by itself, or finds them by name."""
    return is_connection(value) and (is_tensor(value) or isinstance(value, _MEMORY))


class OutsideSaver:
    """For the envs of one process. A selection, which is not whole, stores only what they hold."""

    def __init__(self, process: Process, saving: Saving, is_whole: bool) -> None:
        self._process, self._is_whole = process, is_whole
        self._saving = saving.with_outside(self)
        self._survey = survey = Survey(process, saving.exclusions)
        self._nodes, self._objects = survey.nodes, survey.objects
        self._lock = threading.RLock()
        self._inventories: dict[int, Inventory] = {}
        self._owners: dict[int, int] = {}
        """For the `id` of each object inside a leaf, the first leaf that has it."""
        self._cells: dict[int, Key] = {}
        self._wanted: dict[int, set[int]] = {}
        """The nodes that need a copy, each with the places in it that some pickle refers to."""
        self._unpacked: set[int] = set()
        self._packing: int | None = None
        for number, (node, value) in enumerate(zip(self._nodes, self._objects, strict=True)):
            if "digest" in node and not objects.is_value(value):
                self._register_leaf(number, process.inventory(value))
            elif "fields" in node and type(value) is types.FunctionType:
                for name, cell in fields.cells_of(value).items():
                    if name in node["fields"]:
                        self._cells.setdefault(id(cell), ("cell", number, name))
        kinds = {type(value) for value in self._objects}
        for inventory in self._inventories.values():
            kinds.update(code for code in inventory.code.values() if isinstance(code, type))
        self.holds_mujoco_spec = any(map(mujoco.is_class_of_spec, kinds))
        self._add_owners_of_views()
        self._arrays = self._arrays_by_owner()
        self._data_sets: set[int] = set()
        self._add_data_sets()
        self._add_nameless()

    def _register_leaf(self, number: int, inventory: Inventory) -> None:
        node, places = self._nodes[number], inventory.numbers
        self._inventories[number] = inventory
        named = self._survey.numbers
        inside = (places.keys() & named.keys()) - {id(self._objects[number])}
        node["members"] = {places[key]: named[key] for key in inside}
        borrowed = {key: self._owners[key] for key in places.keys() & self._owners.keys()}
        node["borrows"] = {owner for key, owner in borrowed.items() if key not in named}
        self._owners.update(dict.fromkeys(places, number))
        self._owners.update(borrowed)

    def _add_owners_of_views(self) -> None:
        """After `LOG.append(self.state[:2])`, the env's `state` and that view must stay linked."""
        # An array that a cache has handed to the envs is a data set, and no state of theirs.
        caches = [value for value in self._objects if type(value) is objects.CACHED]
        cached = {id(part) for cache in caches for part in held_by_cache(cache)}
        for number, inventory in list(self._inventories.items()):
            if id(np.ndarray) not in inventory.code:
                continue
            owners = [owner_of(part) for part in inventory.objects if type(part) is np.ndarray]
            for owner in owners:
                is_outside = id(owner) in self._survey.numbers or id(owner) in self._owners
                if self._survey.held.has(owner) and not (is_outside or id(owner) in cached):
                    self._add_rootless(owner, self._process.inventory(owner))
                if "digest" not in self._nodes[self._owners.get(id(owner), number)]:
                    # A load makes the owner anew, so even an equal view in the target will not do.
                    self._nodes[number]["digest"] = ""

    def _add_data_sets(self) -> None:
        """An env's own long list of records is stored as a leaf too, only because that is quick."""
        for value in self._survey.held.data_sets:
            inventory = self._process.inventory(value)
            is_own = all(
                inventory.numbers.keys().isdisjoint(known.keys())
                for known in (self._survey.numbers, self._owners)
            )
            if is_own and type(value) is not tuple and can_pack_plainly(inventory):
                number = self._survey.numbers[id(value)] = self._add_rootless(value, inventory)
                self._data_sets.add(number)

    def _add_rootless(self, value: Any, inventory: Inventory) -> int:
        self._nodes.append({"type": type(value).__name__, "label": "data", "shown": "an object"})
        self._objects.append(value)
        self._register_leaf(len(self._nodes) - 1, inventory)
        return len(self._nodes) - 1

    def _add_nameless(self) -> None:
        """What several envs hold, and nothing else leads to, is made once again by a load."""
        shared = []
        for key, value in self._survey.held.shared.items():
            is_outside = key in self._survey.numbers or key in self._owners
            is_large = isinstance(value, np.ndarray) and owner_of(value).nbytes >= LARGE_BYTES
            if _can_be_linked(value) and not (is_outside or is_large or is_connection(value)):
                shared.append(value)
        if shared and not can_pack(shared, self._saving):
            # Each env's own pickle will then fail, and its refusal names the attribute.
            shared = [value for value in shared if can_pack(value, self._saving)]
        if shared:
            self._add_rootless(
                shared, Inventory(shared, self._process.own_objects, with_digest=False)
            )

    def _arrays_by_owner(self) -> dict[int, list[tuple[int, int, Any]]]:
        """The arrays without gaps, by the `id` of their memory's owner, and sorted by address."""
        arrays: dict[int, list[Any]] = {}
        candidates = [value for value in self._objects if isinstance(value, np.ndarray)]
        for inventory in self._inventories.values():
            if id(np.ndarray) in inventory.code:
                candidates += [value for value in inventory.objects if type(value) is np.ndarray]
        for array in candidates:
            if array.size and not array.dtype.hasobject and array.flags.forc:
                owner = owner_of(array)
                # Where a view covers all of its owner, the owner is sorted first.
                entry = address(array), -array.nbytes, array is not owner, array
                arrays.setdefault(id(owner), []).append(entry)
        for key, own in arrays.items():
            outermost: list[tuple[int, int, Any]] = []
            for start, size, _, array in sorted(own, key=lambda entry: entry[:3]):
                if not outermost or start - size > outermost[-1][1]:
                    outermost.append((start, start - size, array))
            arrays[key] = outermost
        return arrays

    # What a pickle asks

    def key_for(self, value: Any) -> Key | None:
        """What a pickle is to hold in place of this object, if that is from outside."""
        key = id(value)
        if key in self._process.places:
            return "layer of", *self._process.places[key]
        number, place = self._survey.numbers.get(key), None
        if number is None:
            if key in self._cells:
                _, function, name = self._cells[key]
                if (part := self._nodes[function]["fields"][name]) is not None:
                    self._want(part)
                return self._cells[key]
            number = self._owners.get(key)
            if number is None or number == self._packing:
                return None
            place = self._inventories[number].numbers[key]
        elif number == self._packing and "blank" not in self._nodes[number]:
            return None
        if not _can_be_linked(value):
            return None
        self._want(number, place)
        return "data set" if number in self._data_sets else "outside", number, place

    def array_around(self, view: Any) -> Any:
        """The array from outside in whose memory this view lies, if there is one."""
        if own := self._arrays.get(id(owner_of(view))):
            at = bisect.bisect_right(own, address(view), key=lambda entry: entry[0]) - 1
            array = own[at][2]
            # The copy of an array must not refer to that array, as that of `a.reshape(2, 3)` would
            # by way of `a`.
            node = self._survey.numbers.get(id(array), self._owners.get(id(array)))
            if node != self._packing and lies_in(view, array):
                return array
        return None

    def node_of(self, value: Any) -> int | None:
        return self._survey.numbers.get(id(value))

    def _want(self, number: int, place: int | None = None) -> None:
        with self._lock:
            pending = [number]
            for each in pending:
                if each not in self._wanted:
                    self._wanted[each] = set()
                    self._unpacked.add(each)
                    inner = self._nodes[each].get("fields", {}).values()
                    pending += [part for part in inner if part is not None]
            if place is not None and place not in self._wanted[number]:
                self._wanted[number].add(place)
                self._unpacked.add(number)

    # Copies

    def finish(self) -> dict[str, Any]:
        """After the envs' own captures. A worker leaves out large leaves that no env holds."""
        source: dict[str, Any] = {"is_whole": self._is_whole, "members": list(self._process.envs)}
        if not (self._is_whole or self._wanted):
            return source | {"nodes": [], "roots": [], "left_out": [], "must_be_exact": False}
        self._pack_wanted(are_held=True)
        left_out = self._want_small_nodes() if self._is_whole else []
        if not self._process.is_worker:
            sizes = {number: self._inventories[number].num_bytes for number in left_out}
            self.add_copies(n for n, size in sizes.items() if size <= _MOST_BYTES_IN_CALLER)
            left_out = []
        self._pack_wanted()
        save_themselves = all(map(layers.saves_itself, self._process.envs.values()))
        builders, held = self._survey.builders if self._is_whole else {}, self._survey.held
        return source | {
            "nodes": self._nodes,
            "roots": self._survey.roots,
            "literals": stored_literals(
                builders, self._process, self._saving.exclusions, held.contains_text
            ),
            "left_out": sorted(set(left_out) - self._wanted.keys()),
            "must_be_exact": self._is_whole and self._saving.exact and not save_themselves,
        }

    def _want_small_nodes(self) -> list[int]:
        """Returns the large ones that no env holds, which may need no copy."""
        large = []
        for number, node in enumerate(self._nodes):
            for part in node.get("fields", {}).values():
                if part is None or part in self._wanted:
                    continue
                if self._is_large(part):
                    large.append(part)
                else:
                    self._wanted[part] = set()
                    self._unpacked.add(part)
            self._note_problem(number)
        return large

    def add_copies(self, numbers: Iterable[int]) -> dict[int, dict[str, Any]]:
        """Returns the nodes that this has changed."""
        for number in numbers:
            self._want(number)
        return {number: self._nodes[number] for number in self._pack_wanted()}

    def _is_large(self, number: int) -> bool:
        return number in self._inventories and self._inventories[number].num_bytes >= LARGE_BYTES

    def _note_problem(self, number: int) -> None:
        node, value = self._nodes[number], self._objects[number]
        if number in self._survey.used_by_envs and not node.get("is_excluded"):
            parts = [value] if node.get("stays") else []
            if number in self._inventories:
                parts = self._inventories[number].unpicklable
            if any(map(is_running_iterator, parts)):
                node["problem"] = "nobody can see how far a running iterator has got"

    def _pack_wanted(self, are_held: bool = False) -> list[int]:
        """A leaf refers only to places in earlier ones, so the last comes first."""
        done = []
        while self._unpacked:
            for number in sorted(self._unpacked, reverse=True):
                self._unpacked.discard(number)
                node, self._packing = self._nodes[number], number
                try:
                    self._pack(number, are_held)
                except Exception as error:
                    pass_on_interrupt(error)
                    node.pop("copy", None)
                    node["error"] = str(error)
                done.append(number)
        self._packing = None
        return done

    def _pack(self, number: int, is_held: bool) -> None:
        node, value = self._nodes[number], self._objects[number]
        if type(value) in objects.SCALARS:
            node["value"] = value
            return
        if node.get("stays"):
            # A target may lack shared memory that `set_attr` gave. Its env then gets a copy.
            is_array = type(value) is np.ndarray
            if is_held and (is_array or is_tensor(value)) and not node.get("is_excluded"):
                copy = np.array(value) if is_array else value
                node["copy"] = pack((copy, {}), self._saving.with_outside(None), root=self)
            return
        hooks = (getattr(type(value), name, None) for name in ("__getstate__", "__reduce__"))
        pickles_itself = "fields" not in node and any(map(may_have_effects, hooks))
        if not pickles_itself and (form := fields.form_of_blank(value)):
            if may_have_effects(getattr(type(value), "__del__", None)):
                raise TypeError(f"a load would drop a {node['type']}, and so run its `__del__`")
            node["blank"] = self._blank(form)
            if "fields" in node:
                return
        inventory = self._inventories.get(number)
        inside = {at: inventory.objects[at] for at in self._wanted[number]} if inventory else {}
        node["types"] = {at: type(part).__name__ for at, part in inside.items()}
        if inventory and not inventory.is_plain and any(map(_is_shared_memory, inventory.objects)):
            raise TypeError("a copy of the shared memory in there would no longer be shared")
        node["layout"], node["place"] = fields.layout_of(value), fields.place_of_view(value)
        payload = fields.payload_of(value, "blank" in node), inside
        if inventory and can_pack_plainly(inventory) and not (node["members"] or node["borrows"]):
            node["copy"] = pack_plainly(payload, list(inventory.record_classes), self._saving)
        else:
            node["copy"] = pack(payload, self._saving, root=self)
        if isinstance(value, np.ndarray):
            node["is_view"] = self.array_around(value) is not None

    def _blank(self, form: tuple[Any, ...]) -> Packed:
        key = "blank", *map(id, form)
        if key not in self._saving.definitions:
            self._saving.definitions[key] = pack(form, self._saving.with_outside(None)), form
        return self._saving.definitions[key][0]  # type: ignore[no-any-return]
