"""Pickling the kinds of torch network that refuse `pickle`. Torch is never imported for this."""

from __future__ import annotations

import io
import sys
from typing import Any


def reduce_network(value: Any) -> Any:
    """What its `__reduce__` should return, or None if it is no such network."""
    torch = sys.modules.get("torch")
    kind = type(value)
    if torch is None:
        return None
    if issubclass(kind, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _load_script, (value.save_to_buffer(),)
    if kind is torch.ScriptMethod:
        return _load_script_method, (value.owner.save_to_buffer(), value.name)
    if issubclass(kind, torch.nn.Module) and torch.nn.utils.parametrize.is_parametrized(value):
        # `weight_norm` and its like give the module a class of its own, which cloudpickle can
        # send by value. Only that class's `__getstate__` is in the way.
        return object.__new__, (kind,), vars(value)
    return None


def _load_script(saved: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(saved))


def _load_script_method(saved: bytes, name: str) -> Any:
    return getattr(_load_script(saved), name)
