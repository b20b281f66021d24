"""Finding a module's variables and definitions by name, without importing or waking anything."""

from __future__ import annotations

import sys
import types
from typing import Any

from vecenv._script import SCRIPT, Namespace, script_namespaces

_HEAP_TYPE = 1 << 9


def namespace_of(module: str) -> Namespace:
    if module in SCRIPT:
        return script_namespaces()[0]
    found = sys.modules.get(module)
    is_module = issubclass(type(found), types.ModuleType)
    return object.__getattribute__(found, "__dict__") if is_module else {}  # Wakes no lazy module.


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
