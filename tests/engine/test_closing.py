"""Closing loses nothing that an env has written."""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time

import gymnasium
import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.support import is_gone, run_script, wait_until, within
from tests.toy_envs import Counter, Faulty, one_faulty
from vecenv._engine.pool import shutdown

_THOROUGH = pytest.mark.thorough


class Logger(Counter):
    """Never closes its file."""

    def __init__(self, path):
        super().__init__(length=999)
        self.file = open(path, "a")  # noqa: SIM115

    def step(self, action):
        self.file.write("row\n")
        if action == 8:
            raise KeyError("boom")
        if action == 7:
            sys.exit(2)
        return super().step(action)


def _loggers(folder):
    return [functools.partial(Logger, folder / str(at)) for at in range(3)]


def _rows(folder):
    return [len(path.read_text().splitlines()) for path in sorted(folder.glob("[0-9]"))]


def _log(envs, steps=100):
    envs.reset()
    for _ in range(steps):
        envs.step(np.ones(3, int))
    return envs


def test_rows_reach_a_file_that_the_env_never_closes(workers, tmp_path):
    _log(workers(_loggers(tmp_path))).close()
    assert _rows(tmp_path) == [100] * 3


@pytest.mark.parametrize(
    ("cls", "context"),
    [
        (gymnasium.vector.AsyncVectorEnv, "fork"),
        pytest.param(vecenv.SharedMemoryVectorEnv, "forkserver", marks=_THOROUGH),
    ],
)
def test_so_they_do_under_gymnasium_and_a_fork_server(tmp_path, cls, context):
    envs = _log(cls(_loggers(tmp_path), context=context))
    envs.close()
    assert wait_until(lambda: _rows(tmp_path) == [100] * 3, 5)


def test_rows_reach_the_file_when_the_vector_env_is_dropped(tmp_path):
    _log(vecenv.AsyncVectorEnv(_loggers(tmp_path), num_workers=2))
    assert _rows(tmp_path) == [100] * 3


@pytest.mark.parametrize(
    ("action", "error"), [(8, KeyError), (7, vecenv.WorkerDiedError)], ids=["raises", "exits"]
)
def test_rows_reach_the_file_after_a_failure(tmp_path, action, error):
    with vecenv.AsyncVectorEnv(_loggers(tmp_path), num_workers=2) as envs, pytest.raises(error):
        _log(envs, 9).step([1, action, 1])
    assert _rows(tmp_path)[:2] == [10, 10]


def test_rows_of_an_env_that_was_rebuilt_reach_the_file(tmp_path):
    with vecenv.AsyncVectorEnv(_loggers(tmp_path), num_workers=2, on_failure="restart") as envs:
        _log(envs, 9).step([1, 8, 1])
        _log(envs, 5)
    assert _rows(tmp_path) == [15] * 3


def test_rows_reach_the_file_of_an_env_whose_close_raises(tmp_path):
    class Clumsy(Logger):
        def close(self):
            raise KeyError("boom")

    envs = vecenv.AsyncVectorEnv([lambda at=at: Clumsy(tmp_path / str(at)) for at in range(3)])
    with pytest.raises(KeyError):
        _log(envs).close()
    assert _rows(tmp_path) == [100] * 3


def test_rows_reach_the_file_of_an_env_that_refers_to_itself(tmp_path):
    def build(at):
        env = Logger(tmp_path / str(at))
        env.on_step = env.step
        return env

    _log(vecenv.AsyncVectorEnv([functools.partial(build, at) for at in range(3)])).close()
    assert _rows(tmp_path) == [100] * 3


def _holding(make):
    env = Counter()
    env.held = make()
    return env


def test_an_envs_temporary_directory_is_removed(workers, tmp_path):
    make = functools.partial(tempfile.TemporaryDirectory, dir=tmp_path)
    envs = workers([functools.partial(_holding, make)] * 3)
    assert len(os.listdir(tmp_path)) == 3
    envs.close()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_what_came_with_the_fork_is_never_finalised(tmp_path, on_failure):
    with open(tmp_path / "log", "w") as file, tempfile.TemporaryDirectory(dir=tmp_path) as name:
        file.write("once")
        folders = [tempfile.TemporaryDirectory(dir=name) for _ in range(2)]
        env_fns = [lambda: _holding(lambda: (file, *folders))] * 2
        with vecenv.AsyncVectorEnv(env_fns, context="fork", on_failure=on_failure) as envs:
            if on_failure == "restart":
                envs.processes[0].kill()
            envs.reset()
        assert len(os.listdir(name)) == 2
        for folder in folders:
            folder.cleanup()
    assert (tmp_path / "log").read_text() == "once"


# Time limits


def _write_video(path, seconds):
    time.sleep(seconds)
    path.touch()


