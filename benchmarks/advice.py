"""What `vecenv.profile` costs, and what following each piece of its advice gains."""

import contextlib
import functools
import statistics

import numpy as np

import vecenv
from benchmarks.harness import PolicyLoop, Race, Rolling, show
from benchmarks.workloads import Costly, Sleeper, compute, factories
from vecenv._measure.timing import Stepper, calls_per_second

Shared = vecenv.SharedMemoryVectorEnv


class Profiled(Stepper):
    def __init__(self, envs):
        super().__init__(envs)
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(vecenv.profile(envs))

    def close(self):
        self._stack.close()
        super().close()


class FirstReady:
    def __init__(self, env_fns, batch_size):
        self.envs = vecenv.AsyncPool(env_fns, batch_size, num_workers=len(env_fns))
        self.close, self._actions = self.envs.close, np.zeros(batch_size, np.int64)
        self.envs.async_reset(seed=0)

    def _step(self, actions):
        self.envs.send(actions, self.envs.recv()[-1]["env_id"])

    def steps_per_second(self, seconds):
        return calls_per_second(self._step, [self._actions], seconds) * len(self._actions)


def cheap_policy(observations):
    return np.zeros(len(observations), np.int64)


def costly_policy(observations):
    compute(0.0002 * len(observations))
    return cheap_policy(observations)


def many(cls, count, **keywords):
    return [functools.partial(cls, **keywords)] * count


COSTLY, STALLING = many(Costly, 8), many(Sleeper, 8, stalls=0.05)
CASES = {
    "costly steps, no workers": (
        lambda: Stepper(vecenv.SyncVectorEnv(COSTLY)),
        lambda: Stepper(Shared(COSTLY)),
    ),
    "costly steps on threads": (
        lambda: Stepper(vecenv.ThreadVectorEnv(COSTLY, 2)),
        lambda: Stepper(Shared(COSTLY)),
    ),
    "32 workers on few cores": (
        lambda: Stepper(Shared(factories("HalfCheetah-v5", 32), 32)),
        lambda: Stepper(Shared(factories("HalfCheetah-v5", 32))),
    ),
    "envs that wait": (
        lambda: Stepper(Shared(many(Sleeper, 8), 2)),
        lambda: Stepper(vecenv.ThreadVectorEnv(many(Sleeper, 8))),
    ),
    "steps that stall": (lambda: Stepper(Shared(STALLING, 8)), lambda: FirstReady(STALLING, 4)),
    "costly resets": (
        lambda: Stepper(Shared(many(Costly, 8, reset_seconds=0.01))),
        lambda: Stepper(Shared(many(Costly, 8, reset_seconds=0.001))),
    ),
    "a costly policy": (
        lambda: PolicyLoop(Shared(factories("CartPole-v1", 8)), costly_policy),
        lambda: Rolling(Shared(factories("CartPole-v1", 8)), costly_policy),
    ),
    "steps that cost nothing": (
        lambda: Stepper(vecenv.AsyncVectorEnv(many(Sleeper, 2, seconds=0))),
        lambda: Stepper(vecenv.SyncVectorEnv(many(Sleeper, 2, seconds=0))),
    ),
}


def advice_for(build):
    with contextlib.closing(build()) as loop, vecenv.profile(loop.envs) as report:
        loop.steps_per_second(0.5)
    return str(report).splitlines()[-1]


if __name__ == "__main__":
    rows = []
    for title, (before, after) in CASES.items():
        race = Race({"before": before, "after": after}, 9, 0.15)
        rows.append((title, advice_for(before), f"{race.ratio('after', 'before'):.2f}"))
    show("Following the advice", ("case", "advice", "speed-up"), rows)
    rows = []
    for cls in (Shared, vecenv.SyncVectorEnv):
        env_fns = factories("CartPole-v1", 64)
        kinds = {kind: lambda k=kind, c=cls, f=env_fns: k(c(f)) for kind in (Profiled, Stepper)}
        ratios = [Race(kinds, 21, 0.05).ratio(Profiled, Stepper) for _ in range(3)]
        rows.append((cls.__name__, f"{statistics.median(ratios):.2f}"))
    show("CartPole x64 inside `profile`", ("class", "share of the speed outside"), rows)
