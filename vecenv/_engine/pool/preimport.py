"""Importing an env's simulator once before a fork, to save every worker from importing it.

That is safe only if the factories do nothing first, such as choosing MuJoCo's renderer. So it is
done only for factories that use nothing but Gymnasium, and that are small enough to see through.
"""

from __future__ import annotations

import contextlib
import gc
import importlib.util
import sys
import types
from typing import Any

import gymnasium

from vecenv._engine.messages import EnvFn
from vecenv._script import is_inline_function, with_nested_code

_MOST_OBJECTS_PER_FACTORY = 500
_HARMLESS_PACKAGES = frozenset("builtins functools gymnasium numpy types vecenv ale_py".split())  # noqa: SIM905
_SAFE_TO_IMPORT = ("gymnasium.envs.", "ale_py.")
"""Their modules hold no generator or device that forked workers would then have in common."""


def import_simulators(factories: list[EnvFn]) -> None:
    seen: dict[int, Any] = {}
    if not all(_is_transparent(factory, seen) for factory in factories):
        return
    for text in [value for value in seen.values() if type(value) is str]:
        module, _, env_id = text.rpartition(":")
        with contextlib.suppress(ImportError, gymnasium.error.Error):
            if f"{module}.".startswith(_SAFE_TO_IMPORT):
                importlib.import_module(module)
            entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", None)
            if isinstance(entry_point, str) and entry_point.startswith(_SAFE_TO_IMPORT):
                importlib.import_module(entry_point.partition(":")[0])


def _is_transparent(factory: EnvFn, seen: dict[int, Any]) -> bool:
    """Adds all that the factory refers to to `seen`, which thereby gets its env's id."""
    pending: list[Any] = [factory]
    for value in pending:
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if is_inline_function(value):
            codes = list(with_nested_code(value.__code__))
            names = {name for code in codes for name in code.co_names}
            if any(map(_may_be_imported, names.difference(value.__globals__))):
                return False
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
            pending += [constant for code in codes for constant in code.co_consts]
            pending += map(value.__globals__.get, names)
        elif isinstance(value, types.ModuleType | type | types.FunctionType):
            module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            if str(module).partition(".")[0] not in _HARMLESS_PACKAGES:
                return False
        elif (
            isinstance(value, list | tuple | dict | set) and len(value) > _MOST_OBJECTS_PER_FACTORY
        ):
            return False
        else:
            pending += [*gc.get_referents(value), type(value)]
        if len(pending) > _MOST_OBJECTS_PER_FACTORY:
            return False
    return True


def _may_be_imported(name: str) -> bool:
    """Whether a name that is no global could be that of a module, which the factory imports."""
    package = name.partition(".")[0]
    if package in _HARMLESS_PACKAGES:
        return False
    return not package or package in sys.modules or bool(importlib.util.find_spec(package))
