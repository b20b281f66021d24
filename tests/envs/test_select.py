"""Each env by itself: select, call_each, options per env and set_autoreset."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical
from tests.toy_envs import Counter, Sampler, counters, one_faulty, throw

_SPACE = spaces.Dict({"position": spaces.Box(0, 1, (2,)), "name": spaces.Text(4)})


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", [_SPACE, _SPACE["position"]], ids=["nested", "box"])
def test_a_view_is_a_vector_env_of_those_envs(backend, mode, space):
    env_fn = functools.partial(Sampler, space, space)
    envs = backend([env_fn] * 5, autoreset_mode=mode)
    envs.reset(seed=100)
    groups = [[4, 0, 3], [1]]
    views = [envs.select(ids) for ids in groups]
    peers = [gymnasium.vector.SyncVectorEnv([env_fn] * len(g), autoreset_mode=mode) for g in groups]
    for view, peer in zip(views, peers, strict=True):
        assert_identical(view.reset(seed=7), peer.reset(seed=7))
    for turn in [0, 0, 1] * 10:
        view, peer = views[turn], peers[turn]
        actions = peer.action_space.sample()
        assert_identical(result := view.step(actions), peer.step(actions))
        if mode is MODES[2] and (done := result[2] | result[3]).any():
            with pytest.raises(ResetNeeded):
                view.step(actions)
            assert_identical(*(both.reset(options={"reset_mask": done}) for both in (view, peer)))
    untouched = Sampler(space)
    untouched.reset(seed=102)
    assert envs.np_random[2].random() == untouched.np_random.random()


def test_calls_of_a_view(backend):
    envs = backend(counters(4))
    view = envs.select(np.array([3, 1], np.uint8))
    view.set_attr("length", [30, 10])
    assert (envs.get_attr("length"), view.get_attr("length")) == ((3, 10, 3, 30), (30, 10))
    assert view.call("add", 1, b=10) == (14, 12)
    assert view.call_each("add", [100, 200]) == (103, 201)
    assert envs.call_each("add", range(4), itertools.repeat(10)) == (10, 12, 14, 16)
    assert envs.select(2).call_each("render")[0].max() == 2
    assert envs.select([]).step([])[0].shape == (0, 4)
    for arguments in ([1, 2, 3], iter([1, 2, 3]), range(5)):
        with pytest.raises(ValueError, match="for 4 envs"):
            envs.call_each("add", arguments)


def test_bad_ids_and_the_parents_guards(backend):
    envs = backend(counters(3))
    for ids, error, text in [
        ([0, 0], ValueError, "more than once"),
        ([3], ValueError, "no env 3"),
        ([-1], ValueError, "no env -1"),
        ([True, False, True], TypeError, "flatnonzero"),
        ([0.0], TypeError, "integers"),
    ]:
        with pytest.raises(error, match=text):
            envs.select(ids)
    view = envs.select({1})
    envs.step_async([1, 1, 1])
    for call in (view.reset, lambda: view.step([1]), lambda: view.get_attr("index")):
        with pytest.raises(vecenv.AlreadyPendingCallError):
            call()
    envs.step_wait()
    envs.close()
    with pytest.raises(vecenv.ClosedEnvironmentError):
        view.step([1])


def test_a_failure_in_a_view_needs_a_reset_of_those_envs_alone(backend):
    envs = backend(one_faulty(throw(KeyError)))
    envs.reset()
    with pytest.raises(KeyError):
        envs.select([2]).step([9])
    assert envs.select([0]).step([1])[1].tolist() == [1]
    with pytest.raises(ResetNeeded, match="env 2"):
        envs.step([1, 1, 1])
    envs.select([2]).reset()
    assert envs.step([1, 1, 1])[0][:, 2].tolist() == [2, 1, 1]


def test_options_for_each_env(backend):
    envs = backend(counters(3))
    envs.reset(options=[{"level": 1}, None, {"level": 3}])
    assert envs.get_attr("last_options") == ({"level": 1}, None, {"level": 3})
    with pytest.raises(ValueError, match="2 entries for 3 envs"):
        envs.reset(options=[{}, {}])
    with pytest.raises(TypeError, match="options of env 1"):
        envs.reset(options=[{}, "hard", {}])


class Notes(Counter):
    """Notes what each reset was given, and then spoils it."""

    def __init__(self, index=0):
        super().__init__(index, length=1)
        self.resets = []

    def reset(self, *, seed=None, options=None):
        self.resets.append((seed, options and options["task"].pop()))
        return super().reset(seed=seed)

    def step(self, action):
        if action == 9:
            toy_envs.kill()
        if action == 8:
            raise KeyError
        return super().step(action)


def _play_episodes(envs, count):
    for _ in range(count * (1 + (envs.autoreset_mode is MODES[0]))):
        envs.step([1] * envs.num_envs)


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_seed_serves_once_and_options_until_replaced(backend, mode):
    envs = backend([Notes] * 3, autoreset_mode=mode)
    envs.reset()
    options = {"task": ["a"]}
    envs.set_autoreset(seed=[5, None, 7], options=options)
    options["task"][0] = "changed later"
    _play_episodes(envs, 2)
    envs.select([2, 1]).set_autoreset(seed=10, options=[{"task": ["b"]}, None])
    _play_episodes(envs, 1)
    assert [resets[1:] for resets in envs.get_attr("resets")] == [
        [(5, "a"), (None, "a"), (None, "a")],
        [(None, "a"), (None, "a"), (11, "a")],
        [(7, "a"), (None, "a"), (10, "b")],
    ]
    with pytest.raises(ValueError, match="negative"):
        envs.set_autoreset(seed=-1)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", [8, 9])
@pytest.mark.parametrize("kind", [None, pytest.param("ray", marks=pytest.mark.ray)])
def test_a_restart_keeps_the_task(mode, fault, kind):
    cls = vecenv.RayVectorEnv if kind else vecenv.AsyncVectorEnv
    with cls([Notes] * 2, autoreset_mode=mode, on_failure="restart") as envs:
        envs.reset(options=[{"task": ["first"]}, {"task": ["first"]}])
        envs.select([1]).set_autoreset(seed=3, options={"task": ["standing"]})
        assert envs.step([fault] * 2)[3].all()
        if mode is MODES[0]:
            envs.step([1, 1])
        plain, told = envs.get_attr("resets")
        assert {task for _, task in plain} == {"first"} and {task for _, task in told} == {
            "standing"
        }
        assert told[-1][0] == 3 and len(told) == 1 + (mode is not MODES[2])


def test_a_used_seed_is_not_used_again_by_a_restart():
    with vecenv.AsyncVectorEnv([Notes], on_failure="restart") as envs:
        envs.reset()
        envs.set_autoreset(seed=3)
        _play_episodes(envs, 1)
        envs.step([9])
        envs.step([1])
        assert 3 not in [seed for seed, _ in envs.get_attr("resets")[0]]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_rows_that_share_an_env_are_chosen_together(num_workers):
    inner = [functools.partial(vecenv.SyncVectorEnv, [Notes] * size) for size in (2, 1, 2)]
    with vecenv.ConcatVectorEnv(inner, num_workers) as envs:
        envs.reset()
        view = envs.select([4, 0, 3, 1])
        view.set_attr("index", [40, 0, 30, 10])
        view.set_autoreset(seed=100, options={"task": ["a"]})
        assert view.step([4, 0, 3, 1])[1].tolist() == [4, 0, 3, 1]
        view.step([0] * 4)
        assert envs.get_attr("index") == (0, 10, 0, 30, 40)
        assert [resets[-1][0] for resets in envs.get_attr("resets")] == [101, 103, None, 102, 100]
        for split in (
            lambda: envs.select([0, 2]),
            lambda: envs.call_each("add", range(5)),
            lambda: envs.reset(options=[{"task": [1]}, None, None, None, None]),
        ):
            with pytest.raises(ValueError, match="share one game or inner vector env"):
                split()
        assert envs.call_each("add", [1, 1, 2, 3, 3]) == (1, 11, 2, 33, 43)


def test_a_lost_envs_task_gives_way_to_any_newer_one():
    for tell in ("reset", "set_autoreset"):
        with vecenv.AsyncVectorEnv([Notes], on_failure="restart") as envs:
            envs.reset(options={"task": ["old"]})
            envs.step([8])
            getattr(envs, tell)(options={"task": ["new"]})
            _play_episodes(envs, 2)
            assert "old" not in [task for _, task in envs.get_attr("resets")[0][1:]]
