"""The commands take an env from a module in the current folder, as a factory or as an id."""

import importlib
import json
import multiprocessing
import subprocess
import sys

import gymnasium
import pytest

import vecenv
from vecenv.cli import main

pytestmark = pytest.mark.thorough

_QUICK = ("-n", "2", "-d", "0.02")
_MODULE = """
import gymnasium

class CartPole(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, sizes):
        # This uses up the list, so each env needs a copy of its own.
        self.observation_space = gymnasium.spaces.Discrete(sizes.pop())

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return int(action), 0.0, False, False, {}

class Waiting(CartPole):
    async def step(self, action): ...

def make(sizes):
    return gymnasium.wrappers.TimeLimit(CartPole(sizes), 5)

def forgetful(): ...

def thunk():
    return forgetful

def batched():
    return gymnasium.make_vec("CartPole-v1", 2)

async def later(): ...

instance = CartPole([2])
gymnasium.register("Mine-v0", CartPole)
"""
_SIZES = ("--kwargs", '{"sizes": [7]}')


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(_MODULE)
    (tmp_path / "needy.py").write_text("import not_installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield tmp_path
    sys.modules.pop("my_envs", None)
    gymnasium.registry.pop("Mine-v0", None)


@pytest.fixture
def run(capfd):
    def call(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    return call


@pytest.mark.parametrize("way", ["script", "module"])
def test_spawned_workers_find_a_module_in_the_current_folder(way, folder):
    # Like the installed command, this script has its own folder on the path, and not the current.
    script = folder / "bin" / "command.py"
    script.parent.mkdir()
    script.write_text("from vecenv.cli import main\nif __name__ == '__main__': exit(main())")
    start = [script] if way == "script" else ["-m", "vecenv"]
    command = [sys.executable, *start, "check", "my_envs:make", *_SIZES, "--steps", "8"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok    AsyncVectorEnv, spawned equals" in result.stdout


@pytest.mark.parametrize("name", ["make", "CartPole", "Mine-v0"])
def test_bench_gives_code_that_builds_the_users_env_with_its_keywords(run, name):
    status, out, err = run("bench", f"my_envs:{name}", *_SIZES, *_QUICK, "--json")
    assert status == 0, err
    report = json.loads(out)
    assert len(report["steps_per_second"]) == 7
    names = {
        "vecenv": vecenv,
        "gymnasium": gymnasium,
        "my_envs": importlib.import_module("my_envs"),
    }
    exec(report["code"], names)
    names["envs"].close()
    assert names["envs"].observation_space.nvec.tolist() == [7, 7]
    assert report["fastest"].endswith(type(names["envs"]).__name__)


def test_bench_compares_numbers_of_workers(run, monkeypatch, folder):
    built = []

    class Counted(vecenv.SharedMemoryVectorEnv):
        def __init__(self, env_fns, **keywords):
            before = len(multiprocessing.active_children())
            super().__init__(env_fns, **keywords)
            built.append((len(env_fns), keywords, len(multiprocessing.active_children()) - before))

    monkeypatch.setattr(vecenv, "SharedMemoryVectorEnv", Counted)
    status, out, err = run("bench", "CartPole-v1", *_QUICK, "-w", "2,1,2", "--plot", "curve.svg")
    assert status == 0, err
    assert built == [(envs, {"num_workers": n}, n) for envs, n in [(1, 1), (2, 1), (2, 2)]]
    rows = [line for line in out.splitlines() if line.endswith("%")]
    assert len(rows) == 9 and len(set(map(len, rows))) == 1
    for kind in ("SharedMemory", "Thread"):
        for workers in ("1 worker", "2 workers"):
            name = f"vecenv.{kind}VectorEnv, {workers}"
            assert name in out and name in (folder / "curve.svg").read_text()


@pytest.mark.parametrize("command", ["bench", "check"])
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (["Nothing-v0"], "or `module:factory`"),
        (["my_envs"], "or `module:factory`"),
        (["my_envs:Other-v0"], "or `module:factory`"),
        (["my_envs:"], "or `module:factory`"),
        (["my_envs:mak"], "has no attribute `mak`"),
        (["my_envs:instance"], "cannot be called"),
        (["my_envs.py:make"], "not a path"),
        ([":make"], "a module's name"),
        (["nowhere.deep:make"], "No module `nowhere.deep`"),
        (["needy:make"], "not_installed"),
        (["my_envs:forgetful"], "returned None"),
        (["my_envs:thunk"], "of type function"),
        (["my_envs:batched"], "returned a vector env"),
        (["my_envs:later"], "async def"),
        (["my_envs:Waiting", *_SIZES], "async def"),
        (["my_envs:make"], "'sizes'. Its arguments come from --kwargs"),
        (["my_envs:forgetful", *_SIZES], "unexpected keyword argument 'sizes'"),
        (["my_envs:make", "--kwargs", "{sizes: 1}"], "double quotes"),
        (["my_envs:make", "--kwargs", "[1]"], "expected a JSON object"),
        (["my_envs:make", "--kwargs", "[" * 100_000], "expected a JSON object"),
    ],
)
def test_a_bad_env_or_keywords_get_one_short_line(run, command, arguments, text):
    status, out, err = run(command, *arguments)
    assert status != 0 and out == ""
    assert len(err.splitlines()) == 1 and len(err) < 300 and text in err


@pytest.mark.parametrize("counts", ["0,x", "1,", "", "1,-2", "1.5", "1,99"])
def test_bad_numbers_of_workers_get_one_line(run, counts):
    status, out, err = run("bench", "CartPole-v1", "-w", counts)
    assert status != 0 and out == "" and len(err.splitlines()) == 1
    assert ("99 is more than the 16 envs" if "99" in counts else "as in 1,2,4") in err
