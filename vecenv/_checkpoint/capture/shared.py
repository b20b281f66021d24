"""Objects that an env shares with the program, another env, a module or a class.

Such an object is stored as an *entry*: its names in the `Snapshot`, and its contents. A load finds
the target's own object by those names, and gives it the contents in place. So no link is cut. Only
an object that the target lacks is made anew, once for each process.
"""

from __future__ import annotations

import collections
import io
import logging
import sys
import threading
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv import _generators as generators
from vecenv._checkpoint.capture import layers, mujoco, settings
from vecenv._checkpoint.capture.in_place import Saving
from vecenv._checkpoint.capture.large_arrays import LARGE_BYTES
from vecenv._checkpoint.capture.pickling import is_users_code, pack
from vecenv._data.values import owner_of
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach import objects
from vecenv._reach.digests import digest
from vecenv._reach.objects import Contents, Path, name_path
from vecenv._reach.reach import values_of
from vecenv._reach.snapshot import Snapshot, is_namespace

Entry = dict[str, Any]
Given = Mapping[int, Mapping[str, Any]]
"""For each env, what the program has handed it by `set_attr` or `call`, by name."""

_NEIGHBOURS_TO_ASK = 2
_BY_VALUE = (tuple, frozenset, types.MethodType, staticmethod, classmethod, property)


def _can_be_shared(value: Any) -> bool:
    """Of anything else, a copy that holds the same objects is as good."""
    kind = type(value)
    if objects.is_value(value) or objects.is_code(value) or issubclass(kind, _BY_VALUE):
        return False
    if issubclass(kind, np.ndarray):
        return owner_of(value) is value
    is_special = kind is object or kind.__name__ == "partial" or mujoco.is_struct(value)
    is_found_by_pickle = issubclass(kind, logging.Logger) or generators.global_source(value)
    return not (is_special or is_found_by_pickle or value is sys.stdout or value is sys.stderr)


def stays_as_it_is(value: Any) -> bool:
    """Whether a load only links to it: it leads out of the process, as shared memory or a log."""
    mode = getattr(value, "mode", None) if issubclass(type(value), io.IOBase) else None
    return mode in ("w", "wb", "a", "ab", "x", "xb") or objects.is_shared_on_purpose(value)


def _is_leaf(contents: Contents | None) -> bool:
    return contents is None or contents.data is not None


def _blank_of(value: Any, entry: Entry) -> Any:
    """The class of an empty object that could take its contents, and what that must know."""
    if not entry.get("can_be_made"):
        return None
    if type(value) is types.CellType:
        return None, "cell"
    if isinstance(value, np.ndarray):
        return None, value.shape
    is_default = isinstance(value, collections.defaultdict)
    is_queue = isinstance(value, collections.deque)
    return type(value), value.default_factory if is_default else value.maxlen if is_queue else None


