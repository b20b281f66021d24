"""Pythons that were built differently, and the paths of other systems."""

import json

import pytest

from tests.support import run_script
from vecenv._engine.workers import resources

_JOB = """
    frame = np.ones((600, 600), np.uint8)
    images = fixed("observation", [frame] * 2, space=spaces.Box(0, 1, frame.shape, np.uint8))
    with vecenv.SharedMemoryVectorEnv(images, context={context!r}) as envs:
        print([envs.step(np.zeros(2, int))[0].sum().item() for _ in range(9)][-1])
    options = dict(context={context!r}, on_failure="restart", step_timeout=1)
    for fault in (kill, hang):
        with vecenv.AsyncVectorEnv(one_faulty(fault), **options) as envs:
            envs.reset()
            print(envs.step([9, 9, 9])[3].tolist())
"""
_EXPECTED = "720000\n" + "[False, False, True]\n" * 2
_USUAL = "import numpy as np, vecenv\nfrom tests.toy_envs import *\n"

_FEW_NAMES = """import ctypes, fcntl, os, select, signal
for module, names in {
    os: "memfd_create sched_getaffinity sched_setaffinity sched_yield pidfd_open eventfd",
    fcntl: "F_SETSIG F_ADD_SEALS",
    select: "epoll",
    signal: "sigtimedwait pidfd_send_signal",
}.items():
    for name in names.split():
        vars(module).pop(name, None)
"""
_OLD_LIBC = """import ctypes
class Old(ctypes.CDLL):
    def __getitem__(self, name):
        if name in ("memfd_create", "sem_clockwait"):
            raise AttributeError(name)
        return super().__getitem__(name)
ctypes.CDLL = Old
"""
_MACOS = """import sys, gymnasium, psutil, threadpoolctl, multiprocessing.forkserver
sys.platform = "darwin"
import vecenv
sys.platform = "linux"
assert not vecenv._engine.workers.platform.system.HAS_MAILBOXES
"""


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("setting", [_FEW_NAMES, _OLD_LIBC, _MACOS], ids=["os", "libc", "macos"])
@pytest.mark.thorough
def test_the_main_job(tmp_path, setting, context):
    result = run_script(tmp_path, _JOB.format(context=context), preamble=setting + _USUAL)
    assert result.stdout == _EXPECTED, result.stderr


def test_on_macos_a_thread_ends_the_workers_of_a_killed_caller(tmp_path):
    body = """
        import subprocess, sys, time
        from tests.support import is_gone, wait_until
        if len(sys.argv) > 1:
            envs = vecenv.AsyncVectorEnv(counters(2), context="spawn")
            print(*envs.call("pid"), flush=True)
            kill()
        caller = subprocess.run([sys.executable, __file__, "x"], stdout=subprocess.PIPE)
        pids = caller.stdout.split()
        print(len(pids), wait_until(lambda: all(is_gone(int(pid)) for pid in pids), 5))
    """
    assert run_script(tmp_path, body, preamble=_MACOS + _USUAL).stdout == "2 True\n"


@pytest.mark.thorough
def test_with_no_dev_fd(tmp_path):
    hide = "mount -t tmpfs none /mnt && touch /mnt/null && mount --bind /dev/null /mnt/null"
    prefix = ["unshare", "-rm", "sh", "-c", f'{hide} && mount --rbind /mnt /dev && exec "$@"', "sh"]
    body = """
        with vecenv.AsyncVectorEnv(counters(2), context="fork") as envs:
            print(envs.call("add", 1), os.path.exists("/dev/fd"))
    """
    result = run_script(tmp_path, body, prefix=prefix)
    assert result.stdout == "(1, 2) False\n", result.stderr


def test_multiprocessing_is_left_as_it_was(tmp_path):
    body = """
        import json, multiprocessing.context as contexts
        vecenv.SharedMemoryVectorEnv(counters(2)).close()
        print(json.dumps([sorted(contexts._concrete_contexts), "loky" in sys.modules]))
    """
    assert json.loads(run_script(tmp_path, body).stdout) == [["fork", "forkserver", "spawn"], False]


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000\n"}, True),
        ({"cpu.max": "max 100000\n"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000\n", "cpu/cpu.cfs_period_us": "100000\n"}, True),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, False),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, files, is_limited):
    (tmp_path / "cpu").mkdir()
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    unlimited = resources.usable_cores()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert resources.usable_cores() == (1 if is_limited else unlimited)


def test_a_fork_server_that_has_used_openmp(tmp_path, monkeypatch):
    """From Python 3.14 on it runs the top of the script; before, only what it is told to."""
    for name in resources._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "parallel.py").write_text(
        """import ctypes
openmp = ctypes.CDLL("libgomp.so.1")
openmp.omp_set_num_threads(2)
def region():
    openmp.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
    return openmp.omp_get_max_threads()
region()
"""
    )
    body = """
        if sys.version_info < (3, 14):
            os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
            multiprocessing.set_forkserver_preload(["parallel"])
        with vecenv.AsyncVectorEnv(counters(1), context="forkserver") as envs:
            envs.call_async("run", parallel.region)
            print(envs.call_wait(20))
    """
    result = run_script(tmp_path, body, preamble="import os, sys, parallel\n" + _USUAL)
    assert result.stdout == "(1,)\n", result.stderr
