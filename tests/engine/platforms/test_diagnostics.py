"""What the caller is told of a worker that crashes, hangs or is slow to start."""

import functools
import signal
import threading
import time

import pytest

import vecenv
from tests import toy_envs
from tests.support import run_script, wait_until
from tests.toy_envs import one_faulty
from vecenv._engine.pool import supervisor

pytestmark = pytest.mark.posix


@pytest.mark.parametrize("fault", [toy_envs.hang, toy_envs.spin_with_gil])
@pytest.mark.usefixtures("patience_for_stacks")
def test_the_restart_warning_has_the_env_and_the_stack(processes, caplog, fault):
    envs = processes(one_faulty(fault, at=1), on_failure="restart", step_timeout=0.5)
    envs.reset()
    envs.step([9, 9, 9])
    (message,) = caplog.messages
    assert "step of env 1 overran" in message and f"in {fault.__name__}\n" in message


def test_a_crash_in_c_shows_the_env_and_the_stack(processes):
    envs = processes(one_faulty(toy_envs.crash, at=1), step_timeout=60)
    with pytest.raises(vecenv.WorkerDiedError, match=r"(?s)env 1.*toy_envs.py.* in crash\n"):
        envs.step([9, 9, 9])


def _wait_for(lock):
    with lock:
        return toy_envs.Counter()


@pytest.mark.usefixtures("patience_for_stacks")
def test_a_start_that_hangs_on_an_inherited_lock_is_explained_once(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "SLOW_START", 2)
    lock = threading.Lock()
    lock.acquire()

    def interrupt_after_the_warning():
        wait_until(lambda: caplog.messages, 20)
        time.sleep(0.5)
        signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    watcher = threading.Thread(target=interrupt_after_the_warning)
    watcher.start()
    with pytest.raises(KeyboardInterrupt):
        vecenv.AsyncVectorEnv([functools.partial(_wait_for, lock)] * 2, context="fork")
    watcher.join()
    signal.signal(signal.SIGUSR1, previous)
    (message,) = caplog.messages
    assert 'context="spawn"' in message and "in _wait_for" in message


@pytest.mark.thorough
def test_a_slow_start_gets_its_time(monkeypatch, caplog):
    monkeypatch.setattr(supervisor, "SLOW_START", 0.1)
    with vecenv.AsyncVectorEnv(one_faulty(toy_envs.nap, "init"), context="spawn") as envs:
        assert envs.call("add", 0) == (0, 1, 2)
    (message,) = caplog.messages
    assert "Still waiting" in message and "fork" not in message


@pytest.mark.usefixtures("patience_for_stacks")
def test_a_forked_worker_that_is_silent_later_is_explained_once(monkeypatch, caplog):
    with vecenv.AsyncVectorEnv(one_faulty(toy_envs.nap), context="fork") as envs:
        envs.reset()
        monkeypatch.setattr(supervisor, "SLOW_START", 0.2)
        for _ in "ab":
            assert envs.step([1, 1, 9])[1].tolist() == [1, 1, 9]
    (message,) = caplog.messages
    assert "the step of" in message and 'context="spawn"' in message and "File " in message


def test_a_handler_of_faulthandlers_stays(tmp_path):
    body = """
        import faulthandler
        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        faulthandler.register(signal.SIGTERM, chain=True)
        vecenv.AsyncVectorEnv(counters(1)).close()
        signal.raise_signal(signal.SIGTERM)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "handled\n" and "most recent call first" in result.stderr
