"""The kinds of torch network that refuse `pickle`. Torch is never imported to recognise them."""

from __future__ import annotations

import io
import sys
from typing import Any


def is_torchscript(value: Any) -> bool:
    """Whether it comes from `torch.jit.script` or `torch.jit.trace`, or is a method of such."""
    if not (torch := sys.modules.get("torch")):
        return False
    kinds = torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.ScriptMethod
    return issubclass(type(value), kinds)


def reduce_torchscript(value: Any) -> tuple[Any, ...]:
    if isinstance(value, sys.modules["torch"].ScriptMethod):
        return _load_torchscript, (value.owner.save_to_buffer(), value.name)
    return _load_torchscript, (value.save_to_buffer(), None)


def _load_torchscript(saved: bytes, method: str | None) -> Any:
    import torch

    network = torch.jit.load(io.BytesIO(saved))
    return getattr(network, method) if method else network


def state_of_torchscript(value: Any) -> dict[str, Any]:
    """Its buffers by name, and then all its state as bytes. Its attributes show neither."""
    buffers = dict(value.named_buffers()) if hasattr(value, "named_buffers") else {}
    return {**buffers, "attributes": reduce_torchscript(value)[1][0]}


def reduce_parametrized(value: Any) -> tuple[Any, ...] | None:
    """For a layer under `weight_norm`, `spectral_norm` or another of torch's parametrizations.

    Such a layer has a class of its own, which cloudpickle can send by value. Only the
    `__getstate__` of that class is in the way.
    """
    torch = sys.modules.get("torch")
    is_layer = torch and issubclass(type(value), torch.nn.Module)
    if torch and is_layer and torch.nn.utils.parametrize.is_parametrized(value):
        return object.__new__, (type(value),), vars(value)
    return None
