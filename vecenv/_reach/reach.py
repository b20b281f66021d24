"""What some envs' code can lead to. The rest of a large program is not worth a worker's time."""

from __future__ import annotations

import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

from vecenv._reach import objects
from vecenv._reach.modules import Variables, is_own, own_modules
from vecenv._reach.objects import Contents
from vecenv._script import with_nested_code

MOST_OBJECTS = 20_000
"""How many objects a search goes through, so that a data set costs no time."""


def values_of(layer: Any) -> list[Any]:
    """Those of its attributes, and those in the dicts among them.

    A look into its `__dict__` would make Python build one, which slows a cheap env by a tenth.
    """
    found = gc.get_referents(layer)
    dicts = (each for each in found if type(each) is dict and not objects.is_long(each))
    return [*found, *(value for each in dicts for value in each.values())]


def reached_by(layers: list[Any], env_fns: Iterable[Any]) -> dict[int, Any]:
    """By `id`, all that the factories, the envs' classes and their helpers hold or name."""
    by_name: dict[str, list[Variables]] = {}
    for module in map(Variables, own_modules()):
        by_name.setdefault(module.module.rpartition(".")[2], []).append(module)

    def look(value: Any) -> Contents | None:
        kind = type(value)
        if kind is types.ModuleType:
            return Contents(dict(vars(value))) if is_own(value.__name__) else None
        contents = objects.contents_of(value)
        if contents and kind is types.FunctionType:
            # A module that is imported inside a function is none of its globals.
            names = (name.rpartition(".")[2] for name in _names(value.__code__))
            return contents._replace(items=[m for name in names for m in by_name.get(name, ())])
        if contents and is_own(kind.__module__):
            return contents._replace(fixed={**contents.fixed, "__class__": kind})
        return contents

    held = [value for layer in layers for value in values_of(layer)]
    own_kinds = {kind for kind in set(map(type, held)) if is_own(kind.__module__)}
    helpers = (v for v in held if type(v) in own_kinds or type(v) is types.FunctionType)
    roots = dict(enumerate([*dict.fromkeys(map(type, layers)), *env_fns, *helpers]))
    seen = {id(layer): layer for layer in layers}
    found = objects.survey(roots, MOST_OBJECTS, look, follows_globals=True, seen=seen)
    return {id(value): value for value in [*held, *(value for _, value, _ in found)]}


def names_in(reached: dict[int, Any]) -> set[str]:
    """The last part of every name in these functions, and so of each module that they import."""
    functions = (value for value in reached.values() if type(value) is types.FunctionType)
    return {name.rpartition(".")[2] for each in functions for name in _names(each.__code__)}


def _names(code: types.CodeType) -> Iterator[str]:
    return (name for each in with_nested_code(code) for name in each.co_names)
