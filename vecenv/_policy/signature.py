"""What `rollout` and `collect` share: a policy's inputs, its memory, and its extras."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy, object_array, snapshot

INPUTS = ("starts", "infos", "env_ids")
Extras = dict[Any, Array]


class Signature(NamedTuple):
    """What a policy takes beside the observations, and what it returns beside the actions."""

    inputs: Collection[str] = ()
    has_memory: bool = False
    has_extras: bool = False

    def split(self, result: Any, count: int, memory: Any) -> tuple[Any, Any, Extras]:
        """The actions, and private copies of the new memory and the extras, for `count` rows."""
        parts = ["actions", *["memory"] * self.has_memory, *["extras"] * self.has_extras]
        if len(parts) == 1:
            return result, None, {}
        is_right = isinstance(result, tuple | list) and len(result) == len(parts)
        if not is_right or (self.has_extras and not isinstance(result[-1], Mapping)):
            keywords = ["`memory=`"] * self.has_memory + ["`extras=True`"] * self.has_extras
            size = "a pair" if len(parts) == 2 else "three values"
            raise TypeError(
                f"With {' and '.join(keywords)} the policy must return {size}: "
                f"({', '.join(parts)}). Extras are a dict, and need `extras=True`."
            )
        new_memory = _map(_checked_copy, memory, result[1]) if self.has_memory else None
        extras = result[-1] if self.has_extras else {}
        return result[0], new_memory, {k: _as_rows(k, v, count) for k, v in extras.items()}


def as_arrays(value: Any) -> Any:
    """At any depth, the arrays of any library that NumPy can convert, as NumPy's."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, dict):
        return {key: as_arrays(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(as_arrays, value))
    if isinstance(value := as_numpy(value), np.ndarray | np.generic):
        return value
    return np.asarray(value)[()] if hasattr(value, "__array__") else value


def action_columns(layout: Layout, actions: Any, count: int) -> list[Array]:
    """A private copy of the actions that a policy has returned, by leaf."""
    if layout.is_one_array and type(actions) is np.ndarray and actions.shape[:1] == (count,):
        return [actions.copy()]
    actions = as_arrays(actions)
    advice = ""
    if type(actions) is tuple and len(actions) in (2, 3):
        advice = " To return a dict beside them, pass `extras=True`; to return memory, `memory=`."
        if layout.is_one_array and (
            isinstance(actions[-1], Mapping)
            or getattr(actions[0], "shape", None) == (count, *(layout.leaves[0].space.shape or ()))
        ):
            raise TypeError(f"The policy must return just actions, but returned a tuple.{advice}")
    try:
        return layout.columns(actions, count)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(
            f"The policy must return an action for each of the {count} observations that it was "
            f"given, batched as the action space is. {error}{advice}"
        ) from error


def as_numbers(layout: Layout, columns: list[Array]) -> list[Array]:
    """For the record. A policy may give a list in one step and an array in the next."""
    try:
        return [
            np.array(column.tolist()) if leaf.is_array and column.dtype.hasobject else column
            for leaf, column in zip(layout.leaves, columns, strict=True)
        ]
    except ValueError as error:
        raise ValueError(f"The policy's actions must all have one shape: {error}") from error


def signature_of(policy: Any, inputs: Iterable[str] | None, memory: Any, extras: Any) -> Signature:
    if not callable(policy):
        raise TypeError(f"`policy` must be a function of the observations, got {policy!r}.")
    names = [inputs] if isinstance(inputs, str) else list(() if inputs is None else inputs)
    for name in names:
        if name not in INPUTS:
            advice = " For memory, pass `memory=`." * (name == "memory")
            raise ValueError(f"`inputs` may name {list(INPUTS)}, but not {name!r}.{advice}")
    has_memory = memory is not None
    return Signature(frozenset(names + ["starts"] * has_memory), has_memory, bool(extras))


def is_async_policy(policy: Any) -> bool:
    if any(map(inspect.iscoroutinefunction, (policy, type(policy).__call__))):
        return True
    inner = (
        policy.func
        if isinstance(policy, functools.partial)
        else getattr(policy, "__wrapped__", None)
    )
    return callable(inner) and is_async_policy(inner)


# Memory is an array or a tensor with a row for each env, or a tuple or dict of those.


def checked_memory(memory: Any, num_envs: int) -> Any:
    """A private copy of what the caller gave."""

    def checked(part: Any) -> Any:
        if isinstance(part, list) and not any(hasattr(row, "shape") for row in part):
            numbers = stack_ragged(part)  # Anything else, such as a transcript, may grow.
            part = numbers if numbers.size and numbers.dtype.kind in "biuf" else object_array(part)
        if tuple(getattr(part, "shape", ()))[:1] != (num_envs,):
            found = f"shape {tuple(part.shape)}" if hasattr(part, "shape") else type(part).__name__
            raise ValueError(
                f"`memory` must be an array or tensor with a row for each of the {num_envs} envs, "
                f"or a tuple or dict of them, but has {found}. Torch keeps an LSTM's or a GRU's "
                "state with the layers first: pass `state.transpose(0, 1)`."
            )
        if str(getattr(part, "dtype", "")).startswith("key<"):
            raise TypeError(
                "`memory` holds numbers, which JAX's typed keys hide. Pass "
                "`jax.random.key_data(keys)`, and call `jax.random.wrap_key_data` in the policy."
            )
        return snapshot(part if _is_tensor(part) else as_arrays(part))

    return None if memory is None else _map(checked, memory)


def memory_rows(memory: Any, rows: Any) -> Any:
    """A copy of these rows."""
    return None if memory is None else _map(lambda part: _copied(part[rows]), memory)


def with_memory_rows(memory: Any, rows: list[int], new: Any) -> Any:
    """`memory` with these rows replaced."""

    def assign(part: Any, new_part: Any) -> Any:
        if part.dtype != new_part.dtype:
            part = _retyped(part, rows, new_part.dtype)
        part[rows] = new_part
        return part

    return _map(assign, memory, new)


def _retyped(part: Any, replaced: list[int], dtype: Any) -> Any:
    """In the policy's dtype, as in a plain loop; or a wider one, if other rows would change."""
    is_tensor = _is_tensor(part)
    cast = type(part).to if is_tensor else np.ndarray.astype
    kept = np.setdiff1d(range(len(part)), replaced).tolist()
    if not (cast(cast(part[kept], dtype), part.dtype) == part[kept]).all():
        dtype = (sys.modules["torch"] if is_tensor else np).promote_types(part.dtype, dtype)
    return cast(part, dtype)


def join_memories(memories: Sequence[Any]) -> Any:
    def join(*parts: Any) -> Any:
        return sys.modules["torch"].cat(parts) if _is_tensor(parts[0]) else np.concatenate(parts)

    return None if memories[0] is None else _map(join, *memories)


def _map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to each array of memories that are nested alike."""
    if isinstance(first, dict):
        if not all(isinstance(other, Mapping) and other.keys() == first.keys() for other in others):
            raise TypeError(f"The policy's new memory must be a dict with the keys {list(first)}.")
        mapped = copy.copy(first)
        mapped.update((key, _map(function, first[key], *(o[key] for o in others))) for key in first)
        return mapped
    if isinstance(first, tuple):
        if not all(
            isinstance(other, tuple | list) and len(other) == len(first) for other in others
        ):
            raise TypeError(f"The policy's new memory must be a tuple of {len(first)}.")
        parts = [_map(function, *each) for each in zip(first, *others, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return function(first, *others)


def _checked_copy(old: Any, new: Any) -> Any:
    if not _is_tensor(old):
        holds_objects = old.dtype.hasobject and old.ndim == 1 and np.iterable(new)
        new = object_array(new) if holds_objects else np.asarray(as_numpy(new))
    if _is_tensor(new) != _is_tensor(old) or tuple(new.shape) != tuple(old.shape):
        raise ValueError(
            f"The policy's new memory must be like the one it was given, a {type(old).__name__} of "
            f"shape {tuple(old.shape)}, but is a {type(new).__name__} of shape "
            f"{tuple(getattr(new, 'shape', ()))}."
        )
    return _copied(new)


def _copied(part: Any) -> Any:
    return part.detach().clone() if _is_tensor(part) else part.copy()


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")


# An extra may be ragged, such as token ids: it is an array where shapes agree, and else objects.


def stack_ragged(rows: Sequence[Any]) -> Array:
    rows = [_as_array(row) if isinstance(row, list | tuple) else row for row in rows]
    forms = {(getattr(row, "shape", ()), _is_text(row)) for row in rows}
    # NumPy would make text of a number that stands beside text, and strip the zeros from bytes.
    is_alike = len(forms) == 1 and not any(isinstance(row, bytes) for row in rows)
    return np.array(rows) if is_alike else object_array(rows)


def _as_array(row: Sequence[Any]) -> Array:
    if {int, float}.issuperset(map(type, row)):
        return np.array(row, None if row else int)  # An empty list must not make floats of ids.
    return stack_ragged(row)


def _is_text(row: Any) -> bool:
    return isinstance(row, str) or (isinstance(row, np.ndarray) and row.dtype.kind == "U")


def _as_rows(key: Any, value: Any, count: int) -> Array:
    value = snapshot(as_arrays(value))
    rows = stack_ragged(value) if isinstance(value, list | tuple) else np.asarray(value)
    if rows.shape[:1] != (count,):
        raise ValueError(
            f"The policy's extra {key!r} must have a row for each of the {count} observations "
            f"that it was given, but has shape {rows.shape}."
        )
    return rows


def join_extras(parts: Sequence[Extras], axis: int) -> Extras:
    """For extras whose first two axes are the step and the env."""
    require_same_keys(parts)
    joined = {}
    for key in parts[0]:
        arrays = [part[key] for part in parts]
        if len({(array.shape[2:], _is_text(array)) for array in arrays}) > 1:
            arrays = [
                object_array([row for step in a for row in step]).reshape(a.shape[:2])
                for a in arrays
            ]
        joined[key] = np.concatenate(arrays, axis)
    return joined


def require_same_keys(extras: Sequence[Mapping[Any, Any]]) -> None:
    if any(each.keys() != extras[0].keys() for each in extras):
        raise ValueError("The policy's extras must have the same keys in every step and batch.")
