"""Finding out on a spare copy whether a policy keeps state, which a worker's copy would lose."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from vecenv import _generators as generators
from vecenv._data.differences import Comparison
from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy
from vecenv._policy.parcel import SentPolicy
from vecenv._reach.objects import name_path


def require_constant(
    spare: SentPolicy, ask: Callable[[Any], Any], layout: Layout, columns: list[Array]
) -> None:
    """`ask` calls a policy on the batch that `columns` hold, and returns a copy of its result.

    A first call may fill a cache. What a second call on the same batch changes is state. So is what
    the policy keeps of another batch, if that changes its next answer or outlasts the next call.
    """
    states = [generators.state_of(each) for each in spare.generators]

    def call(policy: Callable[..., Any]) -> tuple[Any, dict[Any, Any]]:
        for generator, state in zip(spare.generators, states, strict=True):
            generators.set_state(generator, state)
        fixed = generators.Replacement([*generators.loaded(), *generators.of_gpus()], 0)
        return fixed.run(lambda: (as_numpy(ask(policy)), spare.fingerprints()))

    (_, first), (answer, second) = call(spare), call(spare)
    if first != second:
        _refuse(first, second)
    after_other = second
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # No env gave that batch.
        other = layout.batch([*map(_unlike, columns)])
        after_other = call(lambda _, **inputs: spare(other, **inputs))[1]
    if after_other == second:
        return
    (next_answer, third), differs = call(spare), Comparison().first_difference
    # A cache has new items, but a running maximum has a new value in an attribute.
    lasting = {
        path: now
        for path, now in third.items()
        if isinstance(now, str) and second.get(path, now) != now and set(map(type, path)) == {str}
    }
    if lasting:
        _refuse({}, lasting)
    # The last call shows whether its answers repeat at all.
    if differs(next_answer, answer) and not differs(call(spare)[0], answer):
        _refuse(second, after_other)


def _unlike(column: Array) -> Array:
    """Floats lie beyond the column's own on both sides. Integers may be ids, so are 0 or 1."""
    if column.dtype.kind != "f":
        return column if column.dtype.hasobject else (column == 0).astype(column.dtype)
    signs = np.resize([1, -1], column.shape[::-1]).T
    return ((1 + 2 * np.abs(column)) * signs).astype(column.dtype)  # type: ignore[no-any-return]


def _refuse(before: dict[Any, Any], after: dict[Any, Any]) -> NoReturn:
    path = next(path for path in before | after if before.get(path) != after.get(path))
    raise ValueError(
        f"The policy changes `{name_path(path)}` when it is called. Each worker has a copy of it, "
        "so that change would be lost. Keep such state in `memory=`, or update it between calls of "
        "`rollout`. For a network, call `eval()` first."
    )
