"""Actions as arrays for the way to the workers, and back into what the caller gave."""

from __future__ import annotations

import itertools
import sys
from typing import Any

import numpy as np

from vecenv._data.values import Array, object_array
from vecenv._interrupts import pass_on_interrupt

ARRAYS, PYTHON, TENSORS = "arrays", "python", "tensors"
"""What the rows of a column were: NumPy's values, Python's numbers or lists of them, or tensors."""


def as_array(column: Any) -> tuple[Array | None, str]:
    """One leaf of a batch as an array, if `as_given` can make the same rows of that."""
    kind = type(column)
    if kind is np.ndarray:
        return column, ARRAYS
    if kind is list:
        return _stack_alike(column)
    if kind is getattr(sys.modules.get("torch"), "Tensor", None) and column.is_cpu:
        try:
            return column.detach().numpy(), TENSORS
        except (TypeError, RuntimeError) as error:  # It is sparse, or of a dtype that NumPy lacks.
            pass_on_interrupt(error)
    return None, ARRAYS


def as_given(array: Array, given_as: str) -> Array:
    if given_as == ARRAYS:
        return array
    if given_as == PYTHON:
        return object_array(array.tolist())
    import torch

    return object_array(torch.from_numpy(array).unbind())


def _stack_alike(values: list[Any]) -> tuple[Array | None, str]:
    kinds = set(map(type, values))
    is_nested = kinds == {list} and len(set(map(len, values))) == 1
    if is_nested:
        kinds = set(map(type, itertools.chain.from_iterable(values)))
    kind = kinds.pop() if len(kinds) == 1 else object
    if kind is int:
        array = np.array(values)
        return array if array.dtype.kind == "i" else None, PYTHON  # Else one is too wide.
    if kind in (float, bool):
        return np.array(values, kind), PYTHON
    if kind is np.ndarray and not is_nested:
        is_alike = values[0].ndim > 0 and len({(each.dtype, each.shape) for each in values}) == 1
    else:
        is_alike = issubclass(kind, np.number | np.bool_) and not is_nested
    return np.array(values) if is_alike else None, ARRAYS
