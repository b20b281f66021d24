"""With `episode_seeds`, the episodes do not depend on the number of envs."""

import copy
import functools
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.wrappers import vector

import vecenv
from tests.policy.modes import each_mode
from tests.support import assert_identical
from tests.toy_envs import Counter, uneven_counters
from vecenv import SyncVectorEnv, collect

_SEEDS = range(7)


def _cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=30)


def _policy(observations):
    return (observations[:, 2] > 0).astype(int)


def _play(envs):
    episodes = collect(envs, _policy, episode_seeds=_SEEDS)
    return [(episode.observations, episode.rewards) for episode in episodes]


def _plain_loop(env, seed):
    observations, rewards, flags = [env.reset(seed=seed)[0]], [], []
    while not any(flags):
        observation, reward, *flags, _ = env.step(_policy(observations[-1][None])[0])
        observations.append(observation)
        rewards.append(reward)
    return np.array(observations), np.array(rewards)


def _statistics(env):
    return copy.deepcopy([vars(env.return_rms), vars(env.env.obs_rms), env.update_running_mean])


@pytest.mark.filterwarnings("error:.*learning")
@pytest.mark.parametrize("num_envs", [1, 3, 8])
def test_vector_normalisers_are_frozen_and_left_as_they_were(num_envs):
    def build(count):
        return vector.NormalizeReward(
            vector.NormalizeObservation(SyncVectorEnv([_cartpole] * count))
        )

    trained, envs = build(2), build(num_envs)
    collect(trained, _policy, n_episode=6, seed=0)
    envs.return_rms, envs.env.obs_rms = trained.return_rms, trained.env.obs_rms
    before, results = _statistics(envs), _play(envs)
    np.testing.assert_equal(_statistics(envs), before)
    assert not envs.accumulated_reward.any() and envs.env.update_running_mean
    envs.env.update_running_mean = False
    single = wrappers.TransformObservation(_cartpole(), envs.env.observations, None)
    for seed, (observations, rewards) in zip(_SEEDS, results, strict=True):
        assert_identical(observations, _plain_loop(single, seed)[0])
        np.testing.assert_allclose(rewards, 1 / np.sqrt(envs.return_rms.var + envs.epsilon))


def _normalised():
    env = wrappers.NormalizeReward(wrappers.NormalizeObservation(_cartpole()))
    _plain_loop(env, 99)
    return env


@each_mode
def test_each_envs_own_normalisers_are_frozen_too(backend, mode):
    envs, single = backend([_normalised] * 3, autoreset_mode=mode), _normalised()
    single.update_running_mean = single.env.update_running_mean = False
    assert_identical(_play(envs), [_plain_loop(single, seed) for seed in _SEEDS])
    assert envs.get_attr("update_running_mean") == (True,) * 3
    assert [each.count for each in envs.get_attr("obs_rms")] == [single.env.obs_rms.count] * 3


class Draws(Counter):
    """Draws from the global generators after so many steps, or for -1 in its reset too."""

    def __init__(self, after=0):
        super().__init__()
        self.after = after

    def reset(self, *, seed=None, options=None):
        self.length, self.state[1] = self.after + (seed or 0) % 3 + 1, 0
        if self.after < 0:
            self.length = random.randint(1, 3)
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, *rest = super().step(action)
        draws = observation[2] > self.after
        return observation, np.random.normal() + random.random() if draws else 0.0, *rest


@each_mode
@pytest.mark.parametrize(
    "after", [-1, *(pytest.param(n, marks=pytest.mark.thorough) for n in (0, 40))]
)
def test_global_draws_follow_from_the_tasks_seed(workers, mode, after):
    make, before = functools.partial(Draws, after), (random.getstate(), np.random.get_state())
    expected = _play(make())
    assert len({rewards[-1] for _, rewards in expected}) == len(_SEEDS)
    assert_identical(_play(SyncVectorEnv([make] * 3, autoreset_mode=mode)), expected)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)
    assert_identical(_play(workers([make] * 3, autoreset_mode=mode)), expected)


def test_so_they_do_in_a_pool():
    with vecenv.AsyncPool([Draws] * 3, 2, 2) as pool:
        assert_identical(_play(pool), _play(Draws()))


def test_afterwards_the_sync_class_draws_from_the_callers_generators_again():
    _play(envs := SyncVectorEnv([Draws]))
    rewards = []
    for each in (envs, gymnasium.vector.SyncVectorEnv([Draws])):
        np.random.seed(1)
        random.seed(1)
        each.reset()
        rewards.append(each.step([0])[1])
    assert_identical(*rewards)


@pytest.mark.parametrize("after", [0, 40])
@pytest.mark.parametrize("is_pool", [False, True])
def test_threads_refuse_an_env_that_draws_from_them(is_pool, after):
    pool = functools.partial(vecenv.AsyncPool, batch_size=1, backend="thread")
    with (
        (pool if is_pool else vecenv.ThreadVectorEnv)(
            [functools.partial(Draws, after)] * 2
        ) as envs,
        pytest.raises(ValueError, match=r"global generator.*self\.np_random"),
    ):
        _play(envs)


@pytest.mark.parametrize("is_pool", [False, True])
def test_but_not_a_policy_that_does(is_pool):
    pool = functools.partial(vecenv.AsyncPool, batch_size=1, backend="thread")
    with (pool if is_pool else vecenv.ThreadVectorEnv)([Counter] * 2) as envs:
        episodes = collect(envs, lambda r: np.random.randint(9, size=len(r)), episode_seeds=_SEEDS)
    assert len(episodes) == len(_SEEDS)


@each_mode
def test_unlike_envs_take_the_seeds_in_turn(backend, mode):
    episodes = collect(
        backend(uneven_counters(1, 9), autoreset_mode=mode), _policy, episode_seeds=range(10, 17)
    )
    assert [(e.seed, e.env_id) for e in episodes] == [(10 + k, k % 2) for k in range(7)]


def test_the_envs_of_make_vec_are_alike():
    episodes = collect(
        vecenv.make_vec("CartPole-v1", 2, "sync"),
        lambda rows, env_ids: np.where(env_ids, 0, _policy(rows)),
        episode_seeds=range(4),
        inputs=["env_ids"],
    )
    assert [episode.env_id for episode in episodes] == [0, 1, 1, 1]
