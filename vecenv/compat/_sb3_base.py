"""Stable-Baselines3's `vec_env` package, or an error that names the extra to install."""

from vecenv._wording import import_extra

import_extra("stable_baselines3", "sb3")

from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.vec_env.base_vec_env import (  # noqa: E402
    VecEnv,
    VecEnvIndices,
    VecEnvStepReturn,
)

__all__ = ["VecEnv", "VecEnvIndices", "VecEnvStepReturn", "vec_env"]
