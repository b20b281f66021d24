"""A copy of the functions that build the envs, which a vector env with restarts keeps.

A restart must build an env as the first one was built, though the caller may since have changed
the data that its factory refers to.
"""

from __future__ import annotations

import ctypes
import io
import types
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from vecenv._data.values import owner_of
from vecenv._engine.messages import EnvFn
from vecenv._generators import global_source
from vecenv._interrupts import pass_on_interrupt
from vecenv._layers import layers_of
from vecenv._pickling import Pickler, Unpickler
from vecenv._reach.inventory import held_by
from vecenv._reach.objects import attributes_of, is_code, is_value
from vecenv._script import is_inline_function
from vecenv._sharing import SHARED_ON_PURPOSE, is_shared_on_purpose, is_tensor, package_of

_SMALL_BYTES, _MOST_BYTES_TO_COPY = 1 << 12, 1 << 24
"""Small objects are always copied. Larger ones past the second limit are taken for a data set."""
_BYTES_PER_ITEM = 64
_MODULE_NAMES = ("__name__", "__package__", "__path__", "__file__")
_PLAIN = frozenset({type(None), bool, int, float, types.CodeType})
_CONTAINERS = frozenset({tuple, list, dict, set})


class FactoryCopy:
    """It pickles what can be copied, and refers to everything else."""

    def __init__(self, given: list[EnvFn], swaps: dict[int, Any] | None = None) -> None:
        self._given, self._swaps = given, swaps or {}
        self._copied: dict[int, Any] = {}
        self._places: dict[int, int] = {}
        """Where in the pickle's memo each copied object is, by its `id`."""
        self._pickled = b""
        self._shared: dict[int, Any] = {}
        self._globals: dict[int, dict[str, Any]] = {}
        """Functions' globals, by the `id` of the dict that cloudpickle puts in their place."""
        self._copied_bytes: dict[int, int] = {}
        pickler = Pickler(refer=self._refer)
        self._stand_ins: dict[int, dict[str, Any]] = pickler.globals_ref
        try:
            self._pickled = pickler.dumps(given)
            for key, (place, value) in pickler.memo.copy().items():
                self._places[key], self._copied[key] = place, value
        except Exception as error:  # Then a restart uses the factories as they are by then.
            pass_on_interrupt(error)

    def originals_for(self, old_envs: Iterable[Any]) -> list[EnvFn]:
        """For successors of these envs of our own process, which share what those shared."""
        held = held_by([attributes_of(layer) for env in old_envs for layer in layers_of(env)])
        return self.originals({id(value) for value in held})

    def originals(self, kept: Container[int]) -> list[EnvFn]:
        """The factories as they were at construction. Their functions have private globals.

        Objects whose `id` is among the `kept` are not copies, but themselves.
        """
        is_kept = (key for key, value in self._copied.items() if key in kept and _can_change(value))
        if not (live := {key: self._copied[key] for key in is_kept}):
            return self._unpickled(into_globals=False)
        # A pickle cannot be edited. So unpickle it, and copy that again with these in their places.
        copies: dict[int, Any] = {}
        factories = self._unpickled(into_globals=False, copies=copies)
        swaps = {id(copies[self._places[key]]): live[key] for key in live if copies}
        return FactoryCopy(factories, swaps).originals(())

    def originals_in_fork(self) -> list[EnvFn]:
        """The same within a forked worker, in whose real globals a factory may set up its env."""
        return self._unpickled(into_globals=True)

    def _unpickled(self, into_globals: bool, copies: dict[int, Any] | None = None) -> list[EnvFn]:
        referred = self._shared | {
            key: real if into_globals else {n: real[n] for n in _MODULE_NAMES if n in real}
            for key, real in self._globals.items()
        }
        try:
            unpickler = Unpickler(self._pickled, referred.get)
            factories: list[EnvFn] = unpickler.load() if self._pickled else self._given
            if copies is not None:
                copies.update(unpickler.memo.copy())
            return factories
        except Exception as error:
            pass_on_interrupt(error)
            return self._given

    def _refer(self, value: Any) -> int | None:
        kind = type(value)
        if id(value) in self._swaps:
            self._shared[id(value)] = self._swaps[id(value)]
            return id(value)
        if kind is dict and id(value) in self._globals:
            return id(value)
        if kind in _PLAIN or (kind in (str, bytes) and len(value) <= _SMALL_BYTES):
            return None
        if is_inline_function(value):
            stand_in = self._stand_ins.setdefault(id(value.__globals__), {})
            self._globals[id(stand_in)] = value.__globals__
            return None
        cannot_change = isinstance(value, types.ModuleType | type | types.FunctionType)
        if cannot_change or kind in (str, bytes) or _stays_shared(value) or self._is_large(value):
            self._shared[id(value)] = value
            return id(value)
        return None

    def _is_large(self, value: Any) -> bool:
        size = value.nbytes if hasattr(type(value), "nbytes") else 0
        if type(value) in _CONTAINERS and len(value) > _SMALL_BYTES:
            size = _BYTES_PER_ITEM * len(value)
        if not isinstance(size, int) or size <= _SMALL_BYTES or id(value) in self._copied_bytes:
            return False
        if sum(self._copied_bytes.values()) + size > _MOST_BYTES_TO_COPY:
            return True
        self._copied_bytes[id(value)] = size
        return False


def _can_change(value: Any) -> bool:
    return not (is_value(value) or is_code(value) or type(value) in (tuple, types.CellType))


def _stays_shared(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS or (kind in Pickler.dispatch_table and not isinstance(value, io.IOBase)):
        return False
    if isinstance(value, np.ndarray):
        return not isinstance(owner_of(value).base, bytes | None)
    if (
        kind is object  # A sentinel.
        or global_source(value)
        or package_of(kind) in SHARED_ON_PURPOSE
        or hasattr(kind, "__del__")  # A copy would release what the original holds.
        or isinstance(value, (ctypes.Array, ctypes.Structure, ctypes._SimpleCData, EzPickle))
    ):
        return True
    try:
        if is_tensor(value) and is_shared_on_purpose(value):
            return True
        value.__reduce_ex__(4)
    except Exception as error:
        pass_on_interrupt(error)
        return True
    return False
