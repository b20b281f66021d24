"""Infos on their way to the caller, against Gymnasium's merging and the values themselves."""

import ctypes
import functools
import itertools
import pickle
from collections import OrderedDict

import gymnasium
import numpy as np
import pytest
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st

from tests.support import assert_identical
from vecenv._data.infos import (
    ENDING_INFO,
    ENDING_OBS,
    WAS_RESTARTED,
    Ending,
    Infos,
    InfoWriter,
    ListReader,
    ListWriter,
    Table,
    TableReader,
    TableWriter,
    join_rows,
    split,
    unpack,
)
from vecenv._data.values import snapshot_info

pytestmark = pytest.mark.everywhere

_small = st.integers(0, 3)
_numbers = st.one_of(
    *(
        _small.map(kind)
        for kind in (bool, np.bool_, int, float, np.float32, np.int8, np.uint64, np.float16)
    ),
    st.floats(-2, 2),
    st.integers(-(2**64), 2**64),
)
_values = st.recursive(
    st.one_of(
        _numbers, st.none(), st.text("aé\0", max_size=2), st.lists(_small, max_size=2).map(np.array)
    ),
    lambda inner: st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=3,
)
_infos = st.lists(
    st.dictionaries(st.sampled_from("ab"), _values | _numbers), min_size=1, max_size=5
)


SHARED, PACKED, IN_PROCESS = WAYS = "shared", "packed", "in the caller's process"
_ROOM = 256


class _Shards:
    """Writers that end at these rows, and the caller's reader."""

    def __init__(self, count, cuts=(), way=SHARED):
        self._count, self._way = count, way
        self._memory = np.zeros(Table.size(count, _ROOM), np.uint8)
        self.table = Table(count, _ROOM, self._memory)
        self._shown = [None] * count if way == IN_PROCESS else None
        self._reader = (
            TableReader(self.table) if way == SHARED else ListReader(count, self._shown, False)
        )
        bounds = sorted({0, *(cut for cut in cuts if cut < count), count})
        self.writers = dict.fromkeys(itertools.starmap(range, itertools.pairwise(bounds)))
        self.replace_workers()

    def replace_workers(self):
        for rows in self.writers:
            if self._way == SHARED:
                self.writers[rows] = TableWriter(rows, Table(self._count, _ROOM, self._memory))
            elif self._way == PACKED:
                self.writers[rows] = InfoWriter(rows, _ROOM)
            else:
                self.writers[rows] = ListWriter(rows, _ROOM, self._shown, False)

    def step(self, infos, endings=(), order=None, hidden=(), restarted=(), is_lost=False):
        if self._reader.builds_ahead:
            self._reader.build_ahead()
        self.carried = {}
        for rows, writer in self.writers.items():
            entries = {}
            for place, row in enumerate(rows):
                entry = snapshot_info(infos[row], f"env {row}")
                if row in endings:
                    entry = {ENDING_OBS: endings[row][0], ENDING_INFO: endings[row][1], **entry}
                if row in restarted:
                    entry[WAS_RESTARTED] = True
                if entry:
                    entries[place] = entry
            writer.clear(None)
            carried = pickle.loads(pickle.dumps(writer.send(None, entries), 5))
            if not is_lost:
                self._reader.absorb(slice(rows.start, rows.stop), carried)
            if carried and self._way == SHARED:
                self.carried |= carried
        if is_lost:
            return None
        rows, index = (order, np.array(order)) if order else (range(self._count), slice(None))
        taken = self._reader.take(rows, index, hidden)
        return taken or Infos({}, len(rows))


def _join(infos, cuts, way=SHARED):
    """The first step has no columns yet, and the last is built in advance."""
    shards = _Shards(len(infos), cuts, way)
    first, *later = (shards.step(infos).joined() for _ in range(4))
    for joined in later:
        assert_identical(joined, first)
    return later[-1]


def _gymnasiums(infos):
    oracle = gymnasium.vector.VectorEnv()
    oracle.num_envs = len(infos)
    return functools.reduce(
        lambda so_far, row: oracle._add_info(so_far, infos[row], row), range(len(infos)), {}
    )


def _plain(value):
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _keys(value):
    return [(key, _keys(item)) for key, item in value.items()] if isinstance(value, dict) else None


def _by_row(joined, count):
    """Read by the masks alone, with none of the code under test."""
    rows = [{} for _ in range(count)]
    for key, column in joined.items():
        if not key.startswith("_"):
            values = _by_row(column, count) if isinstance(column, dict) else column
            for row in np.flatnonzero(joined[f"_{key}"]):
                rows[row][key] = _plain(values[row])
    return rows


