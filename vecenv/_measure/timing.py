"""Measuring env steps per second, for `make_vec`'s "auto", `vecenv bench` and the benchmarks."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterable
from time import perf_counter, process_time
from typing import Any, NamedTuple

from vecenv._data.layout import Layout
from vecenv._engine import Plan, Pool, usable_cores
from vecenv.envs import _pools

_SAMPLED_ACTIONS = 64


def sample_actions(space: Any) -> list[Any]:
    space.seed(0)
    return [space.sample() for _ in range(_SAMPLED_ACTIONS)]


def _rate(run: Callable[[Iterable[Any]], int], actions: list[Any], seconds: float) -> float:
    """Steps per second over about `seconds`, in bursts, so that the clock is read only seldom.

    `run` takes a step for each action of a burst, and returns how many more it took.
    """
    upcoming, steps, burst = itertools.cycle(actions), 0, 1
    start = perf_counter()
    while True:
        steps += burst + run(itertools.islice(upcoming, burst))
        elapsed = perf_counter() - start
        if elapsed >= seconds:
            return steps / elapsed
        burst = max(1, min(steps, int(steps / elapsed * seconds / 10)))


def calls_per_second(step: Callable[[Any], Any], actions: list[Any], seconds: float) -> float:
    def run(burst: Iterable[Any]) -> int:
        for action in burst:
            step(action)
        return 0

    return _rate(run, actions, seconds)


class Pace(NamedTuple):
    """How fast one env steps when nothing is in its way."""

    steps_per_second: float
    busy_share: float
    """How much of the time the env computed, rather than waited."""


def run_freely(env: Any, seconds: float) -> Pace:
    """A bare `env.step` loop. A reset counts as a step, as it does under next-step autoreset."""

    def run(burst: Iterable[Any]) -> int:
        resets = 0
        for action in burst:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
                resets += 1
        return resets

    actions = sample_actions(env.action_space)
    env.reset()
    start, cpu_start = perf_counter(), process_time()
    rate = _rate(run, actions, seconds)
    return Pace(rate, (process_time() - cpu_start) / (perf_counter() - start))


def probe_pool(env_fns: list[Callable[[], Any]], options: _pools.Options) -> Pool:
    """A process for each env, which is only ever called into."""
    plan = Plan(Layout.opaque(), Layout.opaque(), None)
    return _pools.processes(None, options).open("probe", env_fns, lambda _: plan)


class FreeLoops:
    """The upper limit on speed: an env per core in its own process, with no batch or message."""

    def __init__(self, env_fn: Callable[[], Any], count: int | None = None, **options: Any) -> None:
        self._pool = probe_pool([env_fn] * (count or usable_cores()), options)

    def paces(self, seconds: float) -> list[Pace]:
        return self._pool.calls.call_all(run_freely, seconds)

    def steps_per_second(self, seconds: float) -> float:
        return sum(pace.steps_per_second for pace in self.paces(seconds))

    def close(self) -> None:
        self._pool.close()


class Stepper:
    """Times a Gymnasium-style vector env, with actions that are sampled beforehand."""

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self._actions = sample_actions(envs.action_space)
        envs.reset(seed=0)

    def steps_per_second(self, seconds: float) -> float:
        return calls_per_second(self.envs.step, self._actions, seconds) * int(self.envs.num_envs)

    def close(self) -> None:
        self.envs.close()


def interleave(
    contenders: dict[str, Any], rounds: int, seconds: float, progress: Callable[[], Any] = tuple
) -> dict[str, list[float]]:
    """Each contender's steps per second in each round. Taking turns spreads noise over all.

    The order changes, as whoever follows a contender that left cores idle starts slowly.
    """
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0)
    for _ in range(rounds):
        for name, contender in order.sample(list(contenders.items()), len(contenders)):
            contender.steps_per_second(seconds / 10)  # Wakes its workers and warms its caches.
            rates[name].append(contender.steps_per_second(seconds))
            progress()
    return rates
