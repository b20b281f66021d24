import collections
import contextlib
import functools
import multiprocessing

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical
from tests.toy_envs import Counter, Sampler, counters, one_faulty, throw
from vecenv._data.infos import split


@pytest.fixture(
    params=[{}, {"shared_memory": False}, pytest.param({"backend": "ray"}, marks=pytest.mark.ray)],
    ids=str,
)
def make_pool(request):
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            pool = vecenv.AsyncPool(*arguments, **options, **request.param)
            stack.callback(pool.close, timeout=1)
            return pool

        yield make


def _rows(result):
    observations, *arrays, infos = result
    infos = split(
        {key: value for key, value in infos.items() if "env_id" not in key}, len(arrays[0])
    )
    return list(
        zip(*observations, *arrays, [dict(sorted(info.items())) for info in infos], strict=True)
    )


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("num_workers", [2, 5])
def test_each_envs_trajectory_is_its_lock_step_one(make_pool, mode, num_workers):
    space = spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.Text(4)])
    env_fns = [functools.partial(Sampler, space, spaces.Discrete(99))] * 5
    pool, seen = (
        make_pool(env_fns, 2, num_workers, autoreset_mode=mode),
        collections.defaultdict(list),
    )
    pool.async_reset(seed=3)
    while min(len(seen[env_id]) for env_id in range(5)) < 20:
        result = pool.recv()
        ids = result[4]["env_id"]
        for env_id, row in zip(ids, _rows(result), strict=True):
            seen[env_id].append(row)
        pool.send(np.array([len(seen[env_id]) for env_id in ids]), ids)

    envs = vecenv.SyncVectorEnv(env_fns, autoreset_mode=mode)
    observations, infos = envs.reset(seed=3)
    result = (observations, np.zeros(5), np.zeros(5, bool), np.zeros(5, bool), infos)
    for step in range(20):
        assert_identical([seen[env_id][step] for env_id in range(5)], _rows(result))
        result = envs.step(np.full(5, step + 1))


def test_a_stuck_env_holds_up_no_other(make_pool):
    pool = make_pool(one_faulty(toy_envs.hang), 1, 3)
    pool.async_reset()
    visits = collections.Counter()
    while min(visits[env_id] for env_id in (0, 1)) < 20 or not visits[2]:
        ids = pool.recv(10)[4]["env_id"]
        visits.update(ids.tolist())
        pool.send([9], ids)
    assert visits[2] == 1


def test_ready_envs_are_returned_in_turn(make_pool):
    pool = make_pool(counters(6), 2, 1)
    pool.async_reset()
    order = []
    for _ in range(9):
        order += (ids := pool.recv()[4]["env_id"]).tolist()
        pool.send([0, 0], ids)
    assert order == [0, 1, 2, 3, 4, 5] * 3


def test_misuse_changes_nothing(make_pool):
    pool = make_pool(counters(3), 2, 1)
    with pytest.raises(vecenv.NoAsyncCallError, match="never fill"):
        pool.recv()
    with pytest.raises(ResetNeeded):
        pool.send([0], [0])
    pool.async_reset()
    assert pool.recv()[4]["env_id"].tolist() == [0, 1]
    for actions, ids, error, text in [
        ([1, 1], [0, 2], vecenv.AlreadyPendingCallError, "env 2"),
        ([1, 1], [0, 3], ValueError, "no env 3"),
        ([1, 1], [0, -1], ValueError, "no env -1"),
        ([1, 1], [0, 0], ValueError, "more than once"),
        ([1, 1], [0.0, 1.0], TypeError, "integers"),
        ([1], [0, 1], ValueError, "for 2 envs"),
    ]:
        with pytest.raises(error, match=text):
            pool.send(actions, ids)
    with pytest.raises(vecenv.NoAsyncCallError, match="only 1"):
        pool.recv()
    assert pool.step([5, 4], [1, 0])[0].tolist() == [[2, 0, 0, 0], [0, 0, 1, 4]]
    pool.close()
    with pytest.raises(vecenv.ClosedEnvironmentError):
        pool.recv()


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"batch_size": 3}, {"autoreset_mode": "Disabled"}, {"backend": "x"}],
)
def test_bad_arguments(options):
    with pytest.raises(ValueError):
        vecenv.AsyncPool([Counter] * 2, **{"batch_size": 1, **options})


