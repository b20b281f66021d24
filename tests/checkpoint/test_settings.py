"""A load overrides nothing that the target was built with, unless it is forced."""

import argparse
import dataclasses
import functools
import pathlib

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.checkpoint.surrounded_envs import Reports, future
from tests.support import assert_identical, assert_resumes, play
from vecenv import SyncVectorEnv, load_state, save_state


class Keeps(Reports):
    def __init__(self, given, keep=lambda value: value):
        self.kept = keep(given)

    def advance(self):
        return self.kept


class Logs(Reports):
    def __init__(self, folder, scale=1.0):
        self.path, self.scale = f"{folder}/log.txt", scale

    def advance(self):
        return self.path, self.scale


@dataclasses.dataclass
class Config:
    fee: float


def _prices(seed, size=50):
    return np.random.default_rng(seed).random(size)


def _keeping(make, *keep):
    def factory(number):
        given = make(number)
        return lambda: Keeps(given, *keep)

    return factory


_SETTINGS = {
    "array": _keeping(_prices),
    "data set": _keeping(lambda n: np.full(2_200_000, n / 2), lambda prices: prices[:9]),
    "slice of one array": _keeping(lambda n: _prices(0)[n * 10 :][:10]),
    "copied array": _keeping(_prices, np.copy),
    "converted array": _keeping(_prices, np.float32),
    "list": _keeping(lambda n: _prices(n).tolist()),
    "copied list": _keeping(lambda n: _prices(n).tolist(), list),
    "long list": _keeping(lambda n: _prices(n, 5000).tolist()),
    "long list as array": _keeping(lambda n: _prices(n, 5000).tolist(), np.array),
    "tuple": _keeping(lambda n: (n + 4, n + 4)),
    "number": _keeping(lambda n: n / 10),
    "count": _keeping(lambda n: n),
    "flag": _keeping(lambda n: n == 1),
    "None": _keeping(lambda n: None if n == 1 else 0.5),
    "to None": _keeping(lambda n: None if n == 2 else 0.5),
    "text": _keeping(lambda n: ["", "train", "test"][n]),
    "dict": _keeping(lambda n: {"fee": n / 10}),
    "item of a dict": _keeping(lambda n: {"fee": n / 10}, lambda config: config["fee"]),
    "dataclass": _keeping(lambda n: Config(n / 10)),
    "arguments": _keeping(lambda n: argparse.Namespace(fee=n / 10), lambda given: given.fee),
    "function": _keeping(lambda n: [None, np.tanh, np.sin][n]),
    "folder": lambda n: functools.partial(Logs, f"run{n}"),
    "Path": _keeping(lambda n: pathlib.Path(f"run{n}"), lambda folder: folder / "log.txt"),
    "Gymnasium's wrapper": lambda n: lambda: gymnasium.wrappers.TimeLimit(Logs("a"), n + 1),
}


@pytest.mark.parametrize("setting", _SETTINGS)
def test_other_settings_are_refused_and_the_same_are_not(setting):
    _require_compared(SyncVectorEnv, setting)


@pytest.mark.parametrize("setting", ["array", "folder", "dataclass"])
def test_settings_are_compared_on_every_backend(backend, setting):
    _require_compared(backend, setting)


def _require_compared(backend, setting):
    source, same, other, untouched = (backend([_SETTINGS[setting](n)]) for n in (1, 1, 2, 2))
    for envs in (source, other, untouched):
        envs.reset(seed=0)
    future(source, 1)
    state, expected = save_state(source), future(source)
    load_state(same, state)
    assert future(same) == expected
    with pytest.raises(ValueError, match="force=True"):
        load_state(other, state)
    assert future(other) == future(untouched)
    load_state(other, state, force=True)
    assert future(other) == expected


