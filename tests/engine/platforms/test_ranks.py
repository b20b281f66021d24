"""Several ranks on one node, as under torchrun, share its cores."""

import math
import os
import subprocess
import sys

import pytest

import vecenv
from tests.support import run_script, write_script
from tests.toy_envs import counters
from vecenv._engine.workers import placement, resources

pytestmark = pytest.mark.posix


@pytest.fixture
def rank(monkeypatch):
    """Makes this process one of several ranks on a machine with twelve cores."""

    def become(index, count, own=range(12), quota=float("inf")):
        monkeypatch.setenv("LOCAL_RANK", str(index))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(count))
        monkeypatch.setattr(resources, "_quota", lambda: quota)
        monkeypatch.setattr(
            resources.system, "allowed_cores", lambda pid=0: list(range(12) if pid else own)
        )

    return become


def test_each_rank_has_cores_of_its_own(rank):
    homes = []
    for index in range(4):
        rank(index, 4)
        assert resources.usable_cores() == 3
        assert resources.may_spin(3) and not resources.may_spin(4)
        homes += [placement.home_core(worker, 3) for worker in range(3)]
    assert homes == list(range(12))


def test_the_default_workers_and_their_threads_fit_the_ranks_share(rank, monkeypatch):
    for name in resources._THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    rank(1, 5)
    with vecenv.SharedMemoryVectorEnv(counters(8)) as envs:
        assert envs.num_workers == 2
    with vecenv.AsyncVectorEnv(counters(1)) as envs:
        assert envs.call("run", lambda: os.environ["OMP_NUM_THREADS"]) == ("2",)


def test_ranks_that_outnumber_the_cores_do_not_spin(rank):
    rank(13, 16)
    assert resources.usable_cores() == 1 and not resources.may_spin(1)


def test_ranks_share_a_containers_quota(rank):
    rank(0, 2, quota=4)
    assert resources.usable_cores() == 2 and not resources.may_spin(2)


def test_a_rank_that_was_given_its_cores_keeps_them_all(rank):
    rank(1, 3, own=range(4, 8))
    assert resources.usable_cores() == 4 and placement.home_core(0, 4) == 4


@pytest.mark.parametrize("count", ["", "0", "-2", "many"])
def test_a_count_that_is_no_number_of_ranks_is_ignored(rank, count):
    rank(0, count)
    assert resources.usable_cores() == 12


@pytest.mark.parametrize("index", ["", "4", "-1"])
def test_a_rank_that_does_not_know_its_place_claims_no_core(rank, index):
    rank(index, 4)
    assert resources.usable_cores() == 3 and placement.home_core(0, 3) is None


def test_the_parents_real_affinity_is_read(tmp_path):
    body = """
        from vecenv._engine.workers.platform import system
        everywhere = system.allowed_cores()
        system.allow_cores(everywhere[-1:])
        parents = system.allowed_cores(os.getppid())
        print(system.allowed_cores() == everywhere[-1:], parents == everywhere)
    """
    assert run_script(tmp_path, body).stdout == "True True\n"


@pytest.mark.peers
@pytest.mark.thorough
def test_under_torchrun(tmp_path):
    body = """
        with vecenv.SharedMemoryVectorEnv(counters(64)) as envs:
            os.write(1, b"%d\\n" % envs.num_workers)
    """
    path = write_script(tmp_path, body)[-1]
    # In a network namespace, because torchrun listens on every interface.
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command = [*isolated, *torchrun, "--master-addr=127.0.0.1", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90, check=False)
    first, second = map(int, result.stdout.split())
    assert first == second <= math.ceil(resources.usable_cores() / 2), result.stderr
