"""What it costs to give each env in a worker the global generators to itself."""

import functools
import random

import gymnasium
import numpy as np
import torch

import vecenv
from benchmarks.harness import Race, show
from vecenv._measure.timing import Stepper

DRAWS = {
    "NumPy": (lambda: np.random.random, lambda: np.random.RandomState(0).random),
    "random": (lambda: random.random, lambda: random.Random(0).random),
    "torch": (
        lambda: functools.partial(torch.rand, 1),
        lambda: functools.partial(torch.rand, 1, generator=torch.Generator()),
    ),
}
"""For each library, how to get a draw from its global generator, and one from an env's own."""


def build(make_draw):
    def env_fn():
        env, draw = gymnasium.make("CartPole-v1"), make_draw()
        return gymnasium.wrappers.TransformReward(env, lambda reward: (draw(), reward)[1])

    return Stepper(vecenv.SharedMemoryVectorEnv([env_fn] * 64, 2, context="fork"))


if __name__ == "__main__":
    rows = []
    for name, (from_global, from_own) in DRAWS.items():
        builders = {
            "global": functools.partial(build, from_global),
            "own": functools.partial(build, from_own),
        }
        rows.append((name, f"{Race(builders, 41, 0.04).ratio('global', 'own'):.2f}"))
    show("CartPole x64", ("each step draws from", "global / own generator"), rows)
