"""Info records, against Gymnasium's merging and against the values themselves."""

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
from vecenv._data.infos import Ending, InfoSheet, InfoWriter, join_rows, split, table_widths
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


class _Shards:
    """Writers that end at these rows, and the caller's sheet. Their notes are pickled."""

    def __init__(self, count, cuts=(), is_shared=True, room=256):
        def arrays(rows):
            tables = [np.zeros((rows, width), np.uint8) for width in table_widths(room)]
            return np.zeros(rows, np.int64), tables

        whole, self._writers = arrays(count), {}
        self.sheet, self._is_shared = InfoSheet(*whole), is_shared
        for start, stop in itertools.pairwise(sorted({0, *(c for c in cuts if c < count), count})):
            shared = whole[0][start:stop], [table[start:stop] for table in whole[1]]
            own = shared if is_shared else arrays(stop - start)
            self._writers[range(start, stop)] = InfoWriter(InfoSheet(*own), is_shared)

    def step(self, infos, endings=None, index=slice(None)):
        self.notes = {}
        for rows, writer in self._writers.items():
            writer.clear(None)
            for place, row in enumerate(rows):
                if endings and row in endings:
                    writer.write(place, infos[row], endings[row])
                elif infos[row]:
                    writer.write_all({place: snapshot_info(infos[row], f"env {row}")})
            self.notes |= pickle.loads(pickle.dumps(writer.notes(rows.start, False)))
        if not self._is_shared:
            self.sheet.form_ids[:] = 0
        self.sheet.absorb(self.notes)
        return self.sheet.take(index)


def _join(infos, cuts, is_shared=True):
    taken = _Shards(len(infos), cuts, is_shared).step(infos)
    return taken.joined() if taken else {}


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
    assert_identical(joined, _join(infos, (), is_shared=False))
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
]
_rows = st.lists(st.sets(st.integers(0, 3)), min_size=4, max_size=4)


@settings(max_examples=5 * settings().max_examples)
@given(
    st.lists(st.sampled_from(_MAKERS), min_size=4, max_size=4),
    st.lists(st.tuples(_rows, st.sets(st.integers(0, 3))), min_size=1, max_size=4),
    st.booleans(),
    st.permutations(range(4)),
)
def test_each_step_gives_back_what_was_written_in_any_order_of_rows(makers, steps, shared, order):
    shards, numbers, taken, written = _Shards(4, [2], shared), itertools.count(1), [], []
    for present, ended in steps:
        infos = [{"abcd"[at]: makers[at](next(numbers)) for at in row} for row in present]
        infos[0]["always"] = 1
        endings = {row: Ending(makers[0](row), infos[3 - row]) for row in ended}
        taken.append(shards.step(infos, endings, np.array(order)))
        written.append(([infos[row] for row in order], {order.index(r): endings[r] for r in ended}))
    for result, (infos, endings) in zip(taken, written, strict=True):
        assert_identical(result.own(), infos)
        assert_identical(sorted(result.endings().items()), sorted(endings.items()))
        assert_identical(result.joined(), join_rows(result.shown()))
        assert _keys(result.joined()) == _keys(join_rows(result.shown()))


def test_only_a_new_form_or_a_value_that_does_not_fit_travels_in_the_reply():
    rich = {"x": 1.0, "ok": np.True_, "phase": "run", "parts": {"a": 1}, "pair": np.ones(2)}
    shards, ending = _Shards(2), Ending(np.ones(4, np.float32), rich)
    for _ in range(2):
        shards.step([rich, rich], {1: ending})
    assert not shards.notes
    for _ in range(2):
        shards.step([rich, {**rich, "list": [1, 2]}])
    assert {row: note[1:] for row, note in shards.notes.items()} == {1: (None, [[1, 2]])}


def test_an_array_that_changes_its_dtype_or_shape_is_not_taken_for_the_last():
    shards = _Shards(1)
    for array in (np.ones(2), np.ones(2, np.int64), np.ones((1, 2)), np.ones(1), np.ones(2)):
        assert_identical(shards.step([{"x": array}]).own(), [{"x": array}])


def test_keys_that_never_repeat_do_not_pile_up_forms():
    shards = _Shards(1)
    for step in range(1000):
        assert shards.step([{f"key {step}": step}]).joined()[f"key {step}"].tolist() == [step]
    assert len(shards.sheet.forms) < 300


@pytest.mark.parametrize("nest", [lambda v: {"in": v}, lambda v: [v], lambda v: OrderedDict(a=v)])
def test_an_info_is_taken_up_to_32_levels_deep(nest):
    info = {"deep": functools.reduce(lambda value, _: nest(value), range(31), 1)}
    assert _Shards(1).step([info]).own() == [info]
    with pytest.raises(ValueError, match=r"info\['deep'\] of env 1 .* 32 levels"):
        _Shards(2).step([{}, {"deep": nest(info["deep"])}])
