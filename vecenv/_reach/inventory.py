"""All that an object holds, to any depth, and a digest of it that is the same in every process.

A data set may have a million small parts. So this goes level by level, keeps no paths, and leaves
the numbers and texts of a whole level to one call of pickle.

Stored states hold these digests, and places among an inventory's objects. Neither may change.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import functools
import hashlib
import inspect
import io
import mmap
import pickle
import sys
import types
import warnings
import zlib
from collections.abc import Container
from typing import Any

import numpy as np

from vecenv import _generators as generators
from vecenv._data.values import Array, owner_of
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import Pickler, reduce_count
from vecenv._reach import objects
from vecenv._reach.modules import is_importable
from vecenv._reach.objects import SCALARS
from vecenv._sharing import is_shared_on_purpose, is_tensor, package_of

_LONG = 1000


def digest(value: Any, with_generators: bool = True) -> str:
    """Of an object and all that it holds. Without generators, their states do not count."""
    return Inventory(value, with_generators=with_generators).digest


def held_by(value: Any) -> list[Any]:
    """The object and every object in it, each once. Numbers, texts and code are left out."""
    return Inventory(value, with_digest=False).objects


def is_connection(value: Any) -> bool:
    """Whether it leads out of the process, as a file, a lock, a queue or shared memory does."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and isinstance(owner_of(value).base, mmap.mmap):
        return getattr(value, "mode", "") != "c"
    if issubclass(kind, io.IOBase):
        return not issubclass(kind, (io.StringIO, io.BytesIO))
    return issubclass(kind, mmap.mmap) or is_shared_on_purpose(value)


