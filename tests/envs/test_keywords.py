"""The keywords for worker processes reach every class that has such workers, and no other."""

import os

import pytest

import vecenv
from tests.toy_envs import Counter, counters
from vecenv.compat import baselines, gym26, supersuit, tianshou


class ShowsDevice(Counter):
    def __init__(self):
        super().__init__(index=int(os.environ["VECENV_TEST_DEVICE"]))


def _inner():
    return vecenv.SyncVectorEnv([ShowsDevice], autoreset_mode="SameStep")


def _sb3(name):
    from vecenv.compat import sb3

    return getattr(sb3, name)


WITH_PROCESSES = {
    "shared-memory": lambda **options: vecenv.SharedMemoryVectorEnv([ShowsDevice], **options),
    "pool": lambda **options: vecenv.AsyncPool([ShowsDevice], 1, **options),
    "concat": lambda **options: vecenv.ConcatVectorEnv([_inner], 1, **options),
    "gym26": lambda **options: gym26.AsyncVectorEnv([ShowsDevice], **options),
    "baselines": lambda **options: baselines.SubprocVecEnv([ShowsDevice], **options),
    "tianshou": lambda **options: tianshou.ShmemVectorEnv([ShowsDevice], **options),
    "supersuit": lambda **options: supersuit.ConcatVecEnv([_inner], num_workers=1, **options),
    "sb3": lambda **options: _sb3("SubprocVecEnv")([ShowsDevice], **options),
}


@pytest.mark.peers
@pytest.mark.parametrize("build", WITH_PROCESSES.values(), ids=WITH_PROCESSES)
def test_worker_environ_reaches_the_workers_of_every_class(build):
    envs = build(worker_environ=lambda worker: {"VECENV_TEST_DEVICE": str(7 + worker)})
    try:
        assert envs._pool.calls.call_all(lambda _: ShowsDevice().index) == [7]
    finally:
        envs.close()


@pytest.mark.parametrize("keyword", ["worker_environ", "context", "no_such_keyword"])
@pytest.mark.parametrize(
    "cls",
    [
        vecenv.SyncVectorEnv,
        vecenv.ThreadVectorEnv,
        gym26.SyncVectorEnv,
        baselines.DummyVecEnv,
        tianshou.DummyVectorEnv,
    ],
)
def test_a_class_without_processes_refuses_their_keywords(cls, keyword):
    with pytest.raises(TypeError, match=f"{cls.__name__}.*unexpected keyword argument '{keyword}'"):
        cls(counters(1), **{keyword: None})


def test_envs_in_the_callers_thread_cannot_be_restarted():
    with pytest.raises(TypeError, match="unexpected keyword argument 'on_failure'"):
        vecenv.SyncVectorEnv(counters(1), on_failure="restart")
