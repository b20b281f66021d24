"""What objects hold, and their digests."""

import collections
import dataclasses
import functools
import importlib
import itertools
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

from vecenv._reach.inventory import digest, held_by
from vecenv._reach.walker import walk


@dataclasses.dataclass(unsafe_hash=True)
class Record:
    value: object


def _cycle(number):
    ring = [number]
    ring.append(ring)
    return ring


_KINDS = {
    "number": lambda n: n,
    "records": lambda n: [{"name": "a", "tags": [0]}, {"name": "b", "tags": [n]}],
    "key": lambda n: {n: 0},
    "nesting": lambda n: [[0] * n, [0] * (3 - n)],
    "set": lambda n: {"a", "b", "c", ("d", n), Record("e"), Record("f"), frozenset("ghi")},
    "dataclasses": lambda n: [Record(0), Record(Record(n))],
    "array": lambda n: np.arange(6).reshape(2, 3)[:, ::2] * n,
    "dtype": lambda n: np.zeros(2, ["i4", "f4"][n - 1]),
    "objects": lambda n: np.array([None, {"a": n}]),
    "mask": lambda n: np.ma.array([1, 2], mask=[0, n - 1]),
    "scalar": np.float32,
    "generator": np.random.default_rng,
    "deque": lambda n: collections.deque([n]),
    "iterator": lambda n: iter(range(n, 9)),
    "partial": lambda n: functools.partial(max, n),
    "function": lambda n: [np.sin, np.linalg.norm][n - 1],
    "cycle": _cycle,
}


@pytest.mark.parametrize("kind", _KINDS)
def test_a_digest_is_that_of_a_copy_and_not_of_another_value(kind):
    value = _KINDS[kind](1)
    assert digest(value) == digest(pickle.loads(pickle.dumps(value))) != digest(_KINDS[kind](2))


def test_a_digest_is_the_same_under_another_hash_seed():
    program = (
        f"from {__name__} import _KINDS, digest; print(digest([f(1) for f in _KINDS.values()]))"
    )
    variables = os.environ | {"PYTHONHASHSEED": "1"}
    output = subprocess.check_output([sys.executable, "-c", program], env=variables, timeout=60)
    assert output.decode().strip() == digest([make(1) for make in _KINDS.values()])


def test_counters_and_generators():
    assert digest(itertools.count(1)) != digest(itertools.count(2))
    first, second = map(np.random.default_rng, (1, 2))
    assert digest([first], with_generators=False) == digest([second], with_generators=False)


def test_no_width_or_depth_ends_a_search():
    deep = lock = threading.Lock()
    for _ in range(3000):
        deep = Record(deep)
    root = [*([n] for n in range(30_000)), deep]
    assert held_by(root)[-1] is lock
    *_, (path, value, _) = walk({"root": root})
    assert value is lock and path[:3] == ("root", (30_000,), "value")


@pytest.mark.peers
def test_a_data_frames_digest_follows_its_values_and_not_its_caches():
    pandas = importlib.import_module("pandas")

    def frame(name="y", first=0.0):
        days = pandas.date_range("2020", periods=2, tz="UTC")
        kinds = pandas.Categorical(["u", "v"])
        columns = {
            "a": [first, 1],
            "day": days,
            "name": ["x", name],
            "kind": kinds,
            "lists": [[], []],
        }
        return pandas.DataFrame(columns, pandas.MultiIndex.from_tuples([(0, "a"), (0, "b")]))

    read = frame()
    read.iloc[1], read["day"].max(), read.dtypes["kind"].categories.is_unique
    assert digest(read) == digest(frame()) == digest(pickle.loads(pickle.dumps(read)))
    others = [frame("z"), frame(first=2.0), read.reset_index(drop=True), read["a"], read.index]
    assert len({digest(each) for each in (read, *others)}) == 6
