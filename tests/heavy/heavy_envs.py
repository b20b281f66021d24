"""Envs that show what spares and recycling have done to them."""

import functools
import os
import socket
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces

INDEX, EPISODE, STEP, LEVEL, DRAW = range(5)


class Simulator(gymnasium.Env):
    """Observes its index, its episode, its step, the level that it began with, and a draw."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}
    render_mode = "rgb_array"

    def __init__(self, index, length=2, pause=0.0, fault=None, failing_episode=1):
        self.observation_space = spaces.Box(-1, 1e6, (5,), np.float64)
        self.action_space = spaces.Discrete(10)
        self.index, self.length, self.pause = index, length, pause
        self.fault, self.failing_episode = fault, failing_episode
        self.episode, self.level, self.seeds, self.pid = -1, 0, [], os.getpid()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.pause)
        self.episode, self.steps, self.first_level = self.episode + 1, 0, self.level
        self.seeds.append(seed)
        self.options = options
        if self.fault and self.episode == self.failing_episode and not self._is_rebuilt():
            self.fault()
        return self._observe(), {"began": self.index}

    def _is_rebuilt(self):
        return self.seeds[0] is not None and self.seeds[0] > 1000

    def step(self, action):
        self.steps += 1
        return self._observe(), float(action), self.steps >= self.length, False, {"t": self.steps}

    def _observe(self):
        return np.array(
            [self.index, self.episode, self.steps, self.first_level, self.np_random.random()]
        )

    def raise_level(self, by):
        self.level += by
        return self.index

    def write(self, folder):
        (folder / f"{self.index}").write_text("written")

    def render(self):
        return np.full((2, 2, 3), self.index, np.uint8)


def simulators(*lengths, **options):
    return [functools.partial(Simulator, *pair, **options) for pair in enumerate(lengths)]


class EpisodicLifeEnv(gymnasium.Wrapper):
    """Has the name of SB3's wrapper."""


_SERVER = "import sys, time; time.sleep(600)"


class Server(Simulator):
    """Leaves a child that holds its port, and notes each `close` in a file."""

    def __init__(self, port, log):
        super().__init__(0)
        self.log = log
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", port))
            listener.listen()
            command = [sys.executable, "-S", "-c", _SERVER]
            self.child = subprocess.Popen(command, pass_fds=[listener.fileno()]).pid

    def close(self):
        with self.log.open("a") as log:
            log.write(f"{self.pid}\n")
