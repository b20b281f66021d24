"""`call`, `get_attr` and `set_attr`: what they run, copy and keep, and what they refuse."""

import threading
import tracemalloc
import types

import numpy as np
import pytest

import vecenv
from tests.toy_envs import Counter, counters
from vecenv.compat import gym21, gym26, tianshou
from vecenv.errors import AlreadyPendingCallError, WorkerError


class Keeper(Counter):
    def keep(self, items):
        items.append(self.index)
        self.items = items
        return list(items)

    def hold(self, items):
        self.items = items

    def sums(self):
        self.items.append(np.array(self.index))
        return [int(item.sum()) for item in self.items]

    def load(self):
        self.data = np.ones(1 << 20)

    def take(self, value):
        return None

    def divide(self):
        self.tries = getattr(self, "tries", 0) + 1
        return 1 / (self.index - 1)

    def stop(self):
        return next(iter(()))

    @property
    def timestep(self):
        return self.model.timestep

    @timestep.setter
    def timestep(self, value):
        self.model = types.SimpleNamespace(timestep=value)


def keepers(count):
    return [lambda index=index: Keeper(index) for index in range(count)]


def test_what_a_call_loads_stays_with_the_envs(backend):
    envs = backend(keepers(4))
    envs.call("take", None)  # The first call may import something.
    tracemalloc.start()
    envs.call("load")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    arrays_here = 4 if backend.name in ("sync", "threads") else 0
    assert round(peak / (8 << 20)) == arrays_here


def test_each_env_of_a_worker_gets_its_own_copy_of_an_argument(workers):
    envs, given = workers(keepers(5)), ["given"]
    expected = tuple(["given", index] for index in range(5))
    assert envs.call("keep", given) == envs.call("keep", items=given) == expected
    assert envs.call_each("keep", [given] * 5) == expected
    assert envs.select([4, 0, 1]).call("keep", given) == (expected[4], *expected[:2])
    assert given == ["given"]


@pytest.mark.parametrize("is_per_env", [False, True])
def test_each_env_of_a_worker_gets_its_own_copy_of_an_attribute(workers, is_per_env):
    class Adder(Counter):
        def note(self):
            self.notes["seen"].append(self.index)
            return self.notes["seen"]

    envs, notes = workers([lambda index=index: Adder(index) for index in range(5)]), {"seen": []}
    envs.set_attr("notes", [notes] * 5 if is_per_env else notes)
    assert envs.call("note") == ([0], [1], [2], [3], [4])


class Watched:
    """Counts how often it is pickled, and fails on any other kind of copy."""

    picklings = 0

    def __reduce__(self):
        Watched.picklings += 1
        return Watched, ()

    def __deepcopy__(self, memo):
        raise SystemExit("A call has made a deep copy of its argument.")


@pytest.mark.parametrize("num_workers", [2, 3, 4])
def test_an_argument_is_pickled_once_for_all_workers(num_workers, monkeypatch):
    monkeypatch.setattr(Watched, "picklings", 0)
    with vecenv.AsyncVectorEnv(keepers(4), num_workers=num_workers) as envs:
        envs.call("take", Watched())
    assert Watched.picklings == 1


def test_a_call_keeps_no_argument(backend):
    envs = backend(keepers(4))
    envs.call("take", None)
    tracemalloc.start()
    envs.call("take", np.ones(1 << 20))
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1 << 20


def test_an_argument_that_cannot_travel_reaches_no_env(workers):
    envs = workers(keepers(4))
    with pytest.raises(WorkerError, match="argument cannot be pickled"):
        envs.call_each("keep", [[], [], [], [threading.Lock()]])
    with pytest.raises(AttributeError):
        envs.select([0]).get_attr("items")


def test_every_env_is_called_though_one_fails_and_the_episodes_go_on(backend):
    envs = backend(keepers(3))
    envs.reset()
    with pytest.raises(ZeroDivisionError):
        envs.call("divide")
    with pytest.raises(StopIteration):
        envs.call("stop")
    assert envs.get_attr("tries") == (1, 1, 1)
    assert envs.step([1, 2, 3])[1].tolist() == [1, 2, 3]


def test_an_env_cannot_call_its_own_vector_env():
    with vecenv.SyncVectorEnv(counters(2)) as envs:
        with pytest.raises(AlreadyPendingCallError, match="pending call to `call`"):
            envs.call("run", lambda: envs.get_attr("index"))
        assert envs.get_attr("index") == (0, 1)


