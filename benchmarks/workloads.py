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


class Costly(Sleeper):
    """Computes for `seconds` in each step and `reset_seconds` in each reset."""

    def __init__(self, seconds=0.0003, reset_seconds=0.0):
        super().__init__(seconds)
        self._reset_seconds = reset_seconds

    def reset(self, *, seed=None, options=None):
        compute(self._reset_seconds)
        self._steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        compute(self._seconds)
        self._steps += 1
        return np.zeros(4, np.float32), 0.0, self._steps == 10, False, {}


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(100))


class Idle(gymnasium.Env):
    """HalfCheetah's spaces and infos, with no work. A share `ends` of its steps end the episode."""

    def __init__(self, ends=0.0):
        self.observation_space = spaces.Box(-np.inf, np.inf, (17,), np.float64)
        self.action_space, self._ends = spaces.Box(-1, 1, (6,)), ends

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(17), {"x_position": 0.0}

    def step(self, action):
        x = self.np_random.random()
        info = {"x_position": x, "x_velocity": x, "reward_forward": x, "reward_ctrl": -x}
        return np.zeros(17), x, x < self._ends, False, info


class RichInfos(gymnasium.Wrapper):
    """Adds a NumPy boolean, a string, a nested dict and a small array to each step's info."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        info["is_success"], info["phase"] = np.float64(reward) > 0.5, "running"
        info["parts"], info["position"] = {"speed": reward, "contacts": 2}, observation[:3]
        return observation, reward, terminated, truncated, info


class DictActions(gymnasium.ActionWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.action_space = spaces.Dict({leg: spaces.Box(-1, 1, (3,)) for leg in ("back", "front")})

    def action(self, action):
        return np.concatenate([action["back"], action["front"]])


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
