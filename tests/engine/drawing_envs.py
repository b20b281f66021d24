"""Envs that draw from generators that are not their own."""

import asyncio
import functools
import random

import gymnasium
import numpy as np
from gymnasium import spaces

UNSEEDED = np.random.default_rng()
SEEDED = np.random.default_rng(2**64 - 1)


def _torch():
    import torch

    return torch


DRAWS = {
    "uniform": lambda: np.random.random(),
    "normal": lambda: np.random.normal(),
    "random": lambda: random.random(),
    "gauss": lambda: random.gauss(0, 1),
    "torch": lambda: _torch().randn(()).item(),
    "unseeded": lambda: UNSEEDED.random(),
    "seeded": lambda: SEEDED.random(),
}


def seed_all(seed, with_torch=False):
    np.random.seed(seed)
    random.seed(seed)
    if with_torch:
        _torch().manual_seed(seed)


class Drawer(gymnasium.Env):
    """Observes one draw. With `starts`, it draws only from that step of its life on."""

    def __init__(self, kind, seeds=False, length=4, starts=0):
        self.observation_space = spaces.Box(-99, 99, (1,), np.float64)
        self.action_space = spaces.Discrete(10)
        self.kind, self.seeds, self.length, self.starts = kind, seeds, length, starts
        self.age = self.steps = 0
        self.birthmark = self.draw()

    def draw(self):
        draw = DRAWS[self.kind] if isinstance(self.kind, str) else self.kind
        return draw() if self.age >= self.starts else 0.0

    def reset(self, *, seed=None, options=None):
        if self.seeds and seed is not None:
            seed_all(seed, self.kind == "torch")
        self.steps = 0
        return np.array([self.draw()]), {}

    def step(self, action):
        self.age, self.steps = self.age + 1, self.steps + 1
        return np.array([self.draw()]), 0.0, self.steps >= self.length, False, {}

    def run(self, function):
        return function()


class AsyncDrawer(Drawer):
    """Lets its neighbours run between its seeding and its draws."""

    async def reset(self, *, seed=None, options=None):
        if self.seeds and seed is not None:
            seed_all(seed)
        await asyncio.sleep(0)
        return super().reset()

    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


def drawers(kind, count=4, cls=Drawer, **options):
    """Their episodes end at different times."""
    return [functools.partial(cls, kind, length=3 + at, **options) for at in range(count)]


def draws(envs, steps=20, seed=None):
    """What the envs observe in a reset and some steps, in a row for each env."""
    first, actions = envs.reset(seed=seed)[0], np.zeros(envs.num_envs, int)
    return np.hstack([first, *(envs.step(actions)[0] for _ in range(steps))])


def are_distinct(*arrays):
    values = np.concatenate([np.ravel(array) for array in arrays])
    return len(np.unique(values)) == len(values)