@settings(max_examples=8 * settings().max_examples)
@given(_infos, st.sets(st.integers(1, 4)))
def test_no_value_changes_and_the_split_does_not_matter(infos, cuts):
    joined = _join(infos, cuts)
    assert_identical(joined, _join(infos, (), PACKED))
    assert_identical(joined, _join(infos, cuts, IN_PROCESS))
    assert_identical(joined, join_rows(infos))
    assert _keys(joined) == _keys(join_rows(infos))
    assert _by_row(joined, len(infos)) == [_plain(info) for info in infos]
    assert [_plain(info) for info in split(joined, len(infos))] == _by_row(joined, len(infos))


@settings(max_examples=8 * settings().max_examples)
@given(_infos, st.sets(st.integers(1, 4)))
@example([{"b": 0.0}, {"b": 2**64}], set())
def test_where_gymnasium_changes_no_value_the_result_is_gymnasiums(infos, cuts):
    try:
        with np.errstate(all="ignore"):
            theirs = _gymnasiums(infos)
        rows = _by_row(theirs, len(infos))
    except (TypeError, ValueError, OverflowError, AttributeError, LookupError):
        reject()
    assume(any(infos))
    assume(rows == [_plain(info) for info in infos])
    assert_identical(_join(infos, cuts), theirs)
    assert _keys(_join(infos, cuts)) == _keys(theirs)


def test_an_envs_own_underscore_key_is_not_overwritten_by_a_mask():
    assert _join([{"x": 1, "_x": 5}, {"_x": 6, "x": 2}], ())["_x"].tolist() == [5, 6]


_MAKERS = [
    float,
    np.bool_,
    np.float32,
    str,
    lambda n: {"inner": {"n": n}, "none": {}},
    lambda n: {1: n, "mixed keys": n},
    lambda n: "long" * 20 + str(n),
    lambda n: 2**70 + n,
    lambda n: np.array(n, np.int16),
    lambda n: np.array([n % 2, 1, 0], bool),
    lambda n: np.array([n, 1j]),
    lambda n: (np.arange(6.0).reshape(2, 3) + n).T,
    lambda n: np.full(1000, n),
    lambda n: np.ones(0),
    lambda n: np.array([None, n]),
    lambda n: np.ones(n % 5),
    lambda n: [n, 0.5, np.float32(n), np.int8(1), {"x": n}][n % 5],
    lambda n: OrderedDict(x=n) if n % 3 else {"y": n, "x": str(n)},
    lambda n: {f"many {at}": n for at in range(100 + n % 50)},
    lambda n: np.array([n, 2], ">i4"),
    lambda n: np.ctypeslib.as_array((ctypes.c_double * 2)(n, 2)),
    lambda n: np.array([(n, 2.0)], [("a", "i2"), ("b", "f4")]),
]
_KEYS = "a", "b", "final_obs", "restarted"
_some_rows = st.sets(st.integers(0, 3))
_steps = st.fixed_dictionaries(
    {
        "keys": st.lists(st.lists(st.integers(0, 3), unique=True), min_size=4, max_size=4),
        "ended": _some_rows,
        "restarted": st.just(set()) | _some_rows,
        "order": st.none() | st.lists(st.integers(0, 3), unique=True, min_size=1),
        "hidden": st.sampled_from([[], [], [0]]),
        "trouble": st.sampled_from([None, None, None, "lost reply", "new workers"]),
        "repeats": st.integers(1, 3),
    }
)


@settings(max_examples=5 * settings().max_examples)
@given(
    st.lists(st.sampled_from(_MAKERS), min_size=4, max_size=4),
    st.lists(_steps, min_size=1, max_size=4),
    st.sampled_from([SHARED, *WAYS]),
)
def test_each_result_has_what_was_written_whatever_came_before_or_after(makers, steps, way):
    shards, numbers, results = _Shards(4, [2], way), itertools.count(1), []
    for step in (each for each in steps for _ in range(each["repeats"])):
        infos = [{_KEYS[at]: makers[at](next(numbers)) for at in row} for row in step["keys"]]
        endings = {row: Ending(makers[0](row), infos[3 - row]) for row in step["ended"]}
        if step["trouble"] == "lost reply":
            shards.step(infos[::-1], is_lost=True)
        elif step["trouble"] == "new workers":
            shards.replace_workers()
        taken = shards.step(infos, endings, step["order"], step["hidden"], step["restarted"])
        rows = dict(enumerate(step["order"] or range(4)))
        shown = {place: row for place, row in rows.items() if place not in step["hidden"]}
        expected = (
            [infos[rows[place]] if place in shown else {} for place in rows],
            [(place, endings[row]) for place, row in shown.items() if row in endings],
            [place for place, row in shown.items() if row in step["restarted"]],
        )
        results.append((taken, taken.joined(), expected))
    for taken, joined, expected in results:
        found = taken.own(), sorted(taken.endings().items()), list(taken.restarted)
        assert_identical(found, expected)
        assert_identical(joined, join_rows(taken.shown()))


