"""How near MuJoCo envs with their infos come to the limit, and where the rest of a step goes."""

import functools
import mmap
from time import perf_counter

import envpool
import gymnasium
import numpy as np

import vecenv
from benchmarks.bare import BareLockStep
from benchmarks.harness import Dialect, Race, show
from benchmarks.workloads import factories
from vecenv._measure.timing import FreeLoops, Stepper, sample_actions

CASES = {"HalfCheetah x16": ("HalfCheetah", 16), "Hopper x8": ("Hopper", 8)}
OURS, BARE, WORKERS, STEPS = "SharedMemoryVectorEnv", "bare lock-step", 2, 2000


def ratios(name, count):
    env_fns = factories(f"{name}-v5", count)

    def envpool_dialect():
        envs = envpool.make_gymnasium(f"{name}-v4", num_envs=count, num_threads=WORKERS)
        return Dialect(envs, envs.action_space, count)

    race = Race(
        {
            "limit": lambda: FreeLoops(env_fns[0], WORKERS),
            OURS: lambda: Stepper(vecenv.SharedMemoryVectorEnv(env_fns, WORKERS)),
            BARE: lambda: Stepper(BareLockStep(env_fns)),
            "EnvPool": envpool_dialect,
        }
    )
    pairs = [(OURS, "limit"), (BARE, "limit"), (OURS, BARE), (OURS, "EnvPool")]
    return {" / ".join(pair): f"{race.ratio(*pair):.2f}" for pair in pairs}


class Clocked(gymnasium.Wrapper):
    """Notes when its last step or reset began and ended, in memory that a fork shares."""

    def __init__(self, env_id, moments):
        super().__init__(gymnasium.make(env_id))
        self._moments = moments

    def _timed(self, method, *arguments, **keywords):
        self._moments[0] = perf_counter()
        result = method(*arguments, **keywords)
        self._moments[1] = perf_counter()
        return result

    def reset(self, **keywords):
        return self._timed(self.env.reset, **keywords)

    def step(self, action):
        return self._timed(self.env.step, action)


def gaps(build, name, count):
    """The median microseconds that the worker which finishes last spends in each part."""
    moments = np.ndarray((count, 8), float, mmap.mmap(-1, count * 64))  # A cache line for each.
    envs = build([functools.partial(Clocked, f"{name}-v5", row.data) for row in moments])
    envs.reset(seed=0)
    actions, steps = sample_actions(envs.action_space), []
    for step in range(STEPS):
        start = perf_counter()
        envs.step(actions[step % len(actions)])
        steps.append((start, perf_counter(), moments.copy()))
    envs.close()
    rows = []
    for start, end, seen in steps:
        by_worker = seen.reshape(WORKERS, -1, 8)
        last = by_worker[by_worker[:, -1, 1].argmax()]
        began, ended = last[:, 0], last[:, 1]
        inside, mean_inside = (ended - began).sum(), (seen[:, 1] - seen[:, 0]).sum() / WORKERS
        between = (began[1:] - ended[:-1]).sum()
        rows.append((began[0] - start, between, end - ended[-1], inside, inside - mean_inside))
    return [f"{1e6 * seconds:.0f}" for seconds in np.median(rows, axis=0)]


def main():
    builders = {
        BARE: BareLockStep,
        OURS: functools.partial(vecenv.SharedMemoryVectorEnv, num_workers=WORKERS, context="fork"),
    }
    rows = [
        (title, way, *gaps(build, *case))
        for title, case in CASES.items()
        for way, build in builders.items()
    ]
    parts = "until the first env", "between envs", "after the last", "in envs", "above the mean"
    show("Microseconds in a step of the slower worker", ("envs", "class", *parts), rows)
    columns = [ratios(*case) for case in CASES.values()]
    rows = [(name, *(column[name] for column in columns)) for name in columns[0]]
    show("Steps per second with two workers", ("ratio", *CASES), rows)


if __name__ == "__main__":
    main()
