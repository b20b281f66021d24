"""Envs and spaces of any age, made to look like Gymnasium's."""

from __future__ import annotations

import collections
import copyreg
import inspect
import sys
from typing import Any

import numpy as np
from gymnasium import Env, Space, spaces

from vecenv._data.infos import Info


def as_gymnasium_space(space: Any) -> Space[Any]:
    """A Gymnasium space that batches as this one does. It may be gym's."""
    if isinstance(space, Space):
        return space
    kinds = {cls.__name__ for cls in type(space).__mro__ if cls.__module__.startswith("gym.")}
    if "Box" in kinds:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Tuple" in kinds:
        return spaces.Tuple(map(as_gymnasium_space, space.spaces))
    if "Dict" in kinds:
        parts = ((key, as_gymnasium_space(part)) for key, part in space.spaces.items())
        return spaces.Dict(collections.OrderedDict(parts))
    return Space()


class AnyApi:
    """Takes an env with a four-tuple or a five-tuple `step`, and either kind of `reset`."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self.metadata = getattr(env, "metadata", None) or {}
        self.render_mode = getattr(env, "render_mode", None)
        self._is_gymnasium = isinstance(env, Env)
        self._seeds_in_reset = _accepts(env.reset, "seed", by_name=False) and _accepts(
            getattr(env, "unwrapped", env).reset, "seed", by_name=hasattr(env, "seed")
        )
        _mend_generator_pickling()

    def reset(self, seed: int | None = None, options: Any = None, **more: Any) -> tuple[Any, Info]:
        keywords = more
        # An old env's `reset` may take no options, so empty ones go only to Gymnasium's envs.
        if options is not None and (options or self._is_gymnasium):
            keywords = {**more, "options": options}
        if more.get("return_info") and not _accepts(
            getattr(self._env, "unwrapped", self._env).reset, "return_info", by_name=True
        ):
            keywords = {key: value for key, value in keywords.items() if key != "return_info"}
        if seed is not None and self._seeds_in_reset:
            keywords = {**keywords, "seed": seed}
        elif seed is not None:
            seed_env(self._env, seed)
        result = self._env.reset(**keywords)
        return result if self._holds_info(result) else (result, {})

    def _holds_info(self, result: Any) -> bool:
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        # An observation of Tuple(anything, Dict) has that form too.
        parts = getattr(self.observation_space, "spaces", None)
        if self._is_gymnasium or not isinstance(parts, tuple | list) or len(parts) != 2:
            return True
        keys = getattr(parts[1], "spaces", None)
        return not isinstance(keys, dict) or set(keys) != set(result[1])

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Info]:
        result = self._env.step(action)
        if len(result) > 3 and isinstance(result[2], (list, tuple, dict)):
            raise ValueError(
                f"An env's `done` must be one flag for the whole env, got {result[2]!r}. For a "
                "flag for each agent, return `all(dones)`, and put the flags in the info."
            )
        if len(result) == 5:
            return result  # type: ignore[no-any-return]
        observation, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, done and not truncated, truncated, info or {}


def seed_env(env: Any, seed: int | None) -> bool:
    """Seed an env the old way. Returns whether it has one."""
    if hasattr(env, "seed"):
        env.seed(seed)
    return hasattr(env, "seed")


def render_frame(env: Any, mode: str = "rgb_array") -> Any:
    if getattr(env, "render_mode", None) is None and _accepts(
        getattr(env, "unwrapped", env).render, "mode", by_name=False
    ):
        return env.render(mode=mode)
    return env.render()


def _accepts(function: Any, name: str, by_name: bool) -> bool:
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is inspect.Parameter.VAR_KEYWORD for p in parameters.values())
    return name in parameters or (takes_any and not by_name)


def _mend_generator_pickling() -> None:
    """gym 0.22 to 0.25 seed spaces with a generator that a current NumPy cannot unpickle."""
    generator = getattr(sys.modules.get("gym.utils.seeding"), "RandomNumberGenerator", None)
    if generator not in (None, np.random.Generator):
        copyreg.pickle(generator, lambda rng: (type(rng), (rng.bit_generator,)))
