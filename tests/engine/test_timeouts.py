"""Waits that expire, and envs that never answer."""

import functools
import gc
import multiprocessing
import os
import signal
import threading

import numpy as np
import psutil
import pytest

import vecenv
from tests import toy_envs
from tests.support import wait_until, within
from tests.toy_envs import Faulty, counters, one_faulty
from vecenv._engine.pool import supervisor

SLOW, FINE = np.array([9, 9, 9]), np.array([1, 2, 3])


def _time_out(envs):
    envs.reset()
    envs.step_async(SLOW)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.05)


def test_after_a_timeout(workers):
    envs = workers(one_faulty(toy_envs.nap))
    _time_out(envs)
    for call in (
        lambda: envs.step(FINE),
        lambda: envs.get_attr("index"),
        lambda: envs.set_attr("a", 1),
    ):
        with pytest.raises(vecenv.AlreadyPendingCallError):
            call()
    assert envs.step_wait()[0].tolist() == [[index, 0, 1, 9] for index in range(3)]

    _time_out(envs)
    observations, infos = envs.reset()
    assert observations.tolist() == [[index, 2, 0, 0] for index in range(3)]
    assert list(infos) == ["start", "_start"]
    assert envs.step(FINE)[1].tolist() == [1, 2, 3]


def test_a_late_reply_is_not_taken_for_a_later_call(workers):
    envs = workers(counters(2))
    envs.call_async("run", toy_envs.nap)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.call_wait(0)
    envs.reset_async()
    with pytest.raises(multiprocessing.TimeoutError):
        envs.reset_wait(0)
    assert envs.reset_wait()[0][:, 1].tolist() == [0, 0]
    assert envs.call("add", 5) == (5, 6)


def test_a_reset_behind_a_slow_step_times_out_and_keeps_the_envs(workers, monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "ABANDONED_GRACE", 0.2)
    gate = tmp_path / "gate"
    envs = workers(one_faulty(functools.partial(wait_until, gate.exists, 60)))
    pids = envs.call("pid")
    _time_out(envs)
    with pytest.raises(multiprocessing.TimeoutError, match="still running in env 2"):
        envs.reset()
    monkeypatch.undo()
    gate.touch()
    assert envs.reset()[0][:, 1].min() > 0, "no env is in its first episode"
    assert envs.call("pid") == pids


def test_with_restarts_a_reset_replaces_a_worker_that_stays_stuck(workers, monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "ABANDONED_GRACE", 0.2)
    envs = workers(one_faulty(toy_envs.hang), on_failure="restart")
    envs.set_attr("length", 55)
    _time_out(envs)
    envs.reset(seed=4)
    assert "Rebuilding env 2" in caplog.text
    assert (envs.get_attr("length"), envs.np_random_seed) == ((55,) * 3, (4, 5, 6))
    assert not envs.step(FINE)[3].any()


def test_step_timeout_raises_unless_asked_to_restart(workers):
    envs = workers(one_faulty(toy_envs.hang), step_timeout=0.5)
    envs.reset()
    with pytest.raises(multiprocessing.TimeoutError, match="step of env 2 overran"):
        envs.step(SLOW)
    with pytest.raises(multiprocessing.TimeoutError, match="still running in env 2"):
        envs.reset()
    envs.close(terminate=True)


def test_a_stopped_worker_cannot_block_a_large_request(processes):
    envs = processes(counters(2))
    os.kill(envs.processes[0].pid, signal.SIGSTOP)
    envs.call_async("run", functools.partial(len, bytes(5_000_000)))
    with pytest.raises(multiprocessing.TimeoutError):
        envs.call_wait(0.1)
    os.kill(envs.processes[0].pid, signal.SIGCONT)
    assert envs.call_wait() == (5_000_000,) * 2


@pytest.mark.parametrize(("fault", "exitcode"), [(toy_envs.hang, -15), (toy_envs.hang_deaf, -9)])
def test_close_ends_an_env_that_hangs(processes, fault, exitcode):
    envs = processes(one_faulty(fault, "close"))
    envs.close(timeout=1)
    assert envs.processes[-1].exitcode == exitcode
    envs.close()


def test_close_waits_for_an_env_that_is_flushing(tmp_path):
    def flush():
        toy_envs.nap()
        toy_envs.touch(tmp_path / "video")

    vecenv.AsyncVectorEnv([lambda: Faulty(0, threading.Timer(1, flush).start, "close")]).close()
    assert (tmp_path / "video").exists()


def test_terminate_does_not_wait():
    envs = vecenv.AsyncVectorEnv(one_faulty(toy_envs.hang, "close"))
    with within(2):
        envs.close(terminate=True)
    assert [process.exitcode for process in envs.processes] == [-15] * 3


def test_close_releases_every_descriptor_and_keeps_arrays_valid(processes):
    processes(counters(2)).close()  # The first use may start multiprocessing's own helper.
    gc.collect()  # Or an earlier test's garbage might close its descriptors meanwhile.
    before = psutil.Process().num_fds()
    envs = processes(counters(3), copy=False)
    observations, _ = envs.reset()
    envs.close()
    assert psutil.Process().num_fds() == before
    assert not any(process.is_alive() for process in envs.processes)
    del envs
    assert observations[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_frozen_worker_cannot_hang_a_call(workers, on_failure):
    envs = workers(counters(2), step_timeout=0.5, on_failure=on_failure)
    assert envs.call("run", toy_envs.nap) == (None, None), "a running call has no limit"
    frozen = envs.call("pid")[1]
    os.kill(frozen, signal.SIGSTOP)
    if on_failure == "restart":
        assert envs.get_attr("index") == (0, 1)
    else:
        with pytest.raises(multiprocessing.TimeoutError, match="env 1"):
            envs.get_attr("index")
        os.kill(frozen, signal.SIGCONT)
        assert envs.call_wait() == (0, 1)
