"""Envs with one fault each, registered for `module:id`."""

import random
import threading
import time

import gymnasium
import numpy as np
import threadpoolctl

from tests.toy_envs import Counter

SHARED, RESEEDED = np.random.default_rng(), random.Random()


class Odd(Counter):
    steps_in_process = instances = 0

    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.number = Odd.instances = Odd.instances + 1
        if fault == "Lonely" and self.number > 1:
            raise RuntimeError("only one")
        if fault == "Locked":
            self.lock = threading.Lock()

    def reset(self, *, seed=None, options=None):
        if self.fault == "SeedsGlobal" and seed is not None:
            np.random.seed(seed)
        if self.fault == "Reseeds" and seed is not None:
            RESEEDED.seed(seed)
        return super().reset(seed=seed, options=options)

    def step(self, action):
        Odd.steps_in_process += 1
        state, _, terminated, truncated, info = super().step(action)
        rewards = {
            "Unseeded": np.random.default_rng().random,
            "GlobalRandom": np.random.random,
            "SeedsGlobal": np.random.random,
            "SharedGenerator": SHARED.random,
            "Reseeds": RESEEDED.random,
            "ClassState": lambda: Odd.steps_in_process,
            "Twins": lambda: self.number,
            "Vectors": lambda: np.ones(2),
            "SetOrder": lambda: hash("any text") % 10**6,
            "Threads": lambda: threadpoolctl.threadpool_info()[0]["num_threads"],
        }
        if self.fault == "Raises":
            raise KeyError("boom")
        if self.fault == "Timed":
            info = {"wall": time.time()}
        shift = -5 if self.fault == "OutOfSpace" else 0
        return state + shift, rewards.get(self.fault, float)(), terminated, truncated, info


for _fault in (
    "Unseeded",
    "GlobalRandom",
    "SeedsGlobal",
    "SharedGenerator",
    "Reseeds",
    "ClassState",
    "SetOrder",
    "Threads",
    "OutOfSpace",
    "Raises",
    "Timed",
    "Twins",
    "Vectors",
    "Lonely",
    "Locked",
):
    gymnasium.register(f"{_fault}-v0", Odd, kwargs={"fault": _fault}, disable_env_checker=True)

gymnasium.register("Statistics-v0", lambda: gymnasium.wrappers.RecordEpisodeStatistics(Odd(None)))
