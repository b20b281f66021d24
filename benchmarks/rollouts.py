"""`rollout` beside a loop over `step`, EnvPool and the limit; and the caller's serial share."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

os.environ["OMP_NUM_THREADS"] = "1"  # One torch thread per process.

import numpy as np
import psutil
import torch

import vecenv
from benchmarks.harness import PolicyLoop, Race, Rolling, show
from benchmarks.peers import envpool_envs
from benchmarks.workloads import WORKLOADS, FreeImages, factories
from vecenv._measure.timing import FreeLoops


class Mlp(torch.nn.Sequential):
    def __init__(self):
        layers = torch.nn.Linear(17, 512), torch.nn.Linear(512, 512), torch.nn.Linear(512, 6)
        super().__init__(*(part for layer in layers for part in (layer, torch.nn.Tanh())))

    @torch.no_grad()
    def forward(self, observations):
        return super().forward(torch.from_numpy(observations).float()).numpy()


class ConstantLoops(FreeLoops):
    """The limit for a constant policy, whose episodes have other lengths than a random one's."""

    def __init__(self, env_fn, action):
        def build():
            env = env_fn()
            env.action_space.sample = lambda: action
            return env

        super().__init__(build)


def with_a_network():
    env_fns, policy = factories("HalfCheetah-v5", 64), Mlp()
    builders = {
        "rollout": lambda: Rolling(vecenv.SharedMemoryVectorEnv(env_fns), policy),
        "`step` loop": lambda: PolicyLoop(vecenv.SharedMemoryVectorEnv(env_fns), policy),
        "EnvPool's `step` loop": lambda: PolicyLoop(envpool_envs("HalfCheetah-v5", 64), policy),
    }
    result = Race(builders, rounds=15, seconds=0.3)
    for name in list(builders)[1:]:
        yield "HalfCheetah x64, MLP", f"rollout / {name}", f"{result.ratio('rollout', name):.2f}"


def with_a_constant(title, env_id, count, action):
    env_fns, actions = factories(env_id, count), np.array([action] * count)

    def policy(observations):
        return actions[: len(observations)]

    builders = {
        "rollout": lambda: Rolling(vecenv.SharedMemoryVectorEnv(env_fns), policy),
        "`step` loop": lambda: PolicyLoop(vecenv.SharedMemoryVectorEnv(env_fns), policy),
        "limit": lambda: ConstantLoops(env_fns[0], actions[0]),
    }
    result = Race(builders, rounds=41, seconds=0.12)
    for name in list(builders)[:2]:
        yield f"{title}, constant", f"{name} / limit", f"{result.ratio(name, 'limit'):.2f}"


class Storing(Rolling):
    """A `step` loop that keeps its observations in one array, as a rollout does."""

    def _step(self, _):
        first = self._observations
        stored = np.empty((self.STEPS + 1, *first.shape), first.dtype)
        stored[0] = first
        for step in range(1, self.STEPS + 1):
            stored[step] = self._observations = self.envs.step(self._policy(first))[0]


def _megabytes():
    """Shared memory is counted once, for the machine: no one process need have all of it mapped."""
    usages = [each.memory_info() for each in (psutil.Process(), *psutil.Process().children())]
    return (sum(each.rss - each.shared for each in usages) + psutil.virtual_memory().shared) / 1e6


def _memory_of_a_rollout(env_fns, policy):
    """The result's size, and the growth of the caller and its workers as multiples of that."""
    with vecenv.SharedMemoryVectorEnv(env_fns) as envs, ThreadPoolExecutor(1) as thread:
        envs.reset()
        vecenv.rollout(envs, policy, 2)
        before = peak = _megabytes()
        running = thread.submit(vecenv.rollout, envs, policy, Rolling.STEPS)
        while not running.done():
            peak = max(peak, _megabytes())
        size, held = running.result().observations.nbytes / 1e6, _megabytes()
        del running
        grown = (max(peak, held) - before, _megabytes() - before)
    return f"{size:.0f}", *(f"{each / size:.2f}" for each in grown)


def with_frames(title, env_fns):
    def policy(observations):
        return np.zeros(len(observations), int)

    builders = {
        name: lambda cls=cls: cls(vecenv.SharedMemoryVectorEnv(env_fns), policy)
        for name, cls in (("rollout", Rolling), ("loop", Storing))
    }
    ratio = Race(builders, rounds=7, seconds=0.1).ratio("rollout", "loop")
    return title, f"{ratio:.2f}", *_memory_of_a_rollout(env_fns, policy)


def serial_share(steps=128, repeats=15):
    """Serial is the time in which no worker is between its first env's step and its last's."""
    build, policy, shares = factories("HalfCheetah-v5", 1)[0], Mlp(), []
    env_fns = [lambda: _timed(build()), *[build] * 30, lambda: _timed(build())] * 2
    with vecenv.SharedMemoryVectorEnv(env_fns, 2) as envs:
        for _ in range(repeats):
            envs.reset()
            start = perf_counter()
            vecenv.rollout(envs, policy, steps)
            total = perf_counter() - start
            clocks = envs.select([0, 31, 32, 63]).get_attr("clocks")
            begins = np.array([each[-2 * steps] for each in clocks[::2]])
            ends = np.array([each[-1] for each in clocks[1::2]])
            serial = total - (ends.max() - begins.min())
            shares.append(serial / (serial + (ends - begins).sum()))
    share = np.median(shares)
    return f"{share:.1%}", *(f"{1 / (share + (1 - share) / cores):.1f}" for cores in (16, 64))


def _timed(env):
    """Notes when each of its steps begins and ends."""
    step, clocks = env.step, []

    def timed_step(action):
        clocks.append(perf_counter())
        result = step(action)
        clocks.append(perf_counter())
        return result

    env.step, env.clocks = timed_step, clocks
    return env


if __name__ == "__main__":
    rows = [
        *with_a_network(),
        *with_a_constant("CartPole x64", "CartPole-v1", 64, 0),
        *with_a_constant("HalfCheetah x16", "HalfCheetah-v5", 16, np.zeros(6, np.float32)),
    ]
    show("Rollouts of 128 steps", ("workload and policy", "comparison", "ratio"), rows)
    header = ("serial share", "bound at 16 cores", "bound at 64 cores")
    show("HalfCheetah x64 with the MLP", header, [serial_share()])
    frames = {title: factories(*WORKLOADS[title]) for title in ("Pong x8", "Images x8")}
    frames["256 KiB x16"] = [functools.partial(FreeImages, (512, 512))] * 16
    header = ("frames", "/ storing loop", "result MB", "peak / result", "left / result")
    show("Rollouts of frames", header, [with_frames(*workload) for workload in frames.items()])
