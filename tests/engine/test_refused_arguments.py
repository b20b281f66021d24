"""A refused argument changes nothing, and an endless one is refused at once."""

import contextlib
import itertools
import math
import multiprocessing

import numpy as np
import pytest

import vecenv
from tests.toy_envs import Counter, counters

REFUSED = (TypeError, ValueError)
_BAD_TIMEOUTS = ["5", [1], math.nan, 1j]
too_long = pytest.mark.parametrize(
    "many",
    [itertools.count, lambda: itertools.repeat(0), lambda: range(10**15), lambda: range(10**30)],
    ids=["count", "repeat", "range", "longer than a size"],
)


def test_a_bad_timeout_leaves_the_call_pending(backend):
    envs = backend(counters(2))
    calls = [
        (envs.reset_async, envs.reset_wait, lambda result: result[0][:, 1].tolist() == [0, 0]),
        (lambda: envs.step_async([3, 4]), envs.step_wait, lambda r: r[1].tolist() == [3, 4]),
        (lambda: envs.call_async("add", 1), envs.call_wait, lambda result: result == (1, 2)),
    ]
    for start, wait, is_right in calls:
        start()
        # As Gymnasium's, the sync class's `close` takes any argument.
        methods = [wait] if backend.name == "sync" else [wait, envs.close]
        for timeout, method in itertools.product(_BAD_TIMEOUTS, methods):
            with pytest.raises(REFUSED, match="timeout"):
                method(timeout)
        assert is_right(wait())


def test_a_bad_timeout_loses_no_result_of_a_pool():
    with contextlib.closing(vecenv.AsyncPool(counters(2), 2)) as pool:
        pool.async_reset()
        for timeout, method in itertools.product(
            _BAD_TIMEOUTS, (pool.recv, pool.drain, pool.close)
        ):
            with pytest.raises(REFUSED, match="timeout"):
                method(timeout)
        assert sorted(pool.recv()[4]["env_id"]) == [0, 1]


@pytest.mark.parametrize(
    "arguments",
    [{"seed": "5"}, {"seed": [1]}, {"options": {"reset_mask": np.ones(3, bool)}}],
    ids=str,
)
def test_a_refused_reset_does_not_abandon_a_step(arguments):
    with vecenv.AsyncVectorEnv(counters(2, delay=0.2)) as envs:
        envs.step_async([3, 4])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0)
        with pytest.raises(REFUSED):
            envs.reset(**arguments)
        assert envs.step_wait()[1].tolist() == [3, 4]


_USES = {
    "ids": ("ids", lambda envs, many: envs.select(many)),
    "seeds": ("seed", lambda envs, many: envs.reset(seed=many)),
    "autoreset seeds": ("seed", lambda envs, many: envs.set_autoreset(seed=many)),
    "actions": ("action", lambda envs, many: envs.step(many)),
    "actions of some": ("action", lambda envs, many: envs.select([1]).step(many)),
}


@too_long
@pytest.mark.parametrize(("name", "use"), _USES.values(), ids=_USES)
def test_too_long_an_iterable_is_refused_by_name(many, name, use):
    with vecenv.SyncVectorEnv(counters(2)) as envs:
        envs.reset()
        with pytest.raises(REFUSED, match=f"(?i){name}"):
            use(envs, many())
        assert envs.step([1, 2])[0].tolist() == [[0, 0, 1, 1], [1, 0, 1, 2]]


@pytest.mark.parametrize("length", [10**15, 10**30])
def test_call_each_refuses_too_many_arguments(length):
    with vecenv.SyncVectorEnv(counters(2)) as envs, pytest.raises(ValueError, match="arguments"):
        envs.call_each("add", range(length))


@too_long
def test_a_pool_refuses_too_long_an_iterable(many):
    with contextlib.closing(vecenv.AsyncPool(counters(2), 2, backend="thread")) as pool:
        pool.async_reset()
        for name, use in [
            ("seed", lambda: pool.async_reset(seed=many())),
            ("ids", lambda: pool.send([1, 2], many())),
            ("action", lambda: pool.send(many(), [0, 1])),
        ]:
            if name == "ids":
                pool.recv()
            with pytest.raises(REFUSED, match=f"(?i){name}"):
                use()
        assert sorted(pool.step([1, 2], [0, 1])[1]) == [1, 2]


@pytest.mark.parametrize(
    "cls",
    [
        vecenv.SyncVectorEnv,
        vecenv.AsyncVectorEnv,
        vecenv.SharedMemoryVectorEnv,
        vecenv.ThreadVectorEnv,
        vecenv.ConcatVectorEnv,
        lambda env_fns: vecenv.AsyncPool(env_fns, 1),
    ],
)
def test_endless_factories_are_refused(cls):
    with pytest.raises(ValueError, match="too many factories"):
        cls(itertools.repeat(Counter))


def test_an_absurd_number_of_envs_is_refused():
    with pytest.raises(ValueError, match="too many envs"):
        vecenv.make_vec("CartPole-v1", 10**15, "sync")
