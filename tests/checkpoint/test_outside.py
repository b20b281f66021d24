"""The rule for what envs use from outside, where it is easy to get wrong."""

import cProfile
import dataclasses
import functools
import importlib
import io
import itertools
import multiprocessing
import pickle
import threading
import types
import weakref

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.checkpoint.surrounded_envs import WAYS, Calls, Reports, Visits, future, require_resumes
from vecenv import AsyncVectorEnv, SyncVectorEnv, load_state, save_state

_forked = functools.partial(AsyncVectorEnv, context="fork", num_workers=1)


@dataclasses.dataclass
class Task:
    name: int
    count: int = 0


def _counting(size):
    tasks = [{"name": name, "count": 0} for name in range(size)]
    last_ones = tasks[-2:]

    class Counts(Reports):
        def advance(self):
            self.task = tasks[-1 - self.steps % 3]
            self.task["count"] += 1
            return (
                self.task["count"],
                [task["count"] for task in last_ones],
                self.task in tasks[-3:],
            )

    return [Counts] * 2


@pytest.mark.parametrize("size", [600, 40_000])
def test_a_list_of_tasks_that_the_envs_count_in_resumes_at_any_size(size):
    with _forked(_counting(size)) as source, _forked(_counting(size)) as target:
        require_resumes(source, target, moments=(0, 1))


@pytest.mark.parametrize("container", [list, lambda tasks: {str(t.name): t for t in tasks}])
@pytest.mark.parametrize("counts", [False, True])
def test_a_variable_that_moves_from_task_to_task_overwrites_neither(container, counts):
    def factories():
        tasks = container([Task(name) for name in range(3)])

        def task_at(at):
            return tasks[at if type(tasks) is list else str(at)]

        class Moves(Reports):
            current = task_at(0)

            def advance(self):
                Moves.current.count += counts
                before, Moves.current = Moves.current, task_at((Moves.current.name + 1) % 3)
                return before, tasks, before is task_at(before.name)

        return [Moves]

    with _forked(factories()) as source, _forked(factories()) as target:
        require_resumes(source, target, moments=(1, 1, 2))


def test_fields_that_come_and_go_and_their_order():
    def factories():
        recent = {}

        def visit():
            key = "abcde"[len(log) * 3 % 5]
            log.append(recent.pop(key, 0))
            recent[key] = len(log)
            if len(recent) > 3:
                del recent[next(iter(recent))]
            return recent

        log = []
        return [functools.partial(Calls, visit)]

    with _forked(factories()) as source, _forked(factories()) as target:
        require_resumes(source, target, moments=(0, 1, 2))


def test_a_long_chain_of_objects_has_no_end_past_which_a_change_goes_unseen():
    def factories():
        head = types.SimpleNamespace(count=0)
        for _ in range(40):
            head = types.SimpleNamespace(next=head)

        def count():
            node = head
            while hasattr(node, "next"):
                node = node.next
            node.count += 1
            return node.count

        return [functools.partial(Calls, count)]

    with _forked(factories()) as source, _forked(factories()) as target:
        require_resumes(source, target, moments=(2,))


def test_another_split_is_fine_if_the_workers_have_the_envs_own_value_already():
    class Loads(Reports):
        table = None

        def __init__(self):
            Loads.table = Loads.table or [1, 2, 3]

        def advance(self):
            return self.table

    with _forked([Loads] * 3) as source, _forked([Loads] * 3, num_workers=2) as target:
        require_resumes(source, target, moments=(1,))


def test_one_workers_own_value_is_not_overwritten_by_anothers_setting():
    class Flags(Reports):
        is_set = False

        def set(self):
            Flags.is_set = True

    with _forked([Flags] * 2, num_workers=2) as source, _forked([Flags] * 2) as target:
        source.select([0]).call("set")
        target.call("set")
        with pytest.raises(ValueError, match=r"Flags\.is_set`.*split"):
            load_state(target, save_state(source))


def test_a_setting_may_be_equal_in_the_worker_alone():
    settings = {"scale": 1}
    env_fns = [functools.partial(Calls, lambda: settings["scale"])]
    with _forked(env_fns) as source, _forked(env_fns) as target:
        source.reset()
        state = save_state(source)
        settings["scale"] = 2
        load_state(target, state)
        assert future(target, 1) == [["1"]]


def test_a_generator_that_nobody_has_seeded_comes_back_before_its_first_draw():
    def factories():
        return [functools.partial(Calls, np.random.default_rng().random)]

    def named():
        generator = np.random.default_rng()
        return [functools.partial(Calls, lambda: generator.random())]

    for make in (factories, named):
        with _forked(make()) as source, _forked(make()) as target:
            require_resumes(source, target, moments=(0,))


