"""A policy's memory: an array or a tensor with a row for each env, or a tuple or dict of those."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from vecenv._data.values import as_numpy, length_of, object_array, snapshot
from vecenv._policy.actions import as_arrays
from vecenv._policy.extras import stack_ragged


def checked_memory(memory: Any, num_envs: int) -> Any:
    """A copy of the `memory` that the user passed."""
    if memory is None:
        return None
    return _map(lambda part: _checked_part(part, num_envs), memory)


def _checked_part(part: Any, num_envs: int) -> Any:
    if isinstance(part, list) and not any(hasattr(row, "shape") for row in part):
        # Rows that are not numbers stay objects, so that a transcript, for one, can grow.
        stacked = stack_ragged(part)
        has_numbers = stacked.size > 0 and stacked.dtype.kind in "biuf"
        part = stacked if has_numbers else object_array(part)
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
    return snapshot(part if _can_detach(part) else as_arrays(part))


def checked_new_memory(given: Any, returned: Any) -> Any:
    """A copy of the memory that the policy has `returned`, which must be like that `given`."""
    return _map(_checked_new_part, given, returned)


def _checked_new_part(old: Any, new: Any) -> Any:
    if isinstance(new, Sequence) and length_of(new) != len(old):
        _refuse_new_part(old, new, (length_of(new),))  # A `range` may be too large to convert.
    if not _can_detach(old):
        holds_objects = old.dtype.hasobject and old.ndim == 1 and np.iterable(new)
        new = object_array(new) if holds_objects else np.asarray(as_numpy(new))
    if _can_detach(new) != _can_detach(old) or tuple(new.shape) != tuple(old.shape):
        _refuse_new_part(old, new, tuple(getattr(new, "shape", ())))
    return _copied(new)


def _refuse_new_part(old: Any, new: Any, shape: tuple[float, ...]) -> NoReturn:
    raise ValueError(
        f"The policy's new memory must be like the one it was given, a {type(old).__name__} of "
        f"shape {tuple(old.shape)}, but is a {type(new).__name__} of shape {shape}."
    )


def memory_rows(memory: Any, rows: Any) -> Any:
    """A copy of these rows."""
    if memory is None:
        return None
    return _map(lambda part: _copied(part[rows]), memory)


def with_memory_rows(memory: Any, rows: list[int], new: Any) -> Any:
    """`memory` with these rows replaced, in place unless its dtype has to change."""

    def assign(part: Any, new_part: Any) -> Any:
        if part.dtype != new_part.dtype:
            part = _with_dtype(part, rows, new_part.dtype)
        part[rows] = new_part
        return part

    return _map(assign, memory, new)


def _with_dtype(part: Any, replaced_rows: list[int], dtype: Any) -> Any:
    """Cast to the dtype that the policy returned, or a wider one if other rows would change."""
    other_rows = part[np.setdiff1d(range(len(part)), replaced_rows).tolist()]
    if not (_cast(_cast(other_rows, dtype), part.dtype) == other_rows).all():
        library = sys.modules["torch"] if _can_detach(part) else np
        dtype = library.promote_types(part.dtype, dtype)
    return _cast(part, dtype)


def _cast(part: Any, dtype: Any) -> Any:
    return part.to(dtype) if _can_detach(part) else part.astype(dtype)


def join_memories(memories: Sequence[Any]) -> Any:
    """One memory with the rows of all these."""

    def join(*parts: Any) -> Any:
        return sys.modules["torch"].cat(parts) if _can_detach(parts[0]) else np.concatenate(parts)

    if memories[0] is None:
        return None
    return _map(join, *memories)


def _map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Like `map`, over the arrays of memories that are nested alike. It keeps the nesting."""
    if isinstance(first, dict):
        for other in others:
            if not isinstance(other, Mapping) or other.keys() != first.keys():
                raise TypeError(
                    f"The policy's new memory must be a dict with the keys {list(first)}."
                )
        mapped = copy.copy(first)  # This keeps the class of a subclass of dict.
        for key in first:
            mapped[key] = _map(function, first[key], *(other[key] for other in others))
        return mapped
    if isinstance(first, tuple):
        for other in others:
            if not isinstance(other, tuple | list) or len(other) != len(first):
                raise TypeError(f"The policy's new memory must be a tuple of {len(first)}.")
        parts = [_map(function, *each) for each in zip(first, *others, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
    return function(first, *others)


def _copied(part: Any) -> Any:
    return part.detach().clone() if _can_detach(part) else part.copy()


def _can_detach(value: Any) -> bool:
    """True of a tensor, and also of a container of tensors that acts like one, as a TensorDict."""
    return hasattr(value, "detach")
