import collections
import functools
import itertools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical
from tests.toy_envs import Counter, Sampler, one_faulty, uneven_counters


def _next_step_number(observations):
    return observations[:, 2].astype(int) + 1


def _check(episode, number, length):
    steps = list(range(length + 1))
    assert episode.observations.tolist() == [[episode.env_id, number, step, step] for step in steps]
    assert episode.actions.tolist() == episode.rewards.tolist() == steps[1:]
    assert (len(episode), episode.terminated, episode.truncated) == (length, True, False)


@pytest.mark.parametrize("mode", MODES)
def test_short_episodes_are_not_favoured(backend, mode):
    envs = backend(uneven_counters(1, 7, 3), autoreset_mode=mode, copy=False)
    numbers = collections.Counter()
    for episode in vecenv.collect(envs, _next_step_number, n_episode=8):
        _check(episode, numbers[episode.env_id], (1, 7, 3)[episode.env_id])
        numbers[episode.env_id] += 1
    assert numbers == {0: 3, 1: 3, 2: 2}


@pytest.mark.parametrize("mode", MODES)
def test_enough_whole_episodes_for_n_step(mode):
    envs = gymnasium.vector.SyncVectorEnv(uneven_counters(1, 7, 3), autoreset_mode=mode)
    episodes = vecenv.collect(envs, _next_step_number, n_step=13)
    assert collections.Counter(map(len, episodes)) == {1: 5, 7: 1, 3: 2}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("steps_per_form", [1, 300])
def test_long_episodes_are_whole_whatever_form_the_actions_take(mode, steps_per_form):
    forms = itertools.cycle([np.int64, np.ndarray.tolist, np.int32])
    form_of_step = (form for form in forms for _ in range(steps_per_form))
    lengths = 256, 257, 700, 5
    envs = vecenv.SyncVectorEnv(uneven_counters(*lengths), autoreset_mode=mode)
    episodes = vecenv.collect(
        envs, lambda observations: next(form_of_step)(_next_step_number(observations)), n_episode=8
    )
    assert len(episodes) == 8
    for place, episode in enumerate(sorted(episodes, key=lambda episode: episode.env_id)):
        _check(episode, place % 2, lengths[place // 2])
        assert episode.actions.dtype.kind == "i"


def test_a_single_env_is_a_vector_of_one(capsys):
    env = Counter()
    for number, episode in enumerate(
        vecenv.collect(env, _next_step_number, n_episode=2, seed=5, progress=True)
    ):
        _check(episode, number, 3)
    assert (env.np_random_seed, env.closes) == (5, 0)
    assert "2/2" in capsys.readouterr().err


def test_nested_spaces_in_every_mode_and_joined():
    space = spaces.Dict(
        pair=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Text(4)]), count=spaces.Discrete(9)
    )
    joined = []
    for mode in MODES:
        envs = vecenv.SyncVectorEnv(
            [functools.partial(Sampler, space, space)] * 2, autoreset_mode=mode
        )
        episodes = vecenv.collect(envs, lambda observations: observations, n_episode=6, seed=0)
        joined.append(vecenv.join_episodes(sorted(episodes, key=lambda episode: episode.env_id)))
        assert_identical(vars(joined[-1]), vars(joined[0]))
    assert_identical(joined[0].actions, joined[0].observations)
    assert (
        len(joined[0].observations["pair"][1]) == len(joined[0].rewards) == sum(map(len, episodes))
    )


def test_transitions():
    episodes = vecenv.collect(
        vecenv.SyncVectorEnv(uneven_counters(1, 2)), _next_step_number, n_episode=2
    )
    batch = vecenv.join_episodes(episodes)
    assert batch.observations[:, 2].tolist() == [0, 0, 1]
    assert batch.next_observations[:, 2].tolist() == batch.actions.tolist() == [1, 1, 2]
    assert (batch.terminated.tolist(), batch.truncated.any()) == ([True, False, True], False)
    assert batch.env_ids.tolist() == [0, 1, 1]


def test_stored_episodes_name_only_public_classes():
    (episode,) = vecenv.collect(Counter(), _next_step_number, n_episode=1)
    stored = pickle.dumps((episode, vecenv.join_episodes([episode])), protocol=0)
    assert b"vecenv." not in stored
    loaded, batch = pickle.loads(stored)
    assert len(batch) == len(episode)
    assert_identical(vars(vecenv.join_episodes([vecenv.Episode(**vars(loaded))])), vars(batch))


@pytest.mark.parametrize("mode", MODES)
def test_a_restart_truncates_an_episode_at_its_last_real_step(mode):
    env_fns = one_faulty(toy_envs.kill, count=1, at=0)
    with vecenv.AsyncVectorEnv(env_fns, on_failure="restart", autoreset_mode=mode) as envs:
        episodes = vecenv.collect(envs, _next_step_number, n_episode=2)
    assert [(episode.truncated, episode.restarted) for episode in episodes] == [(True, True)] * 2
    for episode in episodes:
        assert episode.observations[:, 2].tolist() == list(range(9))
        assert episode.actions.tolist() == episode.rewards.tolist() == list(range(1, 9))


def test_an_episode_lost_in_its_first_step_is_not_one():
    actions = itertools.chain([9], itertools.repeat(1))
    env_fns = one_faulty(toy_envs.kill, count=1, at=0)
    with vecenv.AsyncVectorEnv(env_fns, on_failure="restart") as envs:
        (episode,) = vecenv.collect(envs, lambda _: [next(actions)], n_episode=1)
    assert (len(episode), episode.restarted) == (100, False)


@pytest.mark.parametrize(
    "amounts", [{}, {"n_step": 1, "n_episode": 1}, {"n_step": 0}, {"n_episode": 1.5}]
)
def test_bad_amounts(amounts):
    with pytest.raises(ValueError, match="n_"):
        vecenv.collect(Counter(), _next_step_number, **amounts)
