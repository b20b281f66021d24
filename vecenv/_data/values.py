"""Checking and copying the values that pass between envs and their callers."""

from __future__ import annotations

import collections
import contextlib
import copy
import itertools
import math
import numbers
from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from vecenv._interrupts import pass_on_interrupt

Array = np.ndarray[Any, np.dtype[Any]]

MOST_ITEMS = 1_000_000
"""Of a list of factories or of tasks."""
MOST_INFO_LEVELS = 32
"""Of dicts and lists inside each other."""
_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, *np.sctypeDict.values()} - {np.void}
)


class Copier:
    """Makes copies that the values' owner cannot change later. What they shared, the copies share.

    An array of more than `most_bytes` is kept as it is, unless it is inside some other object.
    """

    def __init__(self, most_bytes: float = math.inf) -> None:
        self._most_bytes = most_bytes
        self._copies: dict[int, Any] = {}
        """By the `id` of each original, as `copy.deepcopy` keeps them."""

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = snapshot(value, self)
        return self._copies[id(value)]

    def has(self, value: Any) -> bool:
        return id(value) in self._copies

    def keep(self, objects: dict[int, Any]) -> None:
        """These, by `id`, are their own copies."""
        self._copies.update(objects)

    def of_array(self, array: Array) -> Any:
        if id(array) not in self._copies:
            self._copies[id(array)] = array.copy() if array.nbytes <= self._most_bytes else array
        return self._copies[id(array)]

    def of_object(self, value: Any) -> Any:
        return copy.deepcopy(value, self._copies)


def snapshot(value: Any, copier: Copier | None = None) -> Any:
    """A copy that the value's owner cannot change later."""
    try:
        return _copy_tree(value, copier)
    except RecursionError:  # It contains itself.
        return copy.deepcopy(value)


def _copy_tree(value: Any, copier: Copier | None = None, levels: float = math.inf) -> Any:
    """Raises RecursionError if containers lie inside each other in more than so many levels."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return copier.of_array(value) if copier else value.copy()
    if levels < 1 and isinstance(value, dict | list | tuple):
        raise RecursionError
    if kind is dict:
        copied = value.copy()
        for key, item in value.items():
            if type(item) not in _IMMUTABLE:
                copied[key] = _copy_tree(item, copier, levels - 1)
        return copied
    if kind in (list, tuple):
        if _IMMUTABLE.issuperset(map(type, value)):
            return value[:]
        return kind([_copy_tree(item, copier, levels - 1) for item in value])
    # For these three `deepcopy` runs a bare `except` in `copyreg`, which can swallow an interrupt.
    if kind is set and _IMMUTABLE.issuperset(map(type, value)):
        return value.copy()
    if kind is collections.OrderedDict:
        return kind(_copy_tree(dict(value), copier, levels))
    if kind is collections.deque:
        return kind(_copy_tree(list(value), copier, levels), value.maxlen)
    _descend(value, levels)
    if copier and copier._copies.get(id(value)) is value:
        return value
    try:
        if kind.__name__ == "Tensor" and hasattr(value, "detach"):
            return value.detach().clone()  # A deep copy of one row would take its whole storage.
        return copier.of_object(value) if copier else copy.deepcopy(value)
    except Exception as error:
        pass_on_interrupt(error)
        # A lock or a simulator's handle has no copy, yet may be passed around in one process.
        return value


def _descend(value: Any, levels: float) -> None:
    """Raises RecursionError for a subclass of dict, where a plain one would."""
    if isinstance(value, dict):
        if levels < 1:
            raise RecursionError
        for item in value.values():
            _descend(item, levels - 1)


def snapshot_info(info: Any, owner: str) -> dict[Any, Any]:
    """The same for an env's info. `owner` names the env in errors."""
    try:
        values = info.values()
    except AttributeError:
        raise TypeError(f"An env's info must be a dict, but that of {owner} is {info!r}.") from None
    copied = {**info}
    # A plain loop beats `all` or `issuperset`, whose code an env's step pushes out of the cache.
    for value in values:
        if type(value) not in _IMMUTABLE:
            break
    else:
        return copied
    try:
        for key, value in info.items():
            if type(value) is np.ndarray and not value.dtype.hasobject:
                copied[key] = value.copy()
            elif type(value) not in _IMMUTABLE:
                copied[key] = _copy_tree(value, None, MOST_INFO_LEVELS - 1)
    except RecursionError:
        raise ValueError(
            f"info[{key!r}] of {owner} contains itself, or is nested more than {MOST_INFO_LEVELS} "
            "levels deep, so it cannot be batched. Put a flatter copy there, as in `dict(info)`."
        ) from None
    return copied


