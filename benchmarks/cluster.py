"""RayVectorEnv beside Tianshou's, and the cost of a round trip. Run by `tox -e bench-ray`."""

import contextlib
import functools

import numpy as np
import tianshou.env

import vecenv
from benchmarks.harness import PolicyLoop, Race, Rolling, show, tianshou_dialect
from benchmarks.ray_cluster import TwoNodes
from benchmarks.workloads import Sleeper, factories
from vecenv._measure.timing import Stepper

if __name__ == "__main__":
    with contextlib.closing(TwoNodes(cpus=1)):
        env_fns = factories("HalfCheetah-v5", 16)
        cheetahs = Race(
            {
                "RayVectorEnv": lambda: Stepper(vecenv.RayVectorEnv(env_fns)),
                "SyncVectorEnv": lambda: Stepper(vecenv.SyncVectorEnv(env_fns)),
                "Tianshou": lambda: tianshou_dialect(tianshou.env.RayVectorEnv(env_fns)),
            },
            rounds=21,
            seconds=0.3,
        )
        rows = [
            (name, f"{cheetahs.rate(name):,.0f}", f"{cheetahs.ratio(name, 'Tianshou'):.1f}")
            for name in cheetahs.rates
        ]
        show("HalfCheetah-v5 x16", ("class", "steps/s", "/ Tianshou"), rows)

        weights = np.random.default_rng(0).normal(size=(17, 6))

        def policy(observations):
            return np.tanh(observations @ weights)

        builders = {
            "rollout of 128": lambda: Rolling(vecenv.RayVectorEnv(env_fns), policy),
            "`step` loop": lambda: PolicyLoop(vecenv.RayVectorEnv(env_fns), policy),
            "sync": lambda: PolicyLoop(vecenv.SyncVectorEnv(env_fns), policy),
        }
        policies = Race(builders, rounds=21, seconds=0.25)
        rows = [(name, f"{policies.ratio(name, 'sync'):.2f}") for name in list(builders)[:2]]
        show("With a small NumPy policy", ("RayVectorEnv", "/ SyncVectorEnv"), rows)

        instant = functools.partial(Sleeper, 0)
        trips = Race(
            {n: lambda n=n: Stepper(vecenv.RayVectorEnv([instant] * n, n)) for n in (1, 2, 8)},
            21,
            0.2,
        )
        rows = [(n, f"{1e3 * n / trips.rate(n):.2f}") for n in trips.rates]
        show("A step of envs that do nothing", ("actors", "ms"), rows)
