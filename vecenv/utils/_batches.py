"""Making, filling and taking apart batches.

A batch of an array space is one array with a leading axis; of a Dict or Tuple, a dict or tuple of
batches; of any other space, a tuple of samples.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from vecenv.utils._dispatch import (
    ARRAY_SPACES,
    RAGGED_SPACES,
    SpaceFunction,
    TupleSpace,
    implements,
    is_customised,
    unregistered,
)

Allocator = Callable[..., Any]


@SpaceFunction
def iterate(space: Space[Any], items: Any) -> Iterator[Any]:
    """Yield the samples in a batch.

    `space` is the batched space or, where that is unambiguous, the single one. A Tuple that holds
    only Text (or only Graph, and so on) is always read as the batched space of those.
    """
    if not isinstance(items, tuple | list):
        raise unregistered("iterate", space)
    return iter(items)


implements(iterate, *RAGGED_SPACES)(iterate.dispatch(Space))


@implements(iterate, *ARRAY_SPACES)
def _iterate_array(space: Space[Any], items: Any) -> Iterator[Any]:
    try:
        return iter(items)  # type: ignore[no-any-return]
    except TypeError as error:
        raise TypeError(f"Unable to iterate over {items!r} as a batch of {space}.") from error


@implements(iterate, spaces.Tuple)
def _iterate_tuple(space: TupleSpace, items: Any) -> Iterator[Any]:
    if len({type(part) for part in space.spaces}) == 1 and _batches_as_tuple(space[0]):
        return _iterate_array(space, items)  # type: ignore[no-any-return]
    columns = [iterate(part, items[index]) for index, part in enumerate(space.spaces)]
    return zip(*columns, strict=True)


@implements(iterate, spaces.Dict)
def _iterate_dict(space: spaces.Dict, items: Any) -> Iterator[Any]:
    columns = [iterate(part, items[key]) for key, part in space.spaces.items()]
    return (dict(zip(space.spaces, row, strict=True)) for row in zip(*columns, strict=True))


def _batches_as_tuple(space: Space[Any]) -> bool:
    structured = isinstance(space, (*ARRAY_SPACES, spaces.Tuple, spaces.Dict))
    return not structured and not is_customised(iterate, space)


@SpaceFunction
def concatenate(space: Space[Any], items: Iterable[Any], out: Any) -> Any:
    """Join samples of the single `space` into a batch, filling the arrays of `out`."""
    return tuple(items)


implements(concatenate, *RAGGED_SPACES)(concatenate.dispatch(Space))


@implements(concatenate, *ARRAY_SPACES)
def _concatenate_array(space: Space[Any], items: Iterable[Any], out: Any) -> Any:
    return np.stack(list(items), out=out)


@implements(concatenate, spaces.Tuple)
def _concatenate_tuple(space: TupleSpace, items: Iterable[Any], out: Any) -> Any:
    return tuple(_concatenate_parts(enumerate(space.spaces), list(items), out).values())


@implements(concatenate, spaces.Dict)
def _concatenate_dict(space: spaces.Dict, items: Iterable[Any], out: Any) -> Any:
    return _concatenate_parts(space.spaces.items(), list(items), out)


def _concatenate_parts(
    parts: Iterable[tuple[Any, Space[Any]]], samples: list[Any], out: Any
) -> dict[Any, Any]:
    return {
        key: concatenate(part, [sample[key] for sample in samples], out[key]) for key, part in parts
    }


@SpaceFunction
def create_empty_array(space: Space[Any], n: int = 1, fn: Allocator = np.zeros) -> Any:
    """Make a batch for `n` samples of the single `space`, with arrays from `fn(shape, dtype=)`.

    The result is None for a custom space that is not registered.
    """
    return None


@implements(create_empty_array, *ARRAY_SPACES)
def _empty_array(space: spaces.Box, n: int = 1, fn: Allocator = np.zeros) -> Any:
    return fn((n, *space.shape), dtype=space.dtype)


@implements(create_empty_array, spaces.Tuple)
def _empty_tuple(space: TupleSpace, n: int = 1, fn: Allocator = np.zeros) -> Any:
    return tuple(create_empty_array(part, n=n, fn=fn) for part in space.spaces)


@implements(create_empty_array, spaces.Dict)
def _empty_dict(space: spaces.Dict, n: int = 1, fn: Allocator = np.zeros) -> Any:
    return {key: create_empty_array(part, n=n, fn=fn) for key, part in space.spaces.items()}


@implements(create_empty_array, *RAGGED_SPACES)
def _empty_ragged(space: Space[Any], n: int = 1, fn: Allocator = np.zeros) -> Any:
    return tuple(_placeholder(space, fn) for _ in range(n))


def _placeholder(space: Space[Any], fn: Allocator) -> Any:
    if isinstance(space, spaces.Text):
        return space.characters[0] * space.min_length
    if isinstance(space, spaces.Sequence) and space.stack:
        return create_empty_array(space.feature_space, n=1, fn=fn)
    if isinstance(space, spaces.Graph):
        nodes = create_empty_array(space.node_space, n=1, fn=fn)
        if space.edge_space is None:
            return spaces.GraphInstance(nodes, None, None)
        edges = create_empty_array(space.edge_space, n=1, fn=fn)
        return spaces.GraphInstance(nodes, edges, fn((1, 2), dtype=np.int64))
    return ()
