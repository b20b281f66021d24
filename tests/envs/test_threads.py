"""What is particular to threads. The tests that every backend shares run on them too."""

import functools
import multiprocessing
import sqlite3
import threading
import time

import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.support import assert_same_rollout, run_script, wait_until
from tests.toy_envs import Counter, Faulty, counters, one_faulty, throw


class Database(Counter):
    """SQLite refuses any thread but the one that opened it."""

    def __init__(self):
        super().__init__()
        self.connection = sqlite3.connect(":memory:")

    def step(self, action):
        self.connection.execute("select 1")
        return super().step(action)

    def close(self):
        self.connection.close()
        super().close()


def test_each_env_stays_on_one_thread_and_nothing_is_pickled():
    before, lock = threading.active_count(), threading.Lock()
    pickled = []

    class Factory:
        __call__ = staticmethod(Database)
        __reduce__ = staticmethod(lambda: pickled.append(True))

    with vecenv.ThreadVectorEnv([Factory()] * 5, 2) as envs:
        envs.reset()
        envs.step([1] * 5)
        envs.set_attr("lock", lock)
        assert all(env.lock is lock for env in envs.envs)
        assert len({threading.get_ident(), *envs.call("run", threading.get_ident)}) == 3
    assert [env.closes for env in envs.envs] == [1] * 5 and not pickled
    assert wait_until(lambda: threading.active_count() <= before, 5)


def test_envs_wait_together():
    barrier = threading.Barrier(40)
    with vecenv.ThreadVectorEnv([lambda: Faulty(0, lambda: barrier.wait(20))] * 40) as envs:
        assert envs.num_workers == 40 and envs.step([9] * 40)[1].sum() == 360


def test_make_vec():
    with vecenv.make_vec("CartPole-v1", 3, "thread", {"num_workers": 2}) as envs:
        assert type(envs) is vecenv.ThreadVectorEnv
        assert_same_rollout(envs, vecenv.make_vec("CartPole-v1", 3, "sync"), 30)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("pack", [np.asarray, memoryview], ids=["array", "array-like"])
def test_a_policy_that_reuses_its_arrays_is_safe_though_the_threads_share_it(seed, pack):
    scratch = np.zeros(1, int)

    def policy(observations):
        scratch[:] = observations[:, 0]
        time.sleep(0.002)  # Lets the other threads run.
        return pack(scratch), {"who": scratch}

    with vecenv.ThreadVectorEnv(counters(4, length=99)) as envs:
        envs.reset()
        result = vecenv.rollout(envs, policy, 5, extras=True, seed=seed)
    for column in (result.actions, result.rewards, result.extras["who"]):
        assert column.tolist() == [[0, 1, 2, 3]] * 5


def test_an_exception_is_the_very_one_and_restarts_work():
    error = KeyError("mine")
    with vecenv.ThreadVectorEnv(one_faulty(throw(lambda: error))) as envs:
        with pytest.raises(KeyError) as caught:
            envs.step([9, 9, 9])
        assert caught.value is error
    with vecenv.ThreadVectorEnv(one_faulty(throw(SystemExit)), on_failure="restart") as envs:
        assert envs.step([9, 9, 9])[4]["restarted"].tolist() == [False, False, True]


@pytest.mark.parametrize("length", [1, 100], ids=["ending", "going on"])
def test_a_thread_that_was_left_behind_writes_nothing_when_it_wakes(length, caplog):
    release, first = threading.Event(), threading.Semaphore()

    def build():
        return Faulty(0, release.wait, length=length if first.acquire(blocking=False) else 100)

    env_fns = [build, functools.partial(Counter, 1, 100)]
    with vecenv.ThreadVectorEnv(
        env_fns, 1, on_failure="restart", step_timeout=0.3, copy=False
    ) as envs:
        envs.reset()
        (thread,) = set(envs.call("run", threading.current_thread))
        assert envs.step([9, 9])[3].all()
        assert "step of env 0 overran" in caplog.text and "in _strike" in caplog.text
        envs.step([1, 1])
        observations = envs.step([2, 3])[0]
        before = observations.copy()
        release.set()
        thread.join(10)
        assert not thread.is_alive() and (observations == before).all()
        _, rewards, terminated, *_ = envs.step([4, 5])
        assert (rewards.tolist(), terminated.any()) == ([4, 5], False)


@pytest.mark.thorough
def test_a_hung_env_blocks_neither_close_nor_the_exit(tmp_path):
    body = """
        for closes in (True, False):
            envs = vecenv.ThreadVectorEnv(one_faulty(hang), step_timeout=0.2)
            try:
                envs.step([9, 9, 9])
            except multiprocessing.TimeoutError:
                if closes:
                    import warnings
                    warnings.simplefilter("ignore")
                    envs.close()
                    print([env.closes for env in envs.envs])
    """
    result = run_script(tmp_path, body)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[1, 1, 0]\n", "")


def test_a_pool_of_a_thousand():
    with vecenv.AsyncPool(counters(1000, length=9, delay=0.001), 100, backend="thread") as pool:
        pool.async_reset()
        steps = np.zeros(1000, int)
        for _ in range(50):
            observations, *_, infos = pool.recv()
            ids = infos["env_id"]
            assert (observations[:, 0] == ids).all() and (
                observations[:, 2] == steps[ids] % 10
            ).all()
            steps[ids] += 1
            pool.send(np.ones(100, int), ids)
        assert sorted(pool.drain()[4]["env_id"]) == list(range(1000))


def test_a_wait_times_out_and_goes_on():
    with vecenv.ThreadVectorEnv(one_faulty(toy_envs.nap)) as envs:
        envs.step_async([9, 9, 9])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.05)
        assert envs.step_wait()[1].tolist() == [9, 9, 9]
