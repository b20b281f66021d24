"""The environment variables that workers see."""

import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import time

import pytest
import threadpoolctl

import vecenv
from tests.support import run_script
from tests.toy_envs import Counter, counters
from vecenv._engine.workers import resources

start_methods = pytest.mark.parametrize("context", multiprocessing.get_all_start_methods())


def _variable(envs, name):
    return envs.call("run", functools.partial(os.getenv, name))


def _device(worker):
    return {"DEVICE": str(worker)}


@start_methods
def test_workers_get_the_callers_variables_as_they_are_at_construction(context, monkeypatch):
    monkeypatch.setenv("LEVEL", "train")
    monkeypatch.setenv("ONLY_IN_TRAINING", "1")
    build = functools.partial(vecenv.AsyncVectorEnv, counters(1), context=context)
    with build(on_failure="restart") as first:
        monkeypatch.setenv("LEVEL", "test")
        monkeypatch.delenv("ONLY_IN_TRAINING")
        monkeypatch.delenv("SDL_AUDIODRIVER")  # Even the fork server has this one.
        with build() as second:
            assert _variable(second, "LEVEL") == ("test",)
            assert _variable(second, "ONLY_IN_TRAINING") == (None,)
            assert _variable(second, "SDL_AUDIODRIVER") == (None,)
        first.processes[0].kill()
        first.reset()
        assert _variable(first, "LEVEL") == ("train",)
        assert _variable(first, "ONLY_IN_TRAINING") == ("1",)


@pytest.mark.everywhere
def test_the_variables_are_set_before_any_import_and_after_a_restart(tmp_path):
    preamble = "import os\nAT_START = os.environ.get('DEVICE'), hash('text')\nimport sys, vecenv\n"
    body = """
        from tests.toy_envs import counters

        os.environ["DEVICE"] = "the caller's"
        before = dict(os.environ)
        variables = lambda worker: {"DEVICE": str(worker), "PYTHONHASHSEED": "7"}
        options = dict(num_workers=2, on_failure="restart", worker_environ=variables)
        with vecenv.AsyncVectorEnv(counters(3), **options) as envs:
            at_start = lambda: envs.call("run", lambda: sys.modules["__mp_main__"].AT_START)
            first = at_start()
            envs.processes[1].kill()
            envs.reset()
            devices, hashes = zip(*first)
            print(devices, len(set(hashes)), at_start() == first, os.environ == before)
    """
    result = run_script(tmp_path, body, preamble=preamble)
    assert result.stdout == "('0', '0', '1') 1 True True\n", result.stderr


def test_the_variables_win_over_the_top_of_the_script(tmp_path):
    preamble = "import os, vecenv\nos.environ['DEVICE'] = 'default'\n"
    body = """
        from tests.toy_envs import counters

        with vecenv.AsyncVectorEnv(counters(1), worker_environ=lambda _: {"DEVICE": "3"}) as envs:
            print(envs.call("run", lambda: os.environ["DEVICE"]))
    """
    result = run_script(tmp_path, body, preamble=preamble)
    assert result.stdout == "('3',)\n", result.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no fork server.")
def test_what_the_script_sets_for_its_workers_stays_set(tmp_path):
    preamble = "import os, vecenv\nif __name__ != '__main__':\n    os.environ['DEVICE'] = 'cpu'\n"
    body = """
        from tests.toy_envs import counters

        for context in ("forkserver", "spawn"):
            with vecenv.AsyncVectorEnv(counters(1), context=context, on_failure="restart") as envs:
                first = envs.call("run", lambda: os.getenv("DEVICE"))
                envs.processes[0].kill()
                envs.reset()
                print(*first, *envs.call("run", lambda: os.getenv("DEVICE")))
    """
    result = run_script(tmp_path, body, preamble=preamble)
    assert result.stdout == "cpu cpu\ncpu cpu\n", result.stderr


def _blas_threads():
    return max(library["num_threads"] for library in threadpoolctl.threadpool_info())


def test_a_workers_thread_count_wins_over_the_cap(monkeypatch):
    for name in resources._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(resources, "usable_cores", lambda: 2)
    variables = [{"OMP_NUM_THREADS": "2"}, {}]
    with vecenv.AsyncVectorEnv(counters(2), worker_environ=variables.__getitem__) as envs:
        assert _variable(envs, "OMP_NUM_THREADS") == ("2", "1")
        assert envs.call("run", _blas_threads) == (min(2, len(resources.own_cores())), 1)


def test_vector_envs_that_start_in_two_threads_keep_their_variables_apart():
    def seen_by_worker(name):
        with vecenv.AsyncVectorEnv(
            [SlowToPickle()], worker_environ=lambda _: {name: pathlib.Path("set")}
        ) as envs:
            return _variable(envs, "FIRST") + _variable(envs, "SECOND")

    before = dict(os.environ)
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        seen = list(threads.map(seen_by_worker, ["FIRST", "SECOND"]))
    assert seen == [("set", None), (None, "set")]
    assert os.environ == before


class SlowToPickle:
    def __call__(self):
        return Counter()

    def __reduce__(self):
        time.sleep(0.2)
        return SlowToPickle, ()


def test_a_start_that_fails_leaves_the_callers_variables_alone():
    unpicklable = (index for index in range(3))
    with pytest.raises(vecenv.WorkerError, match="cannot be pickled") as caught:
        vecenv.AsyncVectorEnv([lambda: unpicklable], worker_environ=_device)
    assert "DEVICE" not in os.environ and "generator" in str(caught.value)


@pytest.mark.posix
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_another_start_method_is_refused(context):
    with pytest.raises(ValueError, match=f"spawn.*{context}"):
        vecenv.AsyncVectorEnv(counters(1), context=context, worker_environ=_device)


@pytest.mark.parametrize(
    ("worker_environ", "error", "message"),
    [
        ({"DEVICE": "0"}, TypeError, "must be a function"),
        ({}, TypeError, "must be a function"),
        (lambda worker: None, TypeError, r"worker_environ\(0\).*must return a dict"),
        (lambda worker: {"DEVICE": worker or "0"}, TypeError, r"\(1\).*DEVICE.*`str`"),
        (lambda worker: {"A=B": "0"}, ValueError, "'A=B'"),
        (lambda worker: {3: "0"}, ValueError, "cannot name"),
        (lambda worker: {"DEVICE": "a\0"}, ValueError, "DEVICE.*null"),
        (lambda worker: [{}][worker], IndexError, "out of range"),
    ],
)
def test_bad_input_is_refused_before_any_worker_starts(worker_environ, error, message, monkeypatch):
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    with pytest.raises(error, match=message):
        vecenv.AsyncVectorEnv(counters(2), worker_environ=worker_environ)
