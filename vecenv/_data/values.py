"""Checking and copying the values that pass between envs and their callers."""

from __future__ import annotations

import collections
import copy
from typing import Any

import numpy as np

from vecenv._interrupts import pass_on_interrupt

Array = np.ndarray[Any, np.dtype[Any]]

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, *np.sctypeDict.values()} - {np.void}
)


def snapshot(value: Any) -> Any:
    """A copy that the value's owner cannot change later."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict:
        return snapshot_info(value)
    if kind in (list, tuple):
        is_flat = _IMMUTABLE.issuperset(map(type, value))
        return value[:] if is_flat else kind([snapshot(item) for item in value])
    # For these three `deepcopy` runs a bare `except` in `copyreg`, which can swallow an interrupt.
    if kind is set and _IMMUTABLE.issuperset(map(type, value)):
        return value.copy()
    if kind is collections.OrderedDict:
        return kind(snapshot_info(value))
    if kind is collections.deque:
        return kind([snapshot(item) for item in value], value.maxlen)
    try:
        if kind.__name__ == "Tensor" and hasattr(value, "detach"):
            return value.detach().clone()  # A deep copy of one row would take its whole storage.
        return copy.deepcopy(value)
    except Exception as error:
        pass_on_interrupt(error)
        # A lock or a simulator's handle has no copy, yet may be passed around in one process.
        return value


def snapshot_info(info: Any) -> dict[Any, Any]:
    # Plain bytecode beats `all` or `issuperset` here: an env's step has left their code cold.
    try:
        values = info.values()
    except AttributeError as error:
        pass_on_interrupt(error)
        raise TypeError(f"An env's info must be a dict, but is {info!r}.") from None
    for value in values:
        if type(value) not in _IMMUTABLE:
            return {k: v if type(v) in _IMMUTABLE else snapshot(v) for k, v in info.items()}
    return {**info}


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


def is_count(value: Any, least: int = 1) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= least)


def object_array(values: Any) -> Array:
    """One element per value, even where the values are themselves sequences."""
    return np.fromiter(values, object, len(values))


def fit(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], what: str) -> Array:
    """`value` as an array that can be stored as `dtype` with nothing lost but float precision."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        pass_on_interrupt(error)
        raise ValueError(f"{what} is not an array: {error}") from None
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


def force(value: Any, target: Array, what: str) -> bool:
    """Assign as NumPy does. Returns whether nothing was lost but float precision."""
    try:
        array = np.asarray(value)
        if array.squeeze().shape == target.squeeze().shape:
            array = array.reshape(target.shape)
        with np.errstate(all="ignore"):
            target[...] = array
    except (TypeError, ValueError, OverflowError) as error:
        pass_on_interrupt(error)
        raise ValueError(f"{what} does not fit its space: {error}") from None
    is_float = target.dtype.kind == "f" and array.dtype.kind in "biuf"
    return is_float or array.dtype == target.dtype or bool((target == array).all())


def as_reward(value: Any, who: str) -> float:
    if isinstance(value, (float, int, np.floating, np.integer)):
        return float(value)
    try:
        number = np.asarray(value).item()
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError) as error:
        pass_on_interrupt(error)
    advice = " For a vector of rewards, give the env a `reward_space`." * np.iterable(value)
    raise ValueError(f"The reward of {who} must be one number, but is {value!r}.{advice}")
