"""A save changes nothing, and neither does a load that is refused."""

import copy
import functools
import multiprocessing
import signal
import threading

import pytest
from gymnasium.error import ResetNeeded
from gymnasium.utils import EzPickle

import vecenv
from tests.checkpoint.checkpoint_envs import holding
from tests.toy_envs import Counter, counters
from vecenv import SyncVectorEnv, load_state, save_state


class Log:
    def __init__(self, path):
        self.path, self.file = path, open(path, "w")  # noqa: SIM115

    def __getstate__(self):
        return {"path": self.path}

    def __setstate__(self, state):
        self.__init__(state["path"])


class ReducedLog(Log):
    def __reduce__(self):
        return ReducedLog, (self.path,)


class ListLog(Log, list):
    pass


@pytest.mark.parametrize("cls", [Log, ReducedLog, ListLog])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_save_does_not_reopen_a_log(backend, tmp_path, cls, is_shared):
    path, shared = tmp_path / "log", {}

    def make(env):
        log = cls(path)
        with log.file:
            log.file.write("x" * 100)
        shared["log"] = log if is_shared else None
        return log, id

    envs = backend(holding(make))
    save_state(envs), save_state(envs.select([0]))
    assert path.stat().st_size == 100


@pytest.mark.parametrize("fault", ["damaged", "other envs", "differs"])
def test_a_refused_load_keeps_a_step_that_timed_out(fault):
    release = multiprocessing.get_context("fork").Event()

    class Waits(Counter):
        def step(self, action):
            release.wait()
            return super().step(action)

    others = [functools.partial(Waits, length=7)] if fault == "differs" else counters(2)
    state = save_state(SyncVectorEnv(others))[: -1 if fault == "damaged" else None]
    with vecenv.AsyncVectorEnv([functools.partial(Waits, length=8)], context="fork") as envs:
        envs.reset()
        envs.step_async([5])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.01)
        release.set()
        with pytest.raises(ValueError, match=fault):
            load_state(envs, state)
        assert envs.step_wait()[1].tolist() == [5]
        assert envs.step([1])[0][0, 2] == 2


class Interrupts:
    """Ctrl-C arrives while one of these is unpickled."""

    def __reduce__(self):
        return signal.raise_signal, (signal.SIGINT,)


@pytest.mark.parametrize("is_shared", [False, True])
def test_ctrl_c_in_a_load_is_raised(is_shared, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's job ignores it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    shared = []
    envs = SyncVectorEnv(holding(lambda env: (shared if is_shared else [], id)))
    envs.envs[0].held.append(Interrupts())
    state = save_state(envs)
    envs.envs[0].held.clear()
    with pytest.raises(KeyboardInterrupt):
        load_state(envs, state, force=True)
    envs.reset()
    assert envs.step([3])[1].tolist() == [3]


class Forgets(Counter, EzPickle):
    def __init__(self):
        super().__init__()
        EzPickle.__init__(self)
        self.lock = threading.Lock()


def test_a_copy_whose_envs_start_afresh_needs_a_reset():
    envs = SyncVectorEnv([Counter, Forgets])
    envs.reset()
    with pytest.warns(UserWarning, match="start afresh"):
        twin = copy.deepcopy(envs)
    with pytest.raises(ResetNeeded):
        twin.step([1, 1])
    twin.reset()
    assert twin.step([1, 2])[1].tolist() == envs.step([1, 2])[1].tolist() == [1, 2]
