"""Saving some envs, and loading them into others."""

import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.checkpoint.checkpoint_envs import holding
from tests.support import MODES, assert_identical
from tests.toy_envs import Counter, counters
from vecenv import SyncVectorEnv, load_state, save_state

_CARTPOLE = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=6)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.everywhere
def test_one_env_fills_a_selection_and_the_others_go_on(backend, mode):
    envs = backend([_CARTPOLE] * 5, autoreset_mode=mode)
    untouched = SyncVectorEnv([_CARTPOLE] * 5, autoreset_mode=mode)
    for each in (envs, untouched):
        each.reset(seed=0)
        each.step([0, 1, 0, 1, 0])
    load_state(envs.select([4, 0, 2]), save_state(envs.select([1])))
    for step in range(15):
        ours, theirs = (each.step([step % 2] * 5)[:4] for each in (envs, untouched))
        assert_identical(ours, tuple(field[[1, 1, 1, 3, 1]] for field in theirs))


def test_the_order_is_the_selections_and_the_target_may_be_another(backend):
    source, target = SyncVectorEnv(counters(4, length=9)), backend(counters(3, length=9))
    source.reset()
    target.reset()
    source.step([1, 2, 3, 4])
    load_state(target.select([2, 0]), save_state(source.select([3, 1])))
    kept = target.reset(options={"reset_mask": np.arange(3) == 1})[0]
    assert kept[:, [0, 3]].tolist() == [[1, 2], [1, 0], [3, 4]]
    assert target.get_attr("index") == (1, 1, 3)
    load_state(target, save_state(source.select([2, 1, 0])))
    assert target.get_attr("index") == (2, 1, 0)


def test_what_travels_with_an_env(backend):
    envs = backend(counters(3, length=9))
    envs.reset()
    envs.select([0]).set_attr("length", 1)
    envs.select([0]).set_autoreset(seed=7, options={"level": 2})
    envs.step([1, 1, 1])
    load_state(envs.select([1, 2]), save_state(envs.select([0])))
    envs.select([2]).set_autoreset(seed=8)
    assert envs.step([5, 5, 5])[0][:, 1:].tolist() == [[1, 0, 0]] * 3
    assert (envs.np_random_seed, envs.get_attr("length")) == ((7, 7, 8), (1, 1, 1))
    assert envs.get_attr("last_options") == ({"level": 2},) * 3


def test_a_halted_env_travels_and_a_sound_one_frees_its_target():
    envs = SyncVectorEnv([lambda: Counter(length=1), Counter, Counter], autoreset_mode="Disabled")
    envs.reset()
    envs.step([1, 1, 1])
    halted, running = (save_state(envs.select([at])) for at in (0, 1))
    load_state(envs.select([2]), halted)
    load_state(envs.select([0]), running)
    with pytest.raises(ResetNeeded, match="env 2 has"):
        envs.step([1, 1, 1])


def test_copies_share_only_what_the_original_shared():
    data = np.zeros(1 << 18)
    envs = SyncVectorEnv(holding(lambda env: ((data, np.zeros(1 << 18), np.zeros(2)), id), 4))
    load_state(envs.select([1, 2]), save_state(envs.select([0])))
    first, second = (env.held for env in envs.envs[1:3])
    assert list(map(np.shares_memory, first, second)) == [True, False, False]


def test_other_counts_and_wrappers_are_refused():
    envs = SyncVectorEnv(counters(4))
    two, one = save_state(envs.select([0, 1])), save_state(envs.select([0]))
    for target, state in [(envs.select([0, 1, 2]), two), (envs.select([3]), two), (envs, one)]:
        with pytest.raises(ValueError, match="other envs: its number of envs"):
            load_state(target, state)
    wrapped = vecenv.VectorWrapper(envs)  # Held, as on Gymnasium 1.1 its `__del__` closes the envs.
    with pytest.raises(ValueError, match=r"lacks the state of VectorWrapper.*select"):
        load_state(wrapped, save_state(envs.select(range(4))))
    load_state(envs.select([1, 2]), save_state(SyncVectorEnv([lambda: Counter(9)])))
    assert envs.get_attr("index") == (0, 9, 9, 3)


def test_the_rows_of_an_inner_env_go_together():
    def inner(first, count):
        return lambda: SyncVectorEnv([lambda at=at: Counter(first + at) for at in range(count)])

    with vecenv.ConcatVectorEnv([inner(0, 2), inner(10, 2), inner(20, 1)], 2) as envs:
        envs.reset()
        load_state(envs.select([2, 3]), state := save_state(envs.select([0, 1])))
        assert envs.step([1] * 5)[0][:, 0].tolist() == [0, 1, 0, 1, 20]
        with pytest.raises(ValueError, match="other envs"):
            load_state(envs.select([4]), state)
