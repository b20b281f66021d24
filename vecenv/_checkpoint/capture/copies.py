"""What copying or pickling a `SyncVectorEnv` needs to know of its envs."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from vecenv._checkpoint.capture import mujoco
from vecenv._checkpoint.capture.in_place import OURS_IN_PLACE
from vecenv._checkpoint.capture.layers import find_layers, is_for_display, state_attributes
from vecenv._checkpoint.capture.views import Later
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import Pickler, dumps_keeping_classes, loads_keeping_classes


def forgets_when_pickled(env: Any) -> bool:
    """Whether it holds an `EzPickle`, whose copy is built anew, or MuJoCo, whose views are cut."""
    found, displays = [], _displays(env)

    def refer(value: Any) -> int | None:
        if isinstance(value, EzPickle) or mujoco.is_struct(value):
            found.append(value)
            return 0
        is_end = isinstance(value, (np.ndarray, type, types.FunctionType, *OURS_IN_PLACE))
        return 0 if is_end or id(value) in displays else None

    if any(isinstance(layer, EzPickle) for layer in find_layers(env).values()):
        return True
    try:
        Pickler(refer).dumps(env)
    except Exception as error:  # It may still know how to copy itself.
        pass_on_interrupt(error)
    return bool(found)


def copy_without_displays(envs: list[Any]) -> Any:
    """Something whose copy is a copy of these envs, with None for their windows and clocks."""
    if not (displays := {key for env in envs for key in _displays(env)}):
        return envs
    pickled = dumps_keeping_classes(envs, lambda v: (type(None), ()) if id(v) in displays else None)
    return Later(loads_keeping_classes, pickled)


def _displays(env: Any) -> set[int]:
    """The `id` of each window, clock and the like, in the layers that pickle their attributes."""
    found: set[int] = set()
    for layer in find_layers(env).values():
        if isinstance(layer, EzPickle):
            continue
        for value in state_attributes(layer).values():
            if is_for_display(layer, value):
                found.update(map(id, value if type(value) in (list, tuple) else [value]))
    return found
