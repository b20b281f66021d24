"""The errors of a first hour with an odd env say what to change."""

import functools
import traceback

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests import toy_envs
from tests.support import run_script
from tests.toy_envs import Counter, Fixed, OldEnv, Skirmish, counters, fixed

_BOX = spaces.Box(0, 1, (2,))


class Spaceless:
    reset = step = None


@pytest.mark.parametrize(
    ("env_fns", "remedy"),
    [
        ([Counter()], "lambda: gymnasium.make"),
        ([Spaceless], "Set both in its constructor"),
        ([Skirmish], "MarkovVectorEnv"),
        ([lambda: vecenv.SyncVectorEnv(counters(2))], "ConcatVectorEnv"),
        ([functools.partial(OldEnv, 0, _BOX)], "vecenv.compat.gym21"),
        (fixed("space", [_BOX, spaces.Box(0, 2, (2,))]), "observation_mode='different'"),
        (fixed("space", [_BOX, spaces.Box(0, 1, (3,))]), "Wrap the envs"),
        (fixed("action_space", [_BOX, spaces.Discrete(2)]), "Wrap the envs"),
        (fixed("observation", [np.ones(3)], space=_BOX), "Correct the env's space"),
        (fixed("observation", [0.5]), "a dtype that holds it"),
        (fixed("info", [[1]]), "info must be a dict"),
    ],
)
def test_an_odd_env(env_fns, remedy):
    with pytest.raises((TypeError, ValueError, RuntimeError, AttributeError)) as caught:
        envs = vecenv.SyncVectorEnv(env_fns)
        envs.reset()
        envs.step(envs.action_space.sample())
    assert remedy in " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert ("'different'" in str(caught.value)) == ("different" in remedy)


def test_a_step_with_four_results():
    class Old(Counter):
        def step(self, action):
            return super().step(action)[1:]

    with pytest.raises(ValueError, match=r"step of env 0 must return.*gym21"):
        vecenv.SyncVectorEnv([Old]).step([0])


def test_an_env_that_starts_a_child():
    with vecenv.AsyncVectorEnv(counters(1)) as envs, pytest.raises(AssertionError) as caught:
        envs.call("run", toy_envs.start_helper)
    assert "pass the vector env `daemon=False`" in "".join(traceback.format_exception(caught.value))


def test_an_id_that_is_registered_under_the_guard(tmp_path):
    body = """
        gymnasium.register("Mine-v0", Counter)
        vecenv.make_vec("Mine-v0", 1, "async", {"context": "spawn"}).close()
        print("make_vec works")
        vecenv.AsyncVectorEnv([lambda: gymnasium.make("Mine-v0")], context="spawn")
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "make_vec works\n" and "Register it at the top" in result.stderr


def test_gyms_spaces_point_to_the_gym_fronts():
    class Box:
        __module__ = "gym.spaces.box"

    with pytest.raises(TypeError, match=r"vecenv\.compat\.gym26"):
        vecenv.SyncVectorEnv([lambda: Fixed(space=Box())])


def test_keywords_and_envs_that_make_vec_does_not_give():
    with pytest.raises(TypeError) as caught:
        vecenv.make_vec("CartPole-v1", 2, "sync", num_workers=2)
    assert "`vector_kwargs`" in caught.value.__notes__[0]
    with pytest.raises(TypeError, match="`num_envs` must be an integer"):
        vecenv.make_vec("CartPole-v1", 2.0, "sync")
    with pytest.raises(TypeError, match="`wrappers` must be a list"):
        vecenv.make_vec("CartPole-v1", 2, "sync", wrappers=vecenv.wrappers.TorchWrapper)
    native = vecenv.make_vec("CartPole-v1", 2)
    for call in (
        lambda: vecenv.save_state(native),
        lambda: vecenv.rollout(native, len, 1),
        lambda: vecenv.collect(native, len, episode_seeds=[0]),
    ):
        with pytest.raises(TypeError, match="unless you name a mode"):
            call()


def test_arguments_for_each_env_as_numpy_gives_them():
    envs = vecenv.SyncVectorEnv(counters(3))
    envs.reset(options=np.array([{"level": level} for level in range(3)]))
    chosen = envs.select(np.where([True, False, True]))
    assert chosen.get_attr("last_options") == ({"level": 0}, {"level": 2})
    with pytest.raises(TypeError, match="`options` must be a dict"):
        envs.set_autoreset(options="hard")
    with pytest.raises(TypeError, match="`length` is not callable"):
        envs.call_each("length", [1, 2, 3])
