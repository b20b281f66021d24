"""Gymnasium's NormalizeObservation and NormalizeReward, around an env or a vector env."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from vecenv._layers import wrapped_layers

MOMENTS = ("obs_rms", "return_rms")
_RETURNS = ("discounted_reward", "accumulated_reward", "_prev_dones")
"""What NormalizeReward keeps up even when it does not learn."""


def normalisers(env: Any) -> list[Any]:
    return [layer for layer in wrapped_layers(env) if _is_normaliser(layer)]


def _is_normaliser(layer: Any) -> bool:
    has_switch = hasattr(type(layer), "update_running_mean")
    return has_switch and any(hasattr(layer, name) for name in MOMENTS)


def _moments(wrapper: Any) -> Any:
    return wrapper.obs_rms if hasattr(wrapper, "obs_rms") else wrapper.return_rms


def finite_statistics(wrappers: Iterable[Any]) -> list[tuple[Any, ...]] | None:
    """Not copies, as an update makes new arrays."""
    found = [(each.mean, each.var, each.count) for each in map(_moments, wrappers)]
    return found if all(math.isfinite(np.add.reduce(var, None)) for _, var, _ in found) else None


def set_statistics(wrappers: Iterable[Any], statistics: list[tuple[Any, ...]]) -> None:
    for moments, saved in zip(map(_moments, wrappers), statistics, strict=False):
        moments.mean, moments.var, moments.count = copy.deepcopy(saved)


@contextlib.contextmanager
def frozen(wrappers: Iterable[Any], keeps_returns: bool = True) -> Iterator[None]:
    """They learn nothing meanwhile, and are then left as they were."""
    names = ["update_running_mean"]
    if keeps_returns:
        names += _RETURNS
    before = []
    for wrapper in wrappers:
        for name in names:
            if hasattr(wrapper, name):
                before.append((wrapper, name, copy.copy(getattr(wrapper, name))))
    try:
        for wrapper, _, _ in before:
            wrapper.update_running_mean = False
        yield
    finally:
        for wrapper, name, value in before:
            setattr(wrapper, name, value)
