"""What a training run gains: three PPOs on three envs, each on three vector classes.

The classes are the library's default, which steps in the caller's process; ours of the same name;
and ours with the envs packed into a worker per core. The three learners start from the same seed,
and take turns at one iteration: gathering a rollout, and then training on it. The table has the
medians of their times as multiples of the original's, so less is better. CPU time includes the
workers'. Building the envs is timed apart, because its share depends on the length of the run.
"""

import argparse
import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np
import psutil
import torch
from gymnasium import spaces, wrappers
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import vecenv
from benchmarks import plain_ppo
from benchmarks.harness import show
from vecenv._engine import usable_cores
from vecenv.compat import sb3

NUM_ENVS = 8
ORIGINAL, CHANGED, PACKED = "original", "import changed", "packed workers"


def pong():
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)


class Task(NamedTuple):
    """An env, with the batch size and epochs that are usual for it.

    Rollouts are shorter than usual, which gives more rounds and the same work for each env step.
    """

    make_env: Callable
    policy: str = "MlpPolicy"
    horizon: int = 128
    batch_size: int = 64
    epochs: int = 10


TASKS = {
    "CartPole": Task(functools.partial(gymnasium.make, "CartPole-v1"), batch_size=256, epochs=4),
    "HalfCheetah": Task(functools.partial(gymnasium.make, "HalfCheetah-v5")),
    "Pong": Task(pong, "CnnPolicy", horizon=32, batch_size=256, epochs=4),
}


class Masked(gymnasium.Wrapper):
    """Allows every action. MaskablePPO needs discrete ones, so each joint gets three torques."""

    def __init__(self, env):
        super().__init__(env)
        self._has_joints = isinstance(env.action_space, spaces.Box)
        if self._has_joints:
            self.action_space = spaces.MultiDiscrete([3] * env.action_space.shape[0])
            self._num_choices = self.action_space.nvec.sum()
        else:
            self._num_choices = env.action_space.n

    def step(self, action):
        return self.env.step(action - 1.0 if self._has_joints else action)

    def action_masks(self):
        return np.ones(self._num_choices, np.bool_)


class Sb3Run:
    algorithm = PPO
    classes = {
        ORIGINAL: vec_env.DummyVecEnv,
        CHANGED: sb3.DummyVecEnv,
        PACKED: functools.partial(sb3.SubprocVecEnv, num_workers=min(usable_cores(), NUM_ENVS)),
    }

    @staticmethod
    def wrap(env):
        return Monitor(env)

    def __init__(self, envs, task):
        sizes = {"n_steps": task.horizon, "batch_size": task.batch_size, "n_epochs": task.epochs}
        self._model = self.algorithm(task.policy, envs, seed=0, device="cpu", **sizes)
        self._steps = task.horizon * NUM_ENVS

    def iterate(self):
        self._model.learn(self._steps, reset_num_timesteps=False)


class MaskableRun(Sb3Run):
    algorithm = MaskablePPO

    @staticmethod
    def wrap(env):
        return Monitor(Masked(env))


class CleanRlRun(plain_ppo.Learner):
    classes = {
        ORIGINAL: gymnasium.vector.SyncVectorEnv,
        CHANGED: vecenv.SyncVectorEnv,
        PACKED: vecenv.SharedMemoryVectorEnv,
    }

    @staticmethod
    def wrap(env):
        return wrappers.RecordEpisodeStatistics(env)

    def __init__(self, envs, task):
        super().__init__(envs, task.horizon, task.batch_size, task.epochs)


RUNS = {"PPO": Sb3Run, "MaskablePPO": MaskableRun, "CleanRL-style": CleanRlRun}


def cpu_seconds(envs):
    """Of this process, and of the workers of these envs."""
    workers = [psutil.Process(worker.pid).cpu_times() for worker in getattr(envs, "processes", ())]
    return time.process_time() + sum(times.user + times.system for times in workers)


def timed_iteration(run, envs, seed):
    """Its wall time and CPU time. With the same seed, every learner does the same work."""
    torch.manual_seed(seed)
    np.random.seed(seed)
    wall, cpu = time.perf_counter(), cpu_seconds(envs)
    run.iterate()
    return time.perf_counter() - wall, cpu_seconds(envs) - cpu


def compare(run_class, task, seconds):
    """The figures of one row of the table."""
    env_fns = [lambda: run_class.wrap(task.make_env())] * NUM_ENVS
    env_fns[0]().close()  # Or the first class would pay for importing the simulator.
    runs, start_seconds = {}, {}
    with contextlib.ExitStack() as stack:
        for name, vector_class in run_class.classes.items():
            start = time.perf_counter()
            envs = stack.enter_context(contextlib.closing(vector_class(env_fns)))
            start_seconds[name] = time.perf_counter() - start
            runs[name] = run_class(envs, task), envs
        deadline = time.perf_counter() + seconds
        rounds, order = [], random.Random(0)
        while len(rounds) < 2 or time.perf_counter() < deadline:
            names = order.sample(list(runs), len(runs))
            rounds.append({name: timed_iteration(*runs[name], len(rounds)) for name in names})
    del rounds[0]  # It has paid for the first reset, and for what torch imports on first use.

    original_seconds = statistics.median(times[ORIGINAL][0] for times in rounds)
    figures = [f"{task.horizon * NUM_ENVS / original_seconds:,.0f}"]
    for name in (CHANGED, PACKED):
        ratios = np.median([np.divide(times[name], times[ORIGINAL]) for times in rounds], axis=0)
        figures.append("{:.2f} / {:.2f}".format(*ratios))
    return *figures, " / ".join(f"{each:.1f}" for each in start_seconds.values()), len(rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learners", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--envs", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seconds", type=float, default=32, help="of training for each row")
    options = parser.parse_args()
    rows = [
        (learner, env, *compare(RUNS[learner], TASKS[env], options.seconds))
        for learner in options.learners
        for env in options.envs
    ]
    header = ("learner", "env", "original, steps/s", CHANGED, PACKED, "start, s", "rounds")
    show(f"Training on {NUM_ENVS} envs: wall / CPU time over the original's", header, rows)


if __name__ == "__main__":
    main()
