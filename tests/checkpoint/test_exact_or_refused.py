"""What a checkpoint restores exactly, what it refuses at the save, and what a load leaves alone."""

import asyncio
import contextlib
import ctypes
import gc
import io
import os
import sys
import weakref

import gymnasium
import numpy as np
import pytest
import tqdm
from gymnasium.error import ResetNeeded

import vecenv
from tests import toy_envs
from tests.checkpoint import checkpoint_envs
from tests.checkpoint.checkpoint_envs import EXACT, Helper, holding
from tests.support import assert_identical, assert_resumes, play, run_script
from tests.toy_envs import Counter, counters
from vecenv import SyncVectorEnv, load_state, save_state


@pytest.mark.parametrize("make", EXACT)
@pytest.mark.everywhere
def test_an_ordinary_env_resumes(make):
    assert_resumes(*(SyncVectorEnv(holding(make, 2)) for _ in "ab"), moments=(2, 3), steps=3)


@pytest.mark.thorough
def test_they_resume_in_a_spawned_worker():
    env_fns = [env_fn for make in EXACT for env_fn in holding(make)]
    with vecenv.AsyncVectorEnv(env_fns, num_workers=1, context="spawn") as other:
        assert_resumes(SyncVectorEnv(env_fns), other, moments=(2,), steps=3)
        assert_resumes(other, SyncVectorEnv(env_fns), moments=(2,), steps=3)


def test_a_closure_sees_its_modules_globals_change(monkeypatch):
    source, target = (SyncVectorEnv(holding(checkpoint_envs.follows_its_module)) for _ in "ab")
    load_state(target, save_state(source))
    monkeypatch.setattr(checkpoint_envs, "scale", 5)
    assert target.step([0])[4]["seen"].tolist() == ["5"]


