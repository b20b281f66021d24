"""A program that only steps has none of its other objects looked at, run or kept."""

import gc
import itertools
import subprocess
import sys
import tracemalloc
import weakref

import numpy as np
import pytest

import vecenv
from tests.support import README, play, run_script
from tests.toy_envs import Counter

TABLE = np.zeros(8)
PRICES = TASKS = None


class NamesGlobals(Counter):
    def look(self):
        return TABLE.size, PRICES, TASKS


def _use(envs):
    envs.reset(seed=0)
    play(envs, 20)
    envs.set_attr("length", 5)
    assert envs.call("add", 1) == (1, 1) and envs.get_attr("length") == (5, 5)


def test_a_global_array_is_freed_when_it_is_replaced_and_can_be_resized(backend, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "TABLE", None)
    globals()["TABLE"] = np.zeros(8)
    _use(backend([NamesGlobals] * 2))
    # NumPy resizes only an array with a single reference. Python 3.14 counts a global differently.
    if sys.version_info < (3, 14):
        TABLE.resize(16)
    old, globals()["TABLE"] = weakref.ref(TABLE), np.ones(3)
    assert old() is None


@pytest.mark.parametrize("cls", [vecenv.SyncVectorEnv, vecenv.AsyncVectorEnv])
def test_data_that_the_envs_name_costs_no_memory(cls, monkeypatch):
    def peak_bytes():
        gc.collect()
        tracemalloc.start()
        try:
            with cls([NamesGlobals] * 2) as envs:
                _use(envs)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak_bytes()  # The first use imports modules.
    without = peak_bytes()
    tasks = itertools.cycle([{"goal": [at]} for at in range(100_000)])
    for _ in range(100_000):
        next(tasks)
    monkeypatch.setitem(globals(), "TASKS", tasks)
    monkeypatch.setitem(globals(), "PRICES", {at: [1.0 * at] * 1000 for at in range(1000)})
    assert peak_bytes() < without + 500_000


_UNRELATED = {
    "a lazy import": """
        import importlib.util
        spec = importlib.util.find_spec("this")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        lazy = sys.modules["this"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(lazy)
    """,
    "an object that must not be touched": """
        class Touchy:
            def __getattribute__(self, name):
                print("touched:", name)
                os._exit(1)
        touchy = Touchy()
    """,
    "lazy and sparse tensors": """
        import torch
        layer, sparse = torch.nn.LazyLinear(3), torch.eye(3).to_sparse_csr()
    """,
}


@pytest.mark.parametrize(
    "what", [*list(_UNRELATED)[:2], pytest.param(list(_UNRELATED)[2], marks=pytest.mark.peers)]
)
def test_the_scripts_other_objects_are_left_alone(tmp_path, what):
    body = f"""{_UNRELATED[what]}
        import gymnasium
        for cls in (vecenv.SyncVectorEnv, vecenv.ThreadVectorEnv, vecenv.AsyncVectorEnv):
            with cls([lambda: gymnasium.make("CartPole-v1")] * 2) as envs:
                envs.reset(seed=0)
                print(envs.step([0, 1])[1].sum(), envs.get_attr("gravity"))
        sys.stdout.flush()
        os._exit(0)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "2.0 (9.8, 9.8)\n" * 3, result.stderr


def test_stepping_loads_no_feature():
    program = """if __name__ == "__main__":
        import functools, sys, gymnasium, vecenv
        for cls in (vecenv.SyncVectorEnv, vecenv.SharedMemoryVectorEnv):
            with cls([functools.partial(gymnasium.make, "CartPole-v1")] * 4) as envs:
                envs.reset(seed=0), envs.step([0] * 4), envs.set_attr("x", {1}), envs.call("x")
        print(*(name.split(".")[1] for name in sys.modules if name.startswith("vecenv.")))
        print(sorted(set(vecenv.__all__) - {n for n in dir(vecenv) if hasattr(vecenv, n)}))
    """
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=README.parent
    )
    loaded, missing = result.stdout.splitlines()
    features = {"_checkpoint", "_heavy", "_measure", "_policy", "_reach", "compat", "wrappers"}
    assert "_engine" in loaded.split() and not features.intersection(loaded.split())
    assert missing == "[]"
