"""What the envs have changed around them comes back, and a load cuts no link."""

import functools
import importlib.util
import multiprocessing
import pathlib
import sys

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.checkpoint import surrounded_envs
from tests.checkpoint.surrounded_envs import (
    CHANGING,
    DRAWING,
    WAYS,
    Calls,
    Visits,
    future,
    require_resumes,
)
from tests.support import run_script
from vecenv import AsyncVectorEnv, SyncVectorEnv, load_state, save_state

_TEXT = pathlib.Path(surrounded_envs.__file__).read_text()
_IN_PROCESS = [SyncVectorEnv, functools.partial(vecenv.ThreadVectorEnv, num_workers=1)]


@pytest.fixture
def fresh(monkeypatch):
    """A copy of the module, so that envs in this process leave the real one unchanged."""
    spec = importlib.util.spec_from_file_location("fresh_envs", surrounded_envs.__file__)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def _all_ways():
    return [env_fn for way in WAYS.values() for env_fn in way()[:2]]


def test_every_way_resumes_in_workers(processes):
    require_resumes(*(processes(_all_ways(), num_workers=2) for _ in "ab"), moments=(0, 17))


@pytest.mark.parametrize("contexts", ["fork spawn", "spawn fork"])
@pytest.mark.thorough
def test_the_scripts_envs_resume_in_another_run(tmp_path, contexts):
    outputs = []
    for context in contexts.split():
        body = f"""
            import pathlib
            path = pathlib.Path({str(tmp_path / "state")!r})
            del WAYS["slices"]  # On the way to a spawned worker, they become arrays of their own.
            env_fns = [env_fn for way in WAYS.values() for env_fn in way()[:2]]
            with vecenv.AsyncVectorEnv(env_fns, num_workers=1, context={context!r}) as envs:
                if path.exists():
                    vecenv.load_state(envs, path.read_bytes())
                else:
                    envs.reset(seed=0)
                    future(envs, 7)
                    path.write_bytes(vecenv.save_state(envs))
                print(*future(envs, 2)[1], sep="\\n")
        """
        result = run_script(tmp_path, body, preamble=_TEXT)
        assert result.returncode == 0, result.stderr
        outputs.append(result.stdout.splitlines())
    assert outputs[0] == outputs[1] and len(outputs[0]) == 2 * (len(WAYS) - 1)


@pytest.mark.parametrize("counts", [(1, 3), (3, 2)])
def test_random_streams_resume_in_any_number_of_workers(counts):
    env_fns = [env_fn for way in ("DrawsFromNumPy", "DrawsFromRandom") for env_fn in WAYS[way]()]
    source, target = (AsyncVectorEnv(env_fns, num_workers=count) for count in counts)
    with source, target:
        require_resumes(source, target, moments=(0, 300))


@pytest.mark.parametrize("way", ["DrawsFromNumPy", "DrawsFromRandom"])
def test_a_branch_is_the_future_until_it_gets_a_generator(processes, way):
    envs = processes(DRAWING[way](), num_workers=2)
    envs.reset(seed=0)
    future(envs, 22)
    load_state(envs.select([1, 2]), save_state(envs.select([0])))
    assert [len(set(seen)) for seen in future(envs, 2)] == [1, 1]
    envs.select([1, 2]).set_attr("np_random", [*map(np.random.default_rng, (1, 2))])
    assert len(set(future(envs, 2)[1])) == 3


@pytest.mark.parametrize(
    ("way", "name", "counts"),
    [
        ("Level", "Level.level", (1, 2)),
        ("Ids", "ids", (2, 1)),
        ("Seeded", "SEEDED", (1, 2)),
        ("dict", "value", (2, 1)),
    ],
)
def test_values_that_cannot_be_dealt_to_the_workers_are_refused(way, name, counts):
    with AsyncVectorEnv(WAYS[way](), num_workers=counts[0]) as source:
        source.reset(seed=0)
        future(source)
        state = save_state(source)
    with AsyncVectorEnv(WAYS[way](), num_workers=counts[1]) as target:
        target.reset(seed=0)
        with pytest.raises(ValueError, match=f"(?s){name}`.*as many workers"):
            load_state(target, state)
        assert target.get_attr("steps") == (0, 0, 0)
        load_state(target, state, force=True)
        assert target.get_attr("steps") == (1, 1, 1)


@pytest.mark.parametrize(
    "kind",
    ["table of lists", "large array", "generator", pytest.param("frame", marks=pytest.mark.peers)],
)
def test_a_worker_gets_back_a_setting_that_it_has_changed_since_the_save(kind):
    if kind == "frame":
        value = importlib.import_module("pandas").DataFrame({"visits": [0]})
    elif kind == "generator":
        value = (number for number in range(99))
    else:
        value = np.zeros((2_200_000, 1)) if kind == "large array" else [[0] for _ in range(999)]

    class Changes(Visits):
        shared = value

        def advance(self):
            if kind == "generator":
                return next(self.shared)
            row = self.shared.iloc if kind == "frame" else self.shared[0]
            row[0] += 1
            return np.ravel(row[0]).tolist()

    with AsyncVectorEnv([lambda: Changes(None)], context="fork") as envs:
        envs.reset()
        load_state(envs, state := save_state(envs))
        expected = future(envs, 2)
        if kind == "generator":  # It cannot be rewound.
            with pytest.raises(ValueError, match=r"Changes\.shared`.*no copy"):
                load_state(envs, state)
        else:
            load_state(envs, state)
            assert future(envs, 2) == expected and len(state) < 50_000


