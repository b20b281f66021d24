"""An env's *layers*: each of its wrappers, and the env itself."""

from __future__ import annotations

from typing import Any

from gymnasium import Wrapper
from gymnasium.vector import VectorWrapper

_VIDEO_RECORDERS = ("RecordVideo", "VecVideoRecorder")


def wrapped_layers(env: Any) -> list[Any]:
    """An env or a vector env, and all that is beneath it through Gymnasium's wrappers."""
    layers = [env]
    while isinstance(layers[-1], (Wrapper, VectorWrapper)):
        layers.append(layers[-1].env)
    return layers


def layers_of(env: Any) -> list[Any]:
    """The same with the innermost env, which is all that PettingZoo's and gym's wrappers show."""
    layers, innermost = wrapped_layers(env), getattr(env, "unwrapped", env)
    return layers if innermost is layers[-1] else [*layers, innermost]


def records_video(layer: Any) -> bool:
    return any(cls.__name__ in _VIDEO_RECORDERS for cls in type(layer).__mro__)
