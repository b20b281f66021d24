"""The oracle is gym 0.23.1."""

import functools

import gym
import gymnasium
import numpy as np
import pytest

from tests.toy_envs import OldEnv
from vecenv.compat import gym21
from vecenv.testing import assert_venvs_equal

pytestmark = [pytest.mark.peers, pytest.mark.gym23]


def _make(env_id):
    env = gym.make(env_id)
    env.action_space.seed(0)
    return env


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
@pytest.mark.parametrize("options", [None, {}, {"shared_memory": False, "num_workers": 2}], ids=str)
def test_equal_to_gym(env_id, options):
    assert gym.__version__ == "0.23.1"
    env_fns = [functools.partial(_make, env_id)] * 3
    ours = (
        gym21.SyncVectorEnv(env_fns)
        if options is None
        else gym21.AsyncVectorEnv(env_fns, **options)
    )
    assert_venvs_equal(ours, gym.vector.SyncVectorEnv(env_fns), 210)


def test_make_and_resets_arguments():
    ours, theirs = (
        module.make("CartPole-v1", 2, True, gym.wrappers.TimeAwareObservation)
        for module in (gym21, gym.vector)
    )
    np.testing.assert_equal(
        ours.reset(seed=4, return_info=True), theirs.reset(seed=4, return_info=True)
    )
    ours.set_attr("level", [1, 2])
    assert ours.get_attr("level") == (1, 2) and ours.get_attr("gravity") == theirs.get_attr(
        "gravity"
    )
    assert isinstance(ours, gym.vector.VectorEnv)
    assert_venvs_equal(ours, theirs, 30)


def test_guards_raise_gyms_errors():
    envs = gym21.make("CartPole-v1", 2)
    with pytest.raises(gym.error.NoAsyncCallError):
        envs.step_wait()
    envs.reset_async()
    with pytest.raises(gym.error.AlreadyPendingCallError):
        envs.step([0, 0])
    envs.reset_wait()
    envs.close()
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.reset()


def test_an_env_with_no_seed_close_or_metadata():
    space = gym.spaces.Box(0, 100, (2,))
    with gym21.AsyncVectorEnv([functools.partial(OldEnv, 0, space)], space, space) as envs:
        envs.seed(0)
        start = envs.reset()
        observations, _, dones, (info,) = envs.step(np.ones((1, 2)))
    assert (
        dones[0]
        and (observations == start).all()
        and (info["terminal_observation"] == start + 1).all()
    )


def test_a_gymnasium_env():
    envs = gym21.SyncVectorEnv([lambda: gymnasium.make("CartPole-v1", max_episode_steps=1)])
    assert isinstance(envs.observation_space, gymnasium.spaces.Box)
    envs.seed(7)
    assert (envs.reset()[0] == gymnasium.make("CartPole-v1").reset(seed=7)[0]).all()
    assert envs.step([0])[3][0]["TimeLimit.truncated"]