@functools.cache
def _cached(kind):
    return np.random.default_rng(0) if kind == "generator" else np.arange(3)


def test_a_generator_in_a_functions_cache_refuses_the_save():
    class Asks(Visits):
        def advance(self):
            return _cached(self.table)

    with AsyncVectorEnv([lambda: Asks("array")], context="fork") as envs:
        envs.reset()
        future(envs, 1)
        save_state(envs)
        envs.set_attr("table", "generator")
        future(envs, 1)
        with pytest.raises(ValueError, match=r"_cached`.*cache holds a random generator"):
            save_state(envs)


@pytest.mark.parametrize("maxsize", [None, 8])
def test_a_cached_method_refuses_the_save_only_for_a_generator_in_its_results(maxsize):
    class Caches(Visits):
        @functools.lru_cache(maxsize=maxsize)  # noqa: B019
        def space_of(self, agent):  # As PettingZoo's games have it.
            return gymnasium.spaces.Discrete(2, seed=agent)

        @functools.lru_cache(maxsize=maxsize)  # noqa: B019
        def helpers(self):
            return {"noise": np.random.default_rng(0)}

    envs = SyncVectorEnv([lambda: Caches([0])])
    envs.reset(seed=0)
    envs.call("space_of", 0)
    load_state(envs, save_state(envs))
    envs.call("helpers")
    with pytest.raises(ValueError, match=r"helpers`.*cache holds a random generator"):
        save_state(envs)


_WHOLE_VIEWS = {
    "reshaped": lambda base: [base.reshape(2, 3)],
    "transposed": lambda base: [base.reshape(3, 2).T],
    "before its base": lambda base: [base.reshape(2, 3), base],
    "beside a part": lambda base: [base.reshape(2, 3), base[:2]],
}


@pytest.mark.parametrize("name", _WHOLE_VIEWS)
@pytest.mark.parametrize("is_in_list", [False, True])
def test_a_view_of_a_whole_array_comes_back_with_its_links(backend, name, is_in_list):
    class CountsInViews(Visits):
        def advance(self):
            views = self.table if is_in_list else list(self.table.values())
            views[0][0, 0] += 1
            return [view.flat[0] for view in views]

    def build():
        views = _WHOLE_VIEWS[name](np.zeros(6))
        table = views if is_in_list else dict(zip("ab", views, strict=False))
        return backend([lambda: CountsInViews(table)])

    source, target = build(), build()
    source.reset(seed=0)
    future(source, 2)
    load_state(target, save_state(source), force=True)
    assert future(target) == future(source)


@pytest.mark.peers
def test_a_dict_that_iterates_over_something_else_loads(backend):
    import scipy.sparse

    class ReadsMatrix(Visits):
        def advance(self):
            return self.table[0, 1]

    matrix = scipy.sparse.dok_matrix(np.arange(4.0).reshape(2, 2))
    source, target = (backend([lambda: ReadsMatrix(matrix)]) for _ in "ab")
    source.reset(seed=0)
    load_state(target, save_state(source), force=True)
    assert future(target) == future(source)


def test_a_map_that_each_run_draws_anew_comes_back():
    class Maze(Visits):
        layout = None

        def __init__(self):
            Maze.layout = np.random.default_rng().random(3)

        def advance(self):
            return self.layout.tolist()

    source, target = (AsyncVectorEnv([Maze], context="fork") for _ in "ab")
    with source, target:
        require_resumes(source, target, moments=(0,))


def test_a_load_leaves_the_connection_of_an_env_that_saves_itself():
    class Connects(Visits):
        connection = None

        def advance(self):
            Connects.connection = Connects.connection or (step for step in range(99))
            return next(self.connection)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    with AsyncVectorEnv([lambda: Connects(None)], context="fork") as envs:
        envs.reset()
        future(envs, 1)
        load_state(envs, save_state(envs))
        assert future(envs, 1) == [["1"]]


def test_constants_need_no_dealing():
    with AsyncVectorEnv(WAYS["Tiles"](), num_workers=2) as source:
        require_resumes(source, SyncVectorEnv(WAYS["Tiles"]()))


