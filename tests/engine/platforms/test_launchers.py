"""Launchers, schedulers and hyperparameter searches, with real signals."""

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

import vecenv
from tests import toy_envs
from tests.support import is_gone, run_script, script, wait_until
from tests.toy_envs import counters, one_faulty

pytestmark = pytest.mark.posix

contexts = pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])


def _signal_the_job(program, number):
    for process in [psutil.Process(program.pid), *psutil.Process(program.pid).children(True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contexts
@pytest.mark.parametrize("shared_memory", [True, False])
def test_closed_standard_descriptors(tmp_path, context, shared_memory):
    body = f"""
        report = open({str(tmp_path / "report")!r}, "w")
        os.closerange(0, 3)

        def babble():
            for descriptor in (1, 2):
                os.write(descriptor, b"x" * 5000)
            return [os.readlink(f"/proc/self/fd/{{descriptor}}") for descriptor in range(3)]

        env_fns = one_faulty(babble)
        with vecenv.AsyncVectorEnv(env_fns, {shared_memory}, context={context!r}) as envs:
            envs.reset()
            rows = envs.step(np.full(3, 9))[0].tolist()
            print(rows, set(sum(envs.call("run", babble), babble())), file=report, flush=True)
    """
    assert run_script(tmp_path, body).returncode == 0
    rows = [[float(index), 0.0, 1.0, 9.0] for index in range(3)]
    assert (tmp_path / "report").read_text() == f"{rows} {{'/dev/null'}}\n"


@contexts
@pytest.mark.parametrize(
    ("name", "early"), [("SIGTERM", True), ("SIGTERM", False), ("SIGUSR1", True)]
)
def test_workers_outlive_a_signal_that_the_caller_handles(tmp_path, context, name, early):
    body = f"""
        warned = []
        handle = lambda: signal.signal(signal.{name}, lambda *_: warned.append(os.getpid()))
        {early} and handle()
        env_fns = one_faulty(hang)
        envs = vecenv.AsyncVectorEnv(env_fns, context={context!r}, on_failure="restart")
        handle()
        envs.reset()
        pids = envs.call("pid")
        print("stepping")
        while not warned:
            envs.step([1, 1, 1])
        envs.set_attr("delay", 0.06)  # Long enough for a look at the workers' health.
        lost = [envs.step([1, 1, 1])[4].get("restarted") for _ in range(4)]
        print(lost, envs.call("pid") == pids, envs.call("run", lambda: len(warned) > 1))
        envs.processes[0].terminate() if {context != "forkserver"} else os.kill(pids[0], 9)
        while not envs.step([1, 1, 1])[3][0]:
            pass
        pids = envs.call("pid")
        envs.step_async([9, 9, 9])
        start = time.monotonic()
        envs.close(terminate=True)
        print(time.monotonic() - start < 3, *pids)
    """
    with script(tmp_path, body) as program:
        assert program.stdout.readline() == "stepping\n"
        _signal_the_job(program, getattr(signal, name))
        out, err = program.communicate(timeout=60)
    assert out.startswith("[None, None, None, None] True (False, False, False)\nTrue"), (out, err)
    assert all(is_gone(int(pid)) for pid in out.split()[-3:])


@contexts
def test_a_signal_that_the_caller_does_not_handle_ends_everything(tmp_path, context):
    body = f"""
        envs = vecenv.AsyncVectorEnv(counters(2), context={context!r})
        print(*envs.call("pid"))
        hang()
    """
    with script(tmp_path, body) as program:
        first, second = map(int, program.stdout.readline().split())
        os.kill(first, signal.SIGTERM)
        assert wait_until(lambda: is_gone(first), 5) and not is_gone(second)
        program.terminate()
        assert wait_until(lambda: is_gone(second), 5)


def test_a_death_after_the_fork_server_has_died_has_no_false_status(tmp_path):
    body = """
        envs = vecenv.AsyncVectorEnv(one_faulty(kill), context="forkserver")
        os.kill(envs.call("run", os.getppid)[0], signal.SIGKILL)
        envs.call("run", nap)
        try:
            envs.step([9, 9, 9])
        except vecenv.WorkerDiedError as error:
            print(error.env_ids, error.exitcode)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "(2,) None\n", result.stderr


@pytest.mark.parametrize("cls", ["AsyncVectorEnv", "ThreadVectorEnv"])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.thorough
def test_a_pause_of_the_whole_job_is_no_overrun(tmp_path, cls, is_async):
    body = f"""
        import asyncio

        class Works(Counter):
            def step(self, action):
                for _ in range(40):
                    time.sleep(0.01)
                return super().step(action)

        class Waits(Counter):
            async def step(self, action):
                for _ in range(40):
                    await asyncio.sleep(0.01)
                return super().step(action)

        with vecenv.{cls}([Waits if {is_async} else Works] * 2, step_timeout=1.5) as envs:
            envs.reset()
            envs.step_async([1, 1])
            print("stepping")
            print(envs.step_wait()[1].tolist())
    """
    with script(tmp_path, body) as program:
        assert program.stdout.readline() == "stepping\n"
        time.sleep(0.05)
        _signal_the_job(program, signal.SIGSTOP)
        time.sleep(2.7)
        _signal_the_job(program, signal.SIGCONT)
        assert program.communicate(timeout=30) == ("[1.0, 1.0]\n", "")


@pytest.mark.parametrize("hours", [-1, 1])
def test_no_wait_reads_the_wall_clock(monkeypatch, hours):
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + hours * 3600 * 10**9)
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9)
    with vecenv.AsyncVectorEnv(one_faulty(toy_envs.hang), step_timeout=0.3) as envs:
        envs.reset()
        busy = time.thread_time()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step([9, 9, 9])
        assert time.thread_time() - busy < 0.2, "the wait did not sleep"
        envs.close(terminate=True)


@pytest.mark.parametrize("context", [None, "fork", "spawn", "forkserver"])
def test_inside_a_joblib_worker(tmp_path, context):
    body = f"""
        import joblib

        def trial(count):
            with vecenv.AsyncVectorEnv(counters(count), context={context!r}) as envs:
                return envs.call("add", 1)

        print(joblib.Parallel(2)(joblib.delayed(trial)(count) for count in (1, 2)))
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "[(1,), (1, 2)]\n", result.stderr


def test_inside_a_daemonic_process_the_error_has_a_remedy():
    with (
        vecenv.AsyncVectorEnv(counters(1)) as envs,
        pytest.raises(AssertionError, match="daemon=False"),
    ):
        envs.call("run", lambda: vecenv.AsyncVectorEnv(counters(1)))


_SERVER = """import socket, sys, time
memory = bytearray(b"x") * (400 << 20)  # The kernel frees this first, and the port only then.
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print(flush=True)
time.sleep(60)
"""


def _with_server(port):
    socket.create_server(("127.0.0.1", port)).close()  # This raises if the port is taken.
    env = toy_envs.Counter()
    env.server = subprocess.Popen(
        [sys.executable, "-c", _SERVER, str(port)], stdout=subprocess.PIPE
    )
    env.server.stdout.readline()
    return env


def test_a_rebuilt_env_finds_the_port_of_the_old_ones_child_free(caplog):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    envs = vecenv.AsyncVectorEnv([functools.partial(_with_server, port)], on_failure="restart")
    try:
        envs.processes[0].kill()
        envs.reset()
        assert caplog.text.count("Restarting") == 1
    finally:
        envs.close(terminate=True)
