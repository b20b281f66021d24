"""Checking the actions that a policy returns, in the arrays of whichever library it uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy


def as_arrays(value: Any) -> Any:
    """Convert the arrays of any library to NumPy's, also inside dicts, tuples and lists."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(as_arrays, value))
    value = as_numpy(value)
    if isinstance(value, np.ndarray | np.generic) or not hasattr(value, "__array__"):
        return value
    return np.asarray(value)[()]  # The empty index makes a scalar of an array with no axes.


def action_columns(layout: Layout, actions: Any, count: int) -> list[Array]:
    """A copy of a policy's actions for `count` rows, with one array for each leaf of the space."""
    if layout.is_one_array and type(actions) is np.ndarray and actions.shape[:1] == (count,):
        return [actions.copy()]
    actions = as_arrays(actions)
    advice = ""
    if type(actions) is tuple and len(actions) in (2, 3):
        advice = " To return a dict beside them, pass `extras=True`; to return memory, `memory=`."
        if layout.is_one_array and _has_more_than_actions(layout, actions, count):
            raise TypeError(f"The policy must return just actions, but returned a tuple.{advice}")
    try:
        return layout.columns(actions, count)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"The policy must return an action for each of the {count} observations that it was "
            f"given, batched as the action space is. {error}{advice}"
        ) from error


def _has_more_than_actions(layout: Layout, result: tuple[Any, ...], count: int) -> bool:
    """With two envs, the pair `(actions, extras)` would otherwise pass for two actions."""
    batch_shape = (count, *(layout.leaves[0].space.shape or ()))
    return isinstance(result[-1], Mapping) or getattr(result[0], "shape", None) == batch_shape


def as_numbers(layout: Layout, columns: list[Array]) -> list[Array]:
    """The columns as they are recorded: actions that came as a list become an array of numbers."""
    converted = []
    for leaf, column in zip(layout.leaves, columns, strict=True):
        if leaf.is_array and column.dtype.hasobject:
            try:
                column = np.array(column.tolist())
            except ValueError as error:
                raise ValueError(
                    f"The policy's actions must all have one shape: {error}"
                ) from error
        converted.append(column)
    return converted
