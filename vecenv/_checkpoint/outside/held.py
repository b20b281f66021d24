"""One look through the attributes of a process's envs, for all that a survey must know of them."""

from __future__ import annotations

import functools
import os
import types
from collections.abc import Iterable
from typing import Any

from vecenv._checkpoint.capture import fields, layers
from vecenv._checkpoint.capture.exclusions import Exclusions
from vecenv._checkpoint.capture.fields import ABSENT
from vecenv._checkpoint.outside.process import Process
from vecenv._reach.inventory import Inventory
from vecenv._reach.modules import is_importable
from vecenv._reach.names import Steps, uses_of_local

_NOBODY = -1
"""The holder of the envs themselves, and of what is excluded."""


class Held:
    """What the envs' saved attributes hold, whether it is theirs or from outside."""

    def __init__(self, process: Process, exclusions: Exclusions) -> None:
        self._process = process
        self.code: dict[int, Any] = {}
        self.shared: dict[int, Any] = {}
        """By `id`, objects that several envs hold."""
        self.data_sets: list[Any] = []
        """The long dicts, lists and tuples."""
        self._inventories: list[Inventory] = []
        self._holders: dict[int, int] = {}
        """For the `id` of each object, the first env that holds it."""
        self._partial_uses: dict[int, list[Steps]] = {}
        for env in process.envs.values():
            layers.excluded_in(env, exclusions)
        self._holders.update(dict.fromkeys([*process.own_objects, *exclusions.objects], _NOBODY))
        for member, env in process.envs.items():
            pending = [layers.saved_values(env, exclusions)]
            for values in pending:
                pending += self._look_through(values, member)
        for env in process.inner_envs:
            values = layers.saved_values(env, exclusions)
            self.code |= Inventory(values, self._holders, with_digest=False).code

    def _look_through(self, values: list[Any], member: int) -> list[list[Any]]:
        """Returns what the closures in there use, which is to be looked through next."""
        inventory = Inventory(
            values, self._holders, with_digest=False, opens_closures=False, leaves_long=True
        )
        met_before = inventory.stopped_at
        self._add(inventory, member)
        code = dict(inventory.code)
        for value in inventory.long_ones:
            # A data set may be from outside, and then the survey needs this very inventory again.
            if id(value) not in self._holders:
                inner = self._process.inventory(value)
                self.data_sets.append(value)
                known = inner.numbers.keys() & self._holders.keys()
                met_before += [inner.objects[at] for at in sorted(inner.numbers[k] for k in known)]
                self._add(inner, member, known)
                code |= inner.code
        for value in met_before:
            if self._holders[id(value)] not in (member, _NOBODY):
                self.shared[id(value)] = value
        used = []
        for key, each in code.items():
            is_closure = type(each) is types.FunctionType and not is_importable(each)
            if is_closure and key not in self.code:
                used += self._used_by_closure(each)
        self.code |= code
        return [used] if used else []

    def _add(self, inventory: Inventory, member: int, known: Iterable[int] = ()) -> None:
        self._inventories.append(inventory)
        earlier = {key: self._holders[key] for key in known}
        self._holders.update(dict.fromkeys(inventory.numbers, member))
        self._holders.update(earlier)

    def _used_by_closure(self, function: types.FunctionType) -> list[Any]:
        """`lambda reward: reward * args.scale` holds `args`, but uses only that field of it."""
        used = []
        for name, variable in fields.fields_of(function).items():
            for steps in uses_of_local(function, name) or [()]:
                self._partial_uses.setdefault(id(variable), []).append(steps)
                value = variable
                for name_of_field in steps:
                    step = step_named(value, name_of_field)
                    if step is ABSENT:
                        break
                    value = fields.fields_of(value)[step]
                used.append(value)
        return used

    def has(self, value: Any) -> bool:
        return self._holders.get(id(value), _NOBODY) != _NOBODY

    def uses_of(self, value: Any) -> list[Steps]:
        """The parts of this object that the envs can get at."""
        return [()] if id(value) in self._holders else self._partial_uses.get(id(value), [])

    def contains_text(self, text: Any) -> bool:
        """`text` is a string, a path or bytes."""
        if type(text) is bytes:
            return text in self._texts[1]
        text = os.fspath(text)
        return text in self._texts[0] or os.path.normpath(text) in self._texts[0]

    @functools.cached_property
    def _texts(self) -> tuple[str, list[bytes]]:
        texts, blobs = [], []
        for inventory in self._inventories:
            for level in inventory.levels:
                kinds = {kind for kind in set(map(type, level)) if issubclass(kind, os.PathLike)}
                texts += [part for part in level if type(part) is str]
                blobs += [part for part in level if type(part) is bytes]
                if kinds:
                    texts += [str(part) for part in level if type(part) in kinds]
        return "\0".join(texts), blobs


def step_named(holder: Any, name: str) -> Any:
    """The step for `holder.name` or `holder["name"]`, or `ABSENT` if that is no plain field."""
    if isinstance(holder, dict) and not hasattr(type(holder), name):
        is_attribute = name in getattr(holder, "__dict__", ()) and vars(holder) is not holder
        return name if is_attribute else (name,) if dict.__contains__(holder, name) else ABSENT
    is_container = issubclass(type(holder), (dict, list, tuple, set))
    return name if not is_container and name in fields.fields_of(holder) else ABSENT
