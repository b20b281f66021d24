"""Large batches are handed over without a copy, and still behave as copies."""

import concurrent.futures
import functools
import os
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical, assert_same_rollout, run_script

_SCREEN = spaces.Box(0, 255, (512, 400), np.uint8)


class Screen(gymnasium.Env):
    """Every pixel is the last action. It reuses its array."""

    observation_space, action_space = _SCREEN, spaces.Discrete(200)

    def __init__(self):
        self.pixels = np.zeros(_SCREEN.shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        self.pixels[:] = 0
        return self.pixels, {}

    def step(self, action):
        if action == 250:
            toy_envs.leave()
        self.pixels[:] = action
        return (
            self.pixels.copy() if action % 5 == 4 else self.pixels,
            0.0,
            action % 5 == 4,
            False,
            {},
        )


def _named_screen():
    space = spaces.Dict(left=_SCREEN, name=spaces.Text(3), right=_SCREEN)
    return gymnasium.wrappers.TransformObservation(
        Screen(),
        lambda pixels: {"left": pixels, "name": str(pixels[0, 0]), "right": ~pixels},
        space,
    )


def _is_lent(array):
    """A copy owns its memory."""
    return not array.flags.owndata


def _values(batch):
    assert (batch == batch[:, :1, :1]).all()
    return batch[:, 0, 0].tolist()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env_fn", [Screen, _named_screen])
def test_the_results_are_gymnasiums(backend, mode, env_fn):
    peer = gymnasium.vector.SyncVectorEnv([env_fn] * 3, autoreset_mode=mode)
    assert assert_same_rollout(backend([env_fn] * 3, autoreset_mode=mode), peer, 15)


@pytest.mark.everywhere
def test_no_way_of_holding_a_batch_lets_it_change(backend):
    envs = backend([Screen] * 3)
    holders = [lambda b: b, lambda b: b[1, 5:], memoryview, lambda b: np.frombuffer(b.data, "B")]
    for hold in holders:
        batch = envs.step(np.full(3, 7))[0]
        assert _is_lent(batch) and type(batch) is np.ndarray and batch.flags.carray
        held = hold(batch)
        del batch
        assert all(_is_lent(envs.step(np.full(3, 10 + 5 * action))[0]) for action in range(6))
        assert (np.asarray(held) == 7).all()
    envs.close()
    assert (held == 7).all()


def test_a_caller_who_keeps_every_batch_gets_copies_until_it_drops_some(backend):
    envs = backend([Screen] * 3)
    kept = [envs.step(np.full(3, 5 * step))[0] for step in range(12)]
    assert [_values(batch) for batch in kept] == [[5 * step] * 3 for step in range(12)]
    assert _is_lent(kept[0]) and not _is_lent(kept[-1])
    kept.clear()
    assert _is_lent(envs.step(np.full(3, 1))[0])
    assert not _is_lent(backend([Screen]).reset()[0]), "a small batch is copied"


@pytest.mark.parametrize("pixel", [(0, 0, 0), (1, 300, 7), (-1, -1, -1)])
@pytest.mark.everywhere
def test_a_small_edit_is_not_in_a_later_batch(pixel):
    envs = vecenv.SyncVectorEnv([Screen] * 3)
    for action in range(0, 60, 5):
        batch = envs.step(np.full(3, action))[0]
        assert _is_lent(batch) and _values(batch) == [action] * 3
        if action % 15 == 0:
            batch[pixel] = 255


def test_an_edit_by_another_thread_or_by_the_kernel_is_not_in_a_later_batch():
    def by_the_kernel(batch):
        with open("/dev/zero", "rb", buffering=0) as zeros:
            assert zeros.readinto(batch[1, 7]) == 400

    def by_a_thread(batch):
        with concurrent.futures.ThreadPoolExecutor() as thread:
            thread.submit(batch[2, 9].fill, 0).result()

    envs = vecenv.SyncVectorEnv([Screen] * 3)
    for edit in [len, len, len, by_the_kernel, len, len, len, by_a_thread, len]:
        batch = envs.step(np.full(3, 5))[0]
        assert _is_lent(batch) and batch.min() == 5
        edit(batch)
        del batch


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages were written")
def test_a_caller_who_edits_whole_batches_gets_copies_for_a_while():
    envs, actions = vecenv.SyncVectorEnv([Screen] * 3), np.full(3, 5)
    envs.step(actions)[0][...] = 9
    batches = (envs.step(actions)[0] for _ in range(3000))
    lent, values = zip(*((_is_lent(batch), batch.max()) for batch in batches), strict=True)
    assert not lent[0] and lent[-1] and set(values) == {5}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("samrco"), st.booleans()), max_size=14))