@given(st.lists(st.sampled_from(_MAKERS), min_size=2, max_size=2))
def test_packed_steps_give_back_each_shards_latest_infos(makers):
    shards, steps = _Shards(4, [2]), []
    for step in range(3):
        infos = [{"a": makers[0](row + step), "b": makers[1](row)} for row in range(3)] + [{}]
        shards.step(infos)
        steps.append((infos, [writer.packed() for writer in shards.writers.values()]))
    for infos, parts in pickle.loads(pickle.dumps(steps, 5)):
        assert_identical(Infos(unpack(parts), 4).own(), infos)


def test_only_a_new_key_or_a_value_that_does_not_fit_travels_in_the_reply():
    rich = {"x": 1.0, "ok": np.True_, "phase": "run", "parts": {"a": 1}, "pair": np.ones(2)}
    shards, ending = _Shards(2), Ending(np.ones(4, np.float32), rich)
    for _ in range(2):
        shards.step([rich, rich], {1: ending})
    assert not shards.carried
    shards.step([{"phase": "walk", "x": 2.0}, {"ok": np.False_}], {0: ending})
    assert not shards.carried
    for _ in range(2):
        shards.step([rich, {**rich, "list": [1, 2]}])
    assert {row: [each[2:] for each in values] for row, values in shards.carried.items()} == {
        1: [("list", [1, 2])]
    }


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("read", ["own", "shown", "joined"])
def test_editing_a_result_leaves_the_shards_latest_infos_alone(way, read):
    info = {"list": [1], "parts": {"list": [2]}, "array": np.ones(2), "final_obs": np.ones(2)}
    shards = _Shards(1, way=way)

    def spoil(value):
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            value[...] = 0
        elif isinstance(value, dict | list | np.ndarray):
            for item in value.values() if isinstance(value, dict) else value:
                spoil(item)
            if not isinstance(value, np.ndarray):
                value.clear()

    for _ in range(2):
        spoil(getattr(shards.step([info]), read)())
        assert_identical(shards.writers[range(1)].latest_infos().own(), [info])


def test_a_key_that_equals_a_string_keeps_its_own_type():
    shards = _Shards(1)
    for key in ("x", "x", np.str_("x"), "x"):
        assert [type(each) for each in shards.step([{key: 1.0}]).own()[0]] == [type(key)]


def test_an_array_keeps_the_metadata_of_its_dtype():
    shards = _Shards(1)
    for metadata in (None, None, {"unit": "m"}, {"unit": "m"}, None):
        dtype = np.dtype(float, metadata=metadata) if metadata else np.dtype(float)
        assert shards.step([{"x": np.ones(2, dtype)}]).joined()["x"].dtype.metadata == metadata


def test_an_array_that_changes_its_dtype_or_shape_is_not_taken_for_the_last():
    shards = _Shards(1)
    for array in (np.ones(2), np.ones(2, np.int64), np.ones((1, 2)), np.ones(1), np.ones(2)):
        assert_identical(shards.step([{"x": array}]).own(), [{"x": array}])


def test_results_with_the_same_loose_keys_share_their_layout_but_not_their_values():
    shards = _Shards(2)
    steps = [[{"at": (step, row), "time": step} for row in range(2)] for step in range(4)]
    results = [shards.step(infos) for infos in steps]
    assert results[2]._pattern is results[3]._pattern
    for result, infos in zip(results, steps, strict=True):
        assert result.own() == infos
        assert_identical(result.joined(), _gymnasiums(infos))


@pytest.mark.parametrize("way", [SHARED, PACKED])
def test_loose_keys_that_are_equal_keep_their_own_types(way):
    shards = _Shards(1, way=way)
    for key in (1, True, 1.0, 1):
        assert repr(shards.step([{key: None}]).own()) == repr([{key: None}])


def test_keys_that_never_repeat_are_all_delivered_and_do_not_pile_up():
    shards = _Shards(1)
    for step in range(1000):
        assert shards.step([{f"key {step}": step}]).joined()[f"key {step}"].tolist() == [step]
    assert len(shards.table.columns) < 300


@pytest.mark.parametrize("nest", [lambda v: {"in": v}, lambda v: [v], lambda v: OrderedDict(a=v)])
def test_an_info_is_taken_up_to_32_levels_deep(nest):
    info = {"deep": functools.reduce(lambda value, _: nest(value), range(31), 1)}
    assert _Shards(1).step([info]).own() == [info]
    with pytest.raises(ValueError, match=r"info\['deep'\] of env 1 .* 32 levels"):
        _Shards(2).step([{}, {"deep": nest(info["deep"])}])
