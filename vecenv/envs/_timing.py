"""Measuring env steps per second, for `make_vec`'s "auto", `vecenv bench` and the benchmarks."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Any, NamedTuple

from vecenv._engine.workers.resources import usable_cores
from vecenv.envs._pools import process_pool

_SAMPLED_ACTIONS = 64


def sample_actions(space: Any) -> list[Any]:
    space.seed(0)
    return [space.sample() for _ in range(_SAMPLED_ACTIONS)]


def calls_per_second(step: Callable[[Any], Any], actions: list[Any], seconds: float) -> float:
    """Call `step` for about `seconds`, and at least once, reading the clock only now and then."""
    upcoming, calls, burst = itertools.cycle(actions), 0, 1
    start = perf_counter()
    while True:
        for action in itertools.islice(upcoming, burst):
            step(action)
        calls += burst
        elapsed = perf_counter() - start
        if elapsed >= seconds:
            return calls / elapsed
        burst = max(1, min(calls, int(calls / elapsed * seconds / 10)))


class Pace(NamedTuple):
    steps_per_second: float
    busy_share: float
    """How much of the time the env computed, rather than waited."""


def run_freely(env: Any, seconds: float) -> Pace:
    """A bare `env.step` loop. A reset counts as a step, as it does under next-step autoreset."""
    actions = sample_actions(env.action_space)
    env.reset()
    steps, burst, upcoming = 0, 1, itertools.cycle(actions)
    start, cpu_start = perf_counter(), process_time()
    while True:
        for action in itertools.islice(upcoming, burst):
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
                steps += 1
        steps += burst
        elapsed = perf_counter() - start
        if elapsed >= seconds:
            return Pace(steps / elapsed, (process_time() - cpu_start) / elapsed)
        burst = max(1, min(steps, int(steps / elapsed * seconds / 10)))


class FreeLoops:
    """The limit: one env per core, each in a process of its own, with no batching or messages."""

    def __init__(self, env_fn: Callable[[], Any], count: int | None = None, **options: Any) -> None:
        self._pool = process_pool(
            "FreeLoops", [env_fn] * (count or usable_cores()), None, **options
        )

    def paces(self, seconds: float) -> list[Pace]:
        return self._pool.call(run_freely, seconds)  # type: ignore[no-any-return]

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
    """Each contender's steps per second in each round. Taking turns spreads noise over all."""
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            contender.steps_per_second(seconds / 10)  # Wakes its workers and warms its caches.
            rates[name].append(contender.steps_per_second(seconds))
            progress()
    return rates
