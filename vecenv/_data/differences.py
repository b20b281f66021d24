"""Finding the first difference between two nested values."""

from __future__ import annotations

import collections
import dataclasses
import enum
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from vecenv._data.values import as_numpy

_Path = tuple[Any, ...]
_NUMPY = (np.ndarray, np.generic)


class _Missing:
    """Stands for the value of a key that only one side has."""

    def __repr__(self) -> str:
        return "<missing>"


_MISSING = _Missing()


@dataclasses.dataclass
class Comparison:
    """What counts as a difference. By default values and dtypes must be identical."""

    atol: float = 0.0
    rtol: float = 0.0
    check_dtypes: bool = True
    ignore_info_keys: Collection[str] = ()

    def first_difference(self, one: Any, other: Any) -> str | None:
        """The path to the difference, and both values there."""
        return next(self._differences(one, other, (), frozenset()), None)

    def _differences(
        self, one: Any, other: Any, path: _Path, seen: frozenset[int]
    ) -> Iterator[str]:
        if id(one) in seen or self._ignores(path):
            return
        parts = _parts(one), _parts(other)
        if parts[0] is not None and parts[1] is not None:
            for key in {**parts[0], **parts[1]}:
                pair = (as_numpy(side.get(key, _MISSING)) for side in (parts[0], parts[1]))
                yield from self._differences(next(pair), next(pair), (*path, key), seen | {id(one)})
        elif parts != (None, None) or not self._equal(one, other):
            yield f"{_name(path)}: {_show(one)} != {_show(other)}"
        elif self.check_dtypes and _dtypes_differ(one, other):
            yield f"the dtype of {_name(path)}: {one.dtype} != {other.dtype}"

    def _ignores(self, path: _Path) -> bool:
        """A key goes with its mask, at any depth. "a.b" is the key "b" within "a"."""
        if not path or not str(path[0]).endswith("info"):
            return False
        dotted = "".join(f".{key.removeprefix('_')}" for key in path[1:] if isinstance(key, str))
        return any(dotted.endswith(f".{key.removeprefix('_')}") for key in self.ignore_info_keys)

    def _equal(self, one: Any, other: Any) -> bool:
        if not all(isinstance(value, (*_NUMPY, numbers.Number)) for value in (one, other)):
            return np.ndarray not in (type(one), type(other)) and bool(np.all(one == other))
        one, other = np.asarray(one), np.asarray(other)
        if one.shape != other.shape:
            return False
        is_numeric = {one.dtype.kind, other.dtype.kind} <= set("biufc")
        if is_numeric and (self.atol or self.rtol):
            return bool(np.allclose(one, other, self.rtol, self.atol, equal_nan=True))
        return bool(np.array_equal(one, other, equal_nan=is_numeric))


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """What a value holds, by key, if it is to be compared part by part."""
    if isinstance(value, Mapping):
        return value
    is_objects = isinstance(value, np.ndarray) and value.dtype.hasobject and value.ndim > 0
    if is_objects or isinstance(value, list | tuple | collections.deque):
        return dict(enumerate(value))
    if isinstance(value, enum.Enum) or not getattr(value, "__dict__", None):
        return None
    by_identity = type(value).__eq__.__qualname__ == "object.__eq__" and not callable(value)
    if by_identity or dataclasses.is_dataclass(value):
        return {"type": type(value).__name__, **vars(value)}
    return None


def _name(path: _Path) -> str:
    return "".join(f"[{key!r}]" if depth else str(key) for depth, key in enumerate(path))


def _dtypes_differ(one: Any, other: Any) -> bool:
    return isinstance(one, _NUMPY) and isinstance(other, _NUMPY) and one.dtype != other.dtype


def _show(value: Any) -> str:
    with np.printoptions(floatmode="unique"):
        return repr(value)
