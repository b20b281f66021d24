"""Joined games as a VecEnv of Stable-Baselines3."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv.compat._sb3_base import VecEnv, VecEnvIndices, VecEnvStepReturn


class GamesVecEnv(VecEnv):  # type: ignore[misc]
    """What `concat_vec_envs_v1` gives for `base_class="stable_baselines3"`."""

    metadata: dict[str, Any]

    def __init__(self, venv: Any) -> None:
        self.venv = venv
        super().__init__(venv.num_envs, venv.observation_space, venv.action_space)
        self.metadata = {**self.metadata, **venv.metadata}

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        """Reset every game, with the seed and options that were set unless given here."""
        seed = self._seeds[0] if seed is None else seed
        observations, self.reset_infos = self.venv.reset(seed, options or self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        """Start a step."""
        self.venv.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        """Finish it: observations, rewards, dones and infos."""
        observations, rewards, terminated, truncated, infos = self.venv.step_wait()
        for info, is_terminal, is_cut_short in zip(infos, terminated, truncated, strict=True):
            info["TimeLimit.truncated"] = bool(is_cut_short and not is_terminal)
        return observations, rewards, np.logical_or(terminated, truncated), infos

    def _chosen(self, per_row: Sequence[Any], indices: VecEnvIndices) -> list[Any]:
        return [per_row[index] for index in self._get_indices(indices)]

    def _require_all(self, indices: VecEnvIndices) -> None:
        if len(set(self._get_indices(indices))) != self.num_envs:
            raise ValueError("Rows share their game, so this cannot be limited to some `indices`.")

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """For each of these rows, that attribute of its game."""
        if attr_name == "render_mode":
            return self._chosen([self.venv.render_mode] * self.num_envs, indices)
        return self._chosen(self.venv.get_attr(attr_name), indices)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set an attribute of every game. `indices` must name all rows."""
        self._require_all(indices)
        self.venv.set_attr(attr_name, [value] * self.num_envs)

    def env_method(
        self,
        method_name: str,
        *method_args: Any,
        indices: VecEnvIndices = None,
        **method_kwargs: Any,
    ) -> list[Any]:
        """Call a method once on every game. `indices` must name all rows."""
        self._require_all(indices)
        return list(self.venv.call(method_name, *method_args, **method_kwargs))

    def env_is_wrapped(self, wrapper_class: Any, indices: VecEnvIndices = None) -> list[bool]:
        """For each of these rows, whether it is a Gymnasium env with such a wrapper."""
        return self._chosen(self.venv.env_is_wrapped(wrapper_class), indices)

    def get_images(self) -> Sequence[Any]:
        """The first game's frame."""
        return [self.venv.render()]

    def render(self, mode: str | None = None) -> Any:
        """The first game's frame, in the mode that it was built with."""
        return self.venv.render()

    def close(self) -> None:
        """Close the games and end the workers."""
        self.venv.close()