def test_a_large_setting_that_no_env_holds_is_only_compared():
    def build(seed):
        prices = np.random.default_rng(seed).random(300_000)

        class Reads(Reports):
            def advance(self):
                return prices[self.steps]

        return _forked([Reads])

    with build(0) as source, build(0) as same, build(1) as other:
        require_resumes(source, same, moments=(1,))
        state = save_state(source)
        assert len(state) < 20_000
        with pytest.raises(ValueError, match=r"(?s)prices`: an array.*even `force` leaves it"):
            load_state(other, state)
        load_state(other, state, force=True)
        assert other.get_attr("steps") == source.get_attr("steps")


def test_a_large_array_that_the_envs_change_and_do_not_hold_comes_back():
    def build():
        visits = np.zeros(300_000)

        class Counts(Reports):
            def advance(self):
                visits[7] += 1
                return visits[7]

        return _forked([Counts] * 2, num_workers=2)

    with build() as source, build() as target:
        require_resumes(source, target, moments=(0, 2))


def test_a_set_is_equal_in_a_worker_with_another_order(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    names = {f"task {number}" for number in range(50)}
    with AsyncVectorEnv([functools.partial(Visits, names)] * 2, context="spawn") as source:
        state = save_state(source)
    target = SyncVectorEnv([functools.partial(Visits, names)] * 2)
    load_state(target, state)
    assert target.envs[0].table is names


def test_a_view_of_an_array_from_outside_stays_one():
    table = np.zeros((4, 3))
    rows = table[1:]
    envs = SyncVectorEnv([lambda: Visits(rows[1, 1:])])
    load_state(envs, save_state(envs))
    envs.reset()
    future(envs, 2)
    assert table[2, 1] == 2


def test_a_branch_gets_the_data_that_only_its_source_was_given(backend):
    class Reads(Visits):
        def advance(self):
            return self.table[0]

    envs = backend([functools.partial(Reads, [number]) for number in range(3)])
    envs.reset()
    load_state(envs.select([1, 2]), save_state(envs.select([0])))
    assert future(envs, 1) == [["0"] * 3]


def test_a_selection_compares_and_writes_nothing():
    tables = [{0: 0}, {0: 50}]
    source, target = (SyncVectorEnv([functools.partial(Visits, each)] * 2) for each in tables)
    source.reset()
    load_state(target.select([1]), save_state(source.select([0])), force=True)
    assert target.envs[1].table is tables[1] == {0: 50}


def _writing(writer, write):
    class Writes(Reports):
        def advance(self):
            return write(writer)

    return SyncVectorEnv([Writes])


def test_a_log_and_a_lock_stay_the_targets_even_with_force(tmp_path):
    def write(pair):
        with pair.lock:
            pair.log.write("x")

    with open(tmp_path / "old", "w") as old, open(tmp_path / "new", "w") as new:
        pairs = [types.SimpleNamespace(log=log, lock=threading.Lock()) for log in (old, new)]
        source, target = (_writing(pair, write) for pair in pairs)
        source.reset()
        for force in (False, True):
            load_state(target, save_state(source), force=force)
            future(target, 1)
    assert ((tmp_path / "old").read_text(), (tmp_path / "new").read_text()) == ("", "xx")


@pytest.mark.peers
def test_a_librarys_writer_stays_the_targets(tmp_path):
    cls = importlib.import_module("torch.utils.tensorboard").SummaryWriter
    with cls(tmp_path / "old") as old, cls(tmp_path / "new") as new:
        source, target = (_writing(w, lambda w: w.add_scalar("a", 1)) for w in (old, new))
        source.reset()
        future(source, 1)
        load_state(target, state := save_state(source))
        load_state(target, state, force=True)
        assert new.log_dir == tmp_path / "new"


@pytest.mark.peers
def test_minigrids_pictures_are_no_state(monkeypatch):
    grid = importlib.import_module("minigrid.core.grid").Grid
    monkeypatch.setattr(grid, "tile_cache", {})
    envs = SyncVectorEnv([lambda: gymnasium.make("MiniGrid-Empty-5x5-v0", render_mode="rgb_array")])
    envs.reset(seed=0)
    state = save_state(envs)
    envs.render()
    load_state(envs, state)
    load_state(envs, state, force=True)
    assert grid.tile_cache


@pytest.mark.parametrize("make", [lambda: (n for n in range(9)), lambda: open(__file__)])  # noqa: SIM115
def test_a_running_iterator_refuses_the_save(make, request):
    iterator = make()
    request.addfinalizer(iterator.close)
    envs = _writing(iterator, next)
    envs.reset()
    future(envs, 1)
    with pytest.raises(ValueError, match=r'running iterator.*exclude=\["Writes.advance.writer"\]'):
        save_state(envs)
    load_state(envs, save_state(envs, exclude=["writer"]))


def test_an_iterator_that_only_a_factory_uses_refuses_nothing():
    numbers = (number for number in range(9))
    envs = SyncVectorEnv([lambda: Visits([next(numbers)])] * 2)
    load_state(envs, save_state(envs))
    assert envs.get_attr("table") == ([0], [1])


def test_what_the_envs_have_changed_and_cannot_be_pickled_refuses_the_save():
    class Opens(Reports):
        files = []

        def advance(self):
            self.files.append((threading.Lock(), io.StringIO()))

    with _forked([Opens]) as envs:
        envs.reset()
        future(envs, 1)
        with pytest.raises(ValueError, match=r'exclude=\["Opens.files"\]'):
            save_state(envs)


def test_a_changed_list_with_shared_memory_in_it_refuses_the_save():
    scores = [multiprocessing.RawArray("i", 1), 0]

    def count():
        scores[1] += 1

    with _forked([functools.partial(Calls, count)]) as envs:
        envs.reset()
        load_state(envs, save_state(envs))
        future(envs, 1)
        with pytest.raises(ValueError, match=r"scores`.*no longer be shared"):
            save_state(envs)


@pytest.mark.peers
def test_an_object_whose_state_is_in_a_native_base_is_compared():
    cls = importlib.import_module("scipy.spatial").KDTree
    trees = [cls([[0.0], [end]]) for end in (1.0, 1.0, 2.0)]
    source, same, other = (SyncVectorEnv([functools.partial(Visits, tree)]) for tree in trees)
    load_state(same, save_state(source))
    assert same.envs[0].table is trees[1]
    with pytest.raises(ValueError, match="`table`: a KDTree"):
        load_state(other, save_state(source))


@pytest.mark.parametrize("kind", [list, weakref.WeakSet])
def test_a_registry_of_the_envs_refuses_nothing(kind):
    def build():
        class Registers(Reports):
            every = kind()

            def __init__(self):
                (self.every.append if kind is list else self.every.add)(self)

            def advance(self):
                return sorted(env.steps for env in self.every)

        return SyncVectorEnv([Registers] * 2)

    require_resumes(build(), build(), moments=(1,))


@pytest.mark.peers
@pytest.mark.parametrize("library", ["networkx", "scipy.sparse"])
def test_a_librarys_object_is_still_equal_after_it_has_been_read(library):
    module = importlib.import_module(library)

    def build(size=4):
        if library == "networkx":
            graph = module.path_graph(size)
            return SyncVectorEnv(
                [functools.partial(Calls, lambda: (len(graph.edges), [*graph.adj[1]]))]
            )
        matrix = module.csr_matrix(([1.0], [0], [0, 1]), shape=(1, size))
        return SyncVectorEnv([functools.partial(Calls, lambda: abs(matrix).max() + matrix.sum())])

    require_resumes(source := build(), build(), moments=(2,))
    with pytest.raises(ValueError, match="differs"):
        load_state(build(5), save_state(source))


def test_a_counter_that_only_a_dataclasss_default_factory_names():
    def build():
        numbers = itertools.count()

        @dataclasses.dataclass
        class Order:
            number: int = dataclasses.field(default_factory=lambda: next(numbers))

        return _forked([functools.partial(Calls, lambda: Order().number)])

    with build() as source, build() as target:
        require_resumes(source, target, moments=(2,))


def test_a_variable_that_holds_the_vector_env_is_no_state():
    envs = SyncVectorEnv([functools.partial(Calls, lambda: envs.num_envs)])
    envs.reset()
    state = save_state(envs)
    future(envs, 1)
    load_state(envs, state)
    assert future(envs, 1) == [["1"]]


def test_envs_that_share_an_object_without_a_name_still_do():
    @functools.cache
    def table():
        return {0: 0}

    def build():
        table.cache_clear()
        return SyncVectorEnv([lambda: Visits(table())] * 2)

    require_resumes(build(), build(), moments=(1,))


def test_the_variables_of_an_inner_vector_envs_code_count_in_the_outer_ones_worker(monkeypatch):
    # As in SuperSuit's `concat_vec_envs_v1`, the factory shows nothing of the envs' class.
    env_fns = [functools.partial(pickle.loads, pickle.dumps(SyncVectorEnv([Priced])))] * 2
    with vecenv.ConcatVectorEnv(env_fns, 2, context="fork") as source:
        source.reset()
        state = save_state(source)
    monkeypatch.setattr(Priced, "fee", 2)
    with vecenv.ConcatVectorEnv(env_fns, 2, context="fork") as target:
        with pytest.raises(ValueError, match=r"`Priced.fee`: 1, now 2"):
            load_state(target, state)
        load_state(target, state, exclude=["fee"])
        assert future(target, 1) == [["2", "2"]]


class Priced(Reports):
    fee = 1

    def advance(self):
        return self.fee


# Random streams


def _late(num_workers):
    return AsyncVectorEnv(WAYS["DrawsLate"]()[:1] * 4, num_workers=num_workers)


def test_a_workers_stream_resumes_and_needs_the_same_split():
    with _late(2) as source, _late(2) as same, _late(1) as other:
        source.reset(seed=0)
        load_state(other, save_state(source))
        require_resumes(source, same, moments=(0, 20, 9))
        with pytest.raises(ValueError, match=r"(?s)`np.random`.*as many workers"):
            load_state(other, state := save_state(source))
        load_state(other, state, exclude=["np.random"])
        assert other.get_attr("total") == source.get_attr("total")


def test_a_save_changes_nothing_in_the_rest_of_a_run():
    env_fns = [env_fn for way in ("DrawsLate", "DrawsFromRandom") for env_fn in WAYS[way]()]
    with _forked(env_fns) as plain, _forked(env_fns) as saved:
        plain.reset(seed=0)
        load_state(saved, save_state(plain))
        for _ in range(8):
            save_state(saved)
            assert future(saved, 5) == future(plain, 5)


@pytest.mark.parametrize(
    "cls", [SyncVectorEnv, functools.partial(vecenv.ThreadVectorEnv, num_workers=1)]
)
def test_in_the_callers_process_the_global_generators_are_the_programs(cls):
    with cls(WAYS["DrawsFromNumPy"]()) as drawing, cls(WAYS["Tiles"]()) as other:
        drawing.reset(), other.reset()
        future(drawing, 1), future(other, 1)
        states, generator = (save_state(drawing), save_state(other)), np.random.get_state()
        expected = future(drawing)
        load_state(other, states[1])
        with pytest.raises(ValueError, match=r"(?s)restore them before.*overwrite `np.random`"):
            load_state(drawing, states[0])
        np.random.set_state(generator)
        load_state(drawing, states[0])
        assert future(drawing) == expected


# Data sets


class Loads(Reports):
    """It has a long list of records of its own, and holds some of them in other ways too."""

    def __init__(self, make):
        self.tasks = [make(name) for name in range(2000)]
        self.same, self.last, self.order = self.tasks, self.tasks[-1], self.tasks[::-1]

    def advance(self):
        fields = self.last if type(self.last) is dict else vars(self.last)
        fields["count"] += 1
        return self.tasks[-1], self.order[0], self.same is self.tasks, type(self.last)


@pytest.mark.parametrize("kind", ["dict", "dataclass", "local class"])
def test_an_envs_own_data_set_keeps_its_links(backend, kind):
    @dataclasses.dataclass
    class Local:
        name: int
        count: int = 0

    makers = {"dict": lambda name: {"name": name, "count": 0}, "dataclass": Task}
    env_fns = [functools.partial(Loads, makers.get(kind, Local))] * 2
    source, target = backend(env_fns), backend(env_fns)
    require_resumes(source, target, moments=(2,))
    load_state(target.select([0, 1]), save_state(source.select([0])))
    assert future(target, 2) == future(source, 2)
    load_state(target, save_state(source), exclude=["tasks"])
    assert all("True" in seen for seen in future(target, 1)[0])


def test_a_save_calls_no_python_function_for_each_record():
    def python_calls(size, is_given):
        tasks = [Task(name) for name in range(size)]
        envs = SyncVectorEnv([functools.partial(Visits, tasks if is_given else None)])
        envs.envs[0].table = tasks
        profile = cProfile.Profile()
        profile.runcall(save_state, envs)
        # The profile describes a built-in function by a string, and a Python one by its code.
        return sum(entry.callcount for entry in profile.getstats() if type(entry.code) is not str)

    python_calls(10, False)  # The first save of a process imports the code that saves.
    for is_given in (False, True):
        assert python_calls(20_000, is_given) < python_calls(2000, is_given) + 1000
