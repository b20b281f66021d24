"""The oracle is MO-Gymnasium."""

import functools

import mo_gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from mo_gymnasium.wrappers import LinearReward
from mo_gymnasium.wrappers.vector import MOSyncVectorEnv

import vecenv
from tests.support import MODES, assert_identical, assert_resumes, assert_same_rollout
from tests.toy_envs import Counter, Fixed

pytestmark = pytest.mark.peers

_treasure = functools.partial(mo_gymnasium.make, "deep-sea-treasure-v0")


def _scalarised():
    return LinearReward(_treasure(), np.array([1.0, 0.5]))


def _dive(observations):
    return np.where(observations[:, 1] < 2, 3, 1)


def test_equal_to_mo_gymnasium(backend):
    envs, peer = backend([_treasure] * 3), MOSyncVectorEnv([_treasure] * 3)
    assert envs.reward_space == peer.reward_space
    assert assert_same_rollout(envs, peer, 40)
    assert_resumes(envs, vecenv.SyncVectorEnv([_treasure] * 3))


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize(("env_fn", "shape"), [(_treasure, (2,)), (_scalarised, ())])
def test_collect_and_rollout(backend, mode, env_fn, shape):
    envs, env = backend([env_fn] * 3, autoreset_mode=mode), env_fn()
    observation, expected, over = env.reset(seed=0)[0], [], False
    while not over:
        observation, reward, over, *_ = env.step(_dive(observation[None])[0])
        expected.append(reward)
    envs.reset(seed=0)
    rewards = vecenv.rollout(envs, _dive, len(expected)).rewards
    assert rewards.shape == (len(expected), 3, *shape)
    episodes = vecenv.collect(envs, _dive, episode_seeds=range(4))
    for earned in (rewards[:, 1], *(episode.rewards for episode in episodes)):
        np.testing.assert_array_equal(earned, expected)
    assert vecenv.join_episodes(episodes).rewards.shape == (4 * len(expected), *shape)


def test_a_pool_a_view_and_joined_envs():
    first_step = MOSyncVectorEnv([_treasure] * 2)
    first_step.reset()
    expected = first_step.step(np.array([1, 3]))[1]
    with vecenv.AsyncPool([_treasure] * 2, 2, 1) as pool:
        pool.async_reset()
        assert_identical(pool.step([1, 3], pool.recv()[4]["env_id"])[1], expected)
    joined = vecenv.ConcatVectorEnv([lambda: vecenv.SyncVectorEnv([_treasure])] * 3)
    joined.reset()
    assert_identical(joined.select([2, 0]).step(np.array([1, 3]))[1], expected)


def test_rewards_that_do_not_fit():
    def env_fn(reward):
        env = Fixed(reward=reward)
        env.reward_space = spaces.Box(0, 9, (2,))
        return env

    for rewards, text in [([[1, 2], [1, 2, 3]], "env 1 has shape"), ([[1, 2], 1], "env 1 is one")]:
        envs = vecenv.SyncVectorEnv([functools.partial(env_fn, reward) for reward in rewards])
        with pytest.raises(ValueError, match=text):
            envs.step([0, 0])
    with pytest.raises(ValueError, match="give the env a `reward_space`"):
        vecenv.SyncVectorEnv([lambda: Fixed(reward=[1, 2])]).step([0])


class Sparse(Counter):
    """A vector in its first step, and then plain numbers."""

    reward_space = spaces.Box(0, 9, (2,))

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, np.array([1.0, 2.0]) if observation[2] == 1 else reward, *rest


def test_a_plain_zero_among_vectors():
    envs, peer = vecenv.SyncVectorEnv([Sparse]), MOSyncVectorEnv([Sparse])
    envs.reset(), peer.reset()
    for _ in range(5):
        assert_identical(envs.step(np.array([0]))[1], peer.step(np.array([0]))[1])
    with pytest.raises(ValueError, match="env 0 is one number"):
        vecenv.rollout(envs, lambda _: [7], 1)


def test_the_shape_outlasts_a_restart():
    with vecenv.AsyncVectorEnv([_treasure], shared_memory=False, on_failure="restart") as envs:
        envs.reset()
        envs.step([3])
        envs.processes[0].kill()
        assert [envs.step([3])[1].shape for _ in range(3)] == [(1, 2)] * 3


def test_a_wrapped_inner_env():
    inner = lambda: vecenv.wrappers.ActionLimit(vecenv.SyncVectorEnv([_treasure] * 2), 9)  # noqa: E731
    envs = vecenv.ConcatVectorEnv([inner] * 2)
    envs.reset()
    assert envs.step(np.array([1] * 4))[1].shape == (4, 2)
