"""`iter_episodes` against plain asyncio, and its memory as the episodes grow in number."""

import asyncio
import functools
import random
import statistics
import time
import tracemalloc

import gymnasium
import numpy as np

import vecenv
from benchmarks.harness import show
from benchmarks.workloads import FreeImages

ENVS, TASKS, TURNS = 32, 64, 6


def seconds(who, task, turn, usual, slow):
    """The same for a task's turn, however it is scheduled."""
    return slow if random.Random(f"{who} {task} {turn}").random() < 0.1 else usual


class Dialogue(gymnasium.Env):
    observation_space, action_space = (
        gymnasium.spaces.Box(0, 99, (2,), int),
        gymnasium.spaces.Discrete(2),
    )

    async def reset(self, *, seed=None, options=None):
        self._task, self._turn = seed or 0, 0
        return np.array([self._task, 0]), {}

    async def step(self, action):
        await asyncio.sleep(seconds("env", self._task, self._turn, 0.01, 0.3))
        self._turn += 1
        return np.array([self._task, self._turn]), 0.0, self._turn == TURNS, False, {}


async def model(observations):
    await asyncio.sleep(max(seconds("model", *row, 0.05, 0.6) for row in observations.tolist()))
    return np.zeros(len(observations), int)


async def plain():
    async def work(env, tasks):
        for task in tasks:
            observation, _ = await env.reset(seed=task)
            for _ in range(TURNS):
                observation, *_ = await env.step(await model(observation[None]))

    tasks = iter(range(TASKS))
    await asyncio.gather(*(work(Dialogue(), tasks) for _ in range(ENVS)))


async def streamed(pool):
    episodes = [e async for e in vecenv.iter_episodes(pool, model, episode_seeds=range(TASKS))]
    assert [len(episode) for episode in episodes] == [TURNS] * TASKS


def timed(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def peak_megabytes(count):
    def env_fn():
        return gymnasium.wrappers.TimeLimit(FreeImages((100, 100, 3)), 100)

    with vecenv.SyncVectorEnv([env_fn] * 4) as envs:
        tracemalloc.start()
        for _ in vecenv.iter_episodes(envs, lambda rows: [0] * len(rows), n_episode=count):
            pass
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return f"{peak / 1e6:.1f}"


if __name__ == "__main__":
    with vecenv.AsyncPool([Dialogue] * ENVS, 1, backend="thread") as pool:
        ways = {
            "plain asyncio": lambda: asyncio.run(plain()),
            "async for": lambda: asyncio.run(streamed(pool)),
            "collect": functools.partial(vecenv.collect, pool, model, episode_seeds=range(TASKS)),
        }
        rounds = [[*map(timed, ways.values())] for _ in range(3)]
    rows = [
        (
            name,
            *(
                f"{statistics.median(r[at] / (r[0] if ratio else 1) for r in rounds):.2f}"
                for ratio in (0, 1)
            ),
        )
        for at, name in enumerate(ways)
    ]
    show(f"{TASKS} tasks on {ENVS} envs", ("way", "seconds", "/ plain asyncio"), rows)
    rows = [(count, peak_megabytes(count)) for count in (20, 200)]
    show("Episodes of 3 MB from four envs", ("episodes", "peak MB"), rows)
