"""Memory, start-up time and time per env as the number of envs grows."""

import concurrent.futures
import multiprocessing
import time

import gymnasium
import numpy as np
import psutil

import vecenv
from benchmarks.harness import Race, show
from benchmarks.workloads import factories
from vecenv._measure.timing import Stepper
from vecenv.utils import batch_space

COUNTS = (64, 640, 6400)


def footprint(vector_class, count, env_id="CartPole-v1"):
    """Seconds until the first observations, and megabytes (PSS) of the caller and its workers."""
    multiprocessing.set_start_method("fork", force=True)
    start = time.perf_counter()
    envs = vector_class(factories(env_id, count))
    envs.reset()
    seconds = time.perf_counter() - start
    for _ in range(100):
        envs.step(envs.action_space.sample())
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
    envs.close()
    return seconds, megabytes


def in_fresh_process(*arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(footprint, *arguments).result()


def footprints(cases):
    """The medians of five interleaved runs."""
    runs = [[in_fresh_process(*case) for case in cases.values()] for _ in range(5)]
    return dict(zip(cases, np.median(runs, axis=0), strict=True))


class PlainLoop:
    """The same envs with no vector env, to show what their number costs in cache misses alone."""

    def __init__(self, count):
        self.num_envs, self._envs = count, [build() for build in factories("CartPole-v1", count)]
        self.action_space = batch_space(self._envs[0].action_space, count)

    def reset(self, seed):
        for env in self._envs:
            env.reset()

    def step(self, actions):
        for env, action in zip(self._envs, actions, strict=True):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    def close(self):
        for env in self._envs:
            env.close()


def heavy_import():
    ours = (vecenv.AsyncVectorEnv, 16, "HalfCheetah-v5")
    cases = {
        "Gymnasium async": (gymnasium.vector.AsyncVectorEnv, *ours[1:]),
        "AsyncVectorEnv": ours,
    }
    rows = [(name, f"{s:.2f}", f"{mb:.0f}") for name, (s, mb) in footprints(cases).items()]
    show("HalfCheetah-v5 x16", ("class", "start-up s", "PSS MB"), rows)


if __name__ == "__main__":
    cases = {
        "Gymnasium async x64": (gymnasium.vector.AsyncVectorEnv, 64),
        "AsyncVectorEnv x64": (vecenv.AsyncVectorEnv, 64),
        **{f"SharedMemoryVectorEnv x{n}": (vecenv.SharedMemoryVectorEnv, n) for n in COUNTS},
    }
    medians = footprints(cases)
    timed = Race(
        {
            name: lambda c=cls, n=n: Stepper(c(factories("CartPole-v1", n)))
            for name, (cls, n) in cases.items()
        }
        | {f"plain loop x{n}": lambda n=n: Stepper(PlainLoop(n)) for n in COUNTS},
        21,
        0.15,
    )
    rows = []
    for name, (_, count) in cases.items():
        seconds, megabytes = medians[name]
        per_step = 1e6 / timed.rate(name)
        rows.append(
            (
                name,
                f"{seconds:.2f}",
                f"{megabytes:.0f}",
                f"{megabytes / count:.3f}",
                f"{per_step:.1f}",
            )
        )
    show("CartPole-v1", ("class", "start-up s", "PSS MB", "MB per env", "µs per env step"), rows)
    growth = [
        (name, *(f"{timed.ratio(f'{name} x64', f'{name} x{n}'):.2f}" for n in COUNTS[1:]))
        for name in ("SharedMemoryVectorEnv", "plain loop")
    ]
    show("Time per env step, against 64 envs", ("class", "640 envs", "6,400 envs"), growth)
    heavy_import()