@pytest.mark.parametrize("way", ["DrawsFromNumPy", "SeedsNumPy", "DrawsFromRandom", *CHANGING])
def test_in_the_callers_process_a_change_needs_force(fresh, way):
    with _IN_PROCESS[len(way) % 2](fresh.WAYS[way]()) as envs:
        envs.reset(seed=0)
        future(envs, 27)
        load_state(envs, state := save_state(envs))  # That changes nothing.
        expected = future(envs)
        with pytest.raises(ValueError, match=r"(?s)force=True.*would overwrite `"):
            load_state(envs, state)
        load_state(envs, state, force=True)
        assert future(envs) == expected


@pytest.mark.parametrize("cls", _IN_PROCESS)
@pytest.mark.parametrize("route", ["factory", "set_attr"])
def test_the_programs_curriculum_stays_linked(cls, route):
    class Reads(Visits):
        def advance(self):
            return self.table["level"]

    curriculum = {"level": 1}
    with cls([functools.partial(Reads, curriculum if route == "factory" else None)] * 2) as envs:
        if route == "set_attr":
            envs.set_attr("table", curriculum)
        envs.reset()
        load_state(envs, state := save_state(envs))
        curriculum["level"] = 2
        assert future(envs, 1) == [["2", "2"]]
        with pytest.raises(ValueError, match="would overwrite `"):
            load_state(envs, state)
        load_state(envs.select([1]), save_state(envs.select([0])))
        assert all(env.table is curriculum for env in envs.envs) and curriculum == {"level": 2}
        load_state(envs, state, force=True)
        assert all(env.table is curriculum for env in envs.envs) and curriculum == {"level": 1}


def test_an_item_of_a_data_set_stays_linked():
    tables = [{0: 0} for _ in range(2000)]
    envs = SyncVectorEnv([lambda: Visits(tables[1500])])
    load_state(envs, save_state(envs))
    assert envs.envs[0].table is tables[1500]


@pytest.mark.parametrize("way", ["dict", "array", "large array", "slices", "Level", "Ids"])
def test_a_selection_leaves_shared_contents_alone(way):
    with AsyncVectorEnv(WAYS[way](), num_workers=1) as envs:
        envs.reset()
        whole, one = save_state(envs), save_state(envs.select([0]))
        expected = future(envs, 8)
        load_state(envs, whole)
        future(envs, 5)
        load_state(envs.select([1, 2]), one)
        assert future(envs, 3) == expected[5:]


@pytest.mark.parametrize("kind", ["RawArray", "Array", "view", "memory map"])
def test_no_load_writes_to_shared_memory_or_cuts_it_off(tmp_path, kind):
    if kind == "memory map":
        table = np.memmap(tmp_path / "table", np.int32, "w+", shape=2)
    else:
        table = multiprocessing.Array("i", 2, lock=kind == "Array")
        table = np.frombuffer(table, np.int32) if kind == "view" else table
    with AsyncVectorEnv([lambda: Visits(table)], context="fork") as envs:
        envs.reset()
        state = save_state(envs)
        future(envs, 2)
        load_state(envs, state)
        assert table[0] == 2
        future(envs, 1)
        assert table[0] == 3


def test_an_envs_own_writable_memory_map_is_refused(tmp_path):
    envs = SyncVectorEnv([lambda: Visits(np.memmap(tmp_path / "table", mode="w+", shape=2))])
    with pytest.raises(ValueError, match=r"Visits\.table.*memory map"):
        save_state(envs)


@pytest.mark.peers
@pytest.mark.parametrize("route", ["factory", "set_attr"])
@pytest.mark.parametrize("backend", ["sync", "threads", "pipes", "shared-packed"], indirect=True)
def test_an_opponent_in_shared_memory_follows_the_learner(backend, route):
    import torch

    class Plays(Calls):
        def advance(self):
            return self.function.bias.item()

    opponent = torch.nn.Linear(1, 1).requires_grad_(False).share_memory()
    envs = backend([functools.partial(Plays, opponent if route == "factory" else None)] * 2)
    if route == "set_attr":
        envs.set_attr("function", opponent)
    envs.reset()
    state = save_state(envs)
    opponent.bias.fill_(2)
    load_state(envs, state)
    assert opponent.bias.item() == 2
    opponent.bias.fill_(3)
    assert future(envs, 1) == [["3.0", "3.0"]]


@pytest.mark.peers
def test_the_learners_network_is_not_overwritten():
    import torch

    network = torch.nn.Linear(1, 1)
    envs = SyncVectorEnv([functools.partial(Calls, network)] * 2)
    state, saved = save_state(envs), network.bias.item()
    torch.nn.init.constant_(bias := network.bias, 5)
    with pytest.raises(ValueError, match="would overwrite `"):
        load_state(envs, state)
    assert bias.item() == 5
    load_state(envs, state, force=True)
    assert bias.item() == saved and envs.envs[1].function.bias is bias


@pytest.mark.skipif(sys.version_info < (3, 14), reason="before that, a cycle can be pickled")
def test_an_iterator_that_hides_its_position_is_refused(fresh):
    with vecenv.AsyncVectorEnv([fresh.Cycles], context="fork") as envs:
        envs.reset()
        with pytest.raises(ValueError, match="cannot be saved"):
            save_state(envs)
