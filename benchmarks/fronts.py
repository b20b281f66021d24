"""Our SB3, Tianshou, first-ready and multi-agent fronts beside those libraries' own classes."""

import functools

import numpy as np
import supersuit
import tianshou.env
from mpe2 import simple_spread_v4
from stable_baselines3.common.vec_env import SubprocVecEnv

import vecenv
from benchmarks.harness import Dialect, Race, sb3_dialect, show, tianshou_dialect
from benchmarks.workloads import Sleeper, factories
from vecenv._engine import usable_cores
from vecenv._measure.timing import Stepper, calls_per_second
from vecenv.compat import sb3
from vecenv.compat.tianshou import SubprocVectorEnv


def subprocess_classes(library, theirs, ours, dialect):
    env_fns = factories("CartPole-v1", 64)
    result = Race(
        {
            "theirs": lambda: dialect(theirs(env_fns)),
            "defaults": lambda: dialect(ours(env_fns)),
            "a worker per core": lambda: dialect(ours(env_fns, num_workers=usable_cores())),
        }
    )
    for name in ("defaults", "a worker per core"):
        yield f"{library} front, {name} / {library}'s class", result.ratio(name, "theirs")


class FirstReady:
    """`step(ids)` sends to those envs, and returns the ids that come back."""

    def __init__(self, envs, step, ids):
        self._step, self._ids, self.close = step, ids, envs.close

    def steps_per_second(self, seconds):
        sizes = []

        def step(_):
            self._ids = self._step(self._ids)
            sizes.append(len(self._ids))

        return calls_per_second(step, [None], seconds) * np.mean(sizes)


def uneven_envs():
    env_fns = [functools.partial(Sleeper, stalls=0.1)] * 16

    def our_pool():
        pool = vecenv.AsyncPool(env_fns, 4, 16)
        pool.async_reset(seed=0)
        first = pool.recv()[4]["env_id"]
        return FirstReady(pool, lambda ids: pool.step(np.zeros(4, int), ids)[4]["env_id"], first)

    def their_pool():
        envs = tianshou.env.SubprocVectorEnv(env_fns, wait_num=4)
        envs.reset()

        def step(ids):
            return [info["env_id"] for info in envs.step(np.zeros(len(ids), int), ids)[4]]

        return FirstReady(envs, step, list(range(16)))

    builders = {
        "pool": our_pool,
        "tianshou": their_pool,
        "lock-step": lambda: Stepper(vecenv.AsyncVectorEnv(env_fns)),
    }
    result = Race(builders, rounds=15, seconds=0.6)
    yield "AsyncPool / lock-step", result.ratio("pool", "lock-step")
    yield "AsyncPool / Tianshou's wait_num=4", result.ratio("pool", "tianshou")


def games():
    def theirs():
        game = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
        envs = supersuit.concat_vec_envs_v1(game, 16, num_cpus=2)
        return Dialect(envs, envs.action_space, envs.num_envs)

    def ours():
        def game():
            return vecenv.MarkovVectorEnv(
                simple_spread_v4.parallel_env(), autoreset_mode="SameStep"
            )

        return Stepper(vecenv.ConcatVectorEnv([game] * 16, 2))

    result = Race({"theirs": theirs, "ours": ours}, seconds=0.15)
    yield "ConcatVectorEnv / SuperSuit, 16 simple_spread games", result.ratio("ours", "theirs")


if __name__ == "__main__":
    # Forked, because SB3's own workers would each take seconds to import torch.
    forked = (
        functools.partial(cls, start_method="fork") for cls in (SubprocVecEnv, sb3.SubprocVecEnv)
    )
    rows = [
        *subprocess_classes("SB3", *forked, sb3_dialect),
        *subprocess_classes(
            "Tianshou", tianshou.env.SubprocVectorEnv, SubprocVectorEnv, tianshou_dialect
        ),
        *uneven_envs(),
        *games(),
    ]
    show("Fronts", ("comparison", "ratio"), [(name, f"{ratio:.2f}") for name, ratio in rows])
