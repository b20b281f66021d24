"""Where the time of one SharedMemoryVectorEnv step goes, from clocks in the caller and the envs."""

from time import perf_counter

import gymnasium
import numpy as np

import vecenv
from benchmarks.harness import show
from benchmarks.workloads import WORKLOADS, factories
from vecenv._measure.timing import sample_actions


class Clocked(gymnasium.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.spans = []

    def _clock(self, call, *arguments, **keywords):
        start = perf_counter()
        result = call(*arguments, **keywords)
        self.spans.append((start, perf_counter()))
        return result

    def reset(self, **keywords):
        return self._clock(self.env.reset, **keywords)

    def step(self, action):
        return self._clock(self.env.step, action)


def phases(env_id, count, seconds=3):
    """Mean microseconds per step. Only the first and last env of each worker are clocked."""
    env_fns, edges = factories(env_id, count), [0, count // 2 - 1, count // 2, count - 1]
    for edge in edges:
        env_fns[edge] = lambda build=env_fns[edge]: Clocked(build())
    with vecenv.SharedMemoryVectorEnv(env_fns, 2) as envs:
        actions, calls = sample_actions(envs.action_space), []
        envs.reset(seed=0)
        end = perf_counter() + seconds
        while (start := perf_counter()) < end:
            envs.step(actions[len(calls) % len(actions)])
            calls.append((start, perf_counter()))
        spans = np.array(envs._pool.calls.call_all(getattr, "spans", members=edges))[:, 1:]
    starts, ends = spans[::2, :, 0], spans[1::2, :, 1]
    called, returned = np.transpose(calls)
    before, working = (starts - called).mean(0), (ends - starts).mean(0)
    parts = before, working, ends.max(0) - ends.mean(0), returned - ends.max(0)
    return [f"{part.mean() * 1e6:.0f}" for part in parts]


if __name__ == "__main__":
    header = (
        "workload",
        "to the first env",
        "env loop",
        "waiting for the slower worker",
        "back to the caller",
    )
    rows = [(title, *phases(*workload)) for title, workload in WORKLOADS.items()]
    show("Microseconds per step", header, rows)
