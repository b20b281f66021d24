"""Every Python example in the manual runs, and every public name is in it."""

import importlib
import pathlib
import re

import pytest

from tests.project.recipe_checks import CHECKS
from tests.support import run_script

pytestmark = pytest.mark.peers

_ROOT = pathlib.Path(__file__).parents[2]
_PAGES = [_ROOT / "README.rst", *sorted(_ROOT.glob("docs/*.rst"))]
_BLOCK = re.compile(r"^\.\. code-block:: python\n((?:\n| {4}.*\n)+)", re.MULTILINE)
_RECIPES = (_ROOT / "docs/recipes.rst").read_text()
_CHECKS_OF = {
    _BLOCK.search(_RECIPES, _RECIPES.index(f"\n{title}\n---"))[1]: checks
    for title, checks in CHECKS.items()
}
_EXAMPLES = [
    pytest.param(
        code + _CHECKS_OF.get(code, ""),
        id=f"{page.stem}-{number}",
        marks=[pytest.mark.ray] * (page.stem == "cluster"),
    )
    for page in _PAGES
    for number, code in enumerate(_BLOCK.findall(page.read_text()))
]
_AS_ON_PYTHON_3_14 = (
    "import multiprocessing; multiprocessing.set_start_method('forkserver', True)\n"
)
_FRONTS = ["baselines", "gym21", "gym26", "sb3", "supersuit", "tianshou"]
_MODULES = ["", ".utils", ".wrappers", ".testing", ".errors", *(f".compat.{n}" for n in _FRONTS)]


@pytest.mark.parametrize("code", _EXAMPLES)
def test_an_example_runs(code, tmp_path, monkeypatch, request):
    if request.node.get_closest_marker("ray"):
        monkeypatch.setenv("RAY_ADDRESS", request.getfixturevalue("ray_cluster").cluster.address)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    result = run_script(tmp_path, code, guard=False, preamble=_AS_ON_PYTHON_3_14)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("module", _MODULES)
def test_every_public_name_is_in_the_manual(module):
    manual = "".join(page.read_text() for page in _PAGES)
    names = importlib.import_module(f"vecenv{module}").__all__
    assert [name for name in names if not re.search(rf"(``|:: )[\w.]*\b{name}\b", manual)] == []


def test_ci_runs_the_readmes_test_command():
    command = re.search(r"Run the tests.*::\n\n {4}(.*)", (_ROOT / "README.rst").read_text())[1]
    assert command in (_ROOT / ".ci/run").read_text().splitlines()


_PROMISED = {
    "": """AlreadyPendingCallError AsyncPool AsyncState AsyncVectorEnv AutoresetMode
        ClosedEnvironmentError ConcatVectorEnv Episode MarkovVectorEnv NoAsyncCallError RayVectorEnv
        Rollout SharedMemoryVectorEnv SyncVectorEnv ThreadVectorEnv Transitions VectorActionWrapper
        VectorEnv VectorObservationWrapper VectorRewardWrapper VectorWrapper WorkerDiedError
        WorkerError collect iter_episodes join_episodes load_state make_vec profile rollout
        save_state utils wrappers""",
    ".utils": """CloudpickleWrapper batch_differing_spaces batch_space clear_mpi_env_vars
        concatenate create_empty_array create_shared_memory iterate read_from_shared_memory
        write_to_shared_memory""",
    ".wrappers": "ActionLimit EpisodeLimit ObservationLimit TorchWrapper",
    ".testing": "assert_resumes assert_venvs_equal",
    ".errors": """AlreadyPendingCallError ClosedEnvironmentError NoAsyncCallError WorkerDiedError
        WorkerError""",
    ".compat.baselines": "DummyVecEnv ShmemVecEnv SubprocVecEnv VecEnv VecEnvWrapper",
    ".compat.gym21": "AsyncVectorEnv SyncVectorEnv make",
    ".compat.gym26": "AsyncVectorEnv SyncVectorEnv make",
    ".compat.supersuit": """ConcatVecEnv MarkovVectorEnv ProcConcatVec concat_vec_envs_v1
        pettingzoo_env_to_vec_env_v1""",
    ".compat.tianshou": """BaseVectorEnv ContinuousToDiscrete DummyEnvWorker DummyVectorEnv
        MultiDiscreteToDiscrete PettingZooEnv RayEnvWorker RayVectorEnv ShmemVectorEnv
        SubprocEnvWorker SubprocVectorEnv TruncatedAsTerminated VectorEnvNormObs
        VectorEnvWrapper""",
}


@pytest.mark.parametrize("module", _PROMISED)
def test_the_public_names_are_those_that_we_have_promised(module):
    """A name leaves this list only with a line in the changelog. The names for SB3 are SB3's."""
    assert sorted(importlib.import_module(f"vecenv{module}").__all__) == _PROMISED[module].split()


@pytest.mark.parametrize("module", _MODULES)
def test_everything_public_has_a_docstring(module):
    module = importlib.import_module(f"vecenv{module}")
    found = {name: getattr(module, name) for name in module.__all__}
    for name, cls in list(found.items()):
        for base in reversed(cls.__mro__) if isinstance(cls, type) else ():
            found |= {f"{name}.{key}": item for key, item in vars(base).items() if key[0] != "_"}
    functions = {name: getattr(item, "fget", item) for name, item in found.items()}
    ours = {
        name: item
        for name, item in functions.items()
        if callable(item) and str(getattr(item, "__module__", "")).startswith("vecenv")
    }
    assert ours and [name for name in ours if not found[name].__doc__] == []