@pytest.mark.everywhere
def test_edits_reach_nothing_of_ours(calls):
    envs, expected, kept = vecenv.SyncVectorEnv([Screen] * 3), [0, 0, 0], []
    for number, (call, keeps) in enumerate(calls, 1):
        action = 5 * number
        if call == "s":
            batch, expected = envs.step(np.full(3, action))[0], [action] * 3
        elif call == "a":
            envs.select([1]).step([action])
            expected[1] = action
            continue
        elif call == "m":
            batch, expected[0] = envs.reset(options={"reset_mask": np.arange(3) == 0})[0], 0
        elif call == "r":
            batch, expected = envs.reset()[0], [0, 0, 0]
        elif call == "c":
            vecenv.load_state(envs, vecenv.save_state(envs))
            continue
        else:
            batch = vecenv.rollout(envs, lambda _, a=action: [a] * 3, 1).observations
            assert _values(batch[0]) == expected
            batch, expected = batch[1], [action] * 3
        assert _values(batch) == expected
        batch[...] = 255 - number
        kept += [(batch, 255 - number)] * keeps
    assert all((batch == value).all() for batch, value in kept)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.everywhere
def test_an_edit_does_not_reach_the_last_good_observation(shared_memory):
    with vecenv.AsyncVectorEnv([Screen] * 3, shared_memory, on_failure="restart") as envs:
        edited = envs.step([1, 2, 3])[0]
        edited[...] = 99
        assert _values(envs.step([5, 250, 6])[0]) == [5, 2, 6] and (edited == 99).all()
        assert _values(envs.observations) == [5, 2, 6]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
@pytest.mark.parametrize("cls", ["SyncVectorEnv", "AsyncVectorEnv"])
def test_a_forked_child(tmp_path, cls):
    body = f"""
        from tests.data.test_lending import Screen, _values
        envs = vecenv.{cls}([Screen] * 3)
        dropped, shared = envs.step([1, 1, 1])[0], envs.step([2, 2, 2])[0]
        go, tell = os.pipe()
        if not os.fork():
            os.read(go, 1)
            print(_values(dropped), _values(shared))
            shared[...] = 9
            if {cls == "SyncVectorEnv"}:
                options = {{"reset_mask": np.arange(3) == 0}}
                assert _values(envs.reset(options=options)[0]) == [0, 2, 2]
                for _ in range(6):
                    assert _values(envs.step([8, 8, 8])[0]) == [8, 8, 8]
            os._exit(0)
        del dropped
        later = [envs.step([action] * 3)[0] for action in (5, 6, 7)]
        os.write(tell, b"x")
        print(os.wait()[1], _values(shared), [_values(batch)[0] for batch in later])
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "[1, 1, 1] [2, 2, 2]\n0 [2, 2, 2] [5, 6, 7]\n", result.stderr


def test_the_other_fronts_get_it():
    from vecenv.compat import baselines, gym26, tianshou

    for cls in (baselines.DummyVecEnv, gym26.SyncVectorEnv, tianshou.ShmemVectorEnv):
        envs = cls([Screen] * 3)
        first, second = (envs.step(np.full(3, action))[0] for action in (1, 2))
        envs.close()
        assert _is_lent(first) and (_values(first), _values(second)) == ([1] * 3, [2] * 3)
    inner = functools.partial(vecenv.SyncVectorEnv, [Screen] * 2)
    joined = vecenv.ConcatVectorEnv([inner] * 2).step(np.arange(4))[0]
    assert_identical((_is_lent(joined), _values(joined)), (True, [0, 1, 2, 3]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="nothing forks here")
@pytest.mark.parametrize("cls", ["SyncVectorEnv", "AsyncVectorEnv"])
@pytest.mark.parametrize(
    "meanwhile", ["os.waitpid(os.fork() or os._exit(0), 0)", "getattr(envs, 'observations', 0)"]
)
def test_no_other_thread_can_change_a_batch(tmp_path, cls, meanwhile):
    body = f"""
        import collections, threading
        from tests.data.test_lending import Screen
        envs, stop = vecenv.{cls}([Screen] * 3), threading.Event()
        sys.setswitchinterval(1e-5)

        def disturb():
            while not stop.wait(0.0005):
                {meanwhile}

        threading.Thread(target=disturb).start()
        held, wrong = collections.deque(maxlen=3), 0
        for step in range(400):
            action = 5 * (step % 40)
            held.append((envs.step([action] * 3)[0], action))
            wrong += sum(batch.min() != value or batch.max() != value for batch, value in held)
        stop.set()
        print(wrong)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "0\n", result.stderr