def test_a_timeout_loses_nothing(make_pool):
    pool = make_pool(one_faulty(toy_envs.nap), 3, 3)
    pool.async_reset()
    pool.send([9, 9, 9], pool.recv()[4]["env_id"])
    with pytest.raises(multiprocessing.TimeoutError):
        pool.recv(0.1)
    assert pool.recv()[1].tolist() == [9, 9, 9]


def test_async_reset_mends_an_error(make_pool):
    pool = make_pool(one_faulty(throw(KeyError)), 3, 2)
    pool.async_reset()
    with pytest.raises(KeyError):
        pool.step([9, 9, 9], pool.recv()[4]["env_id"])
    with pytest.raises(ResetNeeded, match="env 2"):
        pool.recv()
    pool.async_reset()
    assert pool.recv()[0][:, 1:].tolist() == [[1, 0, 0]] * 3


def test_a_dead_worker(make_pool):
    pool = make_pool(one_faulty(toy_envs.kill), 3, 2)
    pool.async_reset()
    with pytest.raises(vecenv.WorkerDiedError):
        pool.step([9, 9, 9], pool.recv()[4]["env_id"])


@pytest.mark.parametrize("fault", [toy_envs.kill, toy_envs.hang, throw(KeyError)])
def test_restart(make_pool, fault):
    pool = make_pool(one_faulty(fault), 3, 2, on_failure="restart", step_timeout=1)
    pool.async_reset()
    observations, _, _, truncated, infos = pool.step([9, 9, 9], pool.recv()[4]["env_id"])
    assert (
        infos["env_id"][truncated].tolist() == infos["env_id"][infos["restarted"]].tolist() == [2]
    )
    assert observations[truncated].tolist() == [[2, 0, 0, 0]]
    assert not pool.step([1, 1, 1], infos["env_id"])[3].any()


def test_drain_gives_all_the_rest_however_few(make_pool):
    pool = make_pool(one_faulty(toy_envs.nap), 2, 3)
    assert pool.drain()[0].shape == (0, 4)
    pool.async_reset()
    assert sorted(pool.drain()[4]["env_id"]) == [0, 1, 2]
    pool.send([9], [2])
    with pytest.raises(multiprocessing.TimeoutError):
        pool.drain(0.05)
    observations, rewards, *_, infos = pool.drain()
    assert (observations.tolist(), rewards.tolist()) == ([[2, 0, 1, 9]], [9])
    assert (infos["env_id"].tolist(), infos["t"].tolist()) == ([2], [1])


def test_a_busy_env_takes_calls_after_its_step(make_pool):
    pool = make_pool(counters(3, length=1, delay=0.1), 3, 2)
    pool.async_reset(options=[None, {"level": 1}, None])
    pool.recv()
    pool.send([4, 5, 6], [0, 1, 2])
    assert [state[3] for state in pool.get_attr("state")] == [4, 5, 6]
    assert pool.get_attr("last_options") == (None, {"level": 1}, None)
    pool.set_attr("index", [10, 20, 30])
    pool.set_autoreset(seed=7)
    assert (pool.call("add", 1), pool.call_each("add", [1, 2, 3])) == ((11, 21, 31), (11, 22, 33))
    _, rewards, terminated, _, infos = pool.recv()
    assert (rewards == infos["env_id"] + 4).all() and terminated.all()
    pool.step([0, 0, 0], infos["env_id"])
    assert pool.get_attr("np_random_seed") == (7, 8, 9)
