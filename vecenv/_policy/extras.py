"""A policy's extras, such as log-probabilities or token ids.

The rows of an extra may differ in shape. They are stacked if they agree, and otherwise kept in an
array of objects.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array, length_of, object_array, snapshot
from vecenv._policy.actions import as_arrays

Extras = dict[Any, Array]


def checked_extras(extras: Mapping[Any, Any], count: int) -> Extras:
    """A copy of the extras that a policy has returned for `count` observations."""
    return {key: _checked_rows(key, value, count) for key, value in extras.items()}


def _checked_rows(key: Any, value: Any, count: int) -> Array:
    shape: tuple[float, ...]
    if isinstance(value, Sequence) and length_of(value) != count:
        shape = (length_of(value),)  # It is not converted, because a `range` may be huge.
    else:
        value = snapshot(as_arrays(value))
        rows = stack_ragged(value) if isinstance(value, list | tuple) else np.asarray(value)
        shape = rows.shape
        if shape[:1] == (count,):
            return rows
    raise ValueError(
        f"The policy's extra {key!r} must have a row for each of the {count} observations "
        f"that it was given, but has shape {shape}."
    )


def stack_ragged(rows: Sequence[Any]) -> Array:
    rows = [_as_array(row) if isinstance(row, list | tuple) else row for row in rows]
    kinds = {(getattr(row, "shape", ()), _is_text(row)) for row in rows}
    # NumPy would make text of a number that stands beside text, and strip the zeros from bytes.
    if len(kinds) == 1 and not any(isinstance(row, bytes) for row in rows):
        return np.array(rows)
    return object_array(rows)


def _as_array(row: Sequence[Any]) -> Array:
    if not row:
        return np.array([], int)  # NumPy's default, float, would not suit a list of token ids.
    if {int, float}.issuperset(map(type, row)):
        return np.array(row)
    return stack_ragged(row)


def _is_text(row: Any) -> bool:
    return isinstance(row, str) or (isinstance(row, np.ndarray) and row.dtype.kind == "U")


def stack_steps(steps: Sequence[Mapping[Any, Any]]) -> Extras:
    """The extras of one episode, from that env's row of each step."""
    if not steps:
        return {}
    _require_same_keys(steps)
    return {key: stack_ragged([step[key] for step in steps]) for key in steps[0]}


def join_extras(parts: Sequence[Extras], axis: int) -> Extras:
    """Concatenate the extras of a rollout, whose axis 0 is the step and axis 1 the env."""
    _require_same_keys(parts)
    joined = {}
    for key in parts[0]:
        arrays = [part[key] for part in parts]
        if len({(array.shape[2:], _is_text(array)) for array in arrays}) > 1:
            arrays = [_with_rows_as_objects(array) for array in arrays]
        joined[key] = np.concatenate(arrays, axis)
    return joined


def _with_rows_as_objects(array: Array) -> Array:
    return object_array([row for step in array for row in step]).reshape(array.shape[:2])


def _require_same_keys(extras: Sequence[Mapping[Any, Any]]) -> None:
    if any(each.keys() != extras[0].keys() for each in extras):
        raise ValueError("The policy's extras must have the same keys in every step and batch.")
