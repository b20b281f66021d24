"""Nothing is copied or kept that no one needs."""

import tracemalloc
import types

import numpy as np
import pytest

import vecenv
from tests.toy_envs import Counter, counters


def test_factories_are_pickled_only_for_restarts():
    pickled = []

    class Settings:
        def __reduce__(self):
            pickled.append(True)
            return dict, ()

    settings = Settings()
    for on_failure in ("raise", "restart"):
        vecenv.AsyncVectorEnv(
            [lambda: settings and Counter()], context="fork", on_failure=on_failure
        ).close()
        assert bool(pickled) == (on_failure == "restart")


@pytest.mark.parametrize(("on_failure", "copies"), [("raise", 0), ("restart", 1)])
@pytest.mark.parametrize(
    "give",
    [
        lambda envs, data: envs.set_attr("data", data),
        lambda envs, data: envs.reset(options={"data": data}),
        lambda envs, data: envs.set_autoreset(options=[{"data": data} for _ in range(8)]),
    ],
    ids=["set_attr", "reset", "set_autoreset"],
)
def test_the_caller_keeps_at_most_one_copy_of_a_large_argument(give, on_failure, copies):
    data = np.zeros(1 << 18)
    with vecenv.AsyncVectorEnv(counters(8), num_workers=2, on_failure=on_failure) as envs:
        tracemalloc.start()
        give(envs, data)
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert round(kept / data.nbytes) == copies


@pytest.mark.parametrize("wrap", [dict, types.SimpleNamespace])
def test_envs_in_threads_share_one_copy_of_their_autoreset_options(wrap):
    data = np.zeros(1 << 18)
    with vecenv.ThreadVectorEnv(counters(8)) as envs:
        tracemalloc.start()
        envs.set_autoreset(options=[{"task": wrap(data=data)} for _ in range(8)])
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert kept / data.nbytes < 2.5
