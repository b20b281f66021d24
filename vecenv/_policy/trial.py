"""Finding out on a spare copy whether a policy keeps state, which a worker's copy would lose."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from vecenv._data.differences import Comparison
from vecenv._data.layout import Layout
from vecenv._data.values import Array, as_numpy
from vecenv._policy.parcel import SentPolicy
from vecenv._surroundings import generators
from vecenv._surroundings.objects import name_path


def require_constant(
    spare: SentPolicy, ask: Callable[[Any], Any], layout: Layout, columns: list[Array]
) -> None:
    """`ask` calls a policy on the batch that `columns` hold, and returns a copy of its result.

    A first call may fill a cache. What a second call on the same batch changes is state. So is what
    the policy keeps of another batch, if that changes its next answer.
    """
    states = [generators.state_of(each) for each in spare.generators]

    def call(policy: Callable[..., Any]) -> tuple[Any, dict[Any, Any]]:
        for generator, state in zip(spare.generators, states, strict=True):
            generators.set_state(generator, state)
        with generators.Replacement([*generators.loaded(), *generators.of_gpus()], 0).installed():
            return as_numpy(ask(policy)), spare.fingerprints()

    (_, first), (answer, second) = call(spare), call(spare)
    if first != second:
        _refuse(first, second)
    other = [c if c.dtype.hasobject else (c == 0).astype(c.dtype) for c in columns]
    after_other = second
    with contextlib.suppress(Exception), np.errstate(all="ignore"):  # No env gave that batch.
        after_other = call(lambda _, **inputs: spare(layout.batch(other), **inputs))[1]
    if after_other != second:
        differs = Comparison().first_difference
        # The last call shows whether its answers repeat at all.
        if differs(call(spare)[0], answer) and not differs(call(spare)[0], answer):
            _refuse(second, after_other)


def _refuse(before: dict[Any, Any], after: dict[Any, Any]) -> NoReturn:
    path = next(path for path in before | after if before.get(path) != after.get(path))
    raise ValueError(
        f"The policy changes `{name_path(path)}` when it is called. Each worker has a copy of it, "
        "so that change would be lost. Keep such state in `memory=`, or update it between calls of "
        "`rollout`. For a network, call `eval()` first."
    )
