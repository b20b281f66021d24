"""What it costs to give each env in a worker the global generators to itself."""

import random
from unittest import mock

import gymnasium
import numpy as np
import torch

import vecenv
from benchmarks.harness import Race, show
from vecenv._engine.host import Host
from vecenv._measure.timing import Stepper

DRAWS = {
    "nothing": tuple,
    "NumPy": np.random.random,
    "random": random.random,
    "torch": lambda: torch.rand(1),
}


def build(draw, has_streams):
    def env_fn():
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformReward(env, lambda reward: (draw(), reward)[1])

    def without_streams(host, origin, *_):
        host.origin = origin
        return host

    take = Host.take_generators if has_streams else without_streams
    with mock.patch.object(Host, "take_generators", take):
        return Stepper(vecenv.SharedMemoryVectorEnv([env_fn] * 64, 2, context="fork"))


if __name__ == "__main__":
    rows = []
    for name, draw in DRAWS.items():
        builders = {has: lambda has=has, draw=draw: build(draw, has) for has in (True, False)}
        ratios = [Race(builders, 21, 0.04).ratio(True, False) for _ in range(5)]
        rows.append((name, f"{np.median(ratios):.2f}"))
    show("CartPole x64", ("each step draws from", "share of the speed with one stream"), rows)
