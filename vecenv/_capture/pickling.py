"""Pickling attributes so that they fit back into the layers, and refusing what would not."""

from __future__ import annotations

import collections
import gc
import io
import operator
import pickle
import sys
import types
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.utils import EzPickle

from vecenv._capture.layers import InPlace, Path, find_layers, follow
from vecenv._capture.simulators import arrays_of
from vecenv._data.values import Array, owner_of
from vecenv._interrupts import pass_on_interrupt

_PROTOCOL = 4
_SMALLEST_BLOB = 1 << 13
_SCRIPT = ("__main__", "__mp_main__")
_PLAIN = frozenset({type(None), bool, int, float, str, tuple, list, dict})


class Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """`anchors` are the objects that the target has too, by `id`: they travel as their paths."""

    def __init__(self, anchors: dict[int, tuple[Path, Any]], interned: dict[bytes, bytes]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self._anchors, self._interned = anchors, interned
        self.blobs: list[bytes] = []
        self._memories: dict[Any, tuple[Any, Any]] = {}
        self._twins: dict[int, Any] = {}

    def pack(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return None
        if kind is bytes and len(value) >= _SMALLEST_BLOB:
            self.blobs.append(self._interned.setdefault(value, value))
            return "blob", len(self.blobs) - 1
        if id(value) in self._anchors:
            return "anchor", self._anchors[id(value)][0]
        if kind is np.ndarray and not isinstance(owner_of(value).base, bytes | None):
            return self._as_field(value)
        if isinstance(value, type | types.FunctionType) and _is_nameless(value):
            return "definition", value.__qualname__, _by_value(value)
        if kind is types.FunctionType and value.__module__ in _SCRIPT:
            # A twin goes on to be pickled by value, with what its closure holds.
            if id(value) not in self._twins:
                twin = _rebound(value, value.__globals__)
                self._twins |= {id(value): (twin, value), id(twin): None}
            return self._twins[id(value)] and ("closure", self._twins[id(value)][0])
        return None

    def _as_field(self, view: Array) -> Any:
        """A view of a simulator's memory must stay one."""
        for path, anchor in self._anchors.values():
            for name, field in arrays_of(anchor) if "mujoco" in type(anchor).__module__ else ():
                if 0 <= (offset := _address(view) - _address(field)) < field.nbytes:
                    return "field", path, name, (view.shape, view.dtype.str, offset, view.strides)
        return None

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject and value.size:
            owner = owner_of(value)
            if (memory := self._memory_of(owner)) is not value and memory is not None:
                offset = _address(value) - _address(owner)
                return np.ndarray, (value.shape, value.dtype, memory, offset, value.strides)
        if type(value).__name__ == "Tensor" and _is_plain_tensor(value):
            key = value.untyped_storage().data_ptr(), value.dtype
            if (first := self._memories.setdefault(key, (value, value))[0]) is not value:
                where = tuple(value.shape), value.stride(), value.storage_offset()
                return operator.methodcaller("as_strided", *where), (first,)
        is_file = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
        if (is_file and value not in (sys.stdout, sys.stderr)) or isinstance(
            value, Connection | EzPickle | InPlace
        ):
            raise TypeError(f"a {type(value).__name__} in there would be pickled without its state")
        return super().reducer_override(value)

    def _memory_of(self, owner: Array) -> Array | None:
        """The one array that is pickled for an owner and all its views."""
        if type(owner) is not np.ndarray or owner.dtype.hasobject:
            return None
        if owner.flags.c_contiguous or owner.flags.f_contiguous:
            return owner
        if owner.flags.owndata and id(owner) not in self._memories:
            self._memories[id(owner)] = owner.ravel("K").copy(), owner
        return self._memories.get(id(owner), (None,))[0]


def _is_plain_tensor(value: Any) -> bool:
    is_dense = str(getattr(value, "layout", "")) == "torch.strided"
    return is_dense and not (value.requires_grad or value.is_conj()) and value.numel() > 0


class _Inspector(cloudpickle.Pickler):  # type: ignore[misc]
    has_met_ezpickle = False

    def persistent_id(self, value: Any) -> int | None:
        self.has_met_ezpickle |= isinstance(value, EzPickle)
        is_end = isinstance(value, EzPickle | np.ndarray | type | types.FunctionType | InPlace)
        return 0 if is_end else None


def forgets_when_pickled(env: Any) -> bool:
    if any(isinstance(layer, EzPickle) for layer in find_layers(env).values()):
        return True
    inspector = _Inspector(io.BytesIO())
    try:
        inspector.dump(env)
    except Exception as error:  # It may still know how to copy itself.
        pass_on_interrupt(error)
    return inspector.has_met_ezpickle


class Unpacker(pickle.Unpickler):
    def __init__(self, root: Any, pickled: bytes, blobs: list[bytes]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._root, self._blobs = root, blobs
        self._definitions: dict[Any, Any] = {}

    def persistent_load(self, key: Any) -> Any:
        match key:
            case "blob", index:
                return bytes(memoryview(self._blobs[index]))  # NumPy may write to it.
            case "anchor", path:
                return follow(self._root, path)
            case "field", path, name, (shape, dtype, offset, strides):
                field = getattr(follow(self._root, path), name)
                return np.ndarray(shape, dtype, field, offset, strides)
            case "definition", name, pickled:
                if name not in self._definitions:
                    self._definitions[name] = _find(name, self._root) or pickle.loads(pickled)
                return self._definitions[name]
            case "closure", twin:
                if twin not in self._definitions:
                    self._definitions[twin] = self._in_targets_script(twin)
                return self._definitions[twin]

    def _in_targets_script(self, function: Any) -> Any:
        """So that it sees later changes to the script's globals, as the saved one would have."""
        live = getattr(_find(function.__qualname__, self._root), "__globals__", {})
        needed = (name for name in function.__globals__ if not name.startswith("__"))
        return _rebound(function, live) if live and all(n in live for n in needed) else function


def _rebound(function: Any, namespace: dict[str, Any]) -> Any:
    twin = types.FunctionType(
        function.__code__, namespace, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__, twin.__dict__ = function.__kwdefaults__, function.__dict__
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(twin, name, getattr(function, name))
    return twin


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _is_nameless(definition: Any) -> bool:
    """Whether no import gives it, so that a pickle would bring a twin that fails `isinstance`."""
    is_local = "<" in definition.__qualname__
    if isinstance(definition, type):
        return is_local or definition.__module__ in _SCRIPT
    return not is_local and definition.__module__ in _SCRIPT and "." not in definition.__qualname__


def _by_value(definition: Any) -> bytes:
    try:
        return cloudpickle.dumps(definition)  # type: ignore[no-any-return]
    except Exception as error:  # Then only the target's own will do.
        pass_on_interrupt(error)
        return b""


def _find(name: str, root: Any) -> Any:
    """The nearest definition of this name that the target's own code can reach."""
    pending, seen = collections.deque([root]), {id(root)}
    while pending:
        value = pending.popleft()
        if isinstance(value, type | types.FunctionType):
            if value.__module__ not in _SCRIPT and "<" not in value.__qualname__:
                continue
            if value.__qualname__ == name:
                return value
        elif isinstance(value, types.ModuleType):
            continue
        fresh = {id(item): item for item in gc.get_referents(value) if id(item) not in seen}
        seen.update(fresh)
        pending.extend(fresh.values())
    return None
