import collections
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import MODES
from tests.toy_envs import Counter, Fixed, counters, fixed
from vecenv.compat import baselines, gym21, gym26, tianshou
from vecenv.testing import assert_venvs_equal


class Altered(Counter):
    """Env 1, with one part of the result of its fifth step changed."""

    def __init__(self, part, change):
        super().__init__(1, length=99)
        self.part, self.change = part, change

    def step(self, action):
        result = list(super().step(action))
        if self.state[2] == 5:
            result[self.part] = self.change(result[self.part])
        return tuple(result)


def _pair(cls, part, change):
    env_fns = counters(3, length=99)
    return cls(env_fns), cls([env_fns[0], functools.partial(Altered, part, change), env_fns[2]])


@pytest.mark.parametrize(
    "cls",
    [
        vecenv.SyncVectorEnv,
        gym21.SyncVectorEnv,
        gym26.SyncVectorEnv,
        baselines.DummyVecEnv,
        tianshou.DummyVectorEnv,
    ],
)
@pytest.mark.parametrize(
    ("part", "change", "text"),
    [
        (0, lambda state: state + 1, r"observation: array\(\[1.*!= array\(\[ ?2"),
        (1, lambda reward: -1.5, r"reward: .* != .*-1\.5"),
        (4, lambda info: {"t": 77}, r"info\['t'\]: .*5.* != .*77"),
        (4, lambda info: {**info, "more": 1}, r"info\['more'\]: <missing> != .*1"),
    ],
)
def test_the_first_difference_is_named_in_each_dialect(cls, part, change, text):
    with pytest.raises(AssertionError, match=f"At step 4, env 1 differs in {text}"):
        assert_venvs_equal(*_pair(cls, part, change), 9)


@pytest.mark.parametrize(("part", "name"), [(2, "terminated"), (3, "truncated")])
def test_flags_and_both_are_closed(part, name):
    pair = _pair(vecenv.SyncVectorEnv, part, lambda flag: True)
    with pytest.raises(
        AssertionError, match=f"step 4, env 1 differs in {name}: .*False.* != .*True"
    ):
        assert_venvs_equal(*pair, 9)
    assert pair[0].closed and pair[1].closed


def test_tolerance_and_ignored_keys():
    def nudged():
        return _pair(vecenv.SyncVectorEnv, 1, lambda reward: reward + 1e-9)

    with pytest.raises(AssertionError, match="reward"):
        assert_venvs_equal(*nudged(), 9)
    assert_venvs_equal(*nudged(), 9, atol=1e-6)
    assert_venvs_equal(*_pair(vecenv.SyncVectorEnv, 4, lambda info: {}), 9, ignore_info_keys=["t"])


def test_spaces_sizes_dtypes_and_nested_keys():
    nested = spaces.Dict(a=spaces.Discrete(5), b=spaces.Discrete(5))
    for one, other, text in [
        ([Fixed], [Fixed] * 2, "number of envs differs: 1 != 2"),
        ([Fixed], [Counter], "observation space differs"),
        ([Fixed], fixed("action_space", [spaces.Discrete(3)]), "action space differs"),
        (fixed("info", [{"x": 1}]), fixed("info", [{"x": 1.0}]), r"dtype of info\['x'\]"),
        (
            *(fixed("observation", [{"a": 1, "b": b}], space=nested) for b in (2, 3)),
            r"first reset, env 0 .*\['b'\]",
        ),
    ]:
        with pytest.raises(AssertionError, match=text):
            assert_venvs_equal(vecenv.SyncVectorEnv(one), vecenv.SyncVectorEnv(other), 1)


@pytest.mark.parametrize("mode", MODES)
def test_equal_envs_pass_and_were_driven(mode):
    env_fns = [*counters(1), lambda: Altered(1, lambda reward: np.nan)]
    theirs = gymnasium.vector.AsyncVectorEnv(
        [lambda fn=fn: _Copies(fn()) for fn in env_fns], autoreset_mode=mode
    )
    ours = vecenv.SyncVectorEnv(env_fns, autoreset_mode=mode)
    assert_venvs_equal(ours, theirs, 20, seed=3)
    assert (ours.envs[1].state[2], ours.envs[1].np_random_seed) == (20, 4)


class _Copies(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation.copy()


def test_dialects_must_match():
    with pytest.raises(TypeError, match="Gymnasium and baselines"):
        assert_venvs_equal(vecenv.SyncVectorEnv([Counter]), baselines.DummyVecEnv([Counter]), 1)


class _Plain:
    def __init__(self, history):
        self.history = history


def test_objects_are_compared_by_what_they_hold():
    def envs(last):
        return vecenv.SyncVectorEnv(
            fixed("info", [{"x": _Plain(collections.deque([np.array([1, last])]))}])
        )

    assert_venvs_equal(envs(2), envs(2), 1)
    with pytest.raises(AssertionError, match=r"info\['x'\]\['history'\]\[0\]"):
        assert_venvs_equal(envs(2), envs(3), 1)
