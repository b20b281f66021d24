"""The env's side of the Tianshou front.

Tianshou holds neither rewards nor observations to a space: a reward may be a vector, observations
may be ragged, and there may be no spaces. What fits the buffers goes there. The rest travels in
the info under a key of ours, and the front takes it out again.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array, object_array
from vecenv._interrupts import pass_on_interrupt
from vecenv.compat._any_api import as_gymnasium_space
from vecenv.envs._attributes import has_attribute, read_attribute

_RAW_REWARD, _RAW_OBSERVATION = "vecenv.reward", "vecenv.observation"
_RESERVED = ("action_space", "observation_space", "metadata", "reward_range", "spec")
"""Attributes of the envs that the vector env has too, as lists."""


class Untyped:
    """Passes every observation on whole, and never reads the observation space."""

    observation_space: Space[Any] = Space()
    _blank: Array | None = None
    """What the buffers get in place of an observation that does not fit them."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.action_space = _space(env, "action_space")

    def reset(self, **keywords: Any) -> tuple[Any, Info]:
        result = self._env.reset(**keywords)
        is_pair = isinstance(result, (tuple, list)) and len(result) == 2
        if not (is_pair and isinstance(result[1], dict)):
            raise _NotGymnasium("`reset` must return (observation, info), as in Gymnasium's API.")
        observation, info = result
        if self._fits(observation):
            return observation, info
        return self._blank, {**info, _RAW_OBSERVATION: observation}

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        if not isinstance(reward, float):
            reward, info = 0.0, {**info, _RAW_REWARD: reward}
        if not self._fits(observation):
            observation, info = self._blank, {**info, _RAW_OBSERVATION: observation}
        return observation, reward, terminated, truncated, info

    def _fits(self, observation: Any) -> bool:
        blank = self._blank
        return blank is None or (
            type(observation) is np.ndarray
            and observation.dtype == blank.dtype
            and observation.shape == blank.shape
        )


class Typed(Untyped):
    """Observations are cast to their space."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = _space(env, "observation_space")


class LooselyTyped(Untyped):
    """An array of exactly its space's shape and dtype goes to the buffers, which is faster."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        try:
            space = _space(env, "observation_space")
        except Exception as error:  # Tianshou does not read it, so it need not work.
            pass_on_interrupt(error)
            return
        if Layout(space).is_one_array:
            self.observation_space, self._blank = space, np.zeros(space.shape or (), space.dtype)


class _NotGymnasium(TypeError, AssertionError):
    """Also an AssertionError, because that is what Tianshou raises."""


def _space(env: Any, name: str) -> Space[Any]:
    try:
        return as_gymnasium_space(getattr(env, name))
    except (AttributeError, NotImplementedError) as error:
        pass_on_interrupt(error)
        return Space()


def restored_rewards(rewards: Array, infos: list[Info]) -> Array:
    mixed = _take_from_infos(_RAW_REWARD, rewards, infos)
    return rewards if mixed is None else np.stack(np.broadcast_arrays(*mixed))


def restored_observations(rows: Any, infos: list[Info], is_reset: bool) -> Array:
    """One array; of objects if the observations are dicts, or of different shapes."""
    observations = _take_from_infos(_RAW_OBSERVATION, rows, infos) or rows
    if isinstance(observations, np.ndarray):
        return observations
    if is_reset and observations and isinstance(observations[0], tuple):
        raise TypeError("Tianshou takes no Tuple observations. Use a Dict or an array.")
    try:
        return np.array(observations)
    except ValueError as error:
        pass_on_interrupt(error)
        return object_array(observations)


def _take_from_infos(key: str, plain: Any, infos: list[Info]) -> list[Any] | None:
    """`plain`, with the values that travelled under this key in their places; or None if none."""
    for info in infos:
        if key in info:
            return [each.pop(key, value) for each, value in zip(infos, plain, strict=True)]
    return None


def optional_attribute(env: Any, name: str) -> Any:
    return read_attribute(env, name) if has_attribute(env, name) else None


def read_unwrapped(env: Any, name: str) -> Any:
    unwrapped = getattr(env, "unwrapped", env)
    # Wrappers exist to change the spaces, so for those the outermost counts.
    if name not in _RESERVED and hasattr(unwrapped, name):
        return getattr(unwrapped, name)
    return read_attribute(env, name)


def set_unwrapped(env: Any, name: str, value: Any) -> None:
    setattr(getattr(env, "unwrapped", env), name, value)


def seed(env: Any, value: int | None) -> Any:
    if hasattr(getattr(env, "action_space", None), "seed"):
        env.action_space.seed(value)
    try:
        return env.seed(value)
    except (AttributeError, NotImplementedError) as error:
        pass_on_interrupt(error)
    env.reset(seed=value)
    return [value]
