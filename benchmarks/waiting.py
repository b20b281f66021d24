"""Threads, `async def` envs and pools. Also for free-threaded Python: it needs only MuJoCo."""

import asyncio
import contextlib
import functools
import statistics
from time import perf_counter

import numpy as np

import vecenv
from benchmarks.bare import BareThreads
from benchmarks.harness import Race, show
from benchmarks.workloads import Sleeper, factories
from vecenv._engine import has_gil
from vecenv._measure.timing import Stepper, run_freely


class OneLoop:
    def __init__(self, env_fn):
        self._env = env_fn()
        self.close = self._env.close

    def steps_per_second(self, seconds):
        return run_freely(self._env, seconds).steps_per_second


def threads(title, env_id, count):
    env_fns = factories(env_id, count)
    builders = {
        "loop": lambda: OneLoop(env_fns[0]),
        "threads": lambda: Stepper(vecenv.ThreadVectorEnv(env_fns, 2)),
        "bare": lambda: Stepper(BareThreads(env_fns)),
    }
    result = Race(builders, 41, 0.08)
    return title, *(f"{result.ratio(name, 'loop'):.2f}" for name in ("threads", "bare"))


class Awaits(Sleeper):
    async def step(self, action):
        await asyncio.sleep(0.2)
        return np.zeros(4, np.float32), 0.0, False, False, {}


def seconds(call):
    start = perf_counter()
    call()
    return perf_counter() - start


def coroutines(count):
    two_workers = functools.partial(vecenv.SharedMemoryVectorEnv, num_workers=2)
    for cls in (vecenv.SyncVectorEnv, two_workers):
        with cls([Awaits] * count) as envs:
            step = functools.partial(envs.step, np.zeros(count, int))
            yield f"{1e3 * statistics.median(seconds(step) for _ in range(7)):.0f}"


class Task(Sleeper):
    """Ten steps of 1 ms, or 20 ms one time in ten."""

    def __init__(self):
        super().__init__(stalls=0.1)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, *_ = super().step(action)
        self._steps += 1
        return observation, self.np_random.random(), self._steps == 10, False, {}


def tasks(num_envs=16):
    env_fns, rewards = [Task] * num_envs, []

    def run(envs):
        policy = lambda rows: np.zeros(len(rows), int)  # noqa: E731
        episodes = vecenv.collect(envs, policy, episode_seeds=range(200))
        rewards.append(vecenv.join_episodes(episodes).rewards)

    with (
        vecenv.ThreadVectorEnv(env_fns) as lock_step,
        vecenv.AsyncPool(env_fns, num_envs, backend="thread") as pool,
    ):
        ratios = [seconds(lambda: run(lock_step)) / seconds(lambda: run(pool)) for _ in range(3)]
    assert all((each == rewards[0]).all() for each in rewards)
    return statistics.median(ratios)


def big_pool(num_envs):
    """The share of the steps that envs which wait 200 ms could take at most."""
    env_fns, batch = [functools.partial(Sleeper, 0.2)] * num_envs, num_envs // 20
    with contextlib.closing(vecenv.AsyncPool(env_fns, batch, backend="thread")) as pool:
        pool.async_reset()

        def run(rounds):
            for _ in range(20 * rounds):
                pool.send(np.zeros(batch, int), pool.recv()[4]["env_id"])

        run(2)
        return 10 * 0.2 / seconds(lambda: run(10))


if __name__ == "__main__":
    workloads = [
        ("Humanoid x8", "Humanoid-v5", 8),
        ("HalfCheetah x16", "HalfCheetah-v5", 16),
        ("CartPole x64", "CartPole-v1", 64),
    ]
    rows = [threads(*workload) for workload in workloads]
    show(
        f"Two threads {'with' if has_gil() else 'without'} the GIL, against one loop",
        ("workload", "ThreadVectorEnv", "bare threads"),
        rows,
    )
    if has_gil():
        rows = [(f"{count:,}", *coroutines(count)) for count in (256, 2560)]
        show("Milliseconds a step, for envs that await 200", ("envs", "sync", "two workers"), rows)
        rows = [
            ("200 tasks on 16 envs: pool / lock-step", f"{tasks():.2f}"),
            *(
                (f"{n:,} threads that wait 200 ms / ideal", f"{big_pool(n):.2f}")
                for n in (100, 1000)
            ),
        ]
        show("AsyncPool on threads", ("comparison", "ratio"), rows)
