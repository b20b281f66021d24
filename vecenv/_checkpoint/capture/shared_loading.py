"""The loading side of `shared`: finding the target's own objects, and filling them in place."""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import importlib
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecenv._checkpoint.capture import layers, settings
from vecenv._checkpoint.capture.in_place import Loading
from vecenv._checkpoint.capture.pickling import Unpacker
from vecenv._checkpoint.capture.settings import AS_MANY_WORKERS, FORCE
from vecenv._checkpoint.capture.shared import Entry, Given, stays_as_it_is
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach import objects
from vecenv._reach.digests import digest
from vecenv._reach.modules import Variables
from vecenv._reach.objects import Contents, Path, name_path
from vecenv._reach.snapshot import Snapshot, is_namespace


class SharedLoader:
    """For one process of the target. It changes nothing before `commit`.

    `states` are by the target's env, and `sources` by the process that saved them. Raises
    ValueError if a whole load would override what it should not.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        envs: Mapping[int, Any],
        states: Mapping[int, dict[str, Any]],
        sources: Mapping[int, dict[str, Any]],
        given: Given,
        loading: Loading,
        is_whole: bool,
    ) -> None:
        self._snapshot, self._envs, self._states = snapshot, envs, states
        self._given, self._loading, self._is_whole = given, loading, is_whole
        self._may_write = loading.force or loading.is_in_worker
        self._changes: list[Callable[[], Any]] = []
        self._written: dict[Any, str] = {}
        """For each object or variable that has been dealt a value, that value's digest."""
        self._objects: dict[Any, list[Any]] = {}
        self._successors: dict[int, Any] = {}
        """By `id`, what takes the place of an object that cannot be filled in place."""
        if is_whole and not loading.force:
            for member, state in states.items():
                settings.require_same(snapshot, member, envs[member], state)
        groups = collections.defaultdict(list)
        for member in states:
            # Each branch of one env links to what its own factory gave.
            groups[self._group(member)].append(member)
        for group, members in groups.items():
            self._load(group, sources[states[members[0]]["process"]], members)
        if is_whole and not loading.force:
            self._require_same_data(sources)
        # After a gap, a change that the state lacks may be one that the saved envs had made too.
        if is_whole and not any(source["has_gaps"] for source in sources.values()):
            self._changes[:0] = [
                change for value in snapshot.changed() for change in self._undo(value)
            ]

    def _require_same_data(self, sources: Mapping[int, dict[str, Any]]) -> None:
        saved = [pair for source in sources.values() for pair in source["data"].items()]
        ours = self._snapshot.named_data() if saved else {}
        for path, digests in saved:
            if path in ours and set(digests).isdisjoint(self._snapshot.digests_of(ours[path])):
                raise ValueError(
                    f"The envs use `{name_path(path).removeprefix('class ')}`, which is not in the "
                    "state, and differs from the saved run's. Pass `force=True` to go on with the "
                    "target's."
                )

    def _group(self, member: int) -> Any:
        state = self._states[member]
        return state["process"], None if self._is_whole else member

    def resolver(self, member: int) -> Callable[[Any], Any]:
        """For the keys that `SharedSaver.key_for` gave."""
        return functools.partial(self._resolve, self._group(member))

    def _resolve(self, group: Any, key: Any) -> Any:
        if key[0] == "shared":
            return self._objects[group][key[1]]
        own = (
            m for m, s in self._states.items() if (self._group(m), s["member"]) == (group, key[1])
        )
        return next((layers.follow(self._envs[member], key[2]) for member in own), None)

    def commit(self) -> None:
        for change in self._changes:
            change()

    def _load(self, group: Any, source: dict[str, Any], members: list[int]) -> None:
        entries: list[Entry] = source["entries"]
        targets = [self._find(number, entry, members) for number, entry in enumerate(entries)]
        found = self._objects[group] = [target for target, _ in targets]
        root, is_made = self._envs[members[0]], [target is None for target in found]
        blanks = self._unpacked(root, source["blanks"], group) if any(is_made) else []
        for at, (entry, (target, path)) in enumerate(zip(entries, targets, strict=True)):
            if "copy" in entry:
                found[at] = self._leaf(root, entry, target, path)
            elif target is None and "variables" not in entry:
                if not blanks[at]:
                    raise ValueError(_lacks(entry, path))
                found[at] = _made(*blanks[at])
        if not (entries and (self._is_whole or any(is_made))):
            return
        saved = self._unpacked(root, source["packed"], group)
        for at, (entry, contents) in enumerate(zip(entries, saved, strict=True)):
            target, path = targets[at]
            if "variables" in entry and self._is_whole:
                self._set_variables(target, entry, contents, path)
            elif contents is None or "variables" in entry:
                continue
            elif target is None:
                objects.put_back(found[at], Contents(*contents))
            elif self._is_whole and self._takes(target, entry, path):
                self._changes.append(
                    functools.partial(objects.put_back, target, Contents(*contents))
                )

    def _unpacked(self, root: Any, packed: Any, group: Any) -> Any:
        shared = functools.partial(self._resolve, group)
        try:
            return Unpacker(root, packed, self._loading, shared=shared).load()
        except Exception as error:
            pass_on_interrupt(error)
            problem = (
                f"The state is for other envs: what they shared does not unpickle ({error!r})."
            )
            raise ValueError(problem) from error

    def _find(self, number: int, entry: Entry, members: list[int]) -> tuple[Any, Path]:
        """The target's object, or None; and its name."""
        snapshot, target = self._snapshot, None
        for member in members:
            if own := self._states[member]["names"].get(number):
                given = {f"given {n}": v for n, v in self._given.get(member, {}).items()}
                target = snapshot.resolve(snapshot.roots_of(member) | given, own)
                break
        if target is None and (route := entry["path"]):
            with contextlib.suppress(ImportError):  # The source may have imported it late.
                _ = route[0] == "__main__" or importlib.import_module(route[0])
            target = snapshot.resolve({route[0]: snapshot.module(route[0])}, route, entry["is_new"])
        if type(target).__name__ != entry["type"]:
            target = None
        elif entry["is_new"] and self._is_whole and _is_another(target, entry):
            target = None  # It is merely in the same place, and the variable will be set anew.
        return target, entry["label"]

    def _leaf(self, root: Any, entry: Entry, target: Any, path: Path) -> Any:
        is_linked = target is not None and (stays_as_it_is(target) or not self._is_whole)
        if is_linked or (
            target is not None and not self._takes(target, entry, path, entry["digest"])
        ):
            return self._successors.get(id(target), target)
        if not entry["copy"]:
            raise ValueError(_lacks(entry, path))
        copy = self._unpacked(root, entry["copy"], None)
        if target is None:
            return copy
        new = Contents(data=copy) if isinstance(copy, np.ndarray) else objects.contents_of(copy)
        if not (new and _fits(target, new.data)):
            is_variable = id(target) in self._snapshot.paths and not hasattr(target, "__next__")
            if is_variable and not self._loading.force:
                raise ValueError(
                    f"`{name_path(path)}` differs from the saved one, and cannot be filled in "
                    "place. Pass `force=True` to give the envs a copy of the saved one instead."
                )
            self._successors[id(target)] = copy
            return copy
        self._changes.append(functools.partial(objects.put_back, target, new))
        return target

    def _takes(self, target: Any, entry: Entry, path: Path, known: str | None = None) -> bool:
        """Whether the target's object is to get the saved contents."""
        if not self._deal(id(target), entry["digest"], path):
            return False
        if self._loading.is_in_worker and not known:
            return True
        if _digest(target) == entry["digest"]:
            return False
        self._require_leave(path)
        return True

    def _deal(self, place: Any, value: str, path: Path) -> bool:
        """Whether this is the first value for that place. Another source's must be the same."""
        if place not in self._written:
            self._written[place] = value
            return True
        if self._written[place] != value and not self._loading.force:
            raise ValueError(
                f"The saved workers had different values of `{name_path(path)}`, and their envs "
                f"would now share one. {AS_MANY_WORKERS}"
            )
        return False

    def _require_leave(self, path: Path) -> None:
        if not self._may_write:
            raise ValueError(
                f"The load would change `{name_path(path)}`, which the envs share, and which your "
                f"program may be using. {FORCE}"
            )

    def _set_variables(self, owner: Any, entry: Entry, values: dict[str, Any], path: Path) -> None:
        if owner is None:
            raise ValueError(_lacks(entry, path))
        now = (objects.contents_of(owner) or Contents()).attributes
        if type(owner) is Variables:
            now = owner.namespace
        for name in entry["variables"]:
            saved = _digest(values[name]) if name in values else ""
            if not self._deal((_place(owner), name), saved, (*path, name)):
                continue
            if not self._may_write and saved == (_digest(now[name]) if name in now else ""):
                continue
            self._require_leave((*path, name))
            change: Any = ({name: values[name]},) if name in values else ({}, [name])
            self._changes.append(functools.partial(objects.assign, owner, *change))

    def _undo(self, value: Any) -> list[Callable[[], Any]]:
        """For what the target's envs have changed, and the saved ones had not."""
        if id(value) in self._written:
            return []
        snapshot, was = self._snapshot, self._snapshot.as_it_was(value, self._successors)
        path = snapshot.paths.get(id(value), (getattr(value, "__name__", type(value).__name__),))
        if not was:
            raise ValueError(
                f"The envs have changed `{name_path(path)}`, which is too large to be put back. "
                "Load into envs that were just built."
            )
        if not is_namespace(value):
            self._require_leave(path)
            return [functools.partial(objects.put_back, value, was)]
        changed = snapshot.changed_attributes(value, objects.contents_of(value) or Contents())
        names = [name for name in changed if (_place(value), name) not in self._written]
        if not was.attributes and type(value) is Variables:
            return []  # A module that was imported late.
        for name in names:
            self._require_leave((*path, name))
            if snapshot.cannot_rewind(was.attributes.get(name)) and not self._loading.force:
                raise ValueError(
                    f"The envs have advanced `{name_path((*path, name))}`, which cannot be put "
                    "back. Load into envs that were just built."
                )
        old = {name: was.attributes[name] for name in names if name in was.attributes}
        return [functools.partial(objects.assign, value, old, set(names).difference(old))]


