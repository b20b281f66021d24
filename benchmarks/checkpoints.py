"""Time and bytes per env of `save_state` and `load_state`."""

import statistics
from time import perf_counter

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


if __name__ == "__main__":
    rows = [
        (f"{name} x{count}", *measure(env_id, count))
        for name, env_id in ENVS.items()
        for count in (64, 640)
    ]
    show("Per env, in two workers", ("workload", "save ms", "load ms", "bytes"), rows)
