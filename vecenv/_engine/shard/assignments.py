"""What a `call` assigns to an env's attributes, which a rebuilt env must get too."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecenv._checkpoint.capture import wrapped_layers
from vecenv._data.values import is_plain, snapshot
from vecenv._engine.host import Host
from vecenv._engine.messages import Argument
from vecenv._surroundings.objects import SCALARS, Contents, assign, contents_of, is_value, put_back

Name = str | tuple[str]
"""An attribute's. In a tuple of one, its object was changed in place and not replaced."""

_MOST_PARTS, _MOST_BYTES = 256, 1 << 14
"""Of an attribute whose contents are watched too, and of each array in it."""
_DEEPEST = 8
_CONTAINERS = (dict, list, tuple, set, frozenset)
_MISSING = object()
_Before = list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]


def layers_of(env: Any) -> list[Any]:
    """Its wrappers and itself. PettingZoo's and gym's show only the innermost."""
    layers, core = wrapped_layers(env), getattr(env, "unwrapped", env)
    return layers if core is layers[-1] else [*layers, core]


def before_call(env: Any, looks_inside: bool) -> _Before:
    """Looking inside its attributes takes ten times as long as a cheap method does."""
    found = []
    for layer in layers_of(env):
        live = getattr(layer, "__dict__", {})
        pairs = live.items() if looks_inside else ()
        small = {
            n: parts for n, v in pairs if type(v) not in SCALARS and (parts := _small_parts(v))
        }
        found.append((live, dict(live), small))
    return found


def _inside(value: Any) -> list[Any] | None:
    """What a container or a record, such as a dataclass, holds. None for anything else."""
    kind = type(value)
    if kind in _CONTAINERS:
        return [*value.values()] if kind is dict else [*value]
    if kind in SCALARS or kind is EnvSpec:  # Merely reading a wrapper's `spec` assigns one.
        return None
    is_record = dataclasses.is_dataclass(kind) or kind.__name__.endswith("Namespace")
    return (
        [*contents.attributes.values()] if is_record and (contents := contents_of(value)) else None
    )


def _small_parts(value: Any) -> list[Any] | None:
    """It and all that lies in it, with arrays as their bytes; unless that is too much."""
    if type(value) is not np.ndarray and not _inside(value) and type(value) not in _CONTAINERS:
        return None
    parts = [*itertools.islice(_parts(value), _MOST_PARTS + 1)]
    return parts if len(parts) <= _MOST_PARTS else None


def _parts(value: Any) -> Iterator[Any]:
    pending = [value]
    for part in pending:
        yield part
        if type(part) is np.ndarray:
            if part.base is None and part.nbytes <= _MOST_BYTES:
                yield part.tobytes()
        elif type(part) not in _CONTAINERS or len(part) <= _MOST_PARTS:
            pending += _inside(part) or ()


def _is_data(value: Any, depth: int = _DEEPEST) -> bool:
    if is_value(value) or is_plain(value):
        return True
    if (inside := _inside(value)) is None or not depth:
        return False
    inside += value if type(value) is dict else ()
    return all(_is_data(part, depth - 1) for part in inside)


def since(before: _Before, host: Host, arguments: list[Any]) -> dict[tuple[int, Name], Any]:
    """The data that is new, and the call's own `arguments`, by the layer's depth and the name."""
    # What an env shares in the caller's process outlives it, and may change again meanwhile.
    around = None if host.isolated else host.commons.snapshot
    places = {id(value): at for at, value in enumerate(arguments) if not is_value(value)}
    found: dict[tuple[int, Name], Any] = {}
    for depth, (live, old, small) in enumerate(before):
        is_same = len(live) == len(old) and all(map(operator.is_, live.values(), old.values()))
        for name in small if is_same else live:
            value = live[name]
            is_new, is_data = value is not old.get(name, _MISSING), False
            if is_new or (name in small and _differ(_small_parts(value) or [], small[name])):
                is_data = _is_data(value)
            if is_new and id(value) in places and not (is_data and host.isolated):
                found[depth, name] = Argument(places[id(value)])
            elif is_new and is_data:
                found[depth, name] = snapshot(value)
            elif is_data:
                given = (id(v) for own in [*host.commons.given.values()] for v in [*own.values()])
                is_shared = around and (id(value) in around.nodes or id(value) in given)
                found |= {} if is_shared else {(depth, (name,)): snapshot(value)}
    return found


def _differ(new: list[Any], old: list[Any]) -> bool:
    if len(new) != len(old):
        return True
    pairs = itertools.compress(zip(new, old, strict=True), map(operator.is_not, new, old))
    return not all(type(a) is type(b) is bytes and a == b for a, b in pairs)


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