def _recorders(folder, count, seconds):
    saves = (functools.partial(_write_video, folder / f"{at}.mp4", seconds) for at in range(count))
    return [functools.partial(Faulty, 0, save, "close") for save in saves]


@pytest.mark.parametrize(
    ("cls", "how"),
    [
        (vecenv.SharedMemoryVectorEnv, "close"),
        pytest.param(vecenv.SharedMemoryVectorEnv, "drop", marks=_THOROUGH),
        pytest.param(vecenv.ThreadVectorEnv, "close", marks=_THOROUGH),
        pytest.param(vecenv.RayVectorEnv, "close", marks=pytest.mark.ray),
    ],
)
def test_the_time_limit_is_for_each_env(tmp_path, monkeypatch, cls, how):
    monkeypatch.setattr(shutdown, "CLOSE_GRACE", 1.0)
    monkeypatch.setattr(shutdown, "DROP_GRACE", 0.5)
    envs = cls(_recorders(tmp_path, 20, 0.15), num_workers=2)
    if how == "close":
        envs.close()
    del envs
    assert len(os.listdir(tmp_path)) == 20


@_THOROUGH
def test_the_time_limit_is_for_each_env_at_exit_too(tmp_path):
    body = f"""
        from tests.engine.test_closing import _recorders, shutdown
        shutdown.CLOSE_GRACE, shutdown.DROP_GRACE = 1.0, 0.5
        env_fns = _recorders(pathlib.Path({str(tmp_path)!r}), 20, 0.15)
        envs = vecenv.SharedMemoryVectorEnv(env_fns, num_workers=2)
    """
    assert run_script(tmp_path, body).stderr == ""
    assert len([*tmp_path.glob("*.mp4")]) == 20


def test_close_names_the_env_that_overruns(processes, monkeypatch):
    monkeypatch.setattr(shutdown, "CLOSE_GRACE", 0.5)
    envs = processes(one_faulty(toy_envs.hang, "close", at=1))
    with pytest.raises(multiprocessing.TimeoutError, match="`close` of env 1 took"):
        envs.close()
    assert envs.closed and not any(process.is_alive() for process in envs.processes)
    envs.close()


def test_close_names_an_env_that_kills_its_worker(processes):
    envs = processes(one_faulty(toy_envs.kill, "close"))
    with pytest.raises(vecenv.WorkerDiedError) as caught:
        envs.close()
    assert caught.value.env_ids == (2,)


@pytest.mark.parametrize("fault", [toy_envs.kill, toy_envs.hang])
def test_closing_after_a_death_or_a_hang_is_quiet(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(shutdown, "CLOSE_GRACE", 1.0)
    env_fns = [*_recorders(tmp_path, 2, 0), functools.partial(Faulty, 2, fault)]
    envs = vecenv.AsyncVectorEnv(env_fns, num_workers=2)
    envs.step_async([1, 1, 9])
    with pytest.raises((vecenv.WorkerDiedError, multiprocessing.TimeoutError)):
        envs.step_wait(0.1 if fault is toy_envs.hang else None)
    with within(15):
        envs.close()
    assert len(os.listdir(tmp_path)) == 2


# An env's children


class Encodes(Counter):
    def __init__(self, path, seconds):
        super().__init__()
        command = ["sh", "-c", f'frames=$(cat); sleep {seconds}; echo $frames > "$0"', path]
        self.encoder = subprocess.Popen(command, stdin=subprocess.PIPE)
        self.encoder.stdin.write(b"frames")
        self.encoder_pid = self.encoder.pid

    def close(self):
        self.encoder.stdin.close()


def test_an_encoder_gets_time_to_finish(processes, tmp_path):
    processes([functools.partial(Encodes, tmp_path / str(at), 0.3) for at in range(3)]).close()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["frames\n"] * 3


def test_a_child_that_does_not_end_by_itself_is_ended(tmp_path, monkeypatch):
    monkeypatch.setattr("vecenv._engine.workers.process.worker._CHILDREN_GRACE", 0.2)
    with within(15), vecenv.AsyncVectorEnv([lambda: Encodes(tmp_path / "video", 600)]) as envs:
        (pid,) = envs.get_attr("encoder_pid")
    assert wait_until(lambda: is_gone(pid), 5)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_reason_for_an_exit_is_kept(tmp_path, monkeypatch, context):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    body = f"""
        def give_up():
            sys.stdout = open(1, "w", closefd=False)  # As without `-u`.
            print("no licence")
            sys.exit("giving up")
        with vecenv.AsyncVectorEnv(one_faulty(give_up), context={context!r}) as envs:
            try:
                envs.step([9, 9, 9])
            except vecenv.WorkerDiedError as error:
                print(error.exitcode)
    """
    result = run_script(tmp_path, body)
    assert (result.stdout, result.stderr) == ("no licence\n1\n", "giving up\n")
