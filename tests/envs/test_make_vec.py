import inspect

import gymnasium
import pytest
from gymnasium.wrappers import TimeAwareObservation

import vecenv
from tests.support import assert_same_rollout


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
