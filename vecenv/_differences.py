"""Finding the first difference between two nested values."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

_NUMPY = (np.ndarray, np.generic)


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


_MISSING = _Missing()


@dataclasses.dataclass
class Comparison:
    atol: float = 0.0
    rtol: float = 0.0
    check_dtypes: bool = True
    ignore_info_keys: Collection[str] = ()

    def first_difference(self, one: Any, other: Any) -> str | None:
        """The path to the difference, and both values there."""
        return next(self._differences(one, other, ""), None)

    def _differences(self, one: Any, other: Any, path: str) -> Iterator[str]:
        if isinstance(one, Mapping) and isinstance(other, Mapping):
            for key in {**one, **other}:
                if not (path.startswith("info") and self._ignores(key)):
                    inner = f"{path}[{key!r}]" if path else str(key)
                    yield from self._differences(
                        one.get(key, _MISSING), other.get(key, _MISSING), inner
                    )
        elif _is_container(one) and _is_container(other) and len(one) == len(other):
            for index, pair in enumerate(zip(one, other, strict=True)):
                yield from self._differences(*pair, f"{path}[{index}]")
        elif not self._equal(one, other):
            yield f"{path}: {_show(one)} != {_show(other)}"
        elif self.check_dtypes and _dtypes_differ(one, other):
            yield f"the dtype of {path}: {one.dtype} != {other.dtype}"

    def _ignores(self, key: Any) -> bool:
        return key in self.ignore_info_keys or str(key).removeprefix("_") in self.ignore_info_keys

    def _equal(self, one: Any, other: Any) -> bool:
        if _is_container(one) or _is_container(other):
            return False
        if not all(isinstance(value, (*_NUMPY, numbers.Number)) for value in (one, other)):
            return (
                not isinstance(one, np.ndarray)
                and not isinstance(other, np.ndarray)
                and bool(one == other)
            )
        one, other = np.asarray(one), np.asarray(other)
        if one.shape != other.shape:
            return False
        is_numeric = {one.dtype.kind, other.dtype.kind} <= set("biufc")
        if is_numeric and (self.atol or self.rtol):
            return bool(np.allclose(one, other, self.rtol, self.atol, equal_nan=True))
        return bool(np.array_equal(one, other, equal_nan=is_numeric))


def _dtypes_differ(one: Any, other: Any) -> bool:
    return isinstance(one, _NUMPY) and isinstance(other, _NUMPY) and one.dtype != other.dtype


def _is_container(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.hasobject and value.ndim > 0
    return isinstance(value, list | tuple)


def _show(value: Any) -> str:
    with np.printoptions(floatmode="unique"):
        return repr(value)
