"""Machines that we cannot run: ARM, macOS, Slurm, large Windows servers and GPUs."""

import ctypes
import functools
import importlib.util
import math
import multiprocessing
import os
import pathlib
import socket
import sys
import time
import types

import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.toy_envs import Faulty, counters
from vecenv._engine.workers import platform, resources, spin
from vecenv._engine.workers.process import mailbox, stream

pytestmark = pytest.mark.posix


def test_a_reply_counts_only_once_its_semaphore_is_posted(monkeypatch):
    """On ARM, all that a worker has written may be seen long before its post."""
    caller, post = os.getpid(), mailbox._post

    def late_post(semaphore):
        if os.getpid() != caller:
            time.sleep(0.03)
        return post(semaphore)

    monkeypatch.setattr(mailbox, "_post", late_post)
    with vecenv.AsyncVectorEnv(counters(1, length=99), context="fork") as envs:
        for action in range(8):
            envs.step_async([action])
            result = None
            while result is None:
                try:
                    result = envs.step_wait(0.002)
                except multiprocessing.TimeoutError:
                    continue
            assert (result[1][0], result[4]["t"][0]) == (action, action + 1)


def test_small_socket_buffers_do_not_make_a_reply_quadratic(monkeypatch):
    """Those of macOS hold 8 KB."""
    socketpair, measured = socket.socketpair, []

    def small_pair(*arguments):
        pair = socketpair(*arguments)
        for end in pair:
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return pair

    def counting_len(value):
        if type(value) is bytes:
            measured.append(len(value))
        return len(value)

    monkeypatch.setattr(socket, "socketpair", small_pair)
    data = np.random.default_rng(0).bytes(4 << 20)
    with vecenv.AsyncVectorEnv(counters(1), shared_memory=False) as envs:
        monkeypatch.setattr(stream, "len", counting_len, raising=False)
        assert envs.call("run", functools.partial(bytes, data)) == (data,)
    assert len(measured) > len(data) / 8192, "the reply came in small chunks"
    assert sum(measured) < 8 * len(data), "each chunk is measured only a few times"


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes this process's cgroups and their files, on a machine with eight cores."""
    monkeypatch.setattr(resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources.system, "allowed_cores", lambda: list(range(8)))

    def write(own, files):
        for name, text in {"own": own, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


_V2 = "0::/slurm/job/step"
_V1 = "5:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job/step\n1:name=systemd:/other"


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        (_V2, {"slurm/job/step/cpu.max": "300000 100000"}, 3),
        (_V2, {"slurm/job/cpu.max": "150000 100000", "slurm/job/step/cpu.max": "max 100000"}, 2),
        (_V2, {"slurm/cpu.max": "200000 100000", "slurm/job/cpu.max": "400000 100000"}, 2),
        (_V2, {"slurm/other/cpu.max": "100000 100000"}, 8),
        (_V2, {"cpu.max": "300000 100000"}, 3),
        (_V1, {"cpu/slurm/cpu.cfs_quota_us": 300, "cpu/slurm/cpu.cfs_period_us": 100}, 3),
    ],
)
def test_a_quota_in_a_nested_cgroup(cgroups, own, files, cores):
    cgroups(own, files)
    assert resources.usable_cores() == cores


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (_V2, {"slurm/job/memory.max": 5000, "slurm/job/memory.current": 1000}),
        (
            _V1,
            {
                "memory/slurm/memory.limit_in_bytes": 5000,
                "memory/slurm/memory.usage_in_bytes": 1000,
            },
        ),
    ],
)
def test_a_memory_limit_in_a_nested_cgroup(cgroups, own, files):
    cgroups(own, {"slurm/job/step/memory.max": "max", "slurm/job/step/memory.current": 9, **files})
    assert resources.usable_memory() == 4000


