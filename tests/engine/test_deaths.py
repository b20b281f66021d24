"""A worker dies."""

import functools
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.support import is_gone, wait_until, within
from tests.toy_envs import Faulty, counters, one_faulty

FAIL = np.array([9, 9, 9])


@pytest.mark.parametrize(
    ("fault", "exitcode", "text"),
    [
        (toy_envs.kill, -9, "SIGKILL"),
        (toy_envs.crash, -11, "SIGSEGV"),
        (toy_envs.leave, 3, "status 3"),
    ],
)
def test_a_death_is_reported_at_once(processes, fault, exitcode, text):
    envs = processes(one_faulty(fault, at=1))
    envs.reset()
    with within(2), pytest.raises(vecenv.WorkerDiedError, match=text) as caught:
        envs.step(FAIL)
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, EOFError)
    assert (error.env_ids, error.exitcode) == ((0, 1) if processes.is_packed else (1,), exitcode)
    assert error.signal_name == (text if exitcode < 0 else None)
    with pytest.raises(vecenv.WorkerDiedError):
        envs.reset()
    with within(2):
        envs.close()


def test_a_death_is_seen_while_another_worker_hangs(processes):
    env_fns = one_faulty(toy_envs.kill)
    env_fns[0] = functools.partial(Faulty, 0, toy_envs.hang)
    envs = processes(env_fns)
    with within(2), pytest.raises(vecenv.WorkerDiedError):
        envs.step(FAIL)
    with within(3):
        envs.close()


def test_a_death_with_a_permit_and_a_child(processes):
    envs = processes(one_faulty(toy_envs.kill, at=0), max_concurrency=1, daemon=False)
    children = envs.call("run", toy_envs.fork_child)
    with within(2), pytest.raises(vecenv.WorkerDiedError):
        envs.step(FAIL)
    with within(3):
        envs.close()
    assert wait_until(lambda: all(map(is_gone, children)), 2)


def test_an_idle_worker_is_killed_before_a_large_message(processes):
    envs = processes(counters(3), daemon=False)
    envs.call("run", toy_envs.fork_child)
    os.kill(envs.processes[0].pid, signal.SIGKILL)
    with within(2), pytest.raises(vecenv.WorkerDiedError):
        envs.set_attr("blob", bytes(5_000_000))


def test_a_worker_is_killed_in_the_middle_of_its_reply():
    with vecenv.AsyncVectorEnv(counters(1), shared_memory=False, daemon=False) as envs:
        envs.call("run", toy_envs.fork_child)
        envs.call_async("run", lambda: bytes(5_000_000))
        time.sleep(0.5)  # It is now blocked, with the start of its reply in the pipe.
        os.kill(envs.processes[0].pid, signal.SIGKILL)
        with within(2), pytest.raises(vecenv.WorkerDiedError, match="SIGKILL"):
            envs.call_wait()


def test_a_death_in_a_constructor(processes):
    with pytest.raises(vecenv.WorkerDiedError) as caught:
        processes(one_faulty(toy_envs.kill, "init"), on_failure="restart")
    assert caught.value.env_ids == (2,)


def test_sys_exit_in_an_env_that_has_a_thread():
    def leave():
        threading.Thread(target=toy_envs.hang).start()
        sys.exit(4)

    with (
        vecenv.AsyncVectorEnv(one_faulty(leave)) as envs,
        within(2),
        pytest.raises(vecenv.WorkerDiedError, match="status 4"),
    ):
        envs.step(FAIL)
