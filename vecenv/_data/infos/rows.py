"""Between a dict for each row and Gymnasium's dict of arrays with `_key` masks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array, object_array, snapshot
from vecenv._interrupts import pass_on_interrupt

Info = dict[Any, Any]

FINAL_OBS, FINAL_INFO = FINAL_KEYS = ("final_obs", "final_info")
RESTARTED = "restarted"
PYTHON_NUMBERS = (bool, int, float)
NUMBER_TYPES = frozenset({*PYTHON_NUMBERS, *(np.dtype(code).type for code in "?bhilqBHILQfd")})


def join_rows(infos: Sequence[Info], copies: bool = False) -> Info:
    """With `copies`, the result shares no object with the infos."""
    return _join(range(len(infos)), infos, len(infos), copies)


def _join(rows: Sequence[int], infos: Sequence[Info], num_rows: int, copies: bool) -> Info:
    joined: Info = {}
    all_rows = _full_mask(num_rows)
    for key, (at, values) in by_key(rows, infos).items():
        joined[key] = join_values(key, at, values, num_rows, copies)
        if len(at) == num_rows:
            mask = all_rows.copy()
        else:
            mask = np.zeros(num_rows, np.bool_)
            mask.put(at, True)
        # An env's own `_key` is data, so the mask of its `key` must not replace it.
        joined.setdefault(f"_{key}", mask)
    return joined


@functools.lru_cache(maxsize=64)
def _full_mask(num_rows: int) -> Array:
    """To be copied, which is faster than making one."""
    return np.ones(num_rows, np.bool_)


def by_key(rows: Sequence[int], infos: Sequence[Info]) -> dict[Any, tuple[list[int], list[Any]]]:
    """For each key, the rows that have it and their values."""
    gathered: dict[Any, tuple[list[int], list[Any]]] = {}
    for row, info in zip(rows, infos):  # noqa: B905 - a keyword makes `zip` slow
        for key, value in info.items():
            if key in gathered:
                key_rows, values = gathered[key]
                key_rows.append(row)
                values.append(value)
            else:
                gathered[key] = [row], [value]
    return gathered


def join_values(
    key: Any, rows: list[int], values: Sequence[Any], num_rows: int, copies: bool = False
) -> Any:
    """What one key holds in the dict of arrays. `rows` are ascending."""
    if key == FINAL_OBS:
        dense = object_array(snapshot(values) if copies else values)
    elif isinstance(values[0], dict) and all(isinstance(value, dict) for value in values):
        return _join(rows, values, num_rows, copies)
    else:
        dense = merge(values)
        if copies and dense.dtype.hasobject:
            dense = merge(snapshot(values))
    return dense if len(rows) == num_rows else spread(dense, rows, num_rows)


def merge(values: Sequence[Any]) -> Array:
    """Stack values of any mix without changing one."""
    first = values[0]
    kind, is_one_type = type(first), True
    for value in values:
        if type(value) is not kind:
            is_one_type = False
    try:
        if kind in NUMBER_TYPES and kind is not np.bool_:
            if is_one_type:
                return np.array(values, kind)
            if NUMBER_TYPES.issuperset(map(type, values)):
                return _merge_numbers(values)
    except OverflowError as error:  # An int is wider than NumPy's usual one.
        pass_on_interrupt(error)
    if kind is np.ndarray and is_one_type and not first.dtype.hasobject:
        shape, dtype = first.shape, first.dtype
        for value in values:
            if value.shape != shape or value.dtype is not dtype:
                break
        else:
            return np.array(values, dtype)
    if type(first) in PYTHON_NUMBERS or isinstance(first, np.number | np.ndarray):
        numeric = (*PYTHON_NUMBERS, np.number, np.bool_, np.ndarray)
        accepted = (*numeric, list, tuple) if isinstance(first, np.ndarray) else numeric
        if all(isinstance(value, accepted) for value in values):
            try:
                arrays = [np.asarray(value) for value in values]
                is_alike = len({array.shape for array in arrays}) == 1
                if is_alike and (dtype := exact_dtype(arrays)) is not None:
                    with np.errstate(all="ignore"):
                        return np.stack(arrays) if dtype.hasobject else np.array(arrays, dtype)
            except (TypeError, ValueError, OverflowError) as error:
                pass_on_interrupt(error)
    return object_array(values)


def _merge_numbers(values: Sequence[Any]) -> Array:
    """Of several types. One array for each type is much faster than one for each value."""
    kinds = dict.fromkeys(map(type, values))
    dtype = exact_dtype([np.array([v for v in values if type(v) is kind], kind) for kind in kinds])
    return object_array(values) if dtype is None else np.array(values, dtype)


def exact_dtype(arrays: Sequence[Array]) -> np.dtype[Any] | None:
    """A dtype that holds all these values as they are, if there is one.

    Gymnasium types an array after its first value. That dtype is kept where every value survives
    it, and failing that the dtypes are promoted.
    """
    dtypes = {array.dtype for array in arrays}
    if len(dtypes) == 1:
        return arrays[0].dtype
    kinds = {dtype.kind for dtype in dtypes}
    if len(kinds) > 1 and not kinds <= set("biufcO"):  # An int wider than 64 bits is an object.
        return None
    for dtype in (arrays[0].dtype, np.result_type(*dtypes)):
        if dtype.kind == "O" or (dtype.kind != "c" and "c" in kinds):
            continue
        if all(array.dtype == dtype or _survives(array, dtype) for array in arrays):
            return dtype
    return None


def _survives(array: Array, dtype: np.dtype[Any]) -> bool:
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    # Python compares an int with a float exactly; NumPy would round the int first.
    pairs = zip(cast.ravel().tolist(), array.ravel().tolist(), strict=True)
    return all(a == b or (a != a and b != b) for a, b in pairs)


def spread(dense: Array, rows: list[int], num_rows: int) -> Array:
    """Place values at their rows, with zeros or None at the others."""
    full = blank(num_rows, dense.shape[1:], dense.dtype)
    if dense.ndim == 1:
        full.put(rows, dense)  # Twice as fast as an assignment by a list.
    else:
        full[rows] = dense
    return full


def blank(num_rows: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    is_objects = dtype.hasobject and not shape
    return np.empty(num_rows, object) if is_objects else np.zeros((num_rows, *shape), dtype)


def split(infos: Any, num_rows: int) -> list[Info]:
    """One dict per row, from a vector env's infos in either layout."""
    if not isinstance(infos, dict):
        return list(infos)
    by_row: list[Info] = [{} for _ in range(num_rows)]
    for key, column in infos.items():
        if _is_mask(key, infos):
            continue
        read = _row_reader(column, num_rows)
        mask = infos.get(f"_{key}")
        for row in range(num_rows) if mask is None else np.flatnonzero(mask).tolist():
            by_row[row][key] = read(row)
    return by_row


def _is_mask(key: Any, infos: Info) -> bool:
    if not isinstance(key, str) or not key.startswith("_"):
        return False
    return key[1:] in infos or key[1:] in map(str, infos)


def _row_reader(column: Any, num_rows: int) -> Callable[[int], Any]:
    if isinstance(column, dict):
        return split(column, num_rows).__getitem__
    is_sequence = isinstance(column, list | tuple) or (
        isinstance(column, np.ndarray) and column.ndim
    )
    if is_sequence and len(column) == num_rows:
        # Gymnasium would put NumPy's bools and strs in an array of objects.
        if isinstance(column, np.ndarray) and column.ndim == 1 and column.dtype.kind in "bU":
            column = column.tolist()
        return lambda row: column[row]
    return lambda row: column
