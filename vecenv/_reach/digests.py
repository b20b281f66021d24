"""Short summaries of objects, which tell whether they have changed, or equal another run's."""

from __future__ import annotations

import enum
import hashlib
import pickle
import warnings
import zlib
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from vecenv import _generators as generators
from vecenv._data.values import Array, as_numpy
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach import objects
from vecenv._reach.objects import Contents


class Checksum(str):
    """Of an array's shape, dtype and numbers."""


def checksum(array: Array) -> Checksum:
    if array.dtype.hasobject:
        return Checksum((array.shape, array.tolist()))
    flat: Any = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Checksum((array.shape, array.dtype.str, zlib.crc32(flat)))


def fingerprint(value: Any, contents: Contents | None) -> Any:
    """Of one object, without the objects that it holds. A generator's state is left out."""
    kind = type(value)
    if objects.is_value(value):
        return f"{kind.__name__}.{value.name}" if isinstance(value, enum.Enum) else repr(value)
    if objects.is_code(value):
        return getattr(value, "__name__", "code")
    if generators.is_generator(value) or objects.is_shared_on_purpose(value):
        return kind.__name__
    if contents and contents.data is not None:  # A snapshot may hold just the checksum.
        return contents.data if type(contents.data) is Checksum else checksum(contents.data)
    if isinstance(value, np.ndarray) and (value.dtype != object or not contents):
        return checksum(value)
    return (kind.__name__, len(contents.items)) if contents else _of_opaque(value)


def _of_opaque(value: Any) -> Any:
    name = type(value).__name__
    if objects.is_long(value) and isinstance(value, Sized):
        return name, len(value)
    if name in ("count", "repeat"):  # Those of `itertools` no longer pickle.
        return repr(value)
    try:
        if hasattr(type(value), "__array__"):
            return checksum(np.asarray(as_numpy(value)))
    except Exception as error:
        pass_on_interrupt(error)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return name, zlib.crc32(pickle.dumps(value))
    except Exception as error:
        pass_on_interrupt(error)
    return name


def digest(
    value: Any,
    look: Callable[[Any], Contents | None] = objects.contents_of,
    with_generators: bool = False,
) -> str:
    """Of an object and all that it holds. It is the same in any process."""
    under_way: set[int] = set()
    known: dict[int, tuple[str, Any]] = {}

    def summary(part: Any, depth: int) -> str:
        if objects.is_value(part) or objects.is_code(part):
            return str(fingerprint(part, None))
        if id(part) in known or id(part) in under_way or depth > 100:
            return known.get(id(part), ("again",))[0]
        under_way.add(id(part))
        contents = look(part)
        is_view = isinstance(part, np.ndarray) and part.dtype != object
        is_drawn = with_generators and contents and generators.is_generator(part)
        own = generators.state_of(part) if is_drawn else fingerprint(part, contents)
        inner = objects.parts(part, contents) if contents and not is_view else ()
        if isinstance(part, set | frozenset):
            items = sorted(summary(item, depth + 1) for _, item in inner)
        else:
            items = [f"{step}{summary(item, depth + 1)}" for step, item in inner]
        text = hashlib.blake2b(repr((own, items)).encode(), digest_size=12).hexdigest()
        known[id(part)] = text, part
        return text

    return summary(value, 0)
