"""Info columns, against Gymnasium's merging and against the values themselves."""

import functools
import itertools

import gymnasium
import numpy as np
import pytest
from hypothesis import assume, example, given, reject, settings
from hypothesis import strategies as st

from tests.support import assert_identical
from vecenv._data.infos import Joiner, pack, split, unpack
from vecenv._data.tables import TableWriter

pytestmark = pytest.mark.everywhere

_small = st.integers(0, 3)
_numbers = st.one_of(
    *(_small.map(kind) for kind in (bool, int, float, np.float32, np.int8, np.uint64, np.float16)),
    st.floats(-2, 2),
    st.integers(-(2**64), 2**64),
)
_values = st.recursive(
    st.one_of(
        _numbers, st.none(), st.text("ab", max_size=2), st.lists(_small, max_size=2).map(np.array)
    ),
    lambda inner: st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=3,
)
_infos = st.lists(
    st.dictionaries(st.sampled_from("ab"), _values | _numbers), min_size=1, max_size=5
)


def _join(infos, cuts):
    """As shards that end at these rows would send them."""
    bounds = sorted({0, *(cut for cut in cuts if cut < len(infos)), len(infos)})
    parts = [
        TableWriter(start).write(infos[start:stop])
        or pack(list(range(start, stop)), infos[start:stop])
        for start, stop in itertools.pairwise(bounds)
    ]
    return Joiner(len(infos)).join(parts)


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
    assert_identical(joined, _join(infos, ()))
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


def test_an_envs_own_underscore_key_is_not_overwritten_by_a_mask():
    assert _join([{"x": 1, "_x": 5}, {"_x": 6, "x": 2}], ())["_x"].tolist() == [5, 6]


@settings(max_examples=5 * settings().max_examples)
@given(st.lists(st.dictionaries(st.sampled_from("ab"), _numbers), min_size=2, max_size=4))
def test_a_table_does_not_depend_on_the_one_before(steps):
    writer, joiner, results = TableWriter(0), Joiner(2), []
    for info in steps:
        table = writer.write([info, info])
        assert table == TableWriter(0).write([info, info])
        assert table or not info or not all(type(value) is float for value in info.values())
        results.append(joiner.join([table or pack([0, 1], [info, info])]))
    assert_identical(results, [Joiner(2).from_rows([info, info]) for info in steps])


def test_a_joiner_that_knows_a_whole_batch_is_not_misled_by_a_part_of_it():
    joiner, halves = Joiner(4), [TableWriter(row).write([{"x": row}] * 2) for row in (0, 2)]
    assert joiner.join(halves)["x"].tolist() == [0, 0, 2, 2]
    assert_identical(joiner.join(halves[1:]), Joiner(4).join([pack([2, 3], [{"x": 2}] * 2)]))
    assert joiner.join(halves)["_x"].all()


_MAKERS = [
    float,
    int,
    np.float32,
    lambda n: np.array(n, np.int16),
    lambda n: np.array([n]),
    lambda n: np.array([n % 2, 1, 0], bool),
    lambda n: np.array([n, 1j]),
    lambda n: (np.arange(6.0).reshape(2, 3) + n).T,
    lambda n: np.array([n, 7], ">i4"),
]


@settings(max_examples=5 * settings().max_examples)
@given(
    st.lists(st.sampled_from(_MAKERS), min_size=1, max_size=4),
    st.lists(st.lists(st.integers(0, 4), min_size=4, max_size=4), min_size=1, max_size=4),
)
def test_infos_with_arrays_or_without_their_last_keys_still_make_tables(makers, steps):
    writers, joiner, numbers = [TableWriter(0), TableWriter(2)], Joiner(4), itertools.count(1)
    results, expected = [], []
    for widths in steps:
        infos = [
            {key: make(next(numbers)) for key, make in zip("abcd"[:width], makers, strict=False)}
            for width in widths
        ]
        halves = infos[:2], infos[2:]
        tables = [writer.write(half) for writer, half in zip(writers, halves, strict=True)]
        assert [bool(table) for table in tables] == [any(half) for half in halves]
        tables = [table for table in tables if table]
        by_row = {row: info for table in tables for row, info in unpack(table).items()}
        assert_identical([by_row.get(row, {}) for row in range(4)], infos)
        results.append(joiner.join(tables))
        expected.append(_gymnasiums(infos))
        assert list(results[-1]) == list(expected[-1])
    assert_identical(results, expected)


@pytest.mark.parametrize(
    "second",
    [
        [{"a": 1.0}, {"b": 2.0}],
        [{}, {"a": 1.0, "b": 2.0}],
        [{"a": 1.0, "b": np.ones(2)}, {"a": 1.0, "b": np.ones(3)}],
        [{"a": 1.0, "b": np.ones(2)}, {"a": 1.0, "b": np.ones(2, np.int64) * 2**60}],
        [{"a": 1.0, "b": np.ones((1, 2))}] * 2,
        [{"a": 1.0, "b": np.ones(1000)}] * 2,
        [{"a": 1.0, "b": np.array([None, 1])}] * 2,
        [{"a": 1.0, "b": np.ones(0)}] * 2,
        [{f"k{at}": at for at in range(width)} for width in (300, 256)],
    ],
)
def test_infos_that_only_resemble_the_last_table_are_not_taken_for_it(second):
    for first in ([{"a": 1.0, "b": 2.0}, {}], [{"a": 1.0, "b": np.ones(2)}] * 2):
        writer, joiner = TableWriter(0), Joiner(2)
        joiner.join([writer.write(first)])
        joined = joiner.join([writer.write(second) or pack([0, 1], second)])
        assert_identical(joined, Joiner(2).from_rows(second))
