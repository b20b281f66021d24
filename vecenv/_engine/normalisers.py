"""Gymnasium's NormalizeObservation and NormalizeReward, around an env or a vector env."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

from vecenv._checkpoint.capture import wrapped_layers

_RETURNS = ("discounted_reward", "accumulated_reward", "_prev_dones")
"""What NormalizeReward keeps up even when it does not learn."""


def normalisers(env: Any) -> list[Any]:
    return [layer for layer in wrapped_layers(env) if hasattr(type(layer), "update_running_mean")]


@contextlib.contextmanager
def frozen(wrappers: Iterable[Any], keeps_returns: bool = True) -> Iterator[None]:
    """They learn nothing meanwhile, and are then left as they were."""
    names = ("update_running_mean", *_RETURNS * keeps_returns)
    before = [(w, n, copy.copy(getattr(w, n))) for w in wrappers for n in names if hasattr(w, n)]
    try:
        for wrapper, _, _ in before:
            wrapper.update_running_mean = False
        yield
    finally:
        for wrapper, name, value in before:
            setattr(wrapper, name, value)
