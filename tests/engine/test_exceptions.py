"""An env raises, or something cannot be pickled."""

import asyncio
import functools
import threading
import traceback

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.toy_envs import (
    Faulty,
    Fixed,
    HoldsLock,
    Reformats,
    TwoArguments,
    one_faulty,
    throw,
    touch,
)

FAIL, FINE = np.array([9, 9, 9]), np.array([1, 1, 1])
_undecodable = functools.partial(UnicodeDecodeError, "utf-8", b"\xff", 0, 1, "bad byte")


def _report(caught):
    return "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("where", ["reset", "step", "call"])
@pytest.mark.everywhere
def test_the_same_exception_arrives_and_reset_mends(workers, where):
    envs = workers(one_faulty(throw(_undecodable), where))
    envs.reset()
    with pytest.raises(UnicodeDecodeError) as caught:
        envs.reset(options={"fail": True})
        envs.step(FAIL)
        envs.call("add", 0) if where != "call" else envs.call("run", throw(_undecodable))
    assert caught.value.args == _undecodable().args
    assert "in _throw" in _report(caught)
    assert ("env 0" if where == "call" else "env 2") in _report(caught)
    if where != "call":
        with pytest.raises(ResetNeeded, match="reset"):
            envs.step(FINE)
        with pytest.raises(ResetNeeded, match="all of them"):
            envs.reset(options={"reset_mask": np.array([False, False, True])})
        envs.reset()
    assert envs.step(FINE)[0][:, 2].tolist() == ([2, 2, 2] if where == "call" else [1, 1, 1])


def test_in_the_callers_process_it_is_the_very_exception():
    error = KeyError("mine")
    envs = vecenv.SyncVectorEnv(one_faulty(throw(lambda: error)))
    envs.reset()
    with pytest.raises(KeyError) as caught:
        envs.step(FAIL)
    assert caught.value is error
    assert "env 2" in error.__notes__[0]


def test_a_constructor_raises(workers):
    with pytest.raises(UnicodeDecodeError) as caught:
        workers(one_faulty(throw(_undecodable), "init"))
    assert "env 2" in _report(caught)


def test_one_failing_close_does_not_stop_the_others(workers, tmp_path):
    faults = [throw(KeyError), *(functools.partial(touch, tmp_path / name) for name in "ab")]
    envs = workers(
        [functools.partial(Faulty, index, fault, "close") for index, fault in enumerate(faults)]
    )
    with pytest.raises(KeyError) as caught:
        envs.close()
    assert "env 0" in _report(caught)
    assert envs.closed
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


def test_awkward_exceptions(workers):
    class Local(Exception):
        pass

    envs = workers(one_faulty(throw(Local)))
    envs.reset()
    with pytest.raises(Local):
        envs.step(FAIL)
    with pytest.raises(Reformats, match=r"^code 7"):
        envs.call("run", throw(lambda: Reformats(7)))
    for unusual in (KeyboardInterrupt, asyncio.CancelledError):
        with pytest.raises(unusual):
            envs.call("run", throw(unusual))
    for make, name, message in [
        (HoldsLock, "HoldsLock", "holds a lock"),
        (lambda: TwoArguments(1, "x"), "TwoArguments", "code 1 at x"),
    ]:
        with pytest.raises(vecenv.WorkerError, match=f"{name}: {message}") as caught:
            envs.call("run", throw(make))
        assert (caught.value.original_type, caught.value.original_message) == (name, message)
        assert "in _throw" in caught.value.original_traceback
    assert envs.call("add", 1) == (1, 2, 3)


class _Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.everywhere
def test_what_cannot_be_pickled(workers):
    envs = workers([Fixed, Fixed, lambda: Fixed({"lock": threading.Lock()})])
    with pytest.raises(vecenv.WorkerError, match=r"info\['lock'\] of env 2 .*TypeError"):
        envs.step(FINE)
    with pytest.raises(vecenv.WorkerError, match="result of env 2"):
        envs.get_attr("info")
    with pytest.raises(vecenv.WorkerError, match="argument cannot be pickled"):
        envs.set_attr("reward", [1.0, 1.0, threading.Lock()])
    with pytest.raises(vecenv.WorkerError, match="cannot unpickle"):
        envs.set_attr("other", _Unloadable())
    envs.set_attr("info", {})
    envs.reset()
    assert envs.step(FINE)[1].tolist() == [0, 0, 0]


def test_a_factory_that_cannot_travel():
    lock, unloadable = threading.Lock(), _Unloadable()
    for env_fn in (lambda: Fixed(lock), lambda: Fixed(unloadable)):
        with pytest.raises(vecenv.WorkerError, match="factory"):
            vecenv.AsyncVectorEnv([Fixed, env_fn], context="spawn")


def test_a_misspelt_attribute(workers):
    envs = workers(one_faulty(None))
    envs.reset()
    envs.step(FINE)
    with pytest.raises(AttributeError, match="lenght"):
        envs.get_attr("lenght")
    assert envs.step(FINE)[0][:, 2].tolist() == [2, 2, 2]
