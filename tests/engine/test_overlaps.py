"""A signal handler or a second thread gets in while a call is running."""

import collections
import contextlib
import gc
import random
import signal
import threading

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import vecenv
from tests import toy_envs
from tests.support import is_gone
from tests.toy_envs import Counter, counters, one_faulty
from vecenv.compat import tianshou

pytestmark = [pytest.mark.posix, pytest.mark.timeout(120, method="thread")]


@contextlib.contextmanager
def alarm(handler, seconds=0.0):
    previous = signal.signal(signal.SIGALRM, handler)
    gc.disable()  # Python drops an exception that is raised during a collection.
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        gc.enable()
        signal.signal(signal.SIGALRM, previous)


def _try_to_read(envs, outcomes):
    try:
        outcomes.append(envs.get_attr("index"))
    except vecenv.AlreadyPendingCallError as error:
        outcomes.append(error.name)


@pytest.mark.parametrize("intruder", ["handler", "thread"])
def test_a_call_during_a_step_is_refused_and_the_step_ends_well(backend, intruder):
    envs, outcomes = backend(counters(2, delay=0.3)), []
    envs.reset()
    thread = threading.Timer(0.1, _try_to_read, (envs, outcomes))
    with alarm(lambda *_: _try_to_read(envs, outcomes), 0.1 * (intruder == "handler")):
        if intruder == "thread":
            thread.start()
        assert envs.step([4, 5])[1].tolist() == [4, 5]
    assert outcomes == ["step"]
    assert envs.step([1, 2])[0][:, 2].tolist() == [2, 2]


def test_a_thread_that_keeps_asking_never_gets_a_steps_reply(backend):
    envs, outcomes, stop = backend(counters(2, length=10**6)), [], threading.Event()
    envs.reset()

    def keep_asking():
        while not stop.wait(0.0002):
            _try_to_read(envs, outcomes)

    thread = threading.Thread(target=keep_asking)
    thread.start()
    steps = 0
    try:
        while steps < 300 or len(outcomes) < 20:
            with contextlib.suppress(vecenv.AlreadyPendingCallError):
                envs.step_async(np.array([1, 2]))
                steps += 1
                assert envs.step_wait()[0][:, 2].tolist() == [steps] * 2
    finally:
        stop.set()
        thread.join()
    assert set(outcomes) <= {(0, 1), "step"}


class Awkward(Counter):
    """Everything that it returns takes one of the slow ways, which try things that may fail."""

    def __init__(self):
        super().__init__(length=10**6)
        self.observation_space = spaces.Dict(a=spaces.Box(0, 9, (2,), np.uint8), b=spaces.Text(3))

    def reset(self, **arguments):
        return {"a": [1, 2], "b": "x"}, {}

    def step(self, action):
        info = {"deep": collections.OrderedDict(x=[{1}] * 9), "mixed": [0, 0.5][int(action) % 2]}
        return self.reset()[0], np.array([1.0]), False, False, info


def _keep_stepping(envs, raised):
    while not raised:
        envs.step([0, 1])
    envs.step([0, 1])


def _deleting_handler(number, frame):
    del number, frame
    _deleting_handler.raised.append(True)
    raise _deleting_handler.error_class


@pytest.mark.parametrize("error_class", [TimeoutError, ValueError, TypeError, KeyError])
@pytest.mark.parametrize("cls", [vecenv.SyncVectorEnv, vecenv.AsyncVectorEnv])
def test_a_handlers_own_exception_is_never_swallowed(cls, error_class):
    moments, raised = random.Random(0), []
    _deleting_handler.raised, _deleting_handler.error_class = raised, error_class

    def handler(*_):
        raised.append(True)
        raise error_class

    with cls([Awkward] * 2) as envs:
        for trial in range(200):
            envs.reset()
            raised.clear()
            with (
                pytest.raises(error_class) as caught,
                alarm([handler, _deleting_handler][trial % 2], moments.uniform(1e-5, 1e-3)),
            ):
                _keep_stepping(envs, raised)
            assert caught.value.args == () and "Raised by" not in str(
                getattr(caught.value, "__notes__", "")
            )


@pytest.mark.parametrize("terminate", [True, False])
@pytest.mark.parametrize("seconds", [0.025, 0.075, 0.125])  # Each of the first waits differs.
def test_a_handler_closes_during_a_step(processes, terminate, seconds):
    envs = processes(one_faulty(toy_envs.nap), on_failure="restart")
    envs.reset()
    pids = envs.call("pid")
    with (
        alarm(lambda *_: envs.close(terminate=terminate), seconds),
        pytest.raises(vecenv.ClosedEnvironmentError),
    ):
        envs.step([9, 9, 9])
    assert all(map(is_gone, pids)) and {process.pid for process in envs.processes} == set(pids)


def _step_through_restarts(envs):
    while True:
        envs.step([9, 9, 9])


@pytest.mark.thorough
def test_a_handler_closes_at_any_moment_of_a_restart():
    moments = random.Random(0)
    for _ in range(25):
        options = {"on_failure": "restart", "max_restarts": None, "context": "fork"}
        envs = vecenv.AsyncVectorEnv(one_faulty(toy_envs.kill), **options)
        with (
            pytest.raises(vecenv.ClosedEnvironmentError),
            alarm(lambda *_, envs=envs: envs.close(terminate=True), moments.uniform(0.04, 0.12)),
        ):
            _step_through_restarts(envs)
        assert all(is_gone(process.pid) for process in envs.processes)


def test_another_thread_closes_during_a_step(processes):
    envs = processes(one_faulty(toy_envs.hang), on_failure="restart")
    closer = threading.Timer(0.2, envs.close, kwargs={"terminate": True})
    closer.start()
    with pytest.raises(vecenv.ClosedEnvironmentError):
        envs.step([9, 9, 9])
    closer.join()
    assert all(is_gone(process.pid) for process in envs.processes)


def test_ctrl_c_in_tianshous_first_ready_step():
    envs = tianshou.SubprocVectorEnv(counters(3, delay=0.5), wait_num=2)
    envs.reset()
    with pytest.raises(KeyboardInterrupt), alarm(signal.default_int_handler, 0.1):
        envs.step([1, 1, 1])
    assert envs.waiting_id == []
    with pytest.raises(ResetNeeded):
        envs.step([1, 1, 1])
    assert not envs.reset()[0][:, 2].any()
    envs.close()


def test_an_interrupt_between_a_subclasss_halves_abandons_the_step():
    class Interrupted(vecenv.SyncVectorEnv):
        def step_wait(self, timeout=None):
            raise TimeoutError

    envs = Interrupted(counters(1))
    with pytest.raises(TimeoutError):
        envs.step([1])
    assert envs.reset()[0][0, 2] == 0