@pytest.mark.parametrize(
    ("own", "files"),
    [
        (
            _V2,
            {
                "memory.max": 5000,
                "memory.current": 4900,
                "memory.stat": "file 4300\nshmem 400\ninactive_file 900\nactive_file 3000",
            },
        ),
        (
            _V1,
            {
                "memory/memory.limit_in_bytes": 5000,
                "memory/memory.usage_in_bytes": 4900,
                "memory/memory.stat": "inactive_file 1\nactive_file 2\n"
                "total_inactive_file 900\ntotal_active_file 3000",
            },
        ),
    ],
)
def test_cached_files_do_not_count_as_used_memory(cgroups, own, files):
    cgroups(own, files)
    assert resources.usable_memory() == 4000


@pytest.mark.parametrize(("quota", "spins"), [(1.5, False), (2, False), (3, True)])
def test_nobody_spins_on_a_quota_that_it_would_spend(cgroups, monkeypatch, quota, spins):
    cgroups(_V2, {"slurm/job/cpu.max": f"{int(quota * 1000)} 1000"})
    yields = []
    monkeypatch.setattr(spin, "yield_core", lambda: yields.append(None))
    with vecenv.SharedMemoryVectorEnv(counters(2, delay=0.005), context="fork") as envs:
        assert envs.num_workers == min(2, math.ceil(quota))
        for _ in range(5):
            envs.step([1, 1])
    assert bool(yields) == spins


@pytest.mark.parametrize(
    ("process_mask", "system_mask", "cores"),
    [(2**64 - 1, 2**64 - 1, 96), (2**48 - 1, 2**48 - 1, 96), (0, 0, 96), (0b1101, 2**48 - 1, 3)],
    ids=["a full group", "a smaller group", "threads in several groups", "restricted"],
)
def test_windows_reports_the_affinity_of_one_group(monkeypatch, process_mask, system_mask, cores):
    def get_masks(process, own, whole):
        own._obj.value, whole._obj.value = process_mask, system_mask
        return 1

    path = pathlib.Path(platform.__file__).with_name("windows.py")
    spec = importlib.util.spec_from_file_location("simulated_windows", path)
    windows = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "_winapi", types.SimpleNamespace(GetCurrentProcess=lambda: -1))
        patch.setitem(sys.modules, "msvcrt", types.ModuleType("msvcrt"))
        patch.setattr(sys, "platform", "win32")
        spec.loader.exec_module(windows)
    kernel32 = types.SimpleNamespace(GetProcessAffinityMask=get_masks)
    monkeypatch.setattr(ctypes, "WinDLL", lambda name: kernel32, raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 96)
    monkeypatch.setattr(resources.system, "allowed_cores", windows.allowed_cores)
    monkeypatch.setattr(resources, "_quota", lambda: math.inf)
    assert resources.usable_cores() == cores


_CUDA_AFTER_FORK = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must "
    "use the 'spawn' start method"
)


def _use_cuda():
    raise RuntimeError(_CUDA_AFTER_FORK)


def test_an_env_that_first_uses_cuda_in_a_step_spends_no_restart(caplog):
    env_fns = [functools.partial(Faulty, 0, _use_cuda)]
    with vecenv.AsyncVectorEnv(env_fns, context="fork", on_failure="restart") as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="CUDA") as caught:
            envs.step([9])
    assert 'context="spawn"' in caught.value.__notes__[-1]
    assert "Restarting" not in caplog.text


def test_a_rebuild_that_cuda_forbids_is_not_tried_again(tmp_path, caplog):
    cuda_has_started = tmp_path / "cuda"

    def build():
        if cuda_has_started.exists():
            _use_cuda()
        return Faulty(0, toy_envs.kill)

    with vecenv.AsyncVectorEnv([build], context="fork", on_failure="restart") as envs:
        envs.reset()
        cuda_has_started.touch()
        with pytest.raises(RuntimeError, match="CUDA") as caught:
            envs.step([9])
    assert 'context="spawn"' in caught.value.__notes__[-1]
    assert caplog.text.count("Restarting") == 1
