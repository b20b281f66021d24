"""`vecenv.profile`. In each env here, one cost dwarfs the others and the noise."""

import asyncio
import contextlib
import functools
import os
import re
import signal
import time

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.support import assert_identical, play
from vecenv._measure import profile, report
from vecenv._measure.stopwatch import Stopwatch
from vecenv.compat import baselines, gym21, gym26, tianshou

Shared = vecenv.SharedMemoryVectorEnv


def _compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sum(range(100))


class Slow(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)

    def __init__(self, step=0.0, reset=0.0, spend=time.sleep, leak=0):
        self._step, self._reset, self._spend, self._leak, self._kept = step, reset, spend, leak, []

    def reset(self, *, seed=None, options=None):
        self._reset and self._spend(self._reset)
        self._age = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self._step and self._spend(self._step)
        self._age += 1
        self._kept.append(b"x" * self._leak)
        return np.zeros(1, np.float32), 0.0, self._age == 3, False, {"age": self._age}


def slow(*arguments, **keywords):
    return [functools.partial(Slow, *arguments, **keywords)]


def profiled(envs, steps=8, between=tuple):
    with contextlib.closing(envs):
        envs.reset()
        with vecenv.profile(envs) as found:
            for _ in range(steps):
                between()
                envs.step(np.zeros(envs.num_envs, int))
    return found


def test_each_env_gets_its_own_time_and_the_slowest_is_named(backend):
    envs = backend(slow() + slow(reset=0.1) + slow(step=0.05) + slow())
    found = profiled(gymnasium.wrappers.vector.NormalizeReward(envs), 4, lambda: time.sleep(0.05))
    assert found.step_seconds.shape == found.reset_seconds.shape == (4,)
    assert (found.step_seconds.argmax(), found.reset_seconds.argmax()) == (2, 1)
    assert found.step_seconds[2] >= 0.14 and found.reset_seconds[1] >= 0.09
    assert found.caller_seconds >= 0.19
    assert sum(found._split().values()) == pytest.approx(found._wall)
    assert "env 2" in str(found)


def test_results_are_the_same_and_nothing_is_left_running(backend, monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS_BETWEEN_READINGS", 0)
    ours, theirs = (backend([lambda: gymnasium.make("CartPole-v1")] * 3) for _ in "ab")
    for envs in (ours, theirs):
        envs.reset(seed=0)
    with vecenv.profile(ours) as found:
        assert_identical(play(ours, 30), play(theirs, 30))
        vecenv.load_state(ours, vecenv.save_state(ours))
        rolled = [vecenv.rollout(e, lambda rows: [1] * len(rows), 20) for e in (ours, theirs)]
        assert_identical(*(each.observations for each in rolled))
    totals = found.step_seconds
    assert totals.all() and "policies and calls in workers" in str(found)
    assert_identical(play(ours, 5), play(theirs, 5))
    assert_identical(found.step_seconds, totals)
    if backend.name in ("sync", "threads"):
        assert not any(shard.episodes.hooks.find(Stopwatch) for shard in ours._pool.core.shards)


@pytest.mark.parametrize(
    "front",
    [
        gym21.AsyncVectorEnv,
        gym26.SyncVectorEnv,
        baselines.SubprocVecEnv,
        tianshou.SubprocVectorEnv,
        lambda env_fns: vecenv.ConcatVectorEnv([lambda: vecenv.SyncVectorEnv(env_fns)]),
    ],
)
def test_every_front_and_a_block_that_closes_its_envs(front):
    envs = front(slow(step=0.02) * 2)
    with vecenv.profile(envs) as found:
        envs.reset()
        envs.step(np.zeros(2, int))
        envs.close()
    assert found.step_seconds.shape == (2,) and (found.step_seconds >= 0.019).all()


def test_async_envs_and_a_pool():
    class Awaits(Slow):
        async def step(self, action):
            await asyncio.sleep(self._step)
            return np.zeros(1, np.float32), 0.0, False, False, {}

    found = profiled(vecenv.SyncVectorEnv([Awaits, lambda: Awaits(0.05)]), 2)
    assert found.step_seconds[1] >= max(0.09, found.step_seconds[0])
    with vecenv.AsyncPool(slow(0.02) * 2, 1) as pool, vecenv.profile(pool) as found:
        vecenv.collect(pool, lambda rows: [0] * len(rows), n_episode=4)
    assert found.step_seconds.sum() >= 0.2 and "AsyncPool`" not in str(found)


def test_a_pending_step_and_an_error_outlast_the_block():
    with Shared(slow(0.01) * 2) as envs:
        envs.reset()
        with pytest.raises(KeyError), vecenv.profile(envs) as found:
            envs.step_async([0, 0])
            raise KeyError
        assert envs.step_wait()[4]["age"].tolist() == [1, 1]
        assert found.step_seconds.all()


def test_a_worker_that_was_restarted_is_timed_again(monkeypatch):
    monkeypatch.setattr(profile, "_SECONDS_BETWEEN_READINGS", 0)
    with Shared(slow(0.01) * 2, 2, on_failure="restart") as envs, vecenv.profile(envs) as found:
        envs.reset()
        os.kill(envs.processes[0].pid, signal.SIGKILL)
        assert envs.step([0, 0])[4]["restarted"].tolist() == [True, False]
        play(envs, 8)
    assert found.step_seconds[0] >= 0.03


@pytest.mark.parametrize("spares", [0, 1])
def test_an_env_that_is_recycled_loses_no_timings(spares):
    envs = vecenv.AsyncVectorEnv(slow(0.01) * (1 + spares), recycle_after=1, spares=spares)
    found = profiled(envs, steps=15)  # Twelve steps, and three autoresets.
    assert found.step_seconds.sum() >= 0.12 and found.reset_seconds.all()


def test_the_report_of_a_thousand_envs_fits_on_a_screen_and_shows_a_leak():
    found = profiled(Shared(slow() * 700 + slow(leak=20_000_000) + slow() * 299, 12), 3)
    lines = str(found).splitlines()
    assert len(lines) <= 30 and max(map(len, lines[:-1])) <= 80
    growth = {line.split()[0]: int(line.split()[-2]) for line in lines if line.endswith(" MB")}
    assert max(growth, key=growth.get) == "8" and growth["8"] > 30
    assert "env 700" in str(found)


def test_refusals():
    with pytest.raises(TypeError, match=r"not gymnasium\..*SyncVectorEnv"):
        vecenv.profile(gymnasium.vector.SyncVectorEnv(slow())).__enter__()
    with vecenv.SyncVectorEnv(slow()) as envs, vecenv.profile(envs) as found:
        second = vecenv.profile(envs)
        with pytest.raises(ValueError, match="profiled already"):
            second.__enter__()
    assert "No env was called" in str(found)
    with pytest.raises(vecenv.ClosedEnvironmentError):
        vecenv.profile(envs).__enter__()


@pytest.mark.parametrize(
    ("build", "between", "advice"),
    [
        (lambda: Shared(slow() * 2, 2), lambda: time.sleep(0.1), "Your own code .* `rollout`"),
        (lambda: Shared(slow(0.001, 0.2) * 2, 2), tuple, "make `reset` cheaper"),
        (lambda: Shared(slow(0.1) + slow(), 2), tuple, "`AsyncPool`"),
        (lambda: Shared(slow(0.02) * 8, 2), tuple, "mostly wait: use more workers"),
    ],
)
def test_advice_for_envs_that_are_built_to_need_it(build, between, advice):
    assert re.search(advice, str(profiled(build(), 4, between)).splitlines()[-1])


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (vecenv.SyncVectorEnv, "more workers, with `SharedMemoryVectorEnv`"),
        (lambda env_fns: Shared(env_fns, 1), "more workers, with a larger `num_workers`"),
        (lambda env_fns: Shared(env_fns, 2), "only a cheaper `step` or more cores"),
        (lambda env_fns: Shared(env_fns, 8), "use that many workers"),
        (lambda env_fns: vecenv.ThreadVectorEnv(env_fns, 2), "Python's lock"),
    ],
)
def test_advice_for_envs_that_compute(build, advice, monkeypatch):
    """How much of a core a worker gets depends on the machine's load, so that is set here."""
    monkeypatch.setattr(report, "usable_cores", lambda: 2)
    monkeypatch.setattr(report, "has_gil", lambda: True)
    found = profiled(build(slow(0.005, spend=_compute) * 8), 3)
    workers, in_envs = len(found._busy), found._any_busy
    found._while_inside[0] = in_envs * (0.5 if workers == 8 else 1)
    found._cpu_seconds = in_envs * (1 if found._in_caller else min(workers, 2))
    assert advice in str(found)


