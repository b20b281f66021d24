"""Finding out on a spare copy whether a policy keeps state, which a worker's copy would lose."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from vecenv import _generators as generators
from vecenv._data.differences import Comparison
from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy
from vecenv._policy.policy_copy import PolicyCopy, parts_of
from vecenv._reach import objects
from vecenv._reach.inventory import digest
from vecenv._reach.objects import Contents, Path
from vecenv._reach.walker import walk

_MOST_ITEMS_TO_NAME = 4096
"""A longer container gets one digest as a whole, which is much quicker than one for each item."""


class _Summary(NamedTuple):
    """What we compare of one part of a policy."""

    text: Any
    is_value: bool
    """Whether it is a number, a text or an array, and not a container or another object."""


_State = dict[Path, _Summary]


def require_constant(
    spare: PolicyCopy, ask: Callable[[Any], Any], layout: Layout, columns: list[Array]
) -> None:
    """Raise ValueError if the policy changes itself in a way that is more than a cache.

    `ask` calls a policy on the batch that `columns` hold, and returns a copy of its answer.
    """
    generator_states = [generators.state_of(each) for each in spare.generators]

    def call(policy: Callable[..., Any]) -> tuple[Any, _State]:
        """Every call draws the same random numbers."""
        for generator, state in zip(spare.generators, generator_states, strict=True):
            generators.set_state(generator, state)
        fixed = generators.Replacement([*generators.loaded(), *generators.of_gpus()], 0)
        return fixed.run(lambda: (as_numpy(ask(policy)), _state_of(spare)))

    # A first call may fill a cache. What a second call on the same batch changes is state.
    _, after_first = call(spare)
    answer, after_second = call(spare)
    if after_first != after_second:
        _refuse(_first_change(after_first, after_second))

    # A running maximum, or the last batch, changes only when the observations do.
    after_other = after_second
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # No env gave this batch.
        other_batch = layout.batch([*map(_made_up, columns)])
        _, after_other = call(lambda _, **inputs: spare(other_batch, **inputs))
    if after_other == after_second:
        return

    # Back on the first batch, a cache has only gained items, and gives the first answer again.
    next_answer, after_third = call(spare)
    for path, summary in after_third.items():
        is_attribute = all(type(step) is str for step in path)
        if is_attribute and summary.is_value and after_second.get(path, summary) != summary:
            _refuse(path)
    differs = Comparison().first_difference
    # One more call tells a policy that remembers from one whose answers never repeat.
    if differs(next_answer, answer) and not differs(call(spare)[0], answer):
        _refuse(_first_change(after_second, after_other))


def _state_of(policy: PolicyCopy) -> _State:
    with policy.state() as roots:
        return {path: _summary(value, inside) for path, value, inside in walk(roots, _look)}


def _look(value: Any) -> Contents | None:
    if hasattr(type(value), "__array__") and getattr(value, "dtype", None) != np.dtype(object):
        return None
    contents = parts_of(value)
    return None if contents and len(contents.items) > _MOST_ITEMS_TO_NAME else contents


def _summary(value: Any, contents: Contents | None) -> _Summary:
    kind = type(value)
    if kind in objects.SCALARS:
        return _Summary(repr(value) if kind in (float, complex) else value, True)  # NaN != NaN.
    if objects.is_code(value):
        return _Summary(objects.name_of_code(value), True)
    if contents and contents.data is None:
        return _Summary((kind, len(contents.items)), False)
    is_value = objects.is_value(value) or hasattr(kind, "__array__")
    return _Summary(digest(value, with_generators=False), is_value)


def _made_up(column: Array) -> Array:
    """Floats lie beyond the column's own on both sides. Integers may be ids, so they are 0 or 1."""
    if column.dtype.hasobject:
        return column
    if column.dtype.kind != "f":
        return (column == 0).astype(column.dtype)  # type: ignore[no-any-return]
    signs = np.resize([1, -1], column.shape[::-1]).T
    return ((1 + 2 * np.abs(column)) * signs).astype(column.dtype)  # type: ignore[no-any-return]


def _first_change(before: _State, after: _State) -> Path:
    return next(path for path in before | after if before.get(path) != after.get(path))


def _refuse(path: Path) -> NoReturn:
    raise ValueError(
        f"The policy changes `{objects.name_path(path)}` when it is called. Each worker has a copy "
        "of it, so that change would be lost. Keep such state in `memory=`, or update it between "
        "calls of `rollout`. For a network, call `eval()` first."
    )
