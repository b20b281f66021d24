"""`make_vec(..., "auto")`, which times the backends and takes the fastest."""

import contextlib
import os
import random

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.engine.drawing_envs import Drawer, seed_all
from tests.support import assert_same_rollout
from tests.toy_envs import Counter
from vecenv._engine import has_gil

gymnasium.register("Sleeper-v0", "tests.toy_envs:Counter", kwargs={"delay": 0.01})


def test_auto_gives_the_same_results():
    with vecenv.make_vec("CartPole-v1", 4, "auto") as envs:
        assert envs.spec.kwargs["vectorization_mode"] in (
            "sync",
            "shared_memory",
            *["thread"] * (not has_gil()),
        )
        assert_same_rollout(envs, gymnasium.make_vec("CartPole-v1", 4, "sync"), 30)


def test_auto_gives_envs_that_wait_a_worker_each():
    with vecenv.make_vec("Sleeper-v0", 8, "auto") as envs:
        assert envs.num_workers == 8


@pytest.mark.parametrize(
    ("keywords", "cls"),
    [({}, vecenv.SyncVectorEnv), ({"on_failure": "restart"}, vecenv.SharedMemoryVectorEnv)],
)
def test_auto_uses_a_worker_for_one_env_only_if_asked_for_what_workers_offer(keywords, cls):
    with contextlib.closing(vecenv.make_vec("CartPole-v1", 1, "auto", keywords)) as envs:
        assert type(envs) is cls


class Emulator(Counter):
    """Allows one instance per process."""

    pid = None

    def __init__(self, crashes):
        super().__init__()
        if Emulator.pid == os.getpid():
            os._exit(1) if crashes else {}["only one emulator per process"]
        Emulator.pid = os.getpid()


gymnasium.register("Emulator-v0", Emulator)


@pytest.mark.parametrize("crashes", [False, True])
def test_auto_gives_a_lone_emulator_a_process_each(crashes):
    with vecenv.make_vec("Emulator-v0", 5, "auto", crashes=crashes) as envs:
        assert envs.num_workers == 5 and envs.reset()[0].shape == (5, 4)


class Crowded(Counter):
    """Is rewarded for the steps of every copy in its process."""

    steps = 0

    def step(self, action):
        Crowded.steps += 1
        observation, _, *rest = super().step(action)
        return observation, float(Crowded.steps), *rest


gymnasium.register("Crowded-v0", Crowded)
gymnasium.register("Drawer-v0", Drawer, disable_env_checker=True)


@pytest.mark.parametrize(
    ("env_id", "keywords"), [("Crowded-v0", {}), ("Drawer-v0", {"kind": "normal", "seeds": True})]
)
def test_auto_chooses_a_class_on_which_an_env_does_as_it_does_alone(env_id, keywords):
    with (
        contextlib.closing(gymnasium.make_vec(env_id, 4, "async", **keywords)) as theirs,
        vecenv.make_vec(env_id, 4, "auto", **keywords) as ours,
    ):
        assert assert_same_rollout(ours, theirs, 20)


@pytest.mark.parametrize(
    ("env_id", "keywords"), [("CartPole-v1", {}), ("Drawer-v0", {"kind": "gauss", "starts": 1})]
)
def test_the_trial_leaves_the_callers_generators_as_they_were(env_id, keywords):
    seed_all(0)
    expected = np.random.normal(), np.random.normal(), random.random()
    seed_all(0)
    first = np.random.normal()
    vecenv.make_vec(env_id, 4, "auto", **keywords).close()
    assert (first, np.random.normal(), random.random()) == expected
