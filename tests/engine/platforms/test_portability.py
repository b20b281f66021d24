"""What must hold on every platform, Windows included."""

import collections
import multiprocessing
import os
import re
import sys

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests import toy_envs
from tests.support import README, run_script
from tests.toy_envs import counters, fixed, one_faulty

pytestmark = pytest.mark.everywhere


def test_the_readmes_example(tmp_path):
    (code,) = re.findall(r"code-block:: python\n((?:\n| {4}.*\n)+)", README.read_text())
    result = run_script(tmp_path, code, guard=False, preamble="")
    assert (result.returncode, result.stderr) == (0, "")


def test_the_bench_command(tmp_path):
    body = """
        from vecenv.cli import main
        sys.exit(main(["bench", "CartPole-v1", "-n", "2", "-d", "0.05"]))
    """
    result = run_script(tmp_path, body, seconds=220)  # Under Wine, each process takes seconds.
    assert result.returncode == 0 and "make_vec" in result.stdout, result.stderr


def _scribble():
    """Writes to the caller's observations with no message, which only shared memory can."""
    import gc

    (output,) = (each for each in gc.get_objects() if type(each).__name__ == "Output")
    output.buffers.observations[0][...] = 7


def test_the_memory_is_really_shared():
    frame = np.ones((1080, 1920), np.uint8)
    env_fns = fixed("observation", [frame], space=spaces.Box(0, 9, frame.shape, np.uint8))
    with vecenv.AsyncVectorEnv(env_fns, copy=False, context="spawn") as envs:
        observations, _ = envs.reset()
        envs.call("info")
        assert (observations == 1).all()
        envs.set_attr("scribble", _scribble)
        envs.call("scribble")
        assert (observations == 7).all()


@pytest.mark.timeout(600)
def test_more_workers_than_windows_can_wait_on():
    context = "spawn" if sys.platform == "win32" else "fork"
    with vecenv.AsyncPool(counters(66), 66, 66, context=context) as pool:
        pool.async_reset()
        ids = pool.recv()[4]["env_id"]
        assert sorted(pool.step(ids % 10, ids)[0][:, 0]) == list(range(66))


def test_a_death_is_reported_and_mended():
    with vecenv.AsyncVectorEnv(one_faulty(toy_envs.leave), num_workers=2) as envs:
        envs.reset()
        with pytest.raises(vecenv.WorkerDiedError, match="env 2 exited with status 3"):
            envs.step([9, 9, 9])
    with vecenv.AsyncVectorEnv(counters(2), on_failure="restart") as envs:
        envs.reset()
        envs.processes[1].kill()
        envs.processes[1].join()
        assert envs.step([1, 1])[4]["restarted"].tolist() == [False, True]


@pytest.mark.usefixtures("patience_for_stacks")
def test_an_overrun_names_the_env_and_shows_its_stack():
    envs = vecenv.AsyncVectorEnv(one_faulty(toy_envs.hang, at=1), num_workers=1, step_timeout=1)
    envs.reset()
    with pytest.raises(multiprocessing.TimeoutError, match=r"(?s)step of env 1 overran.* in hang"):
        envs.step([9, 9, 9])
    envs.close(terminate=True)


def test_workers_end_with_a_caller_that_dies(tmp_path):
    from tests.support import is_gone, wait_until

    body = """
        envs = vecenv.AsyncVectorEnv(counters(2))
        print(*envs.call("pid"), flush=True)
        os._exit(0)
    """
    pids = [int(pid) for pid in run_script(tmp_path, body).stdout.split()]
    assert len(pids) == 2 and os.getpid() not in pids
    assert wait_until(lambda: all(map(is_gone, pids)), 10)


def _cause_handled_faults():
    import contextlib
    import ctypes

    for _ in range(300):
        with contextlib.suppress(OSError):
            ctypes.string_at(1)  # `faulthandler` writes, and then it becomes an exception.
    return "done"


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere a fault ends the process")
def test_many_handled_faults_cannot_block_a_worker():
    with vecenv.AsyncVectorEnv(counters(1)) as envs:
        envs.call_async("run", _cause_handled_faults)
        assert envs.call_wait(100) == ("done",)


@pytest.mark.parametrize("kind", [dict, collections.defaultdict])
def test_an_info_that_contains_itself(backend, kind):
    def env_fn():
        info = {"fine": [1], "loop": kind()}
        info["loop"]["back"] = info
        return toy_envs.Fixed(info)

    with pytest.raises(ValueError, match=r"info\['loop'\] of env 1 contains itself"):
        backend([toy_envs.Fixed, env_fn]).step([0, 0])
