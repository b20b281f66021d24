"""What a step leaves out of its messages, and that the results are Gymnasium's all the same."""

import ctypes
import gc
import io
import os
import signal
import sys
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers import RecordEpisodeStatistics

import vecenv
from tests.support import assert_identical
from vecenv._engine.workers.process import mailbox

pytestmark = pytest.mark.posix


class Rich(gymnasium.Env):
    """Its keys differ from env to env, and its info describes the action that it got."""

    observation_space = spaces.Box(0, 255, (2,))
    action_space = spaces.Dict(
        {"move": spaces.Box(-1, 1, (2,)), "rest": spaces.Tuple([spaces.Discrete(3)] * 2)}
    )

    def __init__(self, index):
        self._index = index

    def reset(self, *, seed=None, options=None):
        self._age = 0
        return np.zeros(2, np.float32), {f"start {self._index % 2}": 1}

    def step(self, action):
        self._age += 1
        move, choice = action["move"], action["rest"][1]
        info = {f"own {self._index % 3}": self._age, "ok": np.bool_(self._age % 2)}
        info["got"] = {"types": f"{type(move).__name__} {type(choice).__name__}"}
        info["got"] |= {"move": np.array([float(x) for x in move]), "choice": int(choice)}
        return np.full(2, self._age, np.float32), 1.0, self._age == 2 + self._index, False, info


ENV_FNS = [lambda index=index: Rich(index) for index in range(4)]


def _keys(infos):
    return [(key, _keys(item)) for key, item in infos.items()] if type(infos) is dict else None


def _compare(ours, convert, **options):
    theirs = gymnasium.vector.SyncVectorEnv(ENV_FNS, **options)
    theirs.action_space.seed(0)
    assert_identical(ours.reset(), theirs.reset())
    for _ in range(12):
        sample = theirs.action_space.sample()
        actions = {"move": convert(sample["move"]), "rest": tuple(map(convert, sample["rest"]))}
        result, expected = ours.step(actions), theirs.step(actions)
        assert_identical(result, expected)
        assert _keys(result[4]) == _keys(expected[4])


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("convert", [np.asarray, np.float64, np.ndarray.tolist])
def test_rich_infos_and_nested_actions_are_as_under_gymnasium(backend, autoreset_mode, convert):
    options = {"autoreset_mode": autoreset_mode}
    _compare(backend(ENV_FNS, **options), convert, **options)


@pytest.mark.peers
def test_an_env_gets_a_tensors_row_as_a_tensor(backend):
    import torch

    envs = backend(ENV_FNS)
    _compare(envs, torch.from_numpy)
    _compare(envs, lambda array: torch.from_numpy(array).bfloat16())


def test_the_keys_of_a_selection_are_in_the_order_of_its_rows(backend):
    ours, order = backend(ENV_FNS), [2, 3, 0]
    theirs = gymnasium.vector.SyncVectorEnv([ENV_FNS[index] for index in order])
    actions, chosen = theirs.action_space.sample(), ours.select(order)
    assert _keys(chosen.reset()[1]) == _keys(theirs.reset()[1])
    assert _keys(chosen.step(actions)[4]) == _keys(theirs.step(actions)[4])


@pytest.mark.parametrize("autoreset_mode", ["NextStep", "SameStep"])
def test_once_the_keys_are_known_no_step_has_a_message(autoreset_mode, monkeypatch):
    env_fns = [lambda env_fn=env_fn: RecordEpisodeStatistics(env_fn()) for env_fn in ENV_FNS]
    with vecenv.SharedMemoryVectorEnv(env_fns, 2, autoreset_mode=autoreset_mode) as envs:
        envs.reset()
        for _ in range(12):
            envs.step(envs.action_space.sample())
        messages = []
        with monkeypatch.context() as patch:
            patch.setattr(mailbox._Slot, "write", lambda _, message: messages.append(message))
            patch.setattr(mailbox, "decode_reply", messages.append)
            ended = [envs.step(envs.action_space.sample())[2].any() for _ in range(12)]
    assert any(ended) and not messages


def from_ctypes():
    return np.ctypeslib.as_array((ctypes.c_double * 2)(1, 2))


def from_matlab():
    import scipy.io

    scipy.io.savemat(file := io.BytesIO(), {"x": np.array([1.0, 2.0])})
    return scipy.io.loadmat(file)["x"][0]


def big_endian():
    return np.array([1, 2], ">f8")


def with_metadata():
    return np.array([1, 2], np.dtype(float, metadata={"source": object}))