class SharedSaver:
    """For the envs `saved` of one process. Unless it is `whole`, no variable's change is stored."""

    def __init__(
        self,
        snapshot: Snapshot,
        envs: Mapping[int, Any],
        saved: list[int],
        given: Given,
        saving: Saving,
        is_whole: bool,
    ) -> None:
        self._snapshot, self._envs, self._given, self._saving = snapshot, envs, given, saving
        self._saved, self._is_whole = saved, is_whole
        self._entries: list[Entry] = []
        self._objects: list[Any] = []
        self._numbers: dict[int, int] = {}
        self._has_gaps = False
        """Whether a change has been left out, because it cannot be captured."""
        self._lock = threading.RLock()
        self._layers = {
            id(layer): (member, path, layer)
            for member in saved
            for path, layer in layers.find_layers(envs[member]).items()
        }
        self._given_paths = {
            member: {id(v): path for path, v, _ in objects.walk(roots, objects.LONGEST)}
            for member in saved
            if (roots := {f"given {name}": v for name, v in given.get(member, {}).items()})
        }
        self._named = {key for paths in self._given_paths.values() for key in paths}
        self._named.update(snapshot.nodes)
        self._changed = snapshot.changed(only_variables=not is_whole)
        self._held = {member: self._walk_env(envs[member]) for member in saved}
        self._labels = {id(v): (p[0][1], *p[1:]) for own in self._held.values() for p, v in own}
        """For messages: the attribute that leads to each object."""
        self._later = self._made_later()
        self.holds_mujoco_spec = any(mujoco.is_spec(n.value) for n in snapshot.nodes.values())

    def _look_outside_named(self, value: Any) -> Contents | None:
        is_end = id(value) in self._named or id(value) in self._layers or isinstance(value, type)
        return (
            None
            if is_end and not issubclass(type(value), _BY_VALUE)
            else objects.contents_of(value)
        )

    def _walk_env(self, env: Any) -> list[tuple[Path, Any]]:
        found = objects.walk(layers.saved_attributes(env), 2000, self._look_outside_named)
        return [(path, value) for path, value, _ in found]

    def _made_later(self) -> dict[int, Path | None]:
        """The objects without a name that have several holders, each with a path to it now."""
        others = (env for member, env in self._envs.items() if member not in self._held)
        neighbours = [self._walk_env(env) for _, env in zip(range(_NEIGHBOURS_TO_ASK), others)]  # noqa: B905
        holders = collections.Counter(
            id(value)
            for held in (*self._held.values(), *neighbours)
            for _, value in held
            if type(value) not in objects.SCALARS and id(value) not in self._named
        )
        paths: dict[int, Path | None] = {key: None for key, count in holders.items() if count > 1}
        for changed in self._changed:
            start, contents = self._snapshot.paths.get(id(changed)), objects.contents_of(changed)
            parts = dict(objects.parts(changed, contents)) if contents else {}
            for path, value, _ in objects.walk(parts, objects.LONGEST, self._look_outside_named):
                if id(value) in holders:
                    paths[id(value)] = start and (*start, *path)
        return paths

    def key_for(self, value: Any) -> tuple[Any, ...] | None:
        """What a pickle is to hold in place of this object, if it is shared."""
        key = id(value)
        if key in self._layers:
            return "layer of", *self._layers[key][:2]
        if not (key in self._named or key in self._later) or not _can_be_shared(value):
            return None
        if key not in self._named and getattr(value, "nbytes", 0) >= LARGE_BYTES:
            return None  # It is stored and loaded once anyway.
        with self._lock:
            if key not in self._numbers:
                self._add(value)
            return "shared", self._numbers[key]

    def _add(self, root: Any) -> None:
        """Entries for it and for the shared objects in it: all of them, or none if it raises."""

        def look(value: Any) -> Contents | None:
            is_end = id(value) in self._numbers or id(value) in self._layers
            return None if is_end or isinstance(value, type) else objects.contents_of(value)

        found = [
            (value, self._entry(value))
            for _, value, _ in objects.walk({"": root}, 10**9, look)
            if id(value) not in self._numbers
            and id(value) not in self._layers
            and (id(value) in self._named or id(value) in self._later)
            and _can_be_shared(value)
        ]
        for value, entry in found:
            self._numbers[id(value)] = len(self._entries)
            self._entries.append(entry)
            self._objects.append(value)

    def _entry(self, value: Any) -> Entry:
        snapshot, contents = self._snapshot, objects.contents_of(value)
        path = snapshot.paths.get(id(value)) or self._later.get(id(value))
        name = value.__name__ if isinstance(value, type) else type(value).__name__
        entry: Entry = {
            "type": type(value).__name__,
            "path": path,
            "label": path or self._labels.get(id(value), (name,)),
            "is_new": id(value) not in self._named,
            "changed": snapshot.has_changed(value),
        }
        if is_namespace(value):
            return entry
        entry["digest"] = digest(value, with_generators=True)
        if stays_as_it_is(value):
            if id(value) not in self._named:
                raise TypeError(f"a {entry['type']} in there is shared, but has no name")
            is_array = isinstance(value, np.ndarray)
            has_copy = is_array or objects.is_tensor(value)
            entry["copy"] = (
                self._packed(np.array(value) if is_array else value) if has_copy else None
            )
        elif _is_leaf(contents):
            entry["copy"] = self._packed(value)
        elif not is_users_code(getattr(type(value), "__del__", None)):
            entry["can_be_made"] = True
        return entry

    def _packed(self, value: Any) -> Any:
        return pack(value, self._saving.with_shared(None), root=self)

    def finish(self, states: Mapping[int, dict[str, Any] | None]) -> dict[str, Any]:
        """After the envs' own captures, which get their names and settings."""
        for value in self._changed if self._is_whole else ():
            self._add_changed(value)
        for value in self._snapshot.named.values() if self._is_whole else ():
            if generators.is_generator(value):  # Even before its first draw, each run has another.
                self.key_for(value)
        if self._is_whole and self._saving.exact and not self._all_save_themselves():
            self._require_no_cached_generator()
        count, saving = -1, self._saving.with_shared(self)
        while count < len(self._entries):  # Pickling may meet more.
            count = len(self._entries)
            try:
                blanks = pack([*map(_blank_of, self._objects[:], self._entries[:])], self._saving)
                packed = pack([*map(self._contents, self._objects[:], self._entries[:])], saving)
            except Exception as error:
                pass_on_interrupt(error)
                raise TypeError(
                    f"an object that the envs share cannot be captured ({error})"
                ) from error
        names: dict[Any, dict[int, Path]] = {}
        for member, state in states.items():
            if state:
                roots = self._snapshot.roots_of(member)
                key = tuple(map(id, roots.values()))
                if key not in names:
                    found = self._snapshot.reached_from(roots) if self._numbers else ()
                    names[key] = {
                        self._numbers[id(v)]: p for p, v in found if id(v) in self._numbers
                    }
                given = self._given_paths.get(member, {}).items()
                own = {self._numbers[key]: path for key, path in given if key in self._numbers}
                state["names"] = own | names[key] if own else names[key]
                state["member"] = member
                state["settings"] = settings.held_by(
                    self._snapshot, member, self._envs[member], self._held[member]
                )
        return {
            "entries": self._entries,
            "blanks": blanks,
            "packed": packed,
            "is_whole": self._is_whole,
            "has_gaps": self._has_gaps,
            "data": self._digests_of_data(),
        }

    def _require_no_cached_generator(self) -> None:
        for value in self._snapshot.named.values():
            if type(value) is objects.CACHED and any(
                map(generators.is_generator, values_of(value))
            ):
                raise TypeError(f"the cache of `{value.__name__}` holds a random generator")

    def _digests_of_data(self) -> dict[Path, tuple[str, str]]:
        """For the data that the envs' code names, and that is not stored: a load compares it."""
        if not self._is_whole or self._all_save_themselves():
            return {}
        data = self._snapshot.named_data().items()
        return {p: self._snapshot.digests_of(v) for p, v in data if id(v) not in self._numbers}

    def _all_save_themselves(self) -> bool:
        return all(layers.saves_itself(self._envs[member]) for member in self._saved)

    def _add_changed(self, value: Any) -> None:
        """One that cannot be saved is a refusal, unless every env saves itself."""
        path = self._snapshot.paths.get(id(value), (getattr(value, "__name__", "an object"),))
        contents = objects.contents_of(value) or Contents()
        names = (
            self._snapshot.changed_attributes(value, contents) if is_namespace(value) else [None]
        )
        kept = []
        for name in names:
            try:
                if name is None:
                    self.key_for(value)
                    pack(self._contents(value, {}), self._saving.with_shared(self))
                elif name in contents.attributes:
                    pack(contents.attributes[name], self._saving.with_shared(self))
                kept.append(name)
            except Exception as error:
                pass_on_interrupt(error)
                self._has_gaps = True
                if self._saving.exact and not self._all_save_themselves():
                    culprit = name_path(path if name is None else (*path, name))
                    raise TypeError(
                        f"`{culprit}` has changed, and cannot be captured ({error})"
                    ) from error
        if is_namespace(value) and kept:
            old = self._snapshot.look(value) or Contents()
            is_lazy = all(old.attributes.get(name or "") is None for name in kept)
            self._numbers[id(value)] = len(self._entries)
            self._entries.append(self._entry(value) | {"variables": kept, "is_lazy": is_lazy})
            self._objects.append(value)

    def _contents(self, value: Any, entry: Entry) -> Any:
        contents = None if "copy" in entry else objects.contents_of(value)
        if contents is None or contents.data is not None:
            return None
        if "variables" in entry:
            now = contents.attributes
            return {name: now[name] for name in entry["variables"] if name in now}
        return contents.attributes, contents.items
