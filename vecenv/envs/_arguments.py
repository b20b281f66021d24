"""Turning a front's arguments into the engine's."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.values import Array, as_numpy, length_of

Seeds = int | np.integer[Any] | Sequence[int | None] | Array | None
Options = Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
OPTIONS_PER_ENV = "vecenv.options_per_env"
"""Beside a mask, `collect` passes a list of options under this key, as wrappers expect a dict."""


def checked_autoreset_mode(mode: str | AutoresetMode) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = [known.value for known in AutoresetMode]
        raise ValueError(f"`autoreset_mode` must be one of {choices}, got {mode!r}.") from None


def expand_seeds(seed: Seeds, num_envs: int) -> list[int | None]:
    """One plain int or None per env. A single seed counts upwards."""
    if seed is None:
        return [None] * num_envs
    if type(seed) is int:
        return list(range(seed, seed + num_envs))
    given = as_numpy(seed)
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, numbers.Integral):
        return expand_seeds(int(given), num_envs)
    if not isinstance(given, Sequence) or not all(
        one is None or isinstance(one, numbers.Integral) for one in islice(given, num_envs + 1)
    ):
        raise TypeError(f"`seed` must be an integer, a list of one per env, or None, got {seed!r}.")
    if length_of(given) != num_envs:
        raise ValueError(
            f"If seeds are passed as a list the length must match num_envs={num_envs} "
            f"but got length={length_of(given)}."
        )
    return [None if one is None else int(one) for one in given]


def split_reset_mask(options: Options, num_envs: int) -> tuple[Any, Array | None]:
    """The options meant for the envs, and the checked `reset_mask`. `options` is left as it is."""
    if options is None or not isinstance(options, Mapping) or "reset_mask" not in options:
        return options, None
    mask, name = options["reset_mask"], "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{name} must be a numpy array, got {type(mask)}")
    if mask.shape != (num_envs,):
        raise ValueError(f"{name} must have shape `({num_envs},)`, got {mask.shape}")
    if mask.dtype != np.bool_:
        raise TypeError(f"{name} must have `dtype=np.bool_`, got {mask.dtype}")
    if not np.count_nonzero(mask):
        raise ValueError(f"{name} must contain a boolean array with at least one True value.")
    others = {key: value for key, value in options.items() if key != "reset_mask"}
    return others.get(OPTIONS_PER_ENV, others), mask.copy()


def expand_options(options: Options, num_envs: int) -> Sequence[Any]:
    """One dict or None per env."""
    if isinstance(options, np.ndarray) and options.dtype.hasobject:
        options = options.tolist()
    if not isinstance(options, (list, tuple)):
        return [options] * num_envs
    if len(options) != num_envs:
        raise ValueError(f"`options` has {len(options)} entries for {num_envs} envs.")
    for index, one in enumerate(options):
        if one is not None and not isinstance(one, Mapping):
            raise TypeError(f"The options of env {index} must be a dict or None, got {one!r}.")
    return options


def check_values_per_env(values: Sequence[Any], num_envs: int) -> None:
    if len(values) != num_envs:
        raise ValueError(
            "Values must be a list or tuple with length equal to the number of environments. "
            f"Got `{len(values)}` values for {num_envs} environments."
        )
