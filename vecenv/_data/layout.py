"""A space as a flat list of its *leaves*, the parts that are neither a Dict nor a Tuple.

The list is made once, so that no step has to walk the space.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from vecenv._data.values import length_of, object_array, snapshot
from vecenv.utils import batch_space, concatenate, create_empty_array, iterate
from vecenv.utils._dispatch import ARRAY_SPACES, is_customised


class Leaf(NamedTuple):
    """A part of a space. Samples are rows of one array if `is_array`, and objects otherwise."""

    path: tuple[Any, ...]
    space: Space[Any]
    is_array: bool
    has_own_batched_space: bool

    def name(self, whole: str) -> str:
        return whole + "".join(f"[{key!r}]" for key in self.path)

    def pick(self, value: Any, whole: str, owner: str) -> Any:
        """This leaf's part of a nested value."""
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            raise ValueError(f"{self.name(whole)} of {owner} is missing.") from None
        return value

    def batch(self, samples: Sequence[Any]) -> Any:
        return concatenate(self.space, samples, create_empty_array(self.space, n=len(samples)))

    def unbatch(self, batch: Any, count: int) -> list[Any]:
        """More than `count` rows may be cut to one more, as they could be endless."""
        return list(itertools.islice(self._samples(batch, count), count + 1))

    def _samples(self, batch: Any, count: int) -> Any:
        if self.is_array or not is_customised(iterate, self.space):
            if not self.has_own_batched_space:
                return batch
        elif not self.has_own_batched_space:
            # The batched space is then a Tuple of copies, and its samples are plain tuples.
            is_plain = type(batch) is tuple and len(batch) == count
            if is_plain and not isinstance(create_empty_array(self.space, n=count), tuple):
                return batch
            return iterate(self.space, batch)
        return iterate(batch_space(self.space, count), batch)


def _has_own_batched_space(space: Space[Any]) -> bool:
    module = getattr(batch_space.dispatch(type(space)), "__module__", None) or ""
    return not module.startswith("gymnasium.")


class Layout:
    """The leaves of a space, and the nesting that joins them."""

    def __init__(self, space: Space[Any]) -> None:
        self.leaves: list[Leaf] = []
        self._nesting = self._walk(space, ())
        self.is_nested = not isinstance(self._nesting, int)
        self.has_only_arrays = all(leaf.is_array for leaf in self.leaves)
        self.is_one_array = not self.is_nested and self.has_only_arrays

    @classmethod
    def opaque(cls) -> Layout:
        """The layout of values that are passed on whole, whatever they are."""
        return cls(Space())

    def _walk(self, space: Space[Any], path: tuple[Any, ...]) -> Any:
        functions = (concatenate, create_empty_array)
        is_stock = not any(is_customised(function, space) for function in functions)
        if is_stock and isinstance(space, spaces.Dict):
            return {key: self._walk(part, (*path, key)) for key, part in space.spaces.items()}
        if is_stock and isinstance(space, spaces.Tuple):
            return tuple(self._walk(part, (*path, key)) for key, part in enumerate(space.spaces))
        is_array = is_stock and isinstance(space, ARRAY_SPACES)
        self.leaves.append(Leaf(path, space, is_array, _has_own_batched_space(space)))
        return len(self.leaves) - 1

    def nest(self, parts: Sequence[Any]) -> Any:
        """Put one value per leaf into the space's dicts and tuples."""
        return _fill(self._nesting, parts)

    def columns(
        self, batch: Any, count: int, what: str = "actions", copy: bool = True
    ) -> list[Any]:
        """Take a batch apart into an array per leaf, each with `count` rows."""
        columns = []
        for leaf in self.leaves:
            column = given = leaf.pick(batch, what, "the batch")
            if leaf.is_array and type(column) is np.ndarray and column.ndim:
                column = snapshot(column) if copy else column
            else:
                column = object_array([snapshot(row) for row in _rows(leaf, column, count, what)])
            if len(column) != count:
                is_cut = len(column) > count and not isinstance(given, Sized)
                got = "more" if is_cut else length_of(given if len(column) > count else column)
                raise ValueError(f"Expected {leaf.name(what)} for {count} envs, got {got}.")
            columns.append(column)
        return columns

    def take(self, batch: Any, count: int, places: Any, what: str) -> Any:
        """These rows of a batch of `count`, in the batch's own types, such as tensors."""
        parts = []
        for leaf in self.leaves:
            column = leaf.pick(batch, what, "the batch")
            if leaf.is_array and hasattr(column, "shape"):
                is_indexable = type(column) is np.ndarray or hasattr(column, "detach")
                parts.append(column[places if is_indexable else np.array(places)])
            else:
                rows = _rows(leaf, column, count, what)
                chosen = [rows[place] for place in places]
                parts.append(chosen if leaf.is_array else leaf.batch(chosen))
        return self.nest(parts)

    def samples(self, columns: Sequence[Any], count: int) -> Any:
        """One value per row of these columns."""
        if not self.is_nested:
            return columns[0]
        return _samples(self._nesting, columns, count)

    def batch(self, columns: Sequence[Any]) -> Any:
        """The batch that these columns were taken from."""
        if self.is_one_array and not columns[0].dtype.hasobject:
            return columns[0]
        return self.nest(list(self._leaf_batches(columns)))

    def _leaf_batches(self, columns: Sequence[Any]) -> Iterator[Any]:
        for leaf, column in zip(self.leaves, columns, strict=True):
            if not leaf.is_array:
                yield leaf.batch([snapshot(sample) for sample in column])
            else:
                yield np.array(column.tolist()) if column.dtype.hasobject else column


def _rows(leaf: Leaf, column: Any, count: int, what: str) -> list[Any]:
    problem = f"Expected {leaf.name(what)} for {count} envs, got {type(column).__name__}"
    if isinstance(column, str | Mapping) and not is_customised(iterate, leaf.space):
        raise ValueError(f"{problem}.")
    try:
        return leaf.unbatch(column, count)
    except TypeError as error:
        raise TypeError(f"{problem}: {error}") from error


def _samples(nesting: Any, columns: Sequence[Any], count: int) -> Any:
    if type(nesting) is int:
        return columns[nesting]
    is_dict = type(nesting) is dict
    parts = [_samples(each, columns, count) for each in (nesting.values() if is_dict else nesting)]
    # With `range` first, no array's iterator comes to its end, which is slow.
    rows = [row[1:] for row in zip(range(count), *parts)]  # noqa: B905
    return [dict(zip(nesting, row)) for row in rows] if is_dict else rows  # noqa: B905


def _fill(nesting: Any, parts: Sequence[Any]) -> Any:
    if type(nesting) is int:
        return parts[nesting]
    if type(nesting) is dict:
        return {key: _fill(inner, parts) for key, inner in nesting.items()}
    return tuple([_fill(inner, parts) for inner in nesting])
