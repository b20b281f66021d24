"""Batches in `multiprocessing` arrays, for code that runs worker processes of its own."""

from __future__ import annotations

import array
import ctypes
import math
import multiprocessing
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv.utils._batches import iterate
from vecenv.utils._dispatch import (
    ARRAY_SPACES,
    OneOfSpace,
    SpaceFunction,
    TupleSpace,
    implements,
    unregistered,
)


@SpaceFunction
def create_shared_memory(space: Space[Any], n: int = 1, ctx: Any = multiprocessing) -> Any:
    """Allocate shared room for `n` samples. A space with no fixed size raises TypeError."""
    raise unregistered("create_shared_memory", space)


@SpaceFunction
def read_from_shared_memory(space: Space[Any], shared_memory: Any, n: int = 1) -> Any:
    """The batch in `shared_memory`. Its arrays are views, so they follow later writes."""
    raise unregistered("read_from_shared_memory", space)


@SpaceFunction
def write_to_shared_memory(space: Space[Any], index: int, value: Any, shared_memory: Any) -> None:
    """Store one sample as row `index` of `shared_memory`."""
    raise unregistered("write_to_shared_memory", space)


@implements(create_shared_memory, spaces.Graph, spaces.Sequence)
def _create_unsized(space: Space[Any], n: int = 1, ctx: Any = multiprocessing) -> Any:
    raise TypeError(f"{space} has a dynamic shape, so no shared memory of a fixed size holds it.")


# Array spaces


@implements(create_shared_memory, *ARRAY_SPACES)
def _create_array(space: spaces.Box, n: int = 1, ctx: Any = multiprocessing) -> Any:
    dtype, count = np.dtype(space.dtype), n * math.prod(space.shape)
    if dtype.char in array.typecodes:
        return ctx.Array(dtype.char, count)
    return ctx.Array(ctypes.c_bool if dtype.kind == "b" else ctypes.c_uint8, count * dtype.itemsize)


@implements(read_from_shared_memory, *ARRAY_SPACES)
def _read_array(space: spaces.Box, shared_memory: Any, n: int = 1) -> Any:
    return np.frombuffer(shared_memory.get_obj(), space.dtype).reshape(n, *space.shape)


@implements(write_to_shared_memory, *ARRAY_SPACES)
def _write_array(space: spaces.Box, index: int, value: Any, shared_memory: Any) -> None:
    size = math.prod(space.shape)
    row = np.frombuffer(shared_memory.get_obj(), space.dtype, size, index * size * _width(space))
    row[:] = np.asarray(value, space.dtype).reshape(size)


def _width(space: spaces.Box) -> int:
    return np.dtype(space.dtype).itemsize


# Tuple and Dict


@implements(create_shared_memory, spaces.Tuple)
def _create_tuple(space: TupleSpace, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return tuple(create_shared_memory(part, n=n, ctx=ctx) for part in space.spaces)


@implements(read_from_shared_memory, spaces.Tuple)
def _read_tuple(space: TupleSpace, shared_memory: Any, n: int = 1) -> Any:
    pairs = zip(space.spaces, shared_memory, strict=True)
    return tuple(read_from_shared_memory(part, memory, n=n) for part, memory in pairs)


@implements(write_to_shared_memory, spaces.Tuple)
def _write_tuple(space: TupleSpace, index: int, value: Any, shared_memory: Any) -> None:
    for part, item, memory in zip(space.spaces, value, shared_memory, strict=True):
        write_to_shared_memory(part, index, item, memory)


@implements(create_shared_memory, spaces.Dict)
def _create_dict(space: spaces.Dict, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return {key: create_shared_memory(space[key], n=n, ctx=ctx) for key in space.spaces}


@implements(read_from_shared_memory, spaces.Dict)
def _read_dict(space: spaces.Dict, shared_memory: Any, n: int = 1) -> Any:
    return {
        key: read_from_shared_memory(space[key], shared_memory[key], n=n) for key in space.spaces
    }


@implements(write_to_shared_memory, spaces.Dict)
def _write_dict(space: spaces.Dict, index: int, value: Any, shared_memory: Any) -> None:
    for key in space.spaces:
        write_to_shared_memory(space[key], index, value[key], shared_memory[key])


# Text: indices into the character set, padded with an index past its end


def _codes(space: spaces.Text) -> spaces.Box:
    return spaces.Box(0, len(space.character_list), (space.max_length,), np.int32)


@implements(create_shared_memory, spaces.Text)
def _create_text(space: spaces.Text, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return _create_array(_codes(space), n, ctx)


@implements(read_from_shared_memory, spaces.Text)
def _read_text(space: spaces.Text, shared_memory: Any, n: int = 1) -> Any:
    alphabet = (*space.character_list, "")
    rows = _read_array(_codes(space), shared_memory, n)
    return tuple("".join(alphabet[code] for code in row) for row in rows)


@implements(write_to_shared_memory, spaces.Text)
def _write_text(space: spaces.Text, index: int, value: Any, shared_memory: Any) -> None:
    _write_array(_codes(space), index, spaces.flatten(space, value), shared_memory)


# OneOf: each row's choice, then room for every alternative


def _alternatives(space: OneOfSpace) -> TupleSpace:
    return spaces.Tuple((spaces.Discrete(len(space.spaces)), *space.spaces))


@implements(create_shared_memory, spaces.OneOf)
def _create_one_of(space: OneOfSpace, n: int = 1, ctx: Any = multiprocessing) -> Any:
    return _create_tuple(_alternatives(space), n, ctx)


@implements(read_from_shared_memory, spaces.OneOf)
def _read_one_of(space: OneOfSpace, shared_memory: Any, n: int = 1) -> Any:
    choices, *batches = _read_tuple(_alternatives(space), shared_memory, n)
    return tuple(
        (choice, _sample_at(space.spaces[choice], batches[choice], row))
        for row, choice in enumerate(choices)
    )


@implements(write_to_shared_memory, spaces.OneOf)
def _write_one_of(space: OneOfSpace, index: int, value: Any, shared_memory: Any) -> None:
    choice, sample = value
    write_to_shared_memory(space.spaces[choice], index, sample, shared_memory[1 + choice])
    _write_array(spaces.Discrete(len(space.spaces)), index, choice, shared_memory[0])


def _sample_at(space: Space[Any], batch: Any, row: int) -> Any:
    # `iterate` alone would take a Tuple of Text for a batched Text.
    if isinstance(space, spaces.Tuple):
        return tuple(_sample_at(*pair, row) for pair in zip(space.spaces, batch, strict=True))
    if isinstance(space, spaces.Dict):
        return {key: _sample_at(space[key], batch[key], row) for key in space.spaces}
    return list(iterate(space, batch))[row]
