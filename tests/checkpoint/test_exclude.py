"""`exclude` names what a state leaves alone, so that the target keeps its own."""

import argparse
import functools
import threading
import types

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.checkpoint.surrounded_envs import WAYS, Reports, future
from tests.support import assert_identical, play
from vecenv import AsyncVectorEnv, SyncVectorEnv, load_state, save_state


class Logs(Reports):
    """Its writer has a lock, and is held in several ways."""

    def __init__(self, name):
        self.writer = types.SimpleNamespace(lock=threading.Lock(), lines=[name], name=name)
        self.helpers = [{"pair": (self.writer, 0)}]
        self.write = self.writer.lines.append

    def advance(self):
        self.write(self.steps)
        return self.steps, self.helpers[0]["pair"][0] is self.writer, self.writer.lines[0]


def _logging(name):
    return [lambda: Logs(name.upper())] * 2


def test_the_refusal_of_a_save_offers_the_name_to_exclude(backend):
    with pytest.raises(
        ValueError, match=r'`Logs.writer`.*exclude=\["Logs.writer.lock"\].*state_dict'
    ):
        save_state(backend(_logging("old")))


@pytest.mark.parametrize(
    ("name", "first_line"), [("writer", "NEW"), ("Logs.writer", "NEW"), ("writer.lock", "OLD")]
)
def test_a_state_remembers_what_it_has_left_out(backend, name, first_line):
    source, target = backend(_logging("old")), backend(_logging("new"))
    source.reset()
    future(source, 2)
    load_state(target, save_state(source, exclude=[name]))
    assert future(target, 1) == [[repr((3, True, first_line))] * 2]


@pytest.mark.parametrize("when", ["save", "load"])
def test_a_name_covers_every_reference_and_no_copy(when):
    class Refers(Reports):
        def __init__(self, first):
            self.lines = [first]
            self.copy, self.pair, self.append = list(self.lines), (self.lines, 0), self.lines.append
            self.partial = functools.partial(print, self.lines)

    source, target = SyncVectorEnv([lambda: Refers(1)]), SyncVectorEnv([lambda: Refers(2)])
    env, lines = target.envs[0], target.envs[0].lines
    names = {"save": [], "load": []} | {when: ["lines", "Refers.first"]}
    load_state(target, save_state(source, exclude=names["save"]), exclude=names["load"])
    assert env.lines is env.pair[0] is env.append.__self__ is env.partial.args[0] is lines
    assert (lines, env.copy) == ([2], [1])


class Trades(Reports):
    def __init__(self, prices):
        self.prices = prices if isinstance(prices, np.ndarray) else _prices(prices)
        self.window = self.prices[5:8]

    def advance(self):
        self.window = self.prices[self.steps : self.steps + 3]
        return np.shares_memory(self.window, self.prices)


def _prices(seed):
    return np.random.default_rng(seed).random(300_000)


@pytest.mark.parametrize("is_given", [False, True])
def test_a_data_set_is_left_out_and_its_views_follow_the_targets(backend, is_given):
    given = [_prices(seed) if is_given else seed for seed in (0, 1)]
    source, target = (backend([functools.partial(Trades, each)]) for each in given)
    state = save_state(source, exclude=["prices"])
    load_state(target, state)
    assert len(state) < 20_000
    assert_identical(target.get_attr("window")[0], _prices(1)[5:8])


def test_a_value_of_set_attr_is_left_out_too(backend):
    source, target = (backend(WAYS["Tiles"]()) for _ in "ab")
    source.set_attr("notes", [_prices(0)] * 3)
    target.set_attr("notes", "own")
    load_state(target, state := save_state(source, exclude=["notes"]))
    assert len(state) < 20_000 and target.get_attr("notes") == ("own",) * 3


def test_a_keyword_and_the_time_limit_of_a_spec(backend):
    def build(**keywords):
        return backend([functools.partial(gymnasium.make, "Pendulum-v1", **keywords)])

    source, target = build(g=10.0), build(g=1.6, max_episode_steps=3)
    source.reset(seed=0)
    play(source, 2)
    load_state(target, save_state(source), exclude=["g", "max_episode_steps"])
    assert target.get_attr("g") == (1.6,)
    assert_identical(target.get_attr("state"), source.get_attr("state"))
    assert target.step([[0]])[3].tolist() == [True]


def test_a_variable_that_the_envs_change_then_needs_no_same_split():
    with AsyncVectorEnv(WAYS["Level"](), num_workers=1) as source:
        source.reset()
        future(source, 2)
        state = save_state(source, exclude=["Level.level"])
    with AsyncVectorEnv(WAYS["Level"](), num_workers=3) as target:
        load_state(target, state)
        assert future(target, 1) == [["1"] * 3] and target.get_attr("steps") == (3, 3, 3)


def test_an_attribute_of_a_vector_wrapper():
    source, target = (vecenv.VectorWrapper(SyncVectorEnv(WAYS["Tiles"]())) for _ in "ab")
    source.lock, source.count, target.lock = threading.Lock(), 3, (lock := threading.Lock())
    load_state(target, save_state(source, exclude=["lock"]))
    assert target.lock is lock and target.count == 3


def test_an_attribute_of_the_envs_of_an_inner_vector_env():
    inner = [functools.partial(SyncVectorEnv, _logging("old"))] * 2
    with vecenv.ConcatVectorEnv(inner, 2) as source, vecenv.ConcatVectorEnv(inner, 1) as target:
        source.reset()
        load_state(target, save_state(source, exclude=["lock"]), exclude=["lines"])
        assert future(target, 1) == future(source, 1)


def test_what_lies_in_an_excluded_object_stays_linked():
    class Holds(Reports):
        def __init__(self, args):
            self.limits = args.limits

    given = [argparse.Namespace(limits={"low": low}) for low in (1, 2)]
    source, target = (SyncVectorEnv([functools.partial(Holds, args)]) for args in given)
    load_state(target, save_state(source), exclude=["args"])
    assert target.envs[0].limits is given[1].limits == {"low": 2}


def test_a_name_that_matches_nothing_raises_and_changes_nothing(backend):
    envs = backend(WAYS["Tiles"]())
    envs.reset()
    state = save_state(envs, exclude=["row"])
    future(envs, 1)
    for name in ("ow", "Other.row", "row.nothing"):
        with pytest.raises(ValueError, match=f"`exclude` has '{name}', which"):
            save_state(envs, exclude=["grid", name])
        with pytest.raises(ValueError, match=f"`exclude` has '{name}', which"):
            load_state(envs, state, exclude=["grid", name])
    assert envs.get_attr("steps") == (1, 1, 1)
    load_state(envs.select([0]), save_state(envs.select([1])), exclude="grid")


@pytest.mark.parametrize("names", [None, [3], [""], b"row"])
def test_what_is_no_list_of_names_is_refused(names):
    with pytest.raises(TypeError, match="list of names"):
        save_state(SyncVectorEnv(WAYS["Tiles"]()), exclude=names)
