"""Workers last exactly as long as their caller wants them."""

import concurrent.futures
import gc
import os
import time

import psutil
import pytest
import threadpoolctl

import vecenv
from tests import toy_envs
from tests.support import is_gone, run_script, script, wait_until
from tests.toy_envs import counters
from vecenv._engine.workers import resources

contexts = pytest.mark.parametrize("context", ["fork", "spawn", "forkserver"])


@contexts
@pytest.mark.parametrize("options", [{}, {"shared_memory": False, "num_workers": 2}], ids=str)
def test_workers_die_with_a_killed_caller(tmp_path, context, options):
    body = f"""
        env_fns = one_faulty(hang_with_gil)
        envs = vecenv.AsyncVectorEnv(env_fns, context={context!r}, daemon=False, **{options})
        later = vecenv.AsyncVectorEnv(counters(1), context="fork")
        pids = *envs.call("pid"), *envs.call("run", start_helper), *later.call("pid")
        bystander = os.fork() or time.sleep(5) or os._exit(0)
        envs.step_async([9, 9, 9])
        time.sleep(0.2)
        print(bystander, *pids)
        envs.step_wait()
    """
    with script(tmp_path, body) as program:
        bystander, *pids = map(int, program.stdout.readline().split())
        assert not any(map(is_gone, pids))
        maps = [each.path for pid in pids for each in psutil.Process(pid).memory_maps()]
        assert not any(path.startswith("/dev/shm") for path in maps), "it could stay there"
        program.kill()
        assert wait_until(lambda: all(map(is_gone, pids)), 2)
        os.kill(bystander, 9)


@contexts
@pytest.mark.parametrize("daemon", [True, False])
@pytest.mark.thorough
def test_exit_without_close_is_quiet_and_closes_the_envs(tmp_path, context, daemon):
    body = f"""
        env_fns = one_faulty(functools.partial(print, "closed"), "close")
        envs = vecenv.AsyncVectorEnv(env_fns, context={context!r}, daemon={daemon})
        envs.step_async([1, 1, 1])
    """
    result = run_script(tmp_path, body)
    assert (result.returncode, result.stdout, result.stderr) == (0, "closed\n", "")


@pytest.mark.thorough
def test_exit_with_a_stuck_env(tmp_path):
    body = """
        envs = vecenv.AsyncVectorEnv(one_faulty(hang_deaf), daemon=False)
        envs.step_async([9, 9, 9])
    """
    result = run_script(tmp_path, body)
    assert (result.returncode, result.stderr) == (0, "")


def test_dropping_the_object_ends_the_workers():
    pids = vecenv.AsyncVectorEnv(counters(2)).call("pid")
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_forked_child_leaves_the_workers_alone(tmp_path, shared_memory):
    body = f"""
        envs = vecenv.AsyncVectorEnv(counters(2), {shared_memory})
        envs.reset()
        for closes in (False, True):
            if not os.fork():
                try:
                    envs.step(np.array([7, 7]))
                except vecenv.ClosedEnvironmentError as error:
                    print("forked child" in str(error))
                if closes:
                    envs.close()
                sys.exit()
            os.wait()
        print(envs.step([1, 2])[0][:, 2:].tolist())
    """
    result = run_script(tmp_path, body)
    assert (result.stdout, result.stderr) == ("True\nTrue\n[[1.0, 1.0], [1.0, 2.0]]\n", "")


def test_workers_outlive_the_thread_that_made_them(processes):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        envs = threads.submit(processes, counters(2)).result()
    time.sleep(0.2)
    assert envs.call("add", 1) == (1, 2)


def test_an_envs_children_end_with_its_worker(processes):
    envs = processes(counters(2), daemon=False)
    helpers = envs.call("run", toy_envs.start_helper)
    assert not any(map(is_gone, helpers))
    envs.close(timeout=0.5)
    assert wait_until(lambda: all(map(is_gone, helpers)), 2)


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_a_missing_main_guard_is_explained(tmp_path, context):
    body = f"""
        ballast = bytes(1_000_000)
        vecenv.AsyncVectorEnv([lambda: ballast and Counter()] * 2, context={context!r})
    """
    result = run_script(tmp_path, body, guard=False)
    assert result.returncode == 1
    assert 'if __name__ == "__main__":' in result.stderr.splitlines()[-1]


def test_a_low_descriptor_limit(tmp_path):
    body = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, 128))
        with vecenv.AsyncVectorEnv(counters(20)) as envs:
            print(len(envs.call("pid")))
        try:
            vecenv.AsyncVectorEnv(counters(60))
        except OSError as error:
            print("ulimit -n" in str(error), multiprocessing.active_children())
    """
    assert run_script(tmp_path, body).stdout == "20\nTrue []\n"


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_tiny_dev_shm_is_no_obstacle(tmp_path, context):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=4k none /dev/shm && exec "$@"',
        "sh",
    ]
    body = f"""
        frame = np.ones((1000, 1000), np.uint8)
        env_fns = fixed("observation", [frame] * 3, space=spaces.Box(0, 1, frame.shape, np.uint8))
        with vecenv.AsyncVectorEnv(env_fns, context={context!r}) as envs:
            print(envs.reset()[0].sum(), os.statvfs("/dev/shm").f_blocks)
    """
    result = run_script(tmp_path, body, prefix=mount)
    assert result.stdout == "3000000 1\n", result.stderr


def _blas_threads():
    return {library["num_threads"] for library in threadpoolctl.threadpool_info()}


def test_workers_cap_their_threads(processes, monkeypatch):
    for name in resources._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    ours, cores = _blas_threads(), resources.usable_cores()
    envs = processes(counters(2))
    assert max(max(threads) for threads in envs.call("run", _blas_threads)) <= max(1, cores // 2)
    assert _blas_threads() == ours and "OMP_NUM_THREADS" not in os.environ


def test_a_restart_leaves_the_callers_threads_as_they_are_by_then():
    with vecenv.AsyncVectorEnv(toy_envs.one_faulty(toy_envs.kill), on_failure="restart") as envs:
        envs.reset()
        with threadpoolctl.threadpool_limits(1):
            assert envs.step([9, 9, 9])[4]["restarted"][2]
            assert _blas_threads() == {1}


def test_the_users_thread_count_is_respected(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with vecenv.AsyncVectorEnv(counters(2), context="spawn") as envs:
        assert envs.call("run", lambda: os.environ["OMP_NUM_THREADS"]) == ("2", "2")
        assert envs.call("run", _blas_threads) == ({min(2, os.cpu_count())},) * 2


def test_dropping_an_owner_that_the_factories_refer_to():
    class Trainer:
        def __init__(self):
            self.envs = vecenv.AsyncVectorEnv([lambda: self and toy_envs.Counter()] * 2)

    pids = Trainer().envs.call("pid")
    gc.collect()
    assert all(map(is_gone, pids))


def test_a_death_is_noticed_with_sigchld_ignored(tmp_path):
    body = """
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with vecenv.AsyncVectorEnv(one_faulty(kill)) as envs:
            try:
                envs.step([9, 9, 9])
            except vecenv.WorkerDiedError as error:
                print(error.env_ids)
    """
    result = run_script(tmp_path, body)
    assert (result.stdout, result.stderr) == ("(2,)\n", "")
