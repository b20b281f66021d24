"""Code is not state: classes, functions and sentinels are stored by name, and found in the target.

Pickle does that only for what an import gives. This file does it for the rest: the running script's
own definitions, and those made inside functions.
"""

from __future__ import annotations

import collections
import enum
import gc
import hashlib
import pickle
import sys
import types
from collections.abc import Iterator
from typing import Any

from vecenv._checkpoint.capture.in_place import Saving
from vecenv._checkpoint.capture.layers import state_attributes
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import dumps_keeping_classes, loads_keeping_classes
from vecenv._reach.modules import is_importable
from vecenv._script import SCRIPT, Namespace, script_namespaces

_MOST_SPARE_BYTES = 1 << 20
_NOT_STATE = (type(None), int, float, str, bytes, tuple, type, types.FunctionType, types.ModuleType)


def home_of(namespace: Namespace) -> str | None:
    """The module whose live globals these are. None for a private copy, which is state."""
    name = namespace.get("__name__")
    if name == "__mp_main__" or any(namespace is script for script in script_namespaces()):
        return "__main__"
    return name if getattr(sys.modules.get(str(name)), "__dict__", None) is namespace else None


def look_up(namespace: Namespace, dotted_name: str) -> Any:
    first, *others = dotted_name.split(".")
    value = namespace.get(first)
    for name in others:
        value = parts_of(value).get(name)
    return value


def parts_of(definition: Any) -> dict[str, Any]:
    """A class's members, or a function's default arguments and the variables of its closure."""
    if isinstance(definition, type):
        wrappers = staticmethod, classmethod
        members = vars(definition).items()
        return {name: v.__func__ if isinstance(v, wrappers) else v for name, v in members}
    if type(definition) is not types.FunctionType:
        return {}
    parts = {f"default {at}": value for at, value in enumerate(definition.__defaults__ or ())}
    cells = zip(definition.__code__.co_freevars, definition.__closure__ or (), strict=True)
    parts |= {name: value for name, cell in cells for value in gc.get_referents(cell)}
    return parts | (definition.__kwdefaults__ or {})


def _is_declared_as(function: Any, name: str) -> bool:
    """Whether `def name` made it, perhaps under a decorator. Any other variable may be rebound."""
    inner = (part for part in parts_of(function).values() if type(part) is types.FunctionType)
    return any(each.__name__ == name for each in (function, *inner))


def fingerprint(cls: type) -> str:
    """What tells apart two classes that one factory has made."""

    def summary(value: Any, depth: int) -> Any:
        if isinstance(value, type | types.FunctionType):
            parts = parts_of(value).items() if depth else ()
            # Python and the libraries fill names such as `__dict__` and `_member_map_`.
            own = [(n, v) for n, v in parts if n[-1] != "_" or type(v) is types.FunctionType]
            bases = [b for b in getattr(value, "__bases__", ()) if depth and not is_importable(b)]
            inner = sorted((name, summary(part, depth - 1)) for name, part in own)
            return value.__name__, inner, [summary(base, depth) for base in bases]
        try:
            return pickle.dumps(value._value_ if isinstance(value, enum.Enum) else value, 4)
        except Exception as error:
            pass_on_interrupt(error)
            return type(value).__name__, repr(getattr(value, "__dict__", None))

    return hashlib.sha256(repr(summary(cls, 3)).encode()).hexdigest()


def reachable(root: Any) -> Iterator[Any]:
    """What an env refers to, nearest first. Of a function's globals, only the definitions count."""
    pending, seen = collections.deque([root]), {id(root)}
    while pending:
        yield (value := pending.popleft())
        if isinstance(value, type | types.FunctionType):
            if is_importable(value):
                continue
            inner = [*parts_of(value).values(), *getattr(value, "__bases__", ())]
            namespace = getattr(value, "__globals__", {})
            if namespace.get("__name__") in SCRIPT and id(namespace) not in seen:
                seen.add(id(namespace))
                inner += [v for v in namespace.values() if isinstance(v, type | types.FunctionType)]
        else:
            inner = [] if isinstance(value, types.ModuleType) else gc.get_referents(value)
        fresh = {id(item): item for item in inner if id(item) not in seen}
        seen.update(fresh)
        pending.extend(fresh.values())