def test_an_interrupted_call_in_the_callers_thread_needs_a_reset():
    def interrupt():
        raise KeyboardInterrupt

    with vecenv.SyncVectorEnv(counters(2)) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.call("run", interrupt)
        assert envs.get_attr("index") == (0, 1)
        with pytest.raises(Exception, match="interrupted"):
            envs.step([0, 0])
        envs.reset()
        assert envs.step([1, 2])[1].tolist() == [1, 2]


@pytest.mark.parametrize("half", ["call_async", "call_wait", "reset_async", "reset_wait"])
def test_a_half_that_is_replaced_on_the_instance_is_run(half):
    with vecenv.SyncVectorEnv(counters(2)) as envs:
        original, runs = getattr(envs, half), []
        setattr(envs, half, lambda *args, **kwargs: runs.append(1) or original(*args, **kwargs))
        envs.reset()
        assert envs.call("add", 1) == (1, 2) and envs.get_attr("index") == (0, 1)
    assert len(runs) == (2 if half.startswith("call") else 1)


NESTED = r"'model\.opt\.timestep'.*property"


@pytest.mark.parametrize("values", [0.01, [0.01, 0.02]])
def test_a_nested_setting_is_refused_and_the_advice_works(backend, values):
    envs = backend(keepers(2))
    for target in (envs, envs.select([1, 0])):
        with pytest.raises(ValueError, match=NESTED):
            target.set_attr("model.opt.timestep", values)
    with pytest.raises(AttributeError):
        envs.get_attr("model.opt.timestep")
    envs.set_attr("timestep", values)
    assert envs.get_attr("model")[0].timestep == 0.01


@pytest.mark.parametrize(
    ("build", "setter"),
    [
        (lambda env_fns: vecenv.AsyncPool(env_fns, 1, backend="thread"), "set_attr"),
        (lambda fns: vecenv.ConcatVectorEnv([lambda: vecenv.SyncVectorEnv(fns)]), "set_attr"),
        (gym21.SyncVectorEnv, "set_attr"),
        (gym26.SyncVectorEnv, "set_attr"),
        (tianshou.DummyVectorEnv, "set_env_attr"),
    ],
)
def test_the_other_classes_refuse_a_nested_setting(build, setter):
    envs = build(counters(2))
    with pytest.raises(ValueError, match=NESTED):
        getattr(envs, setter)("model.opt.timestep", 0.01)
    envs.close()


@pytest.mark.peers
@pytest.mark.parametrize("how", ["call", "call_each", "set_attr"])
def test_a_shared_tensor_stays_shared_inside_each_envs_own_copy(processes, how):
    import torch

    weights = torch.zeros(3).share_memory_()
    envs, given = processes(keepers(5)), [weights, weights[1:]]
    if how == "call":
        envs.call("hold", given)
    elif how == "call_each":
        envs.call_each("hold", [list(given) for _ in range(5)])
    else:
        envs.set_attr("items", [given] * 5)
    weights += 2
    assert envs.call("sums") == tuple([6, 4, index] for index in range(5))


def test_an_argument_that_a_worker_cannot_unpickle_is_named(workers):
    class Breaks:
        def __reduce__(self):
            return int, ("no number",)

    envs = workers(keepers(3))
    with pytest.raises(WorkerError, match=r"cannot unpickle an argument.*no number"):
        envs.set_attr("index", Breaks())
    assert envs.get_attr("index") == (0, 1, 2)


def test_a_call_that_is_repeated_gets_fresh_arguments_and_results(backend):
    envs = backend(keepers(3))
    for turn in range(3):
        envs.set_attr("length", turn)
        assert envs.get_attr("length") == (turn,) * 3
        assert envs.select([2]).get_attr("length") == (turn,)
        assert envs.select([1]).call("keep", []) == ([1],)


def test_a_read_only_array_arrives_as_a_copy_that_can_be_edited(workers):
    class GivesReadOnly(Counter):
        def render(self):
            return np.frombuffer(bytes(3), np.uint8)  # As `np.asarray` gives for a PIL image.

        def edit(self, argument):
            for array in (argument, self.setting, self.last_options["start"]):
                array += 1
            return argument + self.setting + self.last_options["start"]

    envs, read_only = workers([GivesReadOnly]), np.frombuffer(bytes(8))
    envs.reset(options={"start": read_only})
    envs.set_attr("setting", read_only)
    assert envs.call("edit", read_only)[0].tolist() == [3]
    assert envs.render()[0].flags.writeable
