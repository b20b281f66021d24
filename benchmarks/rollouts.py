"""`rollout` beside a loop over `step`, EnvPool and the limit; and the caller's serial share."""

import functools
import os
from time import perf_counter

os.environ["OMP_NUM_THREADS"] = "1"  # One torch thread per process.

import numpy as np
import torch

import vecenv
from benchmarks.harness import PolicyLoop, Race, Rolling, show
from benchmarks.peers import envpool_envs
from benchmarks.workloads import factories
from vecenv.envs._timing import FreeLoops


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


def _timed(env, clocks):
    """Notes when a worker's first env begins a step, and when its last ends one."""
    step = env.step

    def timed_step(action):
        clocks.append(perf_counter())
        result = step(action)
        clocks.append(perf_counter())
        return result

    env.step, env.clocks = timed_step, clocks
    return env


def serial_shares(steps=128, repeats=15):
    """Serial is the time in which no worker is between its first env's step and its last's."""
    build = factories("HalfCheetah-v5", 1)[0]
    policy = Mlp()

    def loop(envs):
        observations = envs.observations
        for _ in range(steps):
            observations = envs.step(policy(observations))[0]

    calls = {
        "step": loop,
        "rollout": functools.partial(vecenv.rollout, policy=policy, num_steps=steps),
    }
    env_fns = [lambda: _timed(build(), []), *[build] * 30, lambda: _timed(build(), [])] * 2
    for name, call in calls.items():
        shares = []
        with vecenv.SharedMemoryVectorEnv(env_fns, 2) as envs:
            edges = envs.select([0, 31, 32, 63])
            for _ in range(repeats):
                envs.reset()
                start = perf_counter()
                call(envs)
                total = perf_counter() - start
                clocks = np.array([each[-2 * steps :] for each in edges.get_attr("clocks")])
                begins, ends = clocks[::2, ::2], clocks[1::2, 1::2]
                if name == "rollout":  # Between its steps the worker runs the policy.
                    begins, ends = begins[:, :1], ends[:, -1:]
                serial = total - (ends.max(0) - begins.min(0)).sum()
                shares.append(serial / (serial + (ends - begins).sum()))
        share = np.median(shares)
        bounds = (f"{1 / (share + (1 - share) / cores):.1f}" for cores in (16, 64))
        yield name, f"{share:.1%}", *bounds


if __name__ == "__main__":
    rows = [
        *with_a_network(),
        *with_a_constant("CartPole x64", "CartPole-v1", 64, 0),
        *with_a_constant("HalfCheetah x16", "HalfCheetah-v5", 16, np.zeros(6, np.float32)),
    ]
    show("Rollouts of 128 steps", ("workload and policy", "comparison", "ratio"), rows)
    header = ("call", "serial share", "bound at 16 cores", "bound at 64 cores")
    show("HalfCheetah x64 with the MLP", header, list(serial_shares()))