@pytest.mark.parametrize(
    ("keywords", "name"),
    [
        ({"g": 1.6}, "`g`: not set, now 1.6"),
        ({"max_episode_steps": 500}, "`max_episode_steps`: 200, now 500"),
    ],
)
def test_another_spec_is_refused(backend, keywords, name):
    source = SyncVectorEnv([lambda: gymnasium.make("Pendulum-v1")])
    target = backend([lambda: gymnasium.make("Pendulum-v1", **keywords)])
    source.reset(seed=0)
    with pytest.raises(ValueError, match=name):
        load_state(target, state := save_state(source))
    load_state(target, state, force=True)
    assert_identical(play(target, 202), play(source, 202))


def test_a_setting_that_the_run_has_changed_is_state(backend):
    source, target = (backend([functools.partial(Logs, "run", 0.5)] * 2) for _ in "ab")
    source.set_attr("scale", 0.25)
    assert_resumes(source, target, moments=(2,))


def test_a_factorys_seed_is_compared_like_any_number():
    def build(seed):
        env = gymnasium.make("CartPole-v1")
        env.reset(seed=seed)
        return env

    source, target = (SyncVectorEnv([functools.partial(build, seed)]) for seed in (1, 2))
    with pytest.raises(ValueError, match="`seed`: 1, now 2"):
        load_state(target, state := save_state(source))
    load_state(target, state, exclude=["seed"])
    assert_identical(play(target, 30), play(source, 30))


def _closing_over(fee):
    return lambda: Keeps(fee)


def _under_another_name(cost):
    return lambda: Keeps(cost)


@pytest.mark.parametrize("form", [_under_another_name, lambda n: functools.partial(Keeps, n)])
def test_a_factorys_values_pair_by_position(form):
    state = save_state(SyncVectorEnv([_closing_over(0.5)]))
    load_state(SyncVectorEnv([form(0.5)]), state)
    with pytest.raises(ValueError, match=r"0\.5, now 0\.7"):
        load_state(SyncVectorEnv([form(0.7)]), state)


def test_a_keyword_that_only_one_factory_has_is_a_difference():
    plain, scaled = functools.partial(Logs, "run"), functools.partial(Logs, "run", scale=2)
    for source, target, change in [
        (plain, scaled, "not set, now 2"),
        (scaled, plain, "2, now not"),
    ]:
        with pytest.raises(ValueError, match=f"`scale`: {change}"):
            load_state(SyncVectorEnv([target]), save_state(SyncVectorEnv([source])))


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
def test_a_cleanrl_script_resumes_under_a_new_run_name(backend, tmp_path, monkeypatch):
    def make_env(env_id, index, run_name, gamma):
        def thunk():
            env = gymnasium.make(env_id, render_mode=None if index else "rgb_array")
            if not index:
                env = gymnasium.wrappers.RecordVideo(env, f"videos/{run_name}", lambda n: n == 99)
            env = gymnasium.wrappers.RecordEpisodeStatistics(env)
            env = gymnasium.wrappers.NormalizeObservation(gymnasium.wrappers.ClipAction(env))
            env = gymnasium.wrappers.NormalizeReward(env, gamma=gamma)
            return gymnasium.wrappers.TransformReward(env, lambda reward: np.clip(reward, -10, 10))

        return thunk

    def build(time, gamma=0.99):
        name = f"Pendulum-v1__ppo__1__{time}"
        return backend([make_env("Pendulum-v1", index, name, gamma) for index in range(2)])

    monkeypatch.chdir(tmp_path)
    assert_resumes(source := build(1000), build(2000), moments=(3,))
    with pytest.raises(ValueError, match="gamma"):
        vecenv.load_state(build(3000, 0.9), save_state(source))


@pytest.mark.peers
def test_other_prices_in_a_data_frame_are_refused(backend):
    import pandas

    frames = [pandas.DataFrame({"price": _prices(n), "name": "a"}) for n in (1, 1, 2)]
    source, same, other = (backend([functools.partial(Keeps, frame)]) for frame in frames)
    assert_resumes(source, same, moments=(1,), steps=2)
    with pytest.raises(ValueError, match="force=True"):
        load_state(other, save_state(source))
