"""Every way to step, against code of ours that does the same env work. The gap is our overhead."""

import itertools
import time

import numpy as np

import vecenv
from benchmarks.harness import Race, show
from benchmarks.workloads import WORKLOADS, factories
from vecenv._measure.timing import calls_per_second, sample_actions
from vecenv.compat import sb3

SUPERVISED = {"on_failure": "restart", "step_timeout": 60}
PLAIN, IN_TURN = "the plain step", "two groups in turn"


class Stepping:
    """Times `step(actions)`, which steps `count` envs, and then closes `owners`."""

    def __init__(self, step, actions, count, *owners):
        self._step, self._actions, self._count, self._owners = step, actions, count, owners

    def steps_per_second(self, seconds):
        return calls_per_second(self._step, self._actions, seconds) * self._count

    def close(self):
        for owner in self._owners:
            owner.close()


def _started(env_fns, num_workers=2, **options):
    envs = vecenv.SharedMemoryVectorEnv(env_fns, num_workers, **options)
    envs.reset(seed=0)
    return envs, sample_actions(envs.action_space)


def _think(seconds):
    """Stands in for a policy on a GPU, which leaves the cores free."""
    if seconds:
        time.sleep(seconds)


def lock_step(env_fns, form=np.asarray, policy_seconds=0, **options):
    envs, actions = _started(env_fns, **options)

    def think_and_step(actions):
        _think(policy_seconds)
        envs.step(actions)

    step = think_and_step if policy_seconds else envs.step
    return Stepping(step, [*map(form, actions)], len(env_fns), envs)


def selected(env_fns):
    (envs, actions), ids = _started(env_fns), np.arange(len(env_fns))
    return Stepping(lambda each: envs.select(ids).step(each), actions, len(ids), envs)


def sb3_front(env_fns):
    envs = sb3.SubprocVecEnv(env_fns, "fork", num_workers=2)
    envs.reset()
    actions = sample_actions(vecenv.utils.batch_space(envs.action_space, len(env_fns)))
    return Stepping(envs.step, actions, len(env_fns), envs)


def in_turn(env_fns, policy_seconds=0):
    half = len(env_fns) // 2
    (first, actions), (second, _) = _started(env_fns[:half], 1), _started(env_fns[half:], 1)
    groups = itertools.cycle([first, second])
    first.step_async(actions[0])
    second.step_async(actions[0])

    def step(actions):
        envs = next(groups)
        envs.step_wait()
        _think(policy_seconds)
        envs.step_async(actions)

    stepping = Stepping(step, actions, half)
    stepping.close = lambda: [(envs.step_wait(), envs.close()) for envs in (first, second)]
    return stepping


def first_ready(env_fns, policy_seconds=0):
    pool = vecenv.AsyncPool(env_fns, len(env_fns) // 2, 2)
    pool.async_reset(seed=0)

    def step(actions):
        env_ids = pool.recv()[4]["env_id"]
        _think(policy_seconds)
        pool.send(actions, env_ids)

    return Stepping(step, sample_actions(pool.action_space), pool.batch_size, pool)


class Collecting:
    """Counts every env step that `collect` takes, as the plain step does, its reset included."""

    def __init__(self, env_fns, steps_per_env):
        self._envs, actions = _started(env_fns)
        self._actions, self._n_step = itertools.cycle(actions), steps_per_env * len(env_fns)
        self.close = self._envs.close

    def steps_per_second(self, seconds):
        self._steps, start = 0, time.perf_counter()
        vecenv.collect(self._envs, self._policy, n_step=self._n_step)
        return self._steps / (time.perf_counter() - start)

    def _policy(self, observations):
        self._steps += len(observations)
        return next(self._actions)[: len(observations)]


def ratios(title):
    env_fns = factories(*WORKLOADS[title])
    ways = {
        "restarts and ``step_timeout``": lambda: lock_step(env_fns, **SUPERVISED),
        "actions as a list": lambda: lock_step(env_fns, np.ndarray.tolist),
        "actions as a list of NumPy rows": lambda: lock_step(env_fns, list),
        "``select(all ids).step``": lambda: selected(env_fns),
        "same-step autoreset": lambda: lock_step(env_fns, autoreset_mode="SameStep"),
        "SB3's front": lambda: sb3_front(env_fns),
    }
    pool, collect = "``AsyncPool``, half the envs a batch", "``collect(n_step=...)``"
    others = {pool: lambda: first_ready(env_fns), IN_TURN: lambda: in_turn(env_fns)}
    race = Race({PLAIN: lambda: lock_step(env_fns), **ways, **others}, 61, 0.04)
    found = {(way, PLAIN): race.ratio(way, PLAIN) for way in ways}
    found[pool, IN_TURN] = race.ratio(pool, IN_TURN)

    half_a_step = len(env_fns) / race.rate(PLAIN) / 2
    slow = {
        "lock-step": lambda: lock_step(env_fns, policy_seconds=half_a_step),
        pool: lambda: first_ready(env_fns, half_a_step),
        IN_TURN: lambda: in_turn(env_fns, half_a_step),
    }
    race = Race(slow, 31, 0.04)
    for way in (pool, IN_TURN):
        found[f"{way}, slow policy", "lock-step, slow policy"] = race.ratio(way, "lock-step")

    race = Race(
        {PLAIN: lambda: lock_step(env_fns), collect: lambda: Collecting(env_fns, 200)}, 9, 0.3
    )
    found[collect, PLAIN] = race.ratio(collect, PLAIN)
    return found


if __name__ == "__main__":
    columns = {title: ratios(title) for title in ("CartPole x64", "HalfCheetah x16")}
    rows = [
        (*pair, *(f"{column[pair]:.2f}" for column in columns.values()))
        for pair in columns["CartPole x64"]
    ]
    show("Steps per second with two workers", ("way to step", "against", *columns), rows)
