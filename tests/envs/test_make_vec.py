import contextlib
import inspect
import os

import gymnasium
import pytest
from gymnasium.wrappers import TimeAwareObservation

import vecenv
from tests.support import assert_same_rollout
from tests.toy_envs import Counter
from vecenv._engine import has_gil

gymnasium.register("Sleeper-v0", "tests.toy_envs:Counter", kwargs={"delay": 0.01})


def test_has_gymnasiums_signature():
    ours, theirs = (
        inspect.signature(module.make_vec).parameters.values() for module in (vecenv, gymnasium)
    )
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize(
    ("mode", "cls"),
    [
        (None, vecenv.SyncVectorEnv),
        (gymnasium.VectorizeMode.SYNC, vecenv.SyncVectorEnv),
        ("async", vecenv.AsyncVectorEnv),
        ("shared_memory", vecenv.SharedMemoryVectorEnv),
        pytest.param("ray", vecenv.RayVectorEnv, marks=pytest.mark.ray),
    ],
)
def test_modes(mode, cls):
    arguments = {
        "vector_kwargs": {"autoreset_mode": "SameStep"},
        "wrappers": [TimeAwareObservation],
        "g": 3.0,
    }
    theirs = gymnasium.make_vec("Pendulum-v1", 3, "sync", **arguments)
    with (
        vecenv.make_vec("Pendulum-v1", 3, mode, **arguments) as ours,
        vecenv.make_vec(ours.spec) as again,
    ):
        assert type(ours) is type(again) is cls
        assert {**ours.spec.kwargs, "vectorization_mode": "sync"} == theirs.spec.kwargs
        assert_same_rollout(again, theirs, 5)


def test_an_envs_own_vector_entry_point_wins():
    ours, theirs = vecenv.make_vec("CartPole-v1", 3), gymnasium.make_vec("CartPole-v1", 3)
    assert type(ours) is type(theirs)
    assert ours.spec == theirs.spec


def test_ids():
    assert vecenv.make_vec("gymnasium.envs:Pendulum-v1").spec.id == "Pendulum-v1"
    with pytest.warns(UserWarning, match="latest"):
        assert vecenv.make_vec("Pendulum").spec.id == "Pendulum-v1"
    with pytest.raises(gymnasium.error.NameNotFound):
        vecenv.make_vec("Nothing-v0")
    with pytest.raises(ValueError, match="shared_memory"):
        vecenv.make_vec("Pendulum-v1", 2, "threads")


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
