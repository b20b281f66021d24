"""The runs behind the states of every kind of object that envs share. They must not change.

Each is a context manager that gives a vector env which has not been reset yet.
"""

import contextlib
import dataclasses
import functools
import multiprocessing
import pathlib
import tempfile
import threading
import types

import numpy as np

import vecenv
from tests.checkpoint.surrounded_envs import WAYS, Calls, Reports, Visits, future

_WITH_CODE = ("closure", "Cycles")
"""Another version of Python cannot load these."""


def _forked(env_fns, num_workers=2):
    return vecenv.AsyncVectorEnv(env_fns, num_workers=num_workers, context="fork")


def variables():
    """Every way to change a class, a module, a function or an object that a factory gave."""
    return _forked([fn for way in WAYS if way not in _WITH_CODE for fn in WAYS[way]()[:2]])


def closures():
    return _forked([env_fn for way in _WITH_CODE for env_fn in WAYS[way]()[:2]], 1)


class Reads(Visits):
    def follow(self, table):
        self.table = table

    def advance(self):
        return self.table[0]


class Writes(Visits):
    def advance(self):
        return self.table.write("step\n")


@contextlib.contextmanager
def links():
    """Shared memory, a memory map and a log, to which a load only links."""
    with tempfile.TemporaryDirectory() as name, open(pathlib.Path(name, "log"), "w") as log:
        tables = [
            multiprocessing.RawArray("i", [1]),
            multiprocessing.Array("i", [2]),
            np.frombuffer(multiprocessing.RawArray("i", [3]), np.int32),
            np.memmap(pathlib.Path(name, "map"), np.int32, "w+", shape=1),
        ]
        env_fns = [functools.partial(Reads, table) for table in tables]
        with _forked([*env_fns, functools.partial(Writes, log)]) as envs:
            yield envs


def given():
    """In the caller's process: objects from a factory, from `set_attr` and from `call`."""
    tables = [{0: 0} for _ in range(3)]
    env_fns = [functools.partial(Visits, tables[0])] * 2 + [lambda: Visits(None)] * 2
    envs = vecenv.SyncVectorEnv([*env_fns, lambda: Reads(None)])
    envs.select([2, 3]).set_attr("table", [tables[1]] * 2)
    envs.select([4]).call("follow", tables[1])
    return envs


def drawing():
    """In the caller's process, whose global generators the envs draw from."""
    return vecenv.SyncVectorEnv([*WAYS["SeedsNumPy"]()[:2]])


def joined():
    """Inner vector envs in workers, whose envs share a class attribute and a table."""
    env_fns = [*WAYS["Level"]()[:2], *WAYS["dict"]()[:2]]
    return vecenv.ConcatVectorEnv([functools.partial(vecenv.SyncVectorEnv, env_fns)] * 2, 2)


class Trains(Calls):
    def advance(self):
        self.function.bias.add_(1)
        return self.function.bias.item()


class Looks(Calls):
    def advance(self):
        return self.function.bias.item()


class Prices(Reports):
    def __init__(self, frame):
        self.frame = frame

    def advance(self):
        return float(self.frame["price"][self.steps])


def tensors():
    """A network that the envs change, one in shared memory, and a data frame."""
    import pandas
    import torch

    networks = [torch.nn.Linear(1, 1).requires_grad_(False) for _ in "ab"]
    for parameter in (*networks[0].parameters(), *networks[1].parameters()):
        parameter.fill_(1)
    frame = pandas.DataFrame({"price": np.arange(5.0)})
    env_fns = [functools.partial(Trains, networks[0])] * 2
    env_fns += [functools.partial(Looks, networks[1].share_memory()), lambda: Prices(frame)]
    return _forked(env_fns, 1)


RUNS = {run.__name__: run for run in (variables, closures, links, given, drawing, joined, tensors)}


def played(envs):
    envs.reset(seed=0)
    future(envs, 7)
    return envs


def state_of(name):
    with RUNS[name]() as envs:
        return vecenv.save_state(played(envs))


@dataclasses.dataclass
class Task:
    count: int = 0


class Practises(Reports):
    def __init__(self, tasks):
        self.own, self.task = [Task() for _ in range(1100)], tasks[-1]
        self.helper = types.SimpleNamespace(lock=threading.Lock())

    def advance(self):
        with self.helper.lock:
            self.own[-1].count += 1
            self.task["count"] += 1
        return self.own[-1].count, self.task["count"]


def data():
    """From format 4 on: long lists of records, and a lock that is excluded."""
    return _forked([functools.partial(Practises, [{"count": 0} for _ in range(1100)])] * 2, 1)


def state_of_data():
    with data() as envs:
        return vecenv.save_state(played(envs), exclude=["lock"])
