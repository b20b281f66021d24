"""What spares gain on envs with slow resets, and what recycling does to a leak."""

import argparse
import functools
import time

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

import vecenv
from benchmarks.harness import Race, show
from vecenv._measure.timing import Stepper

ROWS, SPARES = 4, 5


class Waits(gymnasium.Env):
    """Waits for a simulator elsewhere: 5 ms in a step, and 150 ms in a reset."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(0.15)
        self.steps_left = self.np_random.integers(30, 61)
        return 0, {}

    def step(self, action):
        time.sleep(0.005)
        self.steps_left -= 1
        return 0, 0.0, self.steps_left == 0, False, {}


class Crafter(gymnasium.Env):
    """Crafter computes a new world in each reset."""

    observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = spaces.Discrete(17)

    def __init__(self, seed):
        import crafter

        self._game = crafter.Env(seed=seed)

    def reset(self, *, seed=None, options=None):
        return self._game.reset(), {}

    def step(self, action):
        observation, reward, done, _ = self._game.step(action)
        return observation, reward, done, False, {}


class Leaks(gymnasium.Env):
    """Leaks 8 MB in each episode, which is one step long."""

    observation_space = action_space = spaces.Discrete(2)
    leaked = []

    def reset(self, *, seed=None, options=None):
        self.leaked.append(np.ones(1_000_000))
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {}


def gain_of_spares(env_fns, rounds, seconds):
    builders = {
        "with": lambda: Stepper(vecenv.AsyncVectorEnv(env_fns, spares=SPARES)),
        "without": lambda: Stepper(vecenv.AsyncVectorEnv(env_fns[:ROWS])),
    }
    race = Race(builders, rounds, seconds)
    rates = (f"{race.rate(name):.0f}" for name in ("without", "with"))
    return *rates, f"{race.ratio('with', 'without'):.2f}"


def megabytes_under_recycling(episodes=1000, recycle_after=10):
    """The most that the caller and its worker hold in each quarter of the run."""
    caller, samples = psutil.Process(), []
    with vecenv.AsyncVectorEnv(
        [Leaks], autoreset_mode="SameStep", recycle_after=recycle_after
    ) as envs:
        envs.reset(seed=0)
        for _ in range(episodes):
            envs.step([0])
            processes = caller, psutil.Process(envs.processes[0].pid)
            samples.append(sum(process.memory_info().rss for process in processes))
    return [f"{quarter.max() / 1e6:.0f}" for quarter in np.split(np.array(samples), 4)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-crafter", action="store_true")
    count = ROWS + SPARES
    rows = [("waits", *gain_of_spares([Waits] * count, rounds=5, seconds=3))]
    if not parser.parse_args().no_crafter:
        crafters = [functools.partial(Crafter, seed) for seed in range(count)]
        rows.append(("Crafter", *gain_of_spares(crafters, rounds=5, seconds=8)))
    header = ("env", "steps per second", "with spares", "ratio")
    show(f"{ROWS} rows and {SPARES} spares", header, rows)
    header = ("episodes 1-250", "251-500", "501-750", "751-1000")
    show("Peak MB with a leak of 8 MB, recycle_after=10", header, [megabytes_under_recycling()])
