"""Time and bytes per env of `save_state` and `load_state`; branching; data sets."""

import dataclasses
import functools
import pickle
import statistics
import tracemalloc
from time import perf_counter

import gymnasium
import numpy as np
import pandas

import vecenv
from benchmarks.harness import show
from benchmarks.workloads import factories

ENVS = {"CartPole": "CartPole-v1", "HalfCheetah": "HalfCheetah-v5", "Pong": "ale_py:ALE/Pong-v5"}


def measure(env_id, count):
    with vecenv.SharedMemoryVectorEnv(factories(env_id, count)) as envs:
        envs.reset()
        saves, loads = [], []
        for _ in range(3):
            for _ in range(5):
                envs.step(envs.action_space.sample())
            start = perf_counter()
            state = vecenv.save_state(envs)
            saves.append((saved := perf_counter()) - start)
            vecenv.load_state(envs, state)
            loads.append(perf_counter() - saved)
    times = (f"{1e3 * statistics.median(each) / count:.2f}" for each in (saves, loads))
    return *times, f"{len(state) / count:,.0f}"


def branches_per_second(count, width=4):
    """Saves one HalfCheetah, and loads it into `width` others."""
    with vecenv.SharedMemoryVectorEnv(factories("HalfCheetah-v5", count)) as envs:
        envs.reset()
        root, others, rates = envs.select([0]), envs.select(range(1, count, count // width)), []
        for _ in range(41):
            start = perf_counter()
            vecenv.load_state(others, vecenv.save_state(root))
            rates.append(width / (perf_counter() - start))
    return f"{statistics.median(rates):.0f}"


def loading_a_data_set(megabytes, count=64):
    """Seconds and peak allocation of one load, if each env holds a slice of one array."""
    data = np.random.default_rng(0).random(megabytes * 1_000_000 // 8)
    envs = vecenv.SyncVectorEnv(factories("CartPole-v1", count))
    for env, part in zip(envs.envs, np.array_split(data, count), strict=True):
        env.unwrapped.part = part
    state = vecenv.save_state(envs)
    tracemalloc.start()
    start = perf_counter()
    vecenv.load_state(envs, state)
    seconds, peak = perf_counter() - start, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return megabytes, f"{seconds:.2f}", f"{peak / data.nbytes:.2f}"


@dataclasses.dataclass
class Record:
    name: str
    price: float
    count: int


def _frame(rows):
    numbers = np.random.default_rng(0).random((rows, 4))
    return pandas.DataFrame(numbers).assign(name=[f"item {row}" for row in range(rows)])


def _records(count):
    return [{"name": f"item {at}", "price": at / 7, "tags": [at, "a"]} for at in range(count)]


DATA = {
    "data frame, rows": (_frame, 200_000),
    "dicts": (_records, 30_000),
    "dataclasses": (lambda n: [Record(f"item {at}", at / 7, at) for at in range(n)], 30_000),
    "array, floats": (lambda count: np.random.default_rng(0).random(count), 2_000_000),
}


def _holding(data):
    env = gymnasium.make("CartPole-v1")
    env.unwrapped.data = data
    return env


def _least_seconds(work):
    times = []
    for _ in range(3):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return min(times)


def saving_data(make, size):
    """Seconds of pickle, the bound on a save, and saves of two envs that were given the data."""
    env_fns = [functools.partial(_holding, data := make(size))] * 2
    pickling = _least_seconds(lambda: pickle.dumps(data, 4))
    times = [pickling, 5 * pickling + 0.2]
    for cls in (vecenv.SyncVectorEnv, vecenv.AsyncVectorEnv):
        with cls(env_fns) as envs:
            times.append(_least_seconds(lambda: vecenv.save_state(envs)))
    return [f"{seconds:.2f}" for seconds in times]


if __name__ == "__main__":
    rows = [
        (f"{name} x{count}", *measure(env_id, count))
        for name, env_id in ENVS.items()
        for count in (64, 640)
    ]
    show("Per env, in two workers", ("workload", "save ms", "load ms", "bytes"), rows)
    rows = [(count, branches_per_second(count)) for count in (8, 800)]
    show("HalfCheetah", ("envs in the vector env", "branches per second"), rows)
    rows = [loading_a_data_set(megabytes) for megabytes in (20, 200)]
    show("64 envs over one data set", ("its MB", "load s", "peak / data set"), rows)
    rows = [
        (name, f"{size * factor:,}", *saving_data(make, size * factor))
        for name, (make, size) in DATA.items()
        for factor in (1, 10)
    ]
    columns = "data", "size", "pickle s", "bound s", "sync s", "two workers s"
    show("A save of envs that hold data", columns, rows)