def _place(owner: Any) -> Any:
    return owner.module if type(owner) is Variables else id(owner)


def _digest(value: Any) -> str:
    return digest(value, with_generators=True)


def _fits(target: Any, new: Any) -> bool:
    old = (objects.contents_of(target) or Contents()).data
    if not isinstance(old, np.ndarray) or isinstance(target, bytearray | array.array):
        return old is not None
    is_alike = (old.shape, old.dtype, old.strides) == (new.shape, new.dtype, new.strides)
    return is_alike and old.flags.writeable


def _lacks(entry: Entry, path: Path) -> str:
    return (
        f"The state is for other envs: they shared the {entry['type']} `{name_path(path)}`, which "
        "the target lacks."
    )


def _made(kind: Any, detail: Any) -> Any:
    if kind is None:
        return types.CellType() if detail == "cell" else np.empty(detail, object)
    maker = next(cls for cls in kind.__mro__ if isinstance(vars(cls).get("__new__"), type(len)))
    blank = maker.__new__(kind)
    if isinstance(blank, collections.defaultdict):
        blank.default_factory = detail
    elif isinstance(blank, collections.deque):
        collections.deque.__init__(blank, (), detail)
    return blank


def _is_another(target: Any, entry: Entry) -> bool:
    """A module or a class has no digest, as only its single variables are saved."""
    return "digest" in entry and _digest(target) != entry["digest"]