def as_numpy(value: Any) -> Any:
    """Tensors as arrays, at any depth, without importing torch."""
    if isinstance(value, dict):
        return {key: as_numpy(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(as_numpy, value))
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    array = (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    return array if array.ndim else array[()]


def itself(value: Any) -> Any:
    return value


def owner_of(array: Array) -> Array:
    """The array of whose memory this one is a view, or else itself."""
    base: Any = array.base
    while base is not None:
        array = base if isinstance(base, np.ndarray) else array
        base = getattr(base, "base", None)  # `as_strided` puts a stand-in in between.
    return array


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= least)


def check_seconds(timeout: Any) -> None:
    if not (timeout is None or (isinstance(timeout, numbers.Real) and timeout == timeout)):
        raise TypeError(f"`timeout` must be a number of seconds or None, got {timeout!r}.")


def length_of(values: Sized) -> float:
    """As `len`, which raises for a long enough `range`."""
    try:
        return len(values)
    except OverflowError:
        return float("inf")


def listed(values: Iterable[Any], what: str, most: int = MOST_ITEMS) -> list[Any]:
    """As `list`, but it refuses at once what is endless or longer than `most`."""
    is_short = not isinstance(values, Sized) or length_of(values) <= most
    if is_short and len(items := list(itertools.islice(values, most + 1))) <= most:
        return items
    raise ValueError(f"There are too many {what}: at most {most:,} are taken here.")


def object_array(values: Any) -> Array:
    """One element per value, even where the values are themselves sequences."""
    return np.fromiter(values, object, len(values))


def fit(
    value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], what: str, broadcasts: bool = False
) -> Array:
    """`value` as an array that can be stored as `dtype` with nothing lost but float precision."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{what} is not an array: {error}") from None
    if broadcasts and array.shape != shape:
        is_alike = array.squeeze().shape == tuple(length for length in shape if length != 1)
        with contextlib.suppress(ValueError):
            array = array.reshape(shape) if is_alike else np.broadcast_to(array, shape)
    if array.shape != shape:
        raise ValueError(
            f"{what} has shape {array.shape}, but its space has shape {shape}. Correct the env's "
            "space, or reshape what it returns."
        )
    if array.dtype == dtype or (dtype.kind == "f" and array.dtype.kind in "biuf"):
        return array
    if array.dtype.kind in "biufO":
        try:
            with np.errstate(all="ignore"):
                cast = array.astype(dtype)
            if (cast == array).all():
                return cast
        except (TypeError, ValueError, OverflowError) as error:
            pass_on_interrupt(error)
    raise ValueError(
        f"{what} does not fit its space's dtype, {dtype}: {array!r}. Give the env's space a dtype "
        "that holds it, or cast it in the env."
    )


def as_reward(value: Any, who: str) -> float:
    if isinstance(value, (float, int, np.floating, np.integer)):
        return float(value)
    try:
        number = np.asarray(value).item()
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError) as error:
        pass_on_interrupt(error)
    advice = (
        " For a vector of rewards, give the env a `reward_space`." if np.iterable(value) else ""
    )
    raise ValueError(f"The reward of {who} must be one number, but is {value!r}.{advice}")


def is_plain(value: Any, depth: int = 8) -> bool:
    """Whether it is only numbers, text and arrays in builtin containers, and so surely pickles."""
    kind = type(value)
    if kind in (dict, list, tuple):
        items = [*value, *value.values()] if kind is dict else value
        return depth > 0 and all(is_plain(item, depth - 1) for item in items)
    return kind in _IMMUTABLE or (kind is np.ndarray and not value.dtype.hasobject)
