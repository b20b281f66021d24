"""The user's main script, and the functions that no import can give."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

Namespace = dict[str, Any]

SCRIPT = ("__main__", "__mp_main__")
"""The names that the script's module can have."""
_worker_scripts: list[Namespace] = []


def adopt_script(namespace: Namespace) -> None:
    """In a worker that was not forked, the script's globals are the copy that its envs use."""
    _worker_scripts.append(namespace)


def script_namespaces() -> list[Namespace]:
    """The script's globals in this process. The first are those that the envs see."""
    return [*_worker_scripts, vars(sys.modules["__main__"])]


def is_inline_function(value: Any) -> bool:
    """Whether it is a lambda, a nested function or a function of the script."""
    return type(value) is types.FunctionType and (
        value.__module__ == "__main__" or "<" in value.__qualname__
    )


def with_nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from with_nested_code(constant)
