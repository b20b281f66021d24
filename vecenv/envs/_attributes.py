"""What `call`, `get_attr` and `set_attr` run on each env, wherever it lives."""

from __future__ import annotations

from typing import Any


def read_attribute(env: Any, name: str) -> Any:
    """Looks through Gymnasium's wrappers, which do not forward attributes by themselves."""
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def call_attribute(env: Any, name: str, arguments: Any, keywords: Any) -> Any:
    attribute = read_attribute(env, name)
    return attribute(*arguments, **keywords) if callable(attribute) else attribute


def write_attribute(env: Any, name: str, value: Any) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)


def refuse_reserved(name: str) -> None:
    if name in ("reset", "step", "close"):
        raise ValueError(f"Trying to call function `{name}` with `call`, use `{name}` directly instead.")
