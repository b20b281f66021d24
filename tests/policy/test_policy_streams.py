"""A rollout's policy has its own random streams, and leaves the caller's generators alone."""

import itertools
import random
import sys

import numpy as np
import pytest

import vecenv
from tests.toy_envs import Counter
from vecenv import collect, rollout
from vecenv._engine.streams import uncounted


def _draws():
    return [np.random.random(), random.random()]


class DrawsLate(Counter):
    def __init__(self, first_draw=20, length=10**6):
        super().__init__(length=length)
        self.first_draw = first_draw

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"draws": np.array(_draws())} if self.state[2] > self.first_draw else {}


def _drawing(rows):
    return [0] * len(rows), {"draws": [_draws() for _ in rows]}


def _quiet(rows):
    return [0] * len(rows), {}


def _env_draws(envs, policy, seed):
    steps = rollout(envs, policy, 4, seed=seed, extras=True)
    return [infos["draws"] for infos in steps.infos], steps.extras.get("draws")


@pytest.mark.parametrize("policy", [_quiet, _drawing])
@pytest.mark.parametrize("kind", ["sync", "packed", "alone"])
def test_a_seed_repeats_the_policys_draws_but_never_the_envs_late_ones(kind, policy):
    if kind == "sync":
        envs = vecenv.SyncVectorEnv([DrawsLate] * 4)
    else:
        envs = vecenv.AsyncVectorEnv([DrawsLate] * 4, num_workers=2 if kind == "packed" else 4)
    with envs:
        envs.reset(seed=0)
        rollout(envs, _quiet, 20, seed=1, extras=True)
        of_envs, of_policy = zip(*(_env_draws(envs, policy, 1) for _ in range(8)), strict=True)
    assert len(np.unique(of_envs)) == 2 * 128
    if policy is _drawing:
        assert len(np.unique(of_policy)) == 2 * 16 and not np.isin(of_policy, of_envs).any()


@pytest.mark.parametrize("first_draw", [0, 20])
def test_the_envs_draw_in_a_rollout_what_they_would_in_steps(first_draw):
    def draws(run):
        env_fns = [lambda: DrawsLate(first_draw)] * 2
        with uncounted(), vecenv.AsyncVectorEnv(env_fns, num_workers=1) as envs:
            envs.reset(seed=0)
            return run(envs)["draws"].tolist(), envs.step([0, 0])[4]["draws"].tolist()

    expected = draws(lambda envs: [envs.step([0, 0]) for _ in range(24)][-1][4])
    assert draws(lambda envs: rollout(envs, _drawing, 24, extras=True).infos[-1]) == expected


def _interrupted(work, point):
    """Raise KeyboardInterrupt at that one of the places where Python may run a signal handler.

    Those are the start of a function and the return from a call. Returns whether it got there.
    """
    events = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == point:
            raise KeyboardInterrupt  # Python also removes this profiler.

    try:
        sys.setprofile(interrupt)
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return next(events) > point


def _callers_generators():
    _, words, *rest = np.random.get_state()
    return np.random.get_bit_generator(), words.tobytes(), rest, random.getstate()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore:coroutine")
@pytest.mark.parametrize("function", [collect, rollout])
def test_ctrl_c_at_any_point_leaves_the_callers_generators_as_they_were(function):
    def work():
        if function is collect:
            return collect(envs, _quiet, episode_seeds=[1], extras=True)
        return rollout(envs, _drawing, 2, seed=1, extras=True)

    envs = vecenv.SyncVectorEnv([lambda: DrawsLate(0 if function is collect else 9, length=1)])
    for _ in range(40):  # Afterwards no import, and no watch of the first steps, slows a run.
        envs.reset()
        work()
    np.random.normal()  # NumPy now holds the second normal of a pair.
    before = _callers_generators()
    for point in itertools.count():
        was_interrupted = _interrupted(work, point)
        assert _callers_generators() == before, point
        envs.reset()
        if not was_interrupted:
            break
    assert point > 200
