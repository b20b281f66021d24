"""How much longer a job takes with ten times the envs. Linear growth gives 10."""

import statistics
from time import perf_counter

import numpy as np

import vecenv
from benchmarks.harness import show
from benchmarks.workloads import factories

COUNTS = (200, 2000)


def collect_episodes(envs):
    vecenv.collect(envs, lambda seen: np.zeros(len(seen), int), n_episode=2 * envs.num_envs)


def collect_with_inputs(envs):
    def policy(observations, starts):
        return np.zeros(len(observations), int)

    vecenv.collect(envs, policy, n_episode=2 * envs.num_envs, inputs=["starts"])


def reset_one_by_one(envs):
    for index in range(envs.num_envs):
        envs.select([index]).reset()


def _seconds(job, envs):
    start = perf_counter()
    job(envs)
    return perf_counter() - start


def growth(mode):
    pair = [vecenv.SyncVectorEnv(factories("CartPole-v1", n), autoreset_mode=mode) for n in COUNTS]
    for job in (collect_episodes, collect_with_inputs, reset_one_by_one):
        rounds = [[_seconds(job, envs) for envs in pair] for _ in range(5)]
        yield f"{statistics.median(many / few for few, many in rounds):.1f}"


if __name__ == "__main__":
    header = ("autoreset", "``collect``", "with ``inputs``", "resets by ``select``")
    rows = [(mode.value, *growth(mode)) for mode in vecenv.AutoresetMode]
    show("Time for 2,000 CartPoles, as a multiple of that for 200", header, rows)
