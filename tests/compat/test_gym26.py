"""The oracle is gym 0.26.2."""

import functools

import gym
import gymnasium
import numpy as np
import pytest

import vecenv
from tests.support import assert_identical
from tests.toy_envs import OldEnv, Sampler
from vecenv.compat import gym26
from vecenv.testing import assert_venvs_equal

pytestmark = pytest.mark.peers

# gym's checker needs `np.bool8`, which NumPy 2 has dropped.
_UNCHECKED = {"disable_env_checker": True}


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi-v3"])
@pytest.mark.parametrize("options", [None, {}, {"shared_memory": False, "num_workers": 2}], ids=str)
def test_equal_to_gym(env_id, options):
    assert gym.__version__ == "0.26.2"
    env_fns = [functools.partial(gym.make, env_id, max_episode_steps=15, **_UNCHECKED)] * 3
    ours = (
        gym26.SyncVectorEnv(env_fns)
        if options is None
        else gym26.AsyncVectorEnv(env_fns, **options)
    )
    assert isinstance(ours.action_space, gym.Space)
    assert_venvs_equal(ours, gym.vector.SyncVectorEnv(env_fns), 50)


def test_infos_have_gyms_layout():
    def build():
        env = Sampler(gymnasium.spaces.Discrete(9))
        env.observation_space, env.action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)
        return env

    ours, theirs = gym26.SyncVectorEnv([build] * 3), gym.vector.SyncVectorEnv([build] * 3)
    assert_identical(ours.reset(seed=0), theirs.reset(seed=0))
    for _ in range(30):
        assert_identical(ours.step([0, 1, 0]), theirs.step([0, 1, 0]))


def test_make():
    arguments = ("CartPole-v1", 2, False, [gym.wrappers.TimeAwareObservation], True)
    ours = gym26.make(*arguments)
    assert [type(env) for env in ours.envs] == [gym.wrappers.TimeAwareObservation] * 2
    assert_venvs_equal(ours, gym.vector.make(*arguments), 30)
    with gym26.make("Taxi-v4", 2, num_workers=1) as envs:
        assert isinstance(envs.single_action_space, gymnasium.Space)


def test_a_cleanrl_style_loop_on_gymnasium_envs():
    def build():
        return gymnasium.wrappers.RecordEpisodeStatistics(
            gymnasium.make("CartPole-v1", max_episode_steps=2)
        )

    envs = gym26.SyncVectorEnv([build] * 2)
    envs.reset(seed=0)
    assert "final_info" not in envs.step([0, 0])[4]
    assert [info["episode"]["r"] for info in envs.step([0, 0])[4]["final_info"]] == [2, 2]


def test_an_old_env_and_gyms_wrapper():
    envs = gym.wrappers.VectorListInfo(
        gym26.SyncVectorEnv([lambda: OldEnv(0, gym.spaces.Box(0, 100, (2,)))])
    )
    envs.reset(seed=0)
    _, _, terminated, truncated, (info,) = envs.step(np.ones((1, 2)))
    assert (terminated[0], truncated[0], info["final_info"]) == (True, False, {"steps": 1})


def test_guard_errors_are_gyms_and_ours():
    with (
        gym26.make("CartPole-v1", 2, **_UNCHECKED) as envs,
        pytest.raises(gym.error.NoAsyncCallError) as caught,
    ):
        envs.step_wait()
    assert isinstance(caught.value, vecenv.NoAsyncCallError)
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.reset()


def test_given_spaces_must_be_the_envs():
    with pytest.raises(RuntimeError, match="not the one given"):
        gym26.AsyncVectorEnv([lambda: gym.make("CartPole-v1")], gym.spaces.Discrete(2))


def test_replacing_an_env_and_seeding_in_reset_wait():
    def use(module):
        envs = module.make("CartPole-v1", 2, False, **_UNCHECKED)
        envs.envs[0] = gym.wrappers.TransformReward(envs.envs[0], lambda reward: 5 * reward)
        envs.reset_async()
        return envs.reset_wait(seed=0), envs.step([0, 0])

    assert_identical(use(gym26), use(gym.vector))
