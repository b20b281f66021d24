"""The envs that are measured."""

import functools
import time

import gymnasium
import numpy as np
from gymnasium import spaces


class DictObservations(gymnasium.ObservationWrapper):
    """CartPole, observed as a Dict of three arrays."""

    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))
        pair = spaces.Box(-np.inf, np.inf, (2,))
        self.observation_space = spaces.Dict(
            {"cart": pair, "pole": pair, "side": spaces.Discrete(2)}
        )

    def observation(self, observation):
        return {"cart": observation[:2], "pole": observation[2:], "side": int(observation[0] > 0)}


class FreeImages(gymnasium.Env):
    """Returns a 480x640 colour image, and computes nothing."""

    def __init__(self, shape=(480, 640, 3)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = spaces.Discrete(2)
        self._image = np.ones(self.observation_space.shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        return self._image, {}

    def step(self, action):
        return self._image, 0.0, False, False, {}


class Sleeper(gymnasium.Env):
    """Waits `seconds` in each step, and 20 ms in a share `stalls` of them."""

    def __init__(self, seconds=0.001, stalls=0.0):
        self.observation_space, self.action_space = spaces.Box(0, 1, (4,)), spaces.Discrete(2)
        self._seconds, self._stalls = seconds, stalls

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        if self._seconds:
            time.sleep(0.02 if self.np_random.random() < self._stalls else self._seconds)
        return np.zeros(4, np.float32), 0.0, False, False, {}


for _env in (DictObservations, FreeImages, Sleeper):
    gymnasium.register(f"{_env.__name__}-v0", lambda cls=_env: cls(), disable_env_checker=True)

WORKLOADS = {
    "CartPole x64": ("CartPole-v1", 64),
    "CartPole x8": ("CartPole-v1", 8),
    "HalfCheetah x16": ("HalfCheetah-v5", 16),
    "Pong x8": ("ale_py:ALE/Pong-v5", 8),
    "Dict x64": ("DictObservations-v0", 64),
    "Images x8": ("FreeImages-v0", 8),
}


def factories(env_id, count):
    return [functools.partial(gymnasium.make, env_id)] * count