class Foreign(gymnasium.Env):
    """Its observations and infos are arrays whose dtype is not NumPy's usual one."""

    observation_space, action_space = spaces.Box(0, 9, (2,), np.float64), spaces.Discrete(2)

    def __init__(self, make_array):
        self._make_array = make_array

    def reset(self, *, seed=None, options=None):
        return self._make_array(), {}

    def step(self, action):
        return self._make_array(), 0.0, bool(action), False, {"x": self._make_array()}


@pytest.mark.parametrize(
    "make_array",
    [from_ctypes, big_endian, with_metadata, pytest.param(from_matlab, marks=pytest.mark.peers)],
)
def test_an_info_or_a_final_observation_may_have_an_unusual_dtype(backend, make_array):
    env_fns = [lambda: Foreign(make_array)] * 4
    ours = backend(env_fns, autoreset_mode="SameStep")
    theirs = gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode="SameStep")
    assert_identical(ours.reset(), theirs.reset())
    for actions in ([0, 1, 0, 1], [1, 0, 0, 1], [1, 0, 0, 1]):
        assert_identical(ours.step(actions), theirs.step(actions))


class Locking(gymnasium.Env):
    """Action 1 adds a value that cannot be pickled to its info."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        info = {"speed": 2.0, "lock": threading.Lock()} if action else {"speed": 1.0}
        return np.zeros(1, np.float32), 0.0, False, False, info


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reply_that_cannot_be_pickled_spoils_no_infos_of_the_workers_other_envs(shared_memory):
    with vecenv.SharedMemoryVectorEnv([Locking] * 3, 1, shared_memory=shared_memory) as envs:
        envs.reset()
        with pytest.raises(vecenv.errors.WorkerError, match=r"info\['lock'\] of env 1"):
            envs.select([0, 1]).step([0, 1])
        for _ in range(3):
            infos = envs.select([2]).step([0])[4]
            assert_identical(infos, {"speed": np.array([1.0]), "_speed": np.array([True])})
        assert envs.select([0, 1]).reset()[1] == {}


class Frames(gymnasium.Env):
    """Large enough to be lent. Action 1 kills the worker when its neighbour has written already."""

    observation_space, action_space = spaces.Box(0, 255, (400, 400), np.uint8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self._age = 0
        return np.zeros((400, 400), np.uint8), {}

    def step(self, action):
        if action:
            os.kill(os.getpid(), signal.SIGKILL)
        self._age += 1
        return np.full((400, 400), self._age, np.uint8), 0.0, False, False, {}


@pytest.mark.parametrize("habit", ["drops", "keeps", "edits", "selects"])
@pytest.mark.parametrize("steps", [6, 7])
def test_a_lost_env_shows_its_last_good_frame_whatever_became_of_the_batches(habit, steps):
    with vecenv.SharedMemoryVectorEnv([Frames] * 4, 2, on_failure="restart") as envs:
        kept = [envs.reset()[0]]
        for step in range(steps):
            if habit == "selects" and step % 2:
                envs.select([0, 1]).step([0, 0])
                envs.select([2, 3]).step([0, 0])
                continue
            batch = envs.step([0] * 4)[0]
            if habit == "keeps":
                kept.append(batch)
            if habit == "edits":
                batch[:] = 200
        batch = envs.step([0, 1, 0, 0])[0]
        assert [np.unique(row).tolist() for row in batch] == [[steps]] * 2 + [[steps + 1]] * 2
        assert [np.unique(each).tolist() for each in kept] == [[at] for at in range(len(kept))]


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="others keep attributes another way")
def test_building_and_stepping_give_no_env_a_dict_which_would_slow_it(backend):
    def has_dict(env):
        layers = (env, env.env, env.unwrapped)
        parts = (part for layer in layers for part in gc.get_referents(layer))
        return any(type(part) is dict and {"env", "gravity"} & set(part) for part in parts)

    # Once other tests have given a class's objects many attributes, all of them get a dict.
    kinds = CartPoleEnv, gymnasium.wrappers.OrderEnforcing, gymnasium.wrappers.TimeLimit
    cart_pole, enforcing, limit = (type(kind.__name__, (kind,), {}) for kind in kinds)
    envs = backend([lambda: limit(enforcing(cart_pole()), 500)] * 2)
    envs.reset(seed=0)
    envs.step([0, 0])
    assert not any(envs._pool.calls.call_all(has_dict))
    assert all(envs._pool.calls.call_all(lambda env: vars(env) and has_dict(env)))
