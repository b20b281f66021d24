"""What a worker holds in memory, and what a program has to import."""

import functools
import sysconfig
import tracemalloc

import numpy as np
import psutil
import pytest

import vecenv
from tests.support import run_script
from tests.toy_envs import Counter

pytestmark = pytest.mark.posix

_SIZE = 100_000_000


def _holding(data):
    env = Counter()
    env.data = data
    return env


def _own_bytes():
    usage = psutil.Process().memory_info()
    return usage.rss - usage.shared


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
    reason="This build's allocator gives freed memory back to the system only some time later.",
)
@pytest.mark.parametrize(
    "build",
    [
        functools.partial(vecenv.AsyncVectorEnv, context="forkserver"),
        functools.partial(vecenv.AsyncVectorEnv, context="spawn", shared_memory=False),
        pytest.param(vecenv.RayVectorEnv, marks=pytest.mark.ray),
    ],
    ids=["forkserver", "spawn", "ray"],
)
def test_a_worker_holds_the_data_of_its_factory_once(build):
    env_fns = [functools.partial(_holding, np.ones(size, np.uint8)) for size in (1, _SIZE)]
    with build(env_fns, num_workers=2) as envs:
        without, with_data = envs.call("run", _own_bytes)
    assert 0.8 < (with_data - without) / _SIZE < 1.3


def test_a_worker_does_not_keep_its_last_reply():
    with vecenv.AsyncVectorEnv([Counter]) as envs:
        envs.call("run", tracemalloc.start)
        envs.call("run", functools.partial(bytes, _SIZE))
        ((now, peak),) = envs.call("run", tracemalloc.get_traced_memory)
    assert now < _SIZE / 2 < peak


def test_a_program_imports_only_what_its_class_needs(tmp_path):
    body = """
        def loaded():
            ours = ["vecenv._engine.workers." + name for name in ("ray", "thread")]
            others = ["ray", "psutil", "threadpoolctl", "multiprocessing.forkserver"]
            return [name for name in ours + others if name in sys.modules]

        vecenv.SyncVectorEnv(counters(2)).step([1, 1])
        print(loaded())
        with vecenv.AsyncVectorEnv(counters(2), context="fork") as envs:
            envs.step([1, 1])
        print(loaded())
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "[]\n['threadpoolctl']\n", result.stderr
