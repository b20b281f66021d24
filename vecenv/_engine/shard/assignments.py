"""What a `call` assigns to an env's attributes, which a rebuilt env must get too."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from vecenv._checkpoint.capture import wrapped_layers
from vecenv._data.values import is_plain, snapshot
from vecenv._engine.host import Host
from vecenv._surroundings.objects import Contents, assign, contents_of, is_value, put_back

Name = str | tuple[str]
"""An attribute's. In a tuple of one, its object was changed in place and not replaced."""

_MOST_ITEMS = 64
"""Of a dict, list or array whose items are watched too."""
_MISSING = object()
_Before = list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]


def layers_of(env: Any) -> list[Any]:
    """Its wrappers and itself. PettingZoo's and gym's show only the innermost."""
    layers, core = wrapped_layers(env), getattr(env, "unwrapped", env)
    return layers if core is layers[-1] else [*layers, core]


def before_call(env: Any) -> _Before:
    found = []
    for layer in layers_of(env):
        live = getattr(layer, "__dict__", {})
        small = {name: value.copy() for name, value in live.items() if _is_small(value)}
        found.append((live, dict(live), small))
    return found


def _is_small(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.base is None and value.size <= _MOST_ITEMS
    return type(value) in (dict, list) and len(value) <= _MOST_ITEMS


def since(before: _Before, host: Host) -> dict[tuple[int, Name], Any]:
    """The plain data that is new, by the layer's depth and the attribute's name."""
    # What an env shares in the caller's process outlives it, and may change again meanwhile.
    around = None if host.isolated else host.commons.snapshot
    found: dict[tuple[int, Name], Any] = {}
    for depth, (live, old, small) in enumerate(before):
        for name, value in live.items():
            if value is not old.get(name, _MISSING):
                found[depth, name] = value
            elif name in small and _differ(value, small[name]):
                given = (id(v) for own in [*host.commons.given.values()] for v in [*own.values()])
                is_shared = around and (id(value) in around.nodes or id(value) in given)
                found |= {} if is_shared else {(depth, (name,)): value}
    return {key: snapshot(v) for key, v in found.items() if is_value(v) or is_plain(v)}


def _differ(new: Any, old: Any) -> bool:
    if type(new) is np.ndarray:
        return bool(new.tobytes() != old.tobytes())
    items = (each.values() if type(each) is dict else each for each in (new, old))
    return len(new) != len(old) or not all(map(operator.is_, *items))


def is_in_place(key: Any) -> bool:
    """Whether this key of a memo's settings is for a change within an attribute's object."""
    return type(key) is tuple and type(key[1]) is tuple


def repeat(env: Any, depth: int, name: Name, value: Any) -> None:
    layer = layers_of(env)[depth]
    if isinstance(name, tuple):
        old: Any = vars(layer).get(name := name[0])
        if type(old) is type(value) is np.ndarray and old.shape == value.shape:
            return np.copyto(old, value, "unsafe")
        if type(old) is type(value) is not np.ndarray:
            return put_back(old, contents_of(value) or Contents())
    assign(layer, {name: value})
