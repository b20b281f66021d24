"""What lay around some envs when they had been built, so that a change can be told and undone.

Each object there has a name: the path that led to it at that moment, from a module's variable, a
class or a factory. Another process that has built the same envs has an object of that name too.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import inspect
import os
import pickle
import sys
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv._data.values import owner_of
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import ClassKeeper, reduce_count
from vecenv._reach import objects
from vecenv._reach.digests import Checksum, checksum, digest
from vecenv._reach.modules import (
    Variables,
    global_names,
    globals_used,
    is_own,
    own_modules,
)
from vecenv._reach.objects import Contents, Path
from vecenv._reach.reach import MOST_OBJECTS, names_in, values_of
from vecenv._script import SCRIPT

_BYTES_TO_COPY, _BYTES_TO_CHECK = 1 << 22, 1 << 24
"""Arrays are copied up to the first total, and have a checksum up to the second."""
_ITEMS_TO_COPY = 1 << 16
"""The total for long containers, of which only the top level is noted."""
_WORDS_FOR_A_PATH = ("dir", "file", "folder", "path", "root")
_OBJECTS_PER_ENV = 50
_MOST_OBJECTS_OF_AN_ENV, _MOST_SETTINGS = 2000, 512
_DATA_SET = object()
"""Stands for numbers that we take to stay as they are. A view of a tensor could dangle."""


class Node(NamedTuple):
    """One object, as it was."""

    value: Any
    contents: Contents | None
    """Their `data` is a copy, a checksum, or `_DATA_SET`."""
    is_tracked: bool
    """Whether a change in it is put down to the envs."""


class Snapshot:
    """`layers` are each env's wrappers and itself, and `env_fns` its factory, both by number.

    In a worker, only the envs can change anything, and `reached` is what `reached_by` found there.
    In the caller's process the program changes things too. There `reached` is None, and we follow
    only what the code of the envs' classes names.
    """

    def __init__(
        self,
        layers: Mapping[int, list[Any]],
        env_fns: Mapping[int, Any],
        reached: dict[int, Any] | None,
    ) -> None:
        self.is_callers = is_callers = reached is None
        self.nodes: dict[int, Node] = {}
        self.paths: dict[int, Path] = {}
        """From a module's variables, for the objects that those lead to."""
        self._env_fns = env_fns
        self._digests: dict[int, tuple[str, str, Any]] = {}
        self._bytes, self._items, self._iterators = 0, 0, dict[int, Any]()
        self._classes = {member: _classes_of(own) for member, own in layers.items()}
        self.arguments = {member: _arguments_of(own) for member, own in layers.items()}
        stops = {id(layer): layer for own in layers.values() for layer in own}
        self.layers = frozenset(stops)
        """Only their `id`, as an env must be finalised when it is dropped."""
        self._first_counts = {member: [*map(_counts_of, own)] for member, own in layers.items()}
        held = (value for layer in stops.values() for value in values_of(layer))
        self._held = frozenset(id(value) for value in held if type(value) not in objects.SCALARS)
        classes = {id(cls): cls for own in self._classes.values() for cls in own}
        homes = dict.fromkeys(type(layer).__module__ for layer in stops.values())
        own_homes = [name for name in homes if is_own(name) and name not in SCRIPT]
        self.modules: dict[str, Variables] = (
            _variables_named_by(classes.values())
            if is_callers
            else {each.module: each for each in map(Variables, (*own_homes, *own_modules()))}
        )
        most, seen = MOST_OBJECTS + _OBJECTS_PER_ENV * len(layers), dict(stops)
        self._note(classes, most, seen, is_tracked=True)
        self._note(dict(env_fns), most, seen, is_tracked=not is_callers, follows_globals=True)
        self._names = names_in(reached or {})
        self._note(self.modules, most, seen, is_tracked=True, only=reached)
        # An installed env may compare with its module's objects too, but their caches are its own.
        foreign = {name: Variables(name) for name in homes if not is_own(name)}
        self._note(foreign, most, seen, is_tracked=False)
        self.modules |= foreign

        def look(value: Any) -> Contents | None:
            contents = self._noted(value)
            return (
                _only(contents, self.nodes) if contents and type(value) is Variables else contents
            )

        found = objects.survey(self.modules, most, look, seen=dict(stops), wanted=self._held)
        self.paths = {id(value): path for path, value, _ in found if id(value) in self.nodes}
        if is_callers:  # What a factory has led to first may be named by the envs' code too.
            for key, path in self.paths.items():
                self.nodes[key] = self.nodes[key]._replace(is_tracked=path[0] not in foreign)

    def _note(
        self,
        roots: Mapping[Any, Any],
        most: int,
        seen: dict[int, Any],
        is_tracked: bool,
        follows_globals: bool = False,
        only: Mapping[int, Any] | None = None,
    ) -> None:
        """With `only`, a module's other variables are noted, but not what is inside them."""

        def look(value: Any) -> Contents | None:
            contents = objects.contents_of(value)
            if contents and only is not None and type(value) is Variables:
                return _only(contents, only)
            if contents and follows_globals and type(value) is types.FunctionType:
                return contents._replace(fixed=contents.fixed | globals_used(value))
            return contents and contents._replace(data=self._kept(contents.data))

        for _, value, contents in objects.survey(roots, most, look, seen=seen, wanted=self._held):
            if objects.is_long(value) and self._items + len(value) <= _ITEMS_TO_COPY:
                self._items += len(value)
                contents = objects.contents_of(value)
            elif type(value) is Variables:
                contents = objects.contents_of(value)
            if not objects.is_value(value):
                self.nodes[id(value)] = Node(value, contents, is_tracked)
                if not contents and hasattr(type(value), "__next__"):
                    self._iterators[id(value)] = _position(value)

    def _kept(self, data: Any) -> Any:
        if not hasattr(data, "nbytes"):
            return data
        if not data.flags.writeable or self._bytes + data.nbytes > _BYTES_TO_CHECK:
            return _DATA_SET
        self._bytes += data.nbytes
        is_small = data.nbytes < 4096 or self._bytes <= _BYTES_TO_COPY
        return data.copy() if is_small else checksum(data)

    def _noted(self, value: Any) -> Contents | None:
        node = self.nodes.get(id(value))
        return node.contents if node else None

    def look(self, value: Any) -> Contents | None:
        """Its contents as they were, or else as they are."""
        noted = self._noted(value)
        return noted if noted and noted.data is not _DATA_SET else objects.contents_of(value)

    def digests_of(self, value: Any) -> tuple[str, str]:
        """As it was, and as it is. A data set's is worked out once, until `forget_digests`."""
        if objects.is_value(value):
            return (digest(value),) * 2
        if id(value) not in self._digests:
            now = digest(value)
            is_noted = id(value) in self.nodes and getattr(value, "nbytes", 0) <= _BYTES_TO_CHECK
            self._digests[id(value)] = digest(value, self._then) if is_noted else now, now, value
        return self._digests[id(value)][:2]

    def _then(self, value: Any) -> Contents | None:
        """As `look`, but a view and an iterator, which have no contents, are as they were too."""
        if id(value) in self._iterators:
            return Contents(data=Checksum(self._iterators[id(value)]))
        if isinstance(value, np.ndarray) and (owner := owner_of(value)) is not value:
            noted = self._noted(owner)
            if noted and noted.data is not _DATA_SET:
                start = value.ctypes.data - owner.ctypes.data
                place = self.digests_of(owner)[0], start, value.shape, value.strides
                return Contents(data=Checksum(place))
        return self.look(value)

    def first_counts(self, member: int, layers: list[Any]) -> list[dict[str, Any]]:
        """For each of its layers, the integers and flags that its attributes held."""
        known = zip(map(objects.attributes_of, layers), self._first_counts[member], strict=False)
        pairs = (zip(names, counts, strict=False) for names, counts in known)
        return [{name: count for name, count in own if count is not None} for own in pairs]

    def forget_digests(self) -> None:
        self._digests = {}

    # Names

    def roots_of(self, member: int) -> dict[str, Any]:
        classes = {f"class {cls.__name__}": cls for cls in self._classes[member]}
        return {"factory": self._env_fns[member], **classes}

    def reached_from(self, roots: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
        found = objects.survey(roots, _MOST_OBJECTS_OF_AN_ENV, self._noted, wanted=self._held)
        return ((path, value) for path, value, _ in found)

    def given_to(self, member: int) -> dict[Path, Any]:
        """What its factory led to, scalars included, but not the single items of a data set."""

        def look(value: Any) -> Contents | None:
            noted = None if isinstance(value, type) else self._noted(value)
            most = _MOST_SETTINGS if isinstance(value, dict) else _MOST_SETTINGS // 16
            return noted if noted and len(noted.items) <= most else None

        found = objects.walk({"factory": self._env_fns[member]}, _MOST_OBJECTS_OF_AN_ENV, look)
        arguments = {(name,): value for name, value in self.arguments[member].items()}
        return {path: value for path, value, _ in found} | arguments

    def resolve(self, roots: Mapping[Any, Any], path: Path, is_live: bool = False) -> Any:
        """What the path led to, or if `is_live` leads to now. None if it leads nowhere."""
        value = roots.get(path[0])
        for step in path[1:]:
            contents = (objects.contents_of if is_live else self.look)(value)
            found = objects.part_at(value, contents, step) if contents else None
            if found is None and type(value) is Variables and type(step) is str:
                found = value.namespace.get(step)
            value = found
        return value

    def module(self, name: str) -> Variables:
        return self.modules.get(name) or Variables(name)

    # Changes

    def has_changed(self, value: Any) -> bool:
        """False if that is unknown, as for a data set."""
        node = self.nodes.get(id(value))
        if id(value) in self._iterators:
            return bool(_position(value) != self._iterators[id(value)])
        if not (node and (old := node.contents) and (new := objects.contents_of(value))):
            return False
        if old.data is not None:
            return not _is_same_data(old.data, new.data)
        is_set = isinstance(value, set)
        if len(old.items) != len(new.items) or any(self.changed_attributes(value, new)):
            return True
        pairs = zip(
            *(sorted(c.items, key=id) if is_set else c.items for c in (old, new)), strict=True
        )
        return not all(self._is_unchanged(*pair) for pair in pairs)

    def changed_attributes(self, value: Any, new: Contents) -> list[str]:
        old = (self._noted(value) or Contents()).attributes

        def has_changed(name: str) -> bool:
            now = new.attributes.get(name)
            if name not in old:  # An import of a submodule adds it to its package.
                return not isinstance(now, types.ModuleType)
            # Nobody can see how far a running generator has got.
            is_running = self._iterators.get(id(now)) == inspect.GEN_SUSPENDED
            if is_running and any(now is each for each in self.named.values()):
                return True
            return name not in new.attributes or not self._is_unchanged(old[name], now)

        return [name for name in old | new.attributes if has_changed(name)]

    def _is_unchanged(self, old: Any, new: Any) -> bool:
        if old is new:
            return id(old) not in self._iterators or not self.has_changed(old)
        return type(old) is type(new) and type(old) in objects.SCALARS and bool(old == new)

    def changed(self, only_variables: bool = False) -> list[Any]:
        """The objects whose changes are put down to the envs."""
        late = [] if self.is_callers else [n for n in own_modules() if n not in self.modules]
        if self._names.isdisjoint(name.rpartition(".")[2] for name in late):
            late = []  # They came with a policy or a call, and the envs' code imports none.
        for name in late:  # We never saw it unchanged, so all its variables count as new.
            self.modules[name] = variables = Variables(name)
            self.nodes[id(variables)] = Node(variables, Contents(), True)
            self.paths[id(variables)] = (name,)
        return [
            node.value
            for node in list(self.nodes.values())
            if node.is_tracked
            and node.contents
            and (is_namespace(node.value) or not only_variables)
            and self.has_changed(node.value)
        ]

    @functools.cached_property
    def named(self) -> dict[Path, Any]:
        """What the variables that the envs' code names led to, by way of small objects."""
        classes = {cls: None for own in self._classes.values() for cls in own}
        roots: dict[str, Any] = {f"class {cls.__name__}": cls for cls in classes}
        roots |= _variables_named_by(classes)

        def look(value: Any) -> Contents | None:
            if type(value) is Variables:
                then = (self._noted(self.modules.get(value.module)) or Contents()).attributes
                return Contents(
                    {n: then[n] for n in then if value.names is None or n in value.names}
                )
            return None if isinstance(value, gymnasium.Space) else self._noted(value)

        found = objects.survey(roots, MOST_OBJECTS, look)
        return {path: value for path, value, _ in found if id(value) in self.nodes}

    def named_data(self) -> dict[Path, Any]:
        """Of those, the arrays and data sets. A change in them may have escaped us."""

        def is_data(value: Any) -> bool:
            if isinstance(value, np.ndarray) or hasattr(type(value), "__array__"):
                return not (objects.is_shared_on_purpose(value) or objects.is_code(value))
            items = () if objects.is_long(value) else (self._noted(value) or Contents()).items
            known = (self.nodes, self.layers)
            return not all(objects.is_value(i) or any(id(i) in k for k in known) for i in items)

        return {path: value for path, value in self.named.items() if is_data(value)}

    def cannot_rewind(self, value: Any) -> bool:
        """Whether it is an iterator that has moved, and of which we have no copy."""
        return type(self._iterators.get(id(value), b"")) is not bytes and self.has_changed(value)

    def as_it_was(self, value: Any, successors: dict[int, Any]) -> Contents | None:
        """Contents for `put_back`. None if they were too large to keep.

        An iterator cannot go back, so a new one takes its place. `successors` has those by `id`.
        """

        def rewound(part: Any) -> Any:
            position = self._iterators.get(id(part))
            if id(part) not in successors and type(position) is bytes and self.has_changed(part):
                successors[id(part)] = pickle.loads(position)
            return successors.get(id(part), part)

        contents = self._noted(value)
        if not contents or type(contents.data) is Checksum:
            return None
        return contents._replace(
            attributes={name: rewound(part) for name, part in contents.attributes.items()},
            items=[*map(rewound, contents.items)],
        )


def is_namespace(value: Any) -> bool:
    """Whether it is a class, a module or a function, of which only single variables are saved."""
    return type(value) in (Variables, types.FunctionType) or issubclass(type(value), type)


def _only(contents: Contents, ids: Mapping[int, Any]) -> Contents:
    return Contents({name: part for name, part in contents.attributes.items() if id(part) in ids})


def _is_same_data(old: Any, new: Any) -> bool:
    if old is _DATA_SET:
        return True
    if type(old) is Checksum:
        return bool(old == checksum(new))
    if not hasattr(old, "nbytes"):
        return bool(old == new)
    return bool(old.shape == new.shape and old.tobytes() == new.tobytes())


def _position(iterator: Any) -> Any:
    if inspect.isgenerator(iterator):
        return inspect.getgeneratorstate(iterator)
    if objects.package_of(type(iterator)) not in ("builtins", "itertools"):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return ClassKeeper(reduce=reduce_count).dumps(iterator)
    except Exception as error:
        pass_on_interrupt(error)
        # From Python 3.14 on, those of `itertools` hide how far they have got, as a generator does.
        return inspect.GEN_SUSPENDED if type(iterator).__module__ == "itertools" else None


def _counts_of(layer: Any) -> list[int | None]:
    """In the order of its attributes, whose names only its `__dict__` has: see `values_of`."""
    found = gc.get_referents(layer)
    # Two are that dict and the class. From Python 3.13 on, the order differs, and a dict is cheap.
    has_dict = len(found) <= 2 or sys.version_info >= (3, 13)
    values = objects.attributes_of(layer).values() if has_dict else found
    return [value if type(value) in (int, bool) else None for value in values]


def _classes_of(layers: list[Any]) -> list[type]:
    return [cls for kind in dict.fromkeys(map(type, layers)) for cls in _own_bases(kind)]


@functools.lru_cache(maxsize=256)
def _own_bases(kind: type) -> list[type]:
    return [cls for cls in kind.__mro__ if is_own(cls.__module__)]


def _variables_named_by(classes: Iterable[type]) -> dict[str, Variables]:
    names: dict[str, set[str] | None] = collections.defaultdict(set)
    roots = dict(enumerate(classes))
    for _, value, contents in objects.survey(roots, MOST_OBJECTS, follows_globals=True):
        if isinstance(value, types.ModuleType) and is_own(value.__name__):
            names[value.__name__] = None
        elif contents and type(value) is types.FunctionType:
            module = str(value.__globals__.get("__name__"))
            if is_own(module) and (known := names[module]) is not None:
                known.update(global_names(value))
    return {each.module: each for each in map(Variables, names, names.values())}


def _arguments_of(layers: list[Any]) -> dict[str, Any]:
    """The attributes that are named after a parameter of their class, and hold a plain setting.

    That shows what a factory has passed even if it is written into the factory's code.
    """
    found: dict[str, Any] = {}
    for layer in layers:
        kind: Any = type(layer)
        recorded: dict[str, Any] = {}
        with contextlib.suppress(AttributeError):
            recorded = object.__getattribute__(layer, "_saved_kwargs") or {}  # By Gymnasium.
        found |= {f"{kind.__name__}({n}=)": v for n, v in recorded.items() if objects.is_value(v)}
        parameters = _parameters(kind) if _own_bases(kind) else []
        if any(word in name for name, _ in parameters for word in _WORDS_FOR_A_PATH):
            # The constructor may have kept only a longer path that it made from that one.
            own = objects.attributes_of(layer).items()
            found |= {f"{kind.__name__}.{name}": value for name, value in own if _is_path(value)}
        for name, may_be_drawn in parameters:
            with contextlib.suppress(AttributeError):
                value = None if hasattr(kind, name) else object.__getattribute__(layer, name)
                is_text = isinstance(value, str | os.PathLike)
                if is_text or (isinstance(value, int | float) and not may_be_drawn):
                    found[f"{kind.__name__}({name}=)"] = value
    return found


def _is_path(value: Any) -> bool:
    return isinstance(value, os.PathLike) or (
        type(value) is str and ("/" in value or os.sep in value)
    )


@functools.lru_cache(maxsize=256)
def _parameters(kind: Any) -> list[tuple[str, bool]]:
    """Each, and whether its default is None, for which an env often draws a value itself."""
    if type(kind.__init__) is not types.FunctionType:
        return []
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    return [(mark + each.name, each.default is None) for each in parameters for mark in ("", "_")]
