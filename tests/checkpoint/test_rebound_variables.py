"""A variable that the envs have pointed to another object comes back, and harms neither object."""

import collections
import dataclasses
import enum
import functools
import types

import gymnasium
import numpy as np
import pytest

from tests.checkpoint.surrounded_envs import Reports, future
from vecenv import SyncVectorEnv, load_state, save_state


class Runs(Reports):
    """Each step calls a function with the env, the object that it shares, and the step's number."""

    def __init__(self, shared, function):
        self.shared, self.function, self.time = shared, function, 0
        self.state, self.seen = np.zeros(4), set()
        self.position = self.state[:2]

    def advance(self):
        self.time += 1
        return self.function(self, self.shared, self.time)


def _moving_window(prices):
    def advance(env, shared, time):
        shared.window = shared.prices[time % 9 :][:2]
        return shared.prices.tolist(), shared.window.tolist()

    return {"prices": prices, "window": prices[:2]}, advance


def window_of_an_array():
    return _moving_window(np.arange(12.0))


def window_of_a_tensor():
    import torch

    return _moving_window(torch.arange(12.0))


class Stages:
    def easy(self):
        return 0

    def hard(self):
        return 1


def _swapping(first, second):
    def advance(env, shared, time):
        result = shared.stage()
        if time in (2, 6):
            shared.stage = second() if time == 2 else first()
        return result

    return {"stage": first()}, advance


def method():
    return _swapping(lambda: Stages().easy, lambda: Stages().hard)


def partial():
    return _swapping(lambda: functools.partial(min, 0, 1), lambda: functools.partial(max, 0, 1))


def lambda_():
    return _swapping(lambda: lambda: 0, lambda: lambda: 1)


def view_of_the_envs_own_array():
    def advance(env, shared, time):
        env.state += 1
        shared.log.append(env.position)
        return env.position.tolist(), shared.log[0].tolist()

    return {"log": []}, advance


@dataclasses.dataclass(frozen=True)
class Goal:
    number: int


def frozen_dataclass():
    def advance(env, shared, time):
        shared.goal = Goal(time)
        env.seen.add(shared.goal)
        return [Goal(number) in env.seen for number in range(9)]

    return {"goal": Goal(0)}, advance


def _choosing(level_of):
    def advance(env, shared, time):
        shared.level = level_of(time % 2)
        return level_of(0), level_of(1), shared.level

    return {"level": level_of(0)}, advance


@functools.cache
def _level(number):
    return {"size": number}


def result_of_a_cache():
    return _choosing(_level)


class Level(enum.Enum):
    EASY, HARD = {"size": 0}, {"size": 1}


def value_of_an_enum():
    return _choosing(lambda number: list(Level)[number].value)


def registered_spec():
    def advance(env, shared, time):
        shared.spec = gymnasium.spec(["CartPole-v1", "MountainCar-v0"][time % 2])
        return shared.spec.id, gymnasium.spec("CartPole-v1").id

    return {"spec": gymnasium.spec("CartPole-v1")}, advance


def _counting_in(stats, first, second):
    def advance(env, shared, time):
        if time == 2:
            shared.current = shared.stats[second]
        shared.current["wins"] += time > 3
        return shared.stats

    return {"current": stats[first], "stats": stats}, advance


def equal_item_of_a_list():
    return _counting_in([{"wins": 0}, {"wins": 0}], 0, 1)


def equal_item_of_a_dict():
    return _counting_in({"a": {"wins": 0}, "b": {"wins": 0}}, "a", "b")


def the_env_itself():
    def advance(env, shared, time):
        leads = shared.leader is env
        if time in (2, 6):
            shared.leader = env if time == 2 else None
        return leads

    return {"leader": None}, advance


def longer_deque():
    def advance(env, shared, time):
        if time == 3:
            shared.scores = collections.deque(maxlen=4)
        elif time > 3:
            shared.scores.append(time)
        return list(shared.scores)

    return {"scores": collections.deque(maxlen=2)}, advance


_CASES = [
    *(window_of_an_array, method, partial, lambda_, view_of_the_envs_own_array, frozen_dataclass),
    *(result_of_a_cache, value_of_an_enum, registered_spec, the_env_itself, longer_deque),
    *(equal_item_of_a_list, equal_item_of_a_dict),
    pytest.param(window_of_a_tensor, marks=pytest.mark.peers),
]


def _factories(case):
    fields, advance = case()
    return [functools.partial(Runs, types.SimpleNamespace(**fields), advance)]


def _require_exact(source, target, **keywords):
    source.reset(seed=0)
    future(source, 3)
    state, expected = save_state(source), future(source)
    for envs in (target, source):
        load_state(envs, state, **keywords)
        assert future(envs) == expected


@pytest.mark.parametrize("case", _CASES)
def test_it_comes_back_in_workers(processes, case):
    _require_exact(processes(_factories(case)), processes(_factories(case)))


@pytest.mark.parametrize("case", _CASES)
def test_it_comes_back_by_force_in_the_callers_process(case):
    _require_exact(SyncVectorEnv(_factories(case)), SyncVectorEnv(_factories(case)), force=True)


@pytest.mark.peers
def test_a_reference_in_a_hydra_config_stays_one():
    from omegaconf import OmegaConf

    def config():
        def advance(env, shared, time):
            shared.config.level += 1
            return shared.config.maze.size

        return {"config": OmegaConf.create({"maze": {"size": "${level}"}, "level": 0})}, advance

    _require_exact(SyncVectorEnv(_factories(config)), SyncVectorEnv(_factories(config)), force=True)


_DRAWS = np.random.default_rng(0)


def _draw():
    return _DRAWS.random()


@pytest.mark.parametrize("key_of", [str, int])
def test_a_variable_that_only_a_defaultdicts_factory_names_comes_back(processes, key_of):
    def draws():
        def advance(env, shared, time):
            return shared.draws[key_of(time)]

        return {"draws": collections.defaultdict(_draw)}, advance

    _require_exact(processes(_factories(draws)), processes(_factories(draws)))


def test_an_env_may_hold_a_list_that_contains_itself():
    envs = SyncVectorEnv(_factories(method))
    envs.envs[0].ring = []
    envs.envs[0].ring.append(envs.envs[0].ring)
    load_state(envs, save_state(envs))
    assert envs.envs[0].ring[0] is envs.envs[0].ring


@functools.cache
def _prices():
    return np.arange(12.0)


class Trades(Reports):
    def __init__(self, own_prices):
        self.all_prices, self.own_prices = _prices(), own_prices

    def advance(self):
        return list(self.own_prices)


def test_a_slice_of_a_cached_data_set_is_an_ordinary_setting(backend):
    env_fns = [functools.partial(Trades, _prices()[:4])]
    _require_exact(backend(env_fns), backend(env_fns))


@pytest.mark.parametrize("kind", [np.asarray, list])
def test_each_env_of_a_selection_takes_its_own_data_along(backend, kind):
    parts = np.arange(3.0).reshape(3, 1)
    envs = backend([functools.partial(Trades, kind(part)) for part in parts])
    envs.reset(seed=0)
    load_state(envs.select([1, 0]), save_state(envs.select([0, 1])))
    assert [prices[0] for prices in envs.get_attr("own_prices")] == [1, 0, 2]
