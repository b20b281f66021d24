"""What a `call` assigns to an env's attributes, which a rebuilt env must get too."""

from __future__ import annotations

import operator
from typing import Any

from vecenv._checkpoint.capture import wrapped_layers
from vecenv._data.values import is_plain, snapshot
from vecenv._surroundings.objects import assign, is_value

_MOST_ITEMS = 64
"""Of a dict or list whose items are watched too."""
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
        small = {
            name: value.copy()
            for name, value in live.items()
            if type(value) in (dict, list) and len(value) <= _MOST_ITEMS
        }
        found.append((live, dict(live), small))
    return found


def since(before: _Before) -> dict[tuple[int, str], Any]:
    """The plain data that is new, by the layer's depth and the attribute's name."""
    return {
        (depth, name): snapshot(value)
        for depth, (live, old, small) in enumerate(before)
        for name, value in live.items()
        if (value is not old.get(name, _MISSING) or (name in small and _differ(value, small[name])))
        and (is_value(value) or is_plain(value))
    }


def _differ(new: Any, old: Any) -> bool:
    items = (each.values() if type(each) is dict else each for each in (new, old))
    return len(new) != len(old) or not all(map(operator.is_, *items))


def repeat(env: Any, depth: int, name: str, value: Any) -> None:
    assign(layers_of(env)[depth], {name: value})
