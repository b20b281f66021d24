"""Ctrl-C, with real signals."""

import gc
import multiprocessing
import os
import random
import signal
import time

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.support import run_script, script
from tests.toy_envs import Counter, counters
from vecenv._engine.workers import resources

pytestmark = pytest.mark.posix


class Chatty(Counter):
    """Its replies are long enough for an interrupt to land in the middle of one."""

    def step(self, action):
        return *super().step(action)[:4], {
            "blob": bytes([action]) * (400_000 if action == 8 else 1)
        }


def _keep_busy(envs, actions, also_calls):
    # A function, because Python 3.12 and 3.13 let an interrupt at the end of such a loop skip the
    # `with` or `try` that is directly around it.
    for _ in range(10_000):
        envs.step(actions)
        if also_calls:
            envs.set_attr("blob", bytes(300_000))
            envs.reset()


@pytest.fixture
def interrupt_after():
    """Raises KeyboardInterrupt from a signal handler as SIGINT does, but on a timer."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    # Python drops an exception raised during a collection, where hypothesis has a callback and
    # earlier tests' garbage has finalizers.
    gc.disable()
    yield lambda seconds: signal.setitimer(signal.ITIMER_REAL, seconds)
    signal.setitimer(signal.ITIMER_REAL, 0)
    gc.enable()
    signal.signal(signal.SIGALRM, previous)


@pytest.mark.timeout(120, method="thread")
@pytest.mark.parametrize(
    "options",
    [None, {}, {"shared_memory": False}, {"on_failure": "restart"}, {"max_concurrency": 1}],
    ids=str,
)
def test_an_interrupt_at_any_moment(options, interrupt_after, caplog):
    env_fns = [lambda index=index: Chatty(index, 10**6) for index in range(4)]
    envs = (
        vecenv.SyncVectorEnv(env_fns)
        if options is None
        else vecenv.AsyncVectorEnv(env_fns, num_workers=2, **options)
    )
    moments = random.Random(0)
    with envs:
        for trial in range(600):
            actions = np.full(4, trial % 9)
            with pytest.raises(KeyboardInterrupt):
                interrupt_after(moments.uniform(1e-5, 2e-3))
                _keep_busy(envs, actions, also_calls=trial % 5 == 0)
            observations, infos = envs.reset()
            assert observations[:, 2:].tolist() == [[0, 0]] * 4 and list(infos) == [
                "start",
                "_start",
            ]
            observations, *_, infos = envs.step(np.arange(4))
            assert observations[:, 2:].tolist() == [[1, action] for action in range(4)]
            assert infos["blob"].tolist() == [bytes([action]) for action in range(4)]
    assert not caplog.records, "a worker had to be replaced"


@pytest.mark.timeout(120, method="thread")
def test_after_an_interrupt_attributes_can_be_read_but_a_step_needs_a_reset(interrupt_after):
    with vecenv.AsyncVectorEnv(counters(2, delay=0.5)) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(0.1)
            envs.step([1, 1])
        assert envs.get_attr("index") == (0, 1)
        with pytest.raises(ResetNeeded, match="interrupted"):
            envs.step([1, 1])


@pytest.mark.parametrize("send", [os.killpg, os.kill])
@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("options", [{}, {"shared_memory": False, "num_workers": 2}], ids=str)
def test_ctrl_c_is_one_quiet_keyboard_interrupt(tmp_path, send, context, options):
    body = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        envs = vecenv.AsyncVectorEnv(counters(3), context={context!r}, daemon=False, **{options})
        envs.call("run", start_helper)
        for _ in range(5):
            envs.reset()
            try:
                print("stepping")
                while True:
                    envs.step([1, 2, 3])
            except KeyboardInterrupt:
                pass
        print(envs.reset()[0][:, 2].tolist())
        envs.close(timeout=0.5)
    """
    with script(tmp_path, body) as program:
        for _ in range(5):
            assert program.stdout.readline() == "stepping\n"
            time.sleep(0.02)
            send(program.pid, signal.SIGINT)
        assert program.communicate(timeout=30) == ("[0.0, 0.0, 0.0]\n", "")
        assert program.returncode == 0


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("delay", [0.005, 0.03, 0.2])
def test_ctrl_c_while_workers_start(tmp_path, context, delay):
    body = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        vecenv.AsyncVectorEnv(counters(1), context={context!r}).close()
        try:
            print("starting")
            vecenv.AsyncVectorEnv([hang] * 4, context={context!r})
        except KeyboardInterrupt:
            print(multiprocessing.active_children())
    """
    with script(tmp_path, body) as program:
        assert program.stdout.readline() == "starting\n"
        time.sleep(delay)
        os.killpg(program.pid, signal.SIGINT)
        assert program.communicate(timeout=30) == ("[]\n", "")


@pytest.mark.timeout(120, method="thread")
def test_a_call_does_not_wait_for_ever_behind_an_interrupted_step(interrupt_after):
    with vecenv.AsyncVectorEnv(counters(1, delay=600), step_timeout=0.5) as envs:
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(0.1)
            envs.step([1])
        with pytest.raises(multiprocessing.TimeoutError, match="still running in env 0"):
            envs.get_attr("index")
        with pytest.raises(multiprocessing.TimeoutError, match="still running in env 0"):
            envs.reset()
        envs.close(terminate=True)


def test_ctrl_c_while_workers_start_leaves_the_callers_threads_uncapped(tmp_path, monkeypatch):
    for name in resources._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    body = """
        import threadpoolctl
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threadpoolctl.threadpool_limits(os.cpu_count() + 1)
        before = threadpoolctl.threadpool_info()

        def interrupt_the_restoring(frame, event, argument):
            if "set_num_threads" in frame.f_code.co_name and multiprocessing.active_children():
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(interrupt_the_restoring)
        try:
            vecenv.AsyncVectorEnv(counters(2), context="fork")
        except KeyboardInterrupt:
            print(threadpoolctl.threadpool_info() == before, multiprocessing.active_children())
    """
    result = run_script(tmp_path, body)
    assert (result.stdout, result.stderr) == ("True []\n", "")
