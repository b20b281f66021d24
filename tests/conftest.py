import ast
import collections
import contextlib
import functools
import gc
import multiprocessing
import os
import pathlib
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings

import vecenv
from tests.support import wait_until

os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"
# For scripts, spawned workers and Ray actors, which import the toy envs.
os.environ["PYTHONPATH"] = str(pathlib.Path(__file__).parents[1])

if sys.platform != "win32":  # So that a fork server's workers start at once.
    multiprocessing.set_forkserver_preload(["hypothesis", "pytest", "tests.toy_envs", "vecenv"])

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=20)


_VARIANTS = ("backend", "workers", "processes", "mode")
_IS_WINDOWS = sys.platform == "win32"


def pytest_addoption(parser):
    parser.addoption("--core", action="store_true", help="only quick tests that need no extra")
    parser.addoption("--beyond-core", action="store_true", help="only the others")
    parser.addoption(
        "--one-variant",
        action="store_true",
        help="run each test on just one of its backends and autoreset modes",
    )


def pytest_configure(config):
    settings.load_profile("quick" if config.getoption("--core") else "seeded")


def _module_markers(path):
    """The names in a file's `pytestmark`, read without importing the file."""
    return {
        node.attr
        for statement in ast.parse(path.read_bytes()).body
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "pytestmark"
        for node in ast.walk(statement.value)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "pytest.mark"
    }


def pytest_ignore_collect(collection_path, config):
    """Importing a file that is marked `peers` or `posix` fails where those are missing."""
    if not collection_path.match("test_*.py"):
        return None
    markers = _module_markers(collection_path)
    is_extra = config.getoption("--core") and "peers" in markers
    return is_extra or (_IS_WINDOWS and "posix" in markers) or None


@pytest.hookimpl(trylast=True)  # After `-m` and `-k` have had their say.
def pytest_collection_modifyitems(config, items):
    def applies(item):
        is_spawned = (
            getattr(item, "callspec", None) and item.callspec.params.get("context") == "spawn"
        )
        needs_peers = item.get_closest_marker("peers")
        is_core = not (is_spawned or needs_peers or item.get_closest_marker("thorough"))
        if config.getoption("--beyond-core" if is_core else "--core"):
            return False
        if _IS_WINDOWS and item.get_closest_marker("posix"):
            return False
        return not _IS_WINDOWS or item.get_closest_marker("everywhere")

    kept = [*filter(applies, items)]
    kept = _one_variant_of_each(kept) if config.getoption("--one-variant") else kept
    config.hook.pytest_deselected(items=[*set(items).difference(kept)])
    items[:] = kept


def _one_variant_of_each(items):
    """Successive tests take different variants, so that every backend and mode has its share."""
    variants = collections.defaultdict(list)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        others = [id(value) for name, value in params.items() if name not in _VARIANTS]
        if item.get_closest_marker("ray") and "backend" in params:
            others = []  # Actors take seconds to start, and the other backends run every case.
        variants[(item.path, item.originalname, *others)].append(item)
    return [group[turn % len(group)] for turn, group in enumerate(variants.values())]


def pytest_collection_finish():
    gc.freeze()  # With every peer imported, a full collection would outlast a short step_timeout.


def _workers():
    """Our descendants, but for the two helpers that multiprocessing keeps for good."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            command = " ".join(process.cmdline())
            is_helper = "resource_tracker" in command or "forkserver" in command
            if not (is_helper and process.ppid() == os.getpid()):
                found.add(process)
    return found


@pytest.fixture(autouse=True)
def nothing_left_behind(request):
    if request.node.get_closest_marker("ray"):
        leftovers = request.getfixturevalue("ray_cluster").live_actors
    else:
        before = _workers()

        def leftovers():
            return _workers() - before

    yield
    if leftovers():
        gc.collect()
        assert wait_until(lambda: not leftovers(), 10), leftovers()


@pytest.fixture(autouse=True)
def no_pybullet_client_stays():
    """One that did would refuse every later test's save."""
    yield
    pybullet = sys.modules.get("pybullet")
    if pybullet and any(map(pybullet.isConnected, range(64))):
        gc.collect()  # Or a finalizer would later disconnect another test's client of that number.
        for client in filter(pybullet.isConnected, range(64)):
            pybullet.disconnect(client)


@pytest.fixture
def patience_for_stacks(monkeypatch):
    """On a busy machine, a worker may not get a core in the usual tenth of a second."""
    monkeypatch.setattr("vecenv._engine.workers.process.worker._SECONDS_FOR_A_STACK", 5)
    monkeypatch.setattr("vecenv._engine.workers.process.worker._SECONDS_BETWEEN_NOTES", 0.2)


@pytest.fixture(scope="session")
def ray_cluster():
    from benchmarks.ray_cluster import TwoNodes

    with contextlib.closing(TwoNodes()) as cluster:
        yield cluster


def _packed(cls, **options):
    def build(env_fns, **more):
        return cls(env_fns, **{"num_workers": min(2, len(env_fns)) or None, **options, **more})

    return build


_BUILDERS = {
    "sync": vecenv.SyncVectorEnv,
    "pipes": functools.partial(vecenv.AsyncVectorEnv, shared_memory=False),
    "shared": vecenv.AsyncVectorEnv,
    "pipes-packed": _packed(vecenv.AsyncVectorEnv, shared_memory=False),
    "shared-packed": _packed(vecenv.SharedMemoryVectorEnv),
    "threads": _packed(vecenv.ThreadVectorEnv),
    "ray": _packed(vecenv.RayVectorEnv),
}
_THOROUGH = pytest.mark.thorough
_IN_PROCESS = [pytest.param(name, marks=pytest.mark.everywhere) for name in ("sync", "threads")]
_PROCESSES = {
    "pipes": [_THOROUGH],
    "shared": [_THOROUGH],
    "pipes-packed": [_THOROUGH] * _IS_WINDOWS,
    "shared-packed": [],
}
_CONTEXTS = {"spawn": []} if _IS_WINDOWS else {"fork": [], "spawn": [_THOROUGH]}
_RAY = pytest.param("ray", marks=pytest.mark.ray)


@contextlib.contextmanager
def _closing_builder(name):
    name, _, context = name.partition("/")
    options = {"context": context} if context else {}
    with contextlib.ExitStack() as stack:

        def build(env_fns, **more):
            envs = _BUILDERS[name](env_fns, **options, **more)
            stack.callback(envs.close, timeout=2)
            return envs

        build.is_packed = name not in ("pipes", "shared")
        build.name, build.options = name, options
        yield build


@pytest.fixture(
    params=[*_IN_PROCESS, *(pytest.param(n, marks=m) for n, m in _PROCESSES.items()), _RAY]
)
def backend(request):
    """Builds vector envs of each kind, and closes them after the test."""
    with _closing_builder(request.param) as build:
        yield build


_STARTED = [
    pytest.param(f"{name}/{context}", marks=[*marks, *more])
    for name, marks in _PROCESSES.items()
    for context, more in _CONTEXTS.items()
    # Each spawned worker imports for a second, so the variants with a process per env only fork.
    if context == "fork" or name.endswith("packed")
]


@pytest.fixture(params=[*_STARTED, _RAY])
def workers(request):
    """The same, for envs outside the caller's process."""
    with _closing_builder(request.param) as build:
        yield build


@pytest.fixture(params=_STARTED)
def processes(request):
    """The same, for envs in processes on this machine."""
    with _closing_builder(request.param) as build:
        yield build