_SCRIPT = """import dataclasses, functools, os, numpy as np, vecenv
from tests.toy_envs import Counter
DATA, UNSET, bonus = np.random.default_rng(0).random(2_500_000), object(), 0
def make(speed):
    class Mover:
        def move(self):
            return speed
    return Mover
Slow, Fast = make(1), make(2)
@dataclasses.dataclass
class Item:
    at: int
    def value(self):
        return DATA[self.at]
def reward(value):
    return value
def counted():
    calls = [0]
    @functools.wraps(reward)
    def wrapper():
        calls[0] += 1
        return calls[0] + bonus
    return wrapper
class Walker(Counter):
    def __init__(self):
        super().__init__(length=99)
        self.phase, self.goal, self.shape, self.counted = self.walk, UNSET, reward, counted()
        self.items, self.movers = [Item(at) for at in range(100)], [Fast(), Slow()]
    def walk(self):
        pass
    def report(self):
        same = self.phase == self.walk, self.goal is UNSET, self.shape is reward
        kinds = [type(mover) for mover in self.movers] == [Fast, Slow]
        return *same, kinds, self.items[7] == Item(7), self.counted()
"""


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
@pytest.mark.parametrize("saved_in_worker", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_the_scripts_code_is_found_by_name(tmp_path, context, saved_in_worker):
    body = f"""
        def build(context):
            workers = functools.partial(vecenv.AsyncVectorEnv, context=context)
            return (workers if context else vecenv.SyncVectorEnv)([Walker])

        bonus, path = 10, {str(tmp_path / "state")!r}
        if os.path.exists(path):
            envs = build({context!r})
            vecenv.load_state(envs, open(path, "rb").read())
        else:
            envs = build("spawn" if {saved_in_worker} else None)
            envs.call("report")
            open(path, "wb").write(vecenv.save_state(envs))
        print(envs.call("report"), os.path.getsize(path) < 50_000)
    """
    for _ in ("saves", "loads"):
        result = run_script(tmp_path, body, preamble=_SCRIPT)
        assert result.stdout == "((True, True, True, True, True, 12),) True\n", result.stderr


class Forwards:
    def __init__(self):
        self.inner = Helper()

    def __getattr__(self, name):
        return getattr(self.inner, name)


_OUTSIDE = Helper()
_REFUSED = {
    "no global or class attribute": object,
    "outside the env": lambda: weakref.proxy(_OUTSIDE),
    "finalize": lambda: weakref.finalize(_OUTSIDE, int),
    "memoryview": lambda: memoryview(bytearray(3)),
    "would not load again: RecursionError": Forwards,
    "share memory": lambda: [raw := (ctypes.c_int * 3)(), np.ctypeslib.as_array(raw)],
    "array of objects": lambda: [table := np.zeros(2, [("a", object), ("b", int)]), table["a"]],
    "": lambda: tqdm.tqdm(file=io.StringIO()),
}


@pytest.mark.parametrize("cause", _REFUSED)
def test_what_would_not_come_back_is_refused_at_the_save(cause):
    envs = SyncVectorEnv([Counter, *holding(lambda env: (_REFUSED[cause](), id))])
    with pytest.raises(ValueError, match=rf"env 1 .*`Holder.held`.*{cause}"):
        save_state(envs)
    load_state(envs, save_state(envs, exact=False))
    assert envs.step([1, 1])[3].tolist() == [False, True]


class Owns:
    def __init__(self, path):
        self.path = path
        toy_envs.touch(path)

    def __del__(self):
        with contextlib.suppress(FileNotFoundError):
            os.remove(self.path)


@pytest.mark.parametrize("place", [lambda owner: owner, lambda owner: {"deep": [Helper(owner)]}])
def test_a_helper_with_a_finalizer_is_refused_and_releases_nothing(tmp_path, place):
    envs = SyncVectorEnv(holding(lambda env: (place(Owns(tmp_path / "file")), id)))
    for saved in (envs, envs.select([0])):
        with pytest.raises(ValueError, match=r"`Holder.held`.*Owns.*__del__"):
            save_state(saved)
    load_state(envs, save_state(envs, exact=False))
    gc.collect()
    assert (tmp_path / "file").exists()


def _held(env_fns, cls=SyncVectorEnv, **options):
    """What the envs of a target hold before and after a load, and the size of the state."""
    with cls(env_fns, **options) as source, cls(env_fns, **options) as target:
        before = [env.held for env in target.envs]
        load_state(target, state := save_state(source))
        return before, [env.held for env in target.envs], len(state)


@pytest.mark.parametrize("cls", [SyncVectorEnv, vecenv.ThreadVectorEnv])
def test_a_shared_data_set_is_stored_and_loaded_once(cls):
    data = np.random.default_rng(0).random((8, 1 << 15))
    env_fns = [holding(lambda env, at=at: ((data, data[at, :9]), id))[0] for at in range(8)]
    _, held, size = _held(env_fns, cls)
    assert size < 1.1 * data.nbytes and held[0][0] is data
    for at, (whole, part) in enumerate(held):
        assert whole is held[0][0] and np.shares_memory(part, whole[at])
    assert_identical(held[0][0], data)


def test_equal_arrays_that_were_apart_stay_apart():
    _, (first, second), _ = _held(holding(lambda env: (np.zeros(1 << 18), id), 2))
    assert not np.shares_memory(first, second)


def test_the_targets_read_only_data_set_stays_mapped(tmp_path):
    np.save(path := tmp_path / "data.npy", np.arange(1 << 18))

    def make(env):
        return (data := np.load(path, mmap_mode="r"), data[5:9]), id

    before, after, _ = _held(holding(make, 2))
    assert all(new is old for pair in zip(after, before, strict=True) for new, old in zip(*pair))  # noqa: B905
    state = save_state(SyncVectorEnv(holding(make)))
    np.save(path := tmp_path / "other.npy", np.zeros(1 << 18, int))
    load_state(target := SyncVectorEnv(holding(make)), state)
    assert target.envs[0].held[1].tolist() == [5, 6, 7, 8]


class Hooked(Counter):
    fault = None

    def state_dict(self):
        return self.state.copy()

    def load_state_dict(self, state):
        self.state = state
        if self.fault:
            self.fault()


class AsyncHooked(Counter):
    async def state_dict(self):
        await asyncio.sleep(0)
        return self.state.copy()

    async def load_state_dict(self, state):
        await asyncio.sleep(0)
        self.state = state


def test_hooks_may_be_async(backend):
    assert_resumes(backend([AsyncHooked] * 3), backend([AsyncHooked] * 3))


@pytest.mark.parametrize("fault", [toy_envs.throw(KeyError), toy_envs.kill])
def test_a_load_that_breaks_off_needs_a_reset(fault):
    with vecenv.AsyncVectorEnv([Hooked] * 2, on_failure="restart") as envs:
        envs.reset()
        state = save_state(envs)
        envs.select([1]).set_attr("fault", fault)
        with pytest.raises((KeyError, RuntimeError)):
            load_state(envs, state)
        with pytest.raises(ResetNeeded):
            envs.step([1, 1])
        envs.reset()
        assert envs.step([1, 2])[1].tolist() == [1, 2]


def test_a_vector_wrappers_hook_that_raises_needs_a_reset_too():
    class Fails(vecenv.VectorWrapper):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise KeyError("hook")

    envs = Fails(SyncVectorEnv(counters(1)))
    with pytest.raises(KeyError):
        load_state(envs, save_state(envs))
    with pytest.raises(ResetNeeded):
        envs.step([1])


def test_code_that_another_python_compiled_is_refused(monkeypatch):
    def build():
        return gymnasium.wrappers.TransformReward(Counter(), lambda reward: 2 * reward)

    with_code, without = SyncVectorEnv([build]), SyncVectorEnv([Counter])
    with monkeypatch.context() as patch:
        patch.setattr(sys.implementation, "cache_tag", "cpython-39")
        states = save_state(with_code), save_state(without)
    with pytest.raises(ValueError, match=r"env 0.*compiled by cpython-39"):
        load_state(with_code, states[0])
    load_state(without, states[1])


def test_saving_disturbs_nothing():
    saved, unbroken = (SyncVectorEnv([fn for make in EXACT for fn in holding(make)]) for _ in "ab")
    save_state(saved)
    assert_identical(play(saved, 3), play(unbroken, 3))
