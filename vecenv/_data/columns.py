"""One info key's values across envs, and the array that they become."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array, object_array
from vecenv._interrupts import pass_on_interrupt

_PYTHON_NUMBERS = (bool, int, float)

# A scalar's kind ends in its `struct` code, and tells Python's types from NumPy's.
_INT = "=q" if np.dtype(int).itemsize == 8 else "=i"  # As on Windows before NumPy 2.
PYTHON_KINDS: dict[type, str] = {bool: "=?", int: _INT, float: "=d"}
KINDS = PYTHON_KINDS | {np.dtype(code).type: code for code in "bhilqBHILQfd"}
DTYPES = {kind: np.dtype(scalar_type) for scalar_type, kind in KINDS.items()}


def merge(values: Sequence[Any]) -> Array:
    """Stack values of any mix without changing one.

    Gymnasium types the array after the first value. That dtype is kept where every value
    survives it; failing that the dtypes are promoted, and failing that the array holds objects.
    """
    first = values[0]
    if type(first) in _PYTHON_NUMBERS or isinstance(first, np.number | np.ndarray):
        numeric = (*_PYTHON_NUMBERS, np.number, np.bool_, np.ndarray)
        accepted = (*numeric, list, tuple) if isinstance(first, np.ndarray) else numeric
        if all(isinstance(value, accepted) for value in values):
            try:
                merged = _stack_exactly([np.asarray(value) for value in values])
            except (TypeError, ValueError, OverflowError) as error:
                pass_on_interrupt(error)
                merged = None
            if merged is not None:
                return merged
    return object_array(values)


def _stack_exactly(arrays: list[Array]) -> Array | None:
    first = arrays[0]
    if any(array.shape != first.shape for array in arrays):
        return None
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return np.stack(arrays)
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufcO"):  # An int wider than 64 bits is an object.
        return None
    for dtype in (first.dtype, np.result_type(*dtypes)):
        if dtype.kind == "O" or (dtype.kind != "c" and "c" in kinds):
            continue
        with np.errstate(all="ignore"):
            cast = [array.astype(dtype) for array in arrays]
        if all(map(_same_values, cast, arrays)):
            return np.stack(cast)
    return None


def _same_values(cast: Array, original: Array) -> bool:
    if cast.dtype == original.dtype:
        return True
    # Python compares an int with a float exactly; NumPy would round the int first.
    pairs = zip(cast.ravel().tolist(), original.ravel().tolist(), strict=True)
    return all(a == b or (a != a and b != b) for a, b in pairs)


def spread(dense: Array, rows: list[int], num_rows: int) -> Array:
    """Place values at their rows, with zeros or None at the others."""
    shape = (num_rows, *dense.shape[1:])
    is_objects = dense.dtype.hasobject and dense.ndim == 1
    full = np.full(shape, None) if is_objects else np.zeros(shape, dense.dtype)
    full[rows] = dense
    return full
