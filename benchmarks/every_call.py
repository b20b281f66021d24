"""Every ordinary call of the drop-in classes, beside the same call of the class that each replaces.

A cell has our speed as a multiple of the original's, and the microseconds that we take more. It
meets the target at 0.95. A call other than `step`, and any call on one env, also meets it if it
takes at most 10 µs more, plus 1 for each env that it reaches. A miss is marked with "!".
With no options, a table of start-up time and memory follows.

To measure a part: python -m benchmarks.every_call --classes sync sb3-dummy --calls step --envs 8
"""

import argparse
import contextlib
import functools
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

import gymnasium
import numpy as np

import vecenv
from benchmarks import startup
from benchmarks.harness import Race, show
from vecenv._measure.timing import calls_per_second

LEAST_RATIO, SPARE_MICROSECONDS = 0.95, 10


class WithMethod(gymnasium.Wrapper):
    """Has a method as cheap as the one that MaskablePPO calls before each step."""

    def action_masks(self):
        return np.ones(2, np.bool_)


class ChangingKeys(gymnasium.Wrapper):
    """Each step's info has 10 fixed keys, and each of 6 others half of the time."""

    def __init__(self, env, seed):
        super().__init__(env)
        fixed = {f"fixed_{number}": float(number) for number in range(10)}
        self._infos, self._steps = [], 0
        for draws in np.random.default_rng(seed).random((251, 6)):
            events = {f"event_{number}": 1.0 for number in np.flatnonzero(draws < 0.5)}
            self._infos.append(fixed | events)

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._steps += 1
        info = self._infos[self._steps % len(self._infos)].copy()
        return observation, reward, terminated, truncated, info


class VaryingArrays(gymnasium.Wrapper):
    """Each step's info has an array of another length.

    Gymnasium can only batch arrays of one shape, so an autoreset counts as a step, and all the envs
    have the same length at a time.
    """

    _calls = 0

    def reset(self, **keywords):
        self._calls += 1
        return self.env.reset(**keywords)

    def step(self, action):
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._calls += 1
        info = {"contacts": np.zeros(1 + self._calls % 50), "speed": reward}
        return observation, reward, terminated, truncated, info


def plain_env(index):
    return WithMethod(gymnasium.make("CartPole-v1"))


INFO_WORKLOADS = {
    "step, changing keys": lambda index: ChangingKeys(gymnasium.make("CartPole-v1"), seed=index),
    "step, varying arrays": lambda index: VaryingArrays(gymnasium.make("CartPole-v1")),
}


# The calls of each API, by name. Each takes a batch of actions, which only the steps use.


def gymnasium_calls(envs):
    only_first = np.arange(envs.num_envs) == 0
    return {
        "step": envs.step,
        "reset": lambda _: envs.reset(),
        "seeded reset": lambda _: envs.reset(seed=1),
        "call": lambda _: envs.call("action_masks"),
        "call with a list": lambda _: envs.call("set_wrapper_attr", "goal", [0.5, 1.0]),
        "get_attr": lambda _: envs.get_attr("gravity"),
        "set_attr": lambda _: envs.set_attr("gravity", 9.8),
        "reset of one": lambda _: envs.reset(options={"reset_mask": only_first}),
    }


def sb3_calls(envs):
    def seeded_reset(_):
        envs.seed(1)
        envs.reset()

    return {
        "step": envs.step,
        "reset": lambda _: envs.reset(),
        "seeded reset": seeded_reset,
        "call": lambda _: envs.env_method("action_masks"),
        "call with a list": lambda _: envs.env_method("set_wrapper_attr", "goal", [0.5, 1.0]),
        "get_attr": lambda _: envs.get_attr("gravity"),
        "set_attr": lambda _: envs.set_attr("gravity", 9.8),
        "has_attr": lambda _: envs.has_attr("action_masks"),
        "env_is_wrapped": lambda _: envs.env_is_wrapped(gymnasium.wrappers.TimeLimit),
        "call of one": lambda _: envs.env_method("action_masks", indices=0),
        "get_attr of one": lambda _: envs.get_attr("gravity", indices=[0]),
        "set_attr of one": lambda _: envs.set_attr("gravity", 9.8, indices=0),
    }


def tianshou_calls(envs):
    def step(actions):
        _, _, terminated, truncated, _ = envs.step(actions)
        if (done := terminated | truncated).any():
            envs.reset(np.flatnonzero(done))

    def step_of_one(actions):
        _, _, terminated, truncated, _ = envs.step(actions[:1], [0])
        if terminated[0] or truncated[0]:
            envs.reset([0])

    return {
        "step": step,
        "reset": lambda _: envs.reset(),
        "seeded reset": lambda _: envs.reset(seed=1),
        "get_attr": lambda _: envs.get_env_attr("gravity"),
        "set_attr": lambda _: envs.set_env_attr("gravity", 9.8),
        "step of one": step_of_one,
        "reset of one": lambda _: envs.reset([0]),
        "get_attr of one": lambda _: envs.get_env_attr("gravity", 0),
        "set_attr of one": lambda _: envs.set_env_attr("gravity", 9.8, 0),
    }