@pytest.mark.parametrize(
    "build",
    [
        baselines.SubprocVecEnv,
        gym26.SyncVectorEnv,
        tianshou.SubprocVectorEnv,
        lambda env_fns: Shared(env_fns, autoreset_mode="Disabled"),
        lambda env_fns: gymnasium.wrappers.vector.ClipReward(Shared(env_fns), 0, 1),
    ],
)
def test_rollout_is_not_advised_for_envs_that_it_refuses(build):
    envs = build(slow() * 2)
    with contextlib.closing(envs), vecenv.profile(envs) as found:
        with pytest.raises((TypeError, ValueError), match="`rollout`"):
            vecenv.rollout(envs, print, 1)
        envs.reset()
        time.sleep(0.2)
    advice = str(found).splitlines()[-1]
    assert "Your own code takes" in advice and "rollout" not in advice


def test_advice_when_the_messages_cost_more_than_the_steps():
    found = profiled(vecenv.AsyncVectorEnv(slow(), shared_memory=False), 300)
    found._any_busy = found._while_inside[:] = found._any_busy / 100  # As on a quiet machine.
    assert "too short for their messages" in str(found)


@pytest.mark.peers
def test_the_picture_has_a_lane_for_each_worker(tmp_path):
    found = profiled(Shared(slow(0.002, 0.004) * 3, 3), 20)
    found.plot(tmp_path / "steps.png")
    found.plot(str(tmp_path / "steps.svg"))
    assert (tmp_path / "steps.png").read_bytes().startswith(b"\x89PNG")
    drawn = (tmp_path / "steps.svg").read_text()
    assert all(f"worker {worker}" in drawn for worker in range(3))
    assert drawn.count("#1f77b4") > 20 and drawn.count("#ff7f0e") > 6  # Steps and resets.


@pytest.mark.peers
def test_under_the_wrappers_of_stable_baselines():
    from stable_baselines3.common.vec_env import VecNormalize

    from vecenv.compat import sb3

    assert profiled(VecNormalize(sb3.SubprocVecEnv(slow(0.01) * 2)), 2).step_seconds.all()