class Namer:
    """The saving side: where the target will find a definition or a sentinel."""

    def __init__(self, saving: Saving, layers: list[Any]) -> None:
        self._cache, self._layers = saving.definitions, layers
        self._places: dict[int, tuple[Any, str]] = {}
        self._unsearched: list[Any] = [cls for layer in layers for cls in type(layer).__mro__]
        self._searched: set[int] = set()

    def note_class(self, cls: type) -> None:
        """From now on, its methods and what they close over can be named by way of it."""
        if id(cls) not in self._searched:
            named = [base for base in cls.__mro__ if not self.belongs_to_env(base)]
            self._unsearched += named

    def belongs_to_env(self, cls: type) -> bool:
        """Whether a nameless class closes over the env or its attributes, and so is state too."""
        if is_importable(cls):
            return False
        methods = [getattr(part, "fget", part) for part in parts_of(cls).values()]
        variables = {
            id(value)
            for method in methods
            if type(method) is types.FunctionType
            for value in parts_of(method).values()
            if not isinstance(value, _NOT_STATE)
        }
        held = (v for layer in self._layers for v in (layer, *state_attributes(layer).values()))
        if not variables or variables.isdisjoint(map(id, held)):
            return False
        is_layers = any(isinstance(layer, cls) for layer in self._layers)
        return not (is_layers or self.place_of(cls) or self.global_name(cls))

    def place_of(self, value: Any) -> tuple[Any, str] | None:
        """The class or function that has `value` among its parts, and its name there."""
        while self._unsearched:
            holder = self._unsearched.pop()
            if id(holder) in self._searched:
                continue
            self._searched.add(id(holder))
            for name, part in parts_of(holder).items():
                is_function = type(part) is types.FunctionType
                is_own = isinstance(holder, type) or not is_function or _is_declared_as(part, name)
                # A class that is searched already has a name, which must not lead back to itself.
                is_code = is_function or isinstance(part, type)
                if is_own and id(part) not in self._searched and (is_code or type(part) is object):
                    self._places.setdefault(id(part), (holder, name))
                    if is_function:
                        self._unsearched.append(part)
        return self._places.get(id(value))

    def global_name(self, value: Any) -> tuple[str, str] | None:
        """The module and the global variable that hold it. Only a sentinel is sought everywhere."""
        key = ("global name", id(value))
        if key not in self._cache:
            names = (
                (module, name)
                for module, namespace in self._namespaces(value)
                for name, held in list(namespace.items())
                if held is value
                and (type(value) is not types.FunctionType or _is_declared_as(value, name))
            )
            self._cache[key] = next(names, None), value
        return self._cache[key][0]  # type: ignore[no-any-return]

    def _namespaces(self, value: Any) -> Iterator[tuple[str, Namespace]]:
        yield from (("__main__", namespace) for namespace in script_namespaces())
        for name in list(sys.modules) if type(value) is object else [value.__module__]:
            if isinstance(module := sys.modules.get(name), types.ModuleType):
                yield name, object.__getattribute__(module, "__dict__")  # Wakes no lazy module.

    def describe(self, definition: Any) -> tuple[Any, ...]:
        """The arguments of `Finder.definition`."""
        key = ("description", id(definition))
        if key not in self._cache:
            variable, name = self.global_name(definition), definition.__qualname__
            is_declared = definition.__module__ in SCRIPT and any(
                look_up(namespace, name) for namespace in script_namespaces()
            )
            is_ambiguous = isinstance(definition, type) and not is_declared
            spare = self.spare_copy(definition, is_limited=bool(variable or is_declared))
            mark = fingerprint(definition) if is_ambiguous else None
            self._cache[key] = (variable, name, mark, spare), definition
        return self._cache[key][0]  # type: ignore[no-any-return]

    def spare_copy(self, value: Any, is_limited: bool = True) -> bytes | None:
        """A copy by value, for a target that lacks the name. None if it is large or unpicklable."""

        def refuse_large(part: Any) -> None:
            size = part.nbytes if is_limited and hasattr(type(part), "nbytes") else 0
            if isinstance(size, int) and size > _MOST_SPARE_BYTES:
                raise OverflowError

        key = ("spare copy", id(value))
        if key not in self._cache:
            try:
                pickled = dumps_keeping_classes(value, refuse_large)
            except Exception as error:
                pass_on_interrupt(error)
                pickled = b""
            is_kept = pickled and not (is_limited and len(pickled) > _MOST_SPARE_BYTES)
            self._cache[key] = pickled if is_kept else None, value
        return self._cache[key][0]  # type: ignore[no-any-return]


class Finder:
    """The loading side: the target's own object for each name. Raises AttributeError for none."""

    def __init__(self, root: Any) -> None:
        self._walk = reachable(root)
        self._met: list[Any] = []
        self._taken: list[Any] = []

    def variable(self, module: str, name: str) -> Any:
        if module != "__main__":
            __import__(module)
            return getattr(sys.modules[module], name)
        for namespace in script_namespaces():
            if name in namespace:
                return namespace[name]
        raise AttributeError(f"the script has no `{name}`")

    def definition(
        self, variable: tuple[str, str] | None, name: str, mark: str | None, spare: bytes | None
    ) -> Any:
        if variable and variable[0] != "__main__":
            return self.variable(*variable)
        own, *others = script_namespaces()
        found = own.get(variable[1]) if variable else None
        # cloudpickle drops the start of a class's qualified name on the way to a worker.
        short_name = name.rpartition(".")[2]
        if getattr(found, "__name__", None) != short_name:
            in_scripts = [
                look_up(each, variable[1] if variable else name) for each in (own, *others)
            ]
            candidates = (c for source in (self.named(short_name), in_scripts) for c in source if c)
            found = next((c for c in candidates if self._fits(c, short_name, mark)), None)
        if found is None:
            if not spare:
                raise AttributeError(f"the target has no `{name}`")
            found = loads_keeping_classes(spare)
        self._taken.append(found)
        return found

    def _fits(self, candidate: Any, name: str, mark: str | None) -> bool:
        is_free = all(candidate is not taken for taken in self._taken)
        has_name = getattr(candidate, "__name__", None) == name
        return is_free and has_name and (not mark or fingerprint(candidate) == mark)

    def named(self, name: str) -> Iterator[Any]:
        yield from (each for each in self._met[:] if each.__name__ == name)
        for value in self._walk:
            if isinstance(value, type | types.FunctionType) and not is_importable(value):
                self._met.append(value)
                if value.__name__ == name:
                    yield value

    def script_globals(self, code: Namespace, spares: dict[str, bytes | None]) -> Namespace:
        """For a closure of the script, which uses these globals: the live ones if they are all set.

        `code` holds the modules and definitions among them, and `spares` copies of the others.
        """
        own = script_namespaces()[0]
        if all(name in own for name in (*code, *spares)):
            return own
        private = {"__name__": "__main__", **code}
        for name, spare in spares.items():
            is_copied = spare and name not in own
            private[name] = (
                loads_keeping_classes(spare or b"")
                if is_copied
                else self.variable("__main__", name)
            )
        return private