class Inventory:
    """It stops at classes, modules, importable functions, and objects whose `id` is in `stops`.

    Two equal objects have the same digest, and list their equal parts in the same order.
    """

    def __init__(
        self,
        root: Any,
        stops: Container[int] = (),
        *,
        with_digest: bool = True,
        with_generators: bool = True,
        opens_closures: bool = True,
        leaves_long: bool = False,
    ) -> None:
        self.objects: list[Any] = []
        self.numbers: dict[int, int] = {}
        """The place of each among the `objects`, by its `id`."""
        self.code: dict[int, Any] = {}
        """By `id`, the classes, functions and modules in it, and the classes of its objects."""
        self.stopped_at: list[Any] = []
        self.long_ones: list[Any] = []
        """With `leaves_long`, the long dicts, lists and tuples, which it does not go into."""
        self._leaves_long = leaves_long
        self.levels: list[list[Any]] = []
        """All its parts by their depth, with numbers and texts, and as often as they occur."""
        self.is_plain = True
        """Whether it is only dicts, lists, tuples, values and objects of the `record_classes`, of
        which none holds the root."""
        self.record_classes: dict[type, str] = {}
        """Those whose objects are nothing but a `__dict__`, with their names."""
        self.unpicklable: list[Any] = []
        """The objects in it that can neither be seen into nor pickled. Only their classes count."""
        self._stops, self._opens_closures = stops, opens_closures
        self._with_digest, self._with_generators = with_digest, with_generators
        self._outlines: list[list[Any]] = []
        self._bytes_in_leaves = 0
        level, outline = [root], list[Any]()
        while level or outline:
            self.levels.append(level)
            self._outlines.append(outline)
            is_last = SCALARS.issuperset(map(type, level))
            level, outline = self._open([] if is_last else level)

    @property
    def digest(self) -> str:
        return self._hashed[0]

    @property
    def num_bytes(self) -> int:
        """Roughly its size."""
        return self._hashed[1] + self._bytes_in_leaves

    @functools.cached_property
    def _hashed(self) -> tuple[str, int]:
        hasher, size = hashlib.sha256(), 0
        for level, outline, inner in zip(
            self.levels, self._outlines, [*self._outlines[1:], []], strict=True
        ):
            scalars = [part if type(part) in SCALARS else () for part in level] if inner else level
            pickled = _pickle_without_memo((outline, scalars))
            hasher.update(pickled)
            size += len(pickled)
        return hasher.hexdigest()[:32], size

    def _open(self, level: list[Any]) -> tuple[list[Any], list[Any]]:
        """What these objects hold, and a summary of everything else about them."""
        parts: list[Any] = []
        outline: list[Any] = []
        numbers, found = self.numbers, self.objects
        stops, records = self._stops, self.record_classes
        for value in [part for part in level if type(part) not in SCALARS]:
            kind, key = type(value), id(value)
            if key in stops:
                self.stopped_at.append(value)
                self.is_plain = False
                outline.append("stop")
            elif kind is tuple and SCALARS.issuperset(map(type, value)):
                outline.append([*value])  # Whether equal constants are one object is up to Python.
            elif key in numbers:
                outline.append(("again", numbers[key]))
                self.is_plain = self.is_plain and numbers[key] != 0
            elif kind is dict or kind is list or kind is tuple:
                if self._leaves_long and len(value) > _LONG and value is not self.levels[0][0]:
                    self.long_ones.append(value)
                    continue
                numbers[key] = len(found)
                found.append(value)
                parts += value
                if kind is dict:
                    parts += value.values()
                # One number for the length and the type, as a million tuples would take long.
                outline.append(3 * len(value) + (kind is list) + 2 * (kind is dict))
            elif kind in records:
                numbers[key] = len(found)
                found.append(value)
                attributes = value.__dict__
                outline += records[kind], len(attributes), *attributes
                parts += attributes.values()
            else:
                outline.append(self._open_other(value, parts))
                self.is_plain = self.is_plain and (kind in records or objects.is_value(value))
        return parts, outline

    def _open_other(self, value: Any, parts: list[Any]) -> Any:
        kind: Any = type(value)
        self.code[id(kind)] = kind
        if objects.is_value(value):
            return _summary_of_value(value) if self._with_digest else None
        name = kind.__name__
        if objects.is_code(value) or kind is objects.CACHED:
            self.code[id(value)] = value
            name = objects.name_of_code(value)
            is_closure = kind is types.FunctionType and not is_importable(value)
            if not ((is_closure and self._opens_closures) or kind in objects.METHODS_IN_C):
                return name
            if kind in objects.METHODS_IN_C and objects.contents_of(value) is None:
                return name
        self.numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        if is_connection(value):
            return name
        if issubclass(kind, np.ndarray):
            parts.append(getattr(value, "__dict__", {}).get("_mask"))
            if value.dtype.hasobject:
                parts += np.ndarray.view(value, np.ndarray).ravel().tolist()
                return name, value.shape
            return name, self._checksum(np.ndarray.view(value, np.ndarray))
        if generators.is_generator(value):
            counts = self._with_digest and self._with_generators
            is_own = counts and not generators.global_source(value)
            return name, generators.state_of(value) if is_own else None
        if is_tensor(value) and not self._with_digest:
            return name
        if _is_pandas(kind):
            return name, self._of_pandas(value) if self._with_digest else None
        if (contents := objects.contents_of(value)) is None:
            return name, None if objects.is_code(value) else self._of_opaque(value)
        if contents.data is not None:
            return name, str(getattr(value, "dtype", "")), self._checksum(contents.data)
        items = contents.items
        if issubclass(kind, (set, frozenset)) and self._with_digest:
            items = sorted(items, key=_place_in_set)
        parts += [*contents.attributes.values(), *contents.fixed.values(), *items]
        if objects.has_only_a_dict(kind):
            self.record_classes[kind] = name
            return name, *contents.attributes
        if issubclass(kind, collections.defaultdict) and objects.is_code(value.default_factory):
            self.code[id(value.default_factory)] = value.default_factory
        if issubclass(kind, collections.deque):
            name = f"{name} of at most {value.maxlen}"
        return name, tuple(contents.attributes), tuple(contents.fixed), len(items)

    def _checksum(self, array: Array) -> Any:
        if not self._with_digest:
            return None
        self._bytes_in_leaves += array.nbytes
        return _checksum(array)

    def _of_pandas(self, table: Any) -> str:
        """Its pickle changes when it is merely read, because pandas then fills caches."""
        columns = [table]
        if table.ndim == 2:
            columns = [table.columns, *(table.iloc[:, at] for at in range(table.shape[1]))]
        if not isinstance(table, sys.modules["pandas"].Index):
            columns.append(table.index)
        parts = []
        for column in columns:
            values = None
            if not isinstance(column.dtype, np.dtype):
                with contextlib.suppress(TypeError):  # Its cells are lists, for one.
                    values = sys.modules["pandas"].util.hash_array(column.array)
            values = column.to_numpy() if values is None else values
            parts.append([column.name, str(column.dtype), values])
        inner = Inventory(parts, self._stops)
        self._bytes_in_leaves += inner.num_bytes
        return inner.digest

    def _of_opaque(self, value: Any) -> Any:
        """An object that we cannot see into has the hash of its pickle, if it has a pickle."""
        if not self._with_digest:
            return None
        if inspect.isgenerator(value) and inspect.getgeneratorstate(value) == inspect.GEN_CREATED:
            return "not started"
        for has_memo in (False, True):  # Only a cycle needs the memo.
            hasher = _Hasher()
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DeprecationWarning)
                    _HashingPickler(hasher, self._stops, has_memo).dump(value)
            except Exception as error:
                pass_on_interrupt(error)
            else:
                self._bytes_in_leaves += hasher.num_bytes
                return hasher.checksum
        self.unpicklable.append(value)
        return None


