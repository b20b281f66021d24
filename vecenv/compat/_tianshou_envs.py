"""The env's side of the Tianshou front.

Tianshou holds neither rewards nor observations to a space: a reward may be a vector, and
observations may be ragged. What fits the buffers goes there, and the rest rides in the info.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv._engine.infos import Info
from vecenv._engine.layout import Layout
from vecenv._engine.values import Array, object_array, snapshot
from vecenv.envs._attributes import has_attribute, read_attribute

_RAW_REWARD, _RAW_OBSERVATION = "vecenv.reward", "vecenv.observation"
_RESERVED = ("action_space", "observation_space", "metadata", "reward_range", "spec")
"""Attributes of the envs that the vector env has too, as lists."""


class Untyped:
    """With `loose`, an observation that is not exactly of its array space rides in the info."""

    def __init__(self, env: Any, loose: bool) -> None:
        self._env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        space = self.observation_space
        self._blank = (
            np.zeros(space.shape, space.dtype) if loose and Layout(space).is_one_array else None
        )

    def reset(self, **keywords: Any) -> tuple[Any, Info]:
        return self._fitted(*self._env.reset(**keywords))

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        if not isinstance(reward, float):
            reward, info = 0.0, {**info, _RAW_REWARD: reward}
        observation, info = self._fitted(observation, info)
        return observation, reward, terminated, truncated, info

    def _fitted(self, observation: Any, info: Info) -> tuple[Any, Info]:
        blank = self._blank
        if blank is None or (
            type(observation) is np.ndarray
            and observation.dtype == blank.dtype
            and observation.shape == blank.shape
        ):
            return observation, info
        return blank, {**info, _RAW_OBSERVATION: observation}


def restored_rewards(rewards: Array, infos: list[Info]) -> Array:
    mixed = _take_riders(_RAW_REWARD, rewards, infos)
    return rewards if mixed is None else np.stack(np.broadcast_arrays(*mixed))


def restored_observations(rows: Any, infos: list[Info]) -> Array:
    """One array; of objects if the observations are dicts, or of different shapes."""
    observations = _take_riders(_RAW_OBSERVATION, rows, infos) or rows
    if isinstance(observations, np.ndarray):
        return observations
    if observations and isinstance(observations[0], tuple):
        raise TypeError("Tianshou takes no Tuple observations. Use a Dict or an array.")
    try:
        stacked = np.array(observations)
    except ValueError:
        stacked = object_array(observations)
    return snapshot(stacked) if stacked.dtype.hasobject else stacked


def _take_riders(key: str, plain: Any, infos: list[Info]) -> list[Any] | None:
    if not any(key in info for info in infos):
        return None
    return [info.pop(key, value) for info, value in zip(infos, plain, strict=True)]


def optional_attribute(env: Any, name: str) -> Any:
    return read_attribute(env, name) if has_attribute(env, name) else None


def read_unwrapped(env: Any, name: str) -> Any:
    unwrapped = getattr(env, "unwrapped", env)
    # Wrappers exist to change the spaces, so for those the outermost counts.
    return read_attribute(
        unwrapped if hasattr(unwrapped, name) and name not in _RESERVED else env, name
    )


def set_unwrapped(env: Any, name: str, value: Any) -> None:
    setattr(getattr(env, "unwrapped", env), name, value)


def seed(env: Any, value: int | None) -> Any:
    env.action_space.seed(value)
    if hasattr(env, "seed"):
        return env.seed(value)
    env.reset(seed=value)
    return [value]