CALLS = [
    *("step", "reset", "seeded reset", "call", "call with a list", "get_attr", "set_attr"),
    *("has_attr", "env_is_wrapped", "step of one", "reset of one", "call of one"),
    *("get_attr of one", "set_attr of one", *INFO_WORKLOADS),
]


class Pair(NamedTuple):
    """One of our classes, and the one that it replaces."""

    title: str
    ours: Callable
    theirs: Callable
    calls: Callable


def gymnasium_pair(name):
    return Pair(name, getattr(vecenv, name), getattr(gymnasium.vector, name), gymnasium_calls)


def sb3_pair(name, **keywords):
    from stable_baselines3.common import vec_env

    from vecenv.compat import sb3

    ours = functools.partial(getattr(sb3, name), **keywords)
    theirs = functools.partial(getattr(vec_env, name), **keywords)
    return Pair(f"SB3's {name}", ours, theirs, sb3_calls)


def tianshou_pair():
    import tianshou.env

    from vecenv.compat.tianshou import DummyVectorEnv

    title = "Tianshou's DummyVectorEnv"
    return Pair(title, DummyVectorEnv, tianshou.env.DummyVectorEnv, tianshou_calls)


# Each library is imported only if its class is measured, because that takes seconds.
PAIRS = {
    "sync": lambda: gymnasium_pair("SyncVectorEnv"),
    "async": lambda: gymnasium_pair("AsyncVectorEnv"),
    "sb3-dummy": lambda: sb3_pair("DummyVecEnv"),
    # Forked, because SB3's own workers would each take seconds to import torch.
    "sb3-subproc": lambda: sb3_pair("SubprocVecEnv", start_method="fork"),
    "tianshou": tianshou_pair,
}


class Repeated:
    """Times one call of a vector env, which stays open for the next race."""

    def __init__(self, call, num_envs):
        self._call = call
        self._actions = list(np.random.default_rng(0).integers(2, size=(64, num_envs)))

    def steps_per_second(self, seconds):
        return calls_per_second(self._call, self._actions, seconds)

    def close(self):
        pass


class Cell(NamedTuple):
    ratio: float
    extra_microseconds: float
    is_miss: bool

    def __str__(self):
        mark = " !" if self.is_miss else ""
        return f"{self.ratio:.2f} ({self.extra_microseconds:+.0f} µs){mark}"


def race(name, ours, theirs, num_envs, options):
    builders = {
        "ours": lambda: Repeated(ours, num_envs),
        "theirs": lambda: Repeated(theirs, num_envs),
    }
    result = Race(builders, options.rounds, options.seconds)
    ratio = result.ratio("ours", "theirs")
    rates = zip(result.rates["ours"], result.rates["theirs"], strict=True)
    extra = statistics.median(1e6 / our_rate - 1e6 / their_rate for our_rate, their_rate in rates)
    reached = 1 if name.endswith("of one") else num_envs
    may_take_longer = reached == 1 or not name.startswith("step")
    is_near = may_take_longer and extra <= SPARE_MICROSECONDS + reached
    return Cell(ratio, extra, is_miss=ratio < LEAST_RATIO and not is_near)


@contextlib.contextmanager
def calls_of_both(pair, make_env, num_envs):
    env_fns = [functools.partial(make_env, index) for index in range(num_envs)]
    with (
        contextlib.closing(pair.ours(env_fns)) as ours,
        contextlib.closing(pair.theirs(env_fns)) as theirs,
    ):
        both = pair.calls(ours), pair.calls(theirs)
        for calls in both:
            calls["reset"](None)
            for _ in range(20):  # An env's first steps are checked, and so are slower.
                calls["step"](np.zeros(num_envs, np.int64))
        yield both


def measure(pair, num_envs, options):
    """The cells of one class with this many envs, by the name of the call."""
    cells = {}
    if plain_calls := [name for name in options.calls if name not in INFO_WORKLOADS]:
        with calls_of_both(pair, plain_env, num_envs) as (ours, theirs):
            for name in plain_calls:
                if name in ours and not (num_envs == 1 and name.endswith("of one")):
                    cells[name] = race(name, ours[name], theirs[name], num_envs, options)
    for name, make_env in INFO_WORKLOADS.items():
        if name in options.calls:
            with calls_of_both(pair, make_env, num_envs) as (ours, theirs):
                cells[name] = race(name, ours["step"], theirs["step"], num_envs, options)
    return cells


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--classes", nargs="+", choices=PAIRS, default=list(PAIRS))
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--envs", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=13)
    parser.add_argument("--seconds", type=float, default=0.015, help="of each class in a round")
    return parser.parse_args()


def main():
    options = parse_options()
    cells = []
    for key in options.classes:
        pair = PAIRS[key]()
        columns = [measure(pair, num_envs, options) for num_envs in options.envs]
        rows = [
            (name, *(column.get(name, "") for column in columns))
            for name in options.calls
            if any(name in column for column in columns)
        ]
        show(pair.title, ("call", *(f"x{num_envs}" for num_envs in options.envs)), rows)
        for column in columns:
            cells += column.values()
    print(f"\n{sum(cell.is_miss for cell in cells)} of {len(cells)} cells miss the target.")
    if len(sys.argv) == 1:
        startup.main(rounds=5)


if __name__ == "__main__":
    main()