def _is_pandas(kind: type) -> bool:
    library = sys.modules.get("pandas")
    names = ("DataFrame", "Series", "Index")
    return any(issubclass(kind, getattr(library, name, ())) for name in names)


def _checksum(array: Array) -> tuple[Any, ...]:
    is_by_column = array.flags.f_contiguous and not array.flags.c_contiguous
    flat: Any = np.ascontiguousarray(array.T if is_by_column else array).reshape(-1)
    dtype = str(array.dtype) if array.dtype.names else array.dtype.str
    return array.shape, dtype, is_by_column, zlib.crc32(flat.view(np.uint8))


def _summary_of_value(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return type(value).__name__, value.name or repr(value.value)
    if isinstance(value, np.generic):
        return value.dtype.str, value.tobytes()
    return repr(value)


def _place_in_set(item: Any, depth: int = 3) -> str:
    """A key to sort by, because the order of a set differs from one process to the next."""
    if objects.is_value(item):
        return repr(item)
    if objects.is_code(item):
        return objects.name_of_code(item)
    contents = objects.contents_of(item) if depth else None
    parts = [*contents.attributes.values(), *contents.items] if contents else []
    places = [_place_in_set(part, depth - 1) for part in parts]
    if isinstance(item, (set, frozenset)):
        places.sort()
    return f"{type(item).__name__}{places}"


def _pickle_without_memo(value: Any) -> bytes:
    """With its memo, a pickle depends on which equal texts happen to be one object."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 4)
    pickler.fast = True
    pickler.dump(value)
    return file.getvalue()


class _Hasher:
    """A file that keeps only a checksum."""

    def __init__(self) -> None:
        self.checksum = self.num_bytes = 0

    def write(self, data: Any) -> None:
        view = data.raw() if type(data) is pickle.PickleBuffer else memoryview(data)
        self.checksum = zlib.crc32(view, self.checksum)
        self.num_bytes += view.nbytes


class _HashingPickler(pickle.Pickler):
    dispatch_table = Pickler.dispatch_table

    def __init__(self, hasher: _Hasher, stops: Container[int], has_memo: bool) -> None:
        super().__init__(hasher, 5)
        self._hasher, self._stops, self.fast = hasher, stops, not has_memo

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self._stops:
            return str, ()
        if isinstance(value, (type, types.FunctionType)):
            return NotImplemented if is_importable(value) else (str, (value.__name__,))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            # A copy in another process may be writable or contiguous where this one is not.
            self._hasher.num_bytes += value.nbytes
            return tuple, (_checksum(value),)
        if is_tensor(value):  # Its own pickle holds the address of its memory.
            dense = value.detach().cpu()
            dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
            flat = dense.resolve_conj().resolve_neg().reshape(-1).contiguous()
            numbers = flat.view(sys.modules["torch"].uint8).numpy()
            return tuple, ((str(value.dtype), tuple(value.shape), numbers),)
        if package_of(type(value)) == "vecenv":  # Pickling a vector env would save its state.
            raise TypeError("it is one of vecenv's own objects")
        return reduce_count(value) or NotImplemented
