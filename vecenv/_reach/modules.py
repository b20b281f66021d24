"""The user's own modules: the script, and any that is not Python's, installed or vecenv's."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Collection
from typing import Any

from vecenv._pickling import Pickler
from vecenv._script import SCRIPT, Namespace, script_namespaces

_HEAP_TYPE = 1 << 9
_INSTALLED = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


def namespace_of(module: str) -> Namespace:
    if module in SCRIPT:
        return script_namespaces()[0]
    found = sys.modules.get(module)
    is_module = issubclass(type(found), types.ModuleType)
    return object.__getattribute__(found, "__dict__") if is_module else {}  # Wakes no lazy module.


@functools.cache
def _pythons_folder() -> str:
    return os.path.normcase(sysconfig.get_path("stdlib")) + os.sep


def is_own(module: Any) -> bool:
    """`module` is a name. A notebook's class may name a module that does not exist."""
    if module in SCRIPT:
        return True
    if type(module) is not str or module.partition(".")[0] == "vecenv":
        return False
    return (
        _is_own_file(path) if type(path := namespace_of(module).get("__file__")) is str else False
    )


@functools.cache
def _is_own_file(path: str) -> bool:
    is_installed = any(folder in path for folder in _INSTALLED)
    is_pythons = os.path.normcase(path).startswith(_pythons_folder())
    return path.endswith(".py") and not (is_installed or is_pythons)


_own: dict[str, None] = {"__main__": None}
_last_seen: list[str] = []


def own_modules() -> list[str]:
    """Only those imported since the last call are examined.

    So a forked worker need not touch, and thereby copy, the pages of a thousand modules.
    """
    newest = list(itertools.islice(reversed(sys.modules), 1))
    if newest != _last_seen:
        # One C call, which no other thread's import can disturb.
        news = list(itertools.takewhile("".join(_last_seen).__ne__, reversed(sys.modules)))
        _own.update((name, None) for name in news[::-1] if name not in SCRIPT and is_own(name))
        _last_seen[:] = newest
    return list(_own)


class Variables:
    """A module's variables, or some of them, as an object whose attributes they are."""

    def __init__(self, module: str, names: Collection[str] | None = None) -> None:
        self.module, self.names = "__main__" if module in SCRIPT else module, names

    @property
    def namespace(self) -> Namespace:
        return namespace_of(self.module)


def global_names(function: types.FunctionType) -> list[str]:
    return _global_names(function.__code__)


def globals_used(function: types.FunctionType) -> Namespace:
    """The variables of its module that a function names."""
    namespace = function.__globals__
    return {name: namespace[name] for name in _global_names(function.__code__) if name in namespace}


class _EveryName(dict[str, None]):
    """Globals that have whatever name they are asked for."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> None:
        return None


@functools.lru_cache(maxsize=4096)
def _global_names(code: types.CodeType) -> list[str]:
    """cloudpickle works this out for any function that it must send by value."""
    cells = tuple(types.CellType() for _ in code.co_freevars)
    nameless = types.FunctionType(code, _EveryName(), None, None, cells)
    nameless.__module__ = "__main__"
    return sorted(Pickler().usual_reduction(nameless)[2][1]["__globals__"])


def is_importable(definition: Any) -> bool:
    """Whether importing its module gives this very class or function."""
    if isinstance(definition, type) and not definition.__flags__ & _HEAP_TYPE:
        return True  # It is written in C.
    first, *others = definition.__qualname__.split(".")
    found = namespace_of(definition.__module__).get(first)
    for name in others:
        found = vars(found).get(name) if isinstance(found, type) else None
        found = found.__func__ if isinstance(found, staticmethod | classmethod) else found
    return found is definition and definition.__module__ not in SCRIPT
