"""What a rebuilt env must be given again: `set_attr`'s values, and what a `call` has assigned."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecenv._data.values import is_plain, snapshot
from vecenv._engine.call_requests import Argument, arguments_in
from vecenv._engine.messages import Memo
from vecenv._engine.shard.envs import ShardEnvs
from vecenv._layers import layers_of
from vecenv._reach.objects import SCALARS, Contents, assign, contents_of, is_value, put_back
from vecenv._reach.sharing import copy_of, shared_parts

Name = str | tuple[str]
"""An attribute's. In a tuple of one, its object was changed in place and not replaced."""

_MOST_PARTS, _MOST_BYTES = 256, 1 << 14
"""Of an attribute whose contents are watched too, and of each array in it."""
_DEEPEST = 8
_CONTAINERS = (dict, list, tuple, set, frozenset)
_MISSING = object()
_NO_SETTERS = ("reset", "step", "render", "close")
"""What these assign belongs to an episode or a window."""


class AssignmentWatch:
    """Compares one env's attributes before and after a call of one of its methods."""

    def __init__(self, envs: ShardEnvs, index: int, call: tuple[Any, ...]) -> None:
        self._envs, self._index, self._arguments = envs, index, arguments_in(call)
        self._layers = [] if call[0] in _NO_SETTERS else layers_of(envs.envs[index])
        self._before = []
        """For each layer, its attributes, and the parts of those that are small."""
        for layer in self._layers:
            attributes = dict(getattr(layer, "__dict__", {}))
            parts = {name: _small_parts(value) for name, value in attributes.items()}
            self._before.append((attributes, parts))

    def assignments(self) -> dict[tuple[int, Name], Any]:
        """The new data, and the call's own arguments, by the layer's depth and the name."""
        found: dict[tuple[int, Name], Any] = {}
        host, member = self._envs.host, self._envs.first + self._index
        for depth, (attributes, parts) in enumerate(self._before):
            for name, value in getattr(self._layers[depth], "__dict__", {}).items():
                if value is not attributes.get(name, _MISSING):
                    if (stored := self._stored(name, value)) is not _MISSING:
                        found[depth, name] = stored
                elif (old := parts[name]) and _differ(_small_parts(value), old) and _is_data(value):
                    found[depth, (name,)] = snapshot(value)
                    if not host.isolated:
                        host.process.edited[member, depth, name] = value
        return found

    def _stored(self, name: str, value: Any) -> Any:
        """What the caller is to keep for an attribute that was assigned, if anything."""
        given, is_data = self._envs.given(self._index), _is_data(value)
        # A worker process has only a copy of an argument, so there plain data is as good.
        if not (is_value(value) or (is_data and self._envs.host.isolated)):
            for place, argument in enumerate(self._arguments):
                if argument is value:
                    given[name] = value
                    return Argument(place)
        if not is_data:
            return _MISSING
        given.pop(name, None)
        return snapshot(value)


def _inside(value: Any) -> list[Any] | None:
    """What a container or a record, such as a dataclass, holds. None for anything else."""
    kind = type(value)
    if kind in _CONTAINERS:
        return [*value.values()] if kind is dict else [*value]
    if kind in SCALARS or kind is EnvSpec:  # Merely reading a wrapper's `spec` assigns one.
        return None
    is_record = dataclasses.is_dataclass(kind) or kind.__name__.endswith("Namespace")
    if is_record and (contents := contents_of(value)):
        return [*contents.attributes.values()]
    return None


def _small_parts(value: Any) -> list[Any] | None:
    """It and all that lies in it, with arrays as their bytes; unless that is too much."""
    if type(value) not in (np.ndarray, *_CONTAINERS) and not _inside(value):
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
    if type(value) is dict:
        inside += value.keys()
    return all(_is_data(part, depth - 1) for part in inside)


def _differ(new: list[Any] | None, old: list[Any]) -> bool:
    if new is None or len(new) != len(old):
        return True
    for one, other in zip(new, old, strict=True):
        if one is not other and not (type(one) is type(other) is bytes and one == other):
            return True
    return False


def is_in_place(key: Any) -> bool:
    """Whether this key of a memo's settings is for a change within an attribute's object."""
    return type(key) is tuple and type(key[1]) is tuple


def replay_settings(envs: ShardEnvs, index: int, memo: Memo) -> None:
    """Set on this env all that its memo says, in the same order."""
    given, env = envs.given(index), envs.envs[index]
    for key, value in memo.settings.items():
        if is_in_place(key):
            depth, (name,) = key
            edited = envs.host.process.edited.get((envs.first + index, depth, name), _MISSING)
            _repeat_edit(layers_of(env)[depth], name, copy_of(value), edited)
            continue
        name = key[1] if type(key) is tuple else key
        is_shared = name in given and _is_shared_with_caller(given[name], envs.host.isolated)
        own = given[name] if is_shared else copy_of(value)
        if type(key) is tuple:
            assign(layers_of(env)[key[0]], {name: own})
        else:
            envs.dialect.setter(env, name, own)
        given[name] = own


def _is_shared_with_caller(value: Any, is_other_process: bool) -> bool:
    """If the old env shared it with the program, the new one must get that very object."""
    if is_other_process:
        return not is_plain(value) and bool(shared_parts(value))
    return not is_value(value)


def _repeat_edit(layer: Any, name: str, value: Any, edited: Any) -> None:
    """Change the attribute's object in place if it can be, because others may refer to it."""
    old: Any = vars(layer).get(name)
    if old is edited:  # The new env shares it too, and the program may have changed it since.
        return
    if type(old) is type(value) is np.ndarray and old.shape == value.shape:
        np.copyto(old, value, "unsafe")
    elif type(old) is type(value) is not np.ndarray:
        put_back(old, contents_of(value) or Contents())
    else:
        assign(layer, {name: value})
