import inspect

import gymnasium
import gymnasium.vector.utils as theirs
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import CustomSpaceError
from hypothesis import given
from hypothesis import strategies as st

import vecenv
from tests.strategies import any_spaces
from tests.support import assert_identical
from tests.toy_envs import Point, Sampler
from vecenv import utils

pytestmark = pytest.mark.everywhere


@pytest.mark.parametrize("name", theirs.__all__)
def test_has_each_of_gymnasiums_names_and_signatures(name):
    def parameters(module):
        return [
            (p.name, p.default)
            for p in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert name in utils.__all__
    assert parameters(utils) == parameters(theirs)


@given(any_spaces, st.integers(1, 4))
def test_batches_equal_gymnasiums_and_iterate_back(space, n):
    space.seed(0)
    samples = [space.sample() for _ in range(n)]
    batch = utils.concatenate(space, iter(samples), utils.create_empty_array(space, n))
    assert_identical(batch, theirs.concatenate(space, samples, theirs.create_empty_array(space, n)))
    batched = utils.batch_space(space, n)
    rows = list(utils.iterate(batched, batch))
    assert_identical(rows, list(theirs.iterate(batched, batch)))
    np.testing.assert_equal(rows, samples)


@given(any_spaces, st.sampled_from([np.zeros, np.ones]))
def test_empty_batches_equal_gymnasiums(space, fn):
    assert_identical(
        utils.create_empty_array(space, 3, fn), theirs.create_empty_array(space, 3, fn)
    )


def test_concatenate_fills_out_in_place():
    space = spaces.Dict({"a": spaces.Discrete(5)})
    out = utils.create_empty_array(space, 2)
    assert utils.concatenate(space, [{"a": 1}, {"a": 4}], out)["a"] is out["a"]
    assert out["a"].tolist() == [1, 4]


def test_iterate_takes_the_single_space():
    assert list(utils.iterate(spaces.Discrete(3), np.array([2, 0]))) == [2, 0]
    mixed = spaces.Tuple([spaces.Discrete(3), spaces.Text(3)])
    batch = (np.array([2, 0, 1]), ("a", "bc", "d"))
    assert list(utils.iterate(mixed, batch)) == [(2, "a"), (0, "bc"), (1, "d")]


def test_misuse_raises_gymnasiums_errors():
    for call in (
        lambda: utils.iterate("no space", []),
        lambda: utils.concatenate("no space", [], None),
        lambda: utils.create_empty_array("no space"),
        lambda: utils.iterate(spaces.Discrete(3), 1),
    ):
        with pytest.raises(TypeError):
            call()
    with pytest.raises(CustomSpaceError, match="Point"):
        utils.iterate(Point(), None)


class OurPoint(Point):
    pass


class TheirPoint(Point):
    pass


for _module, _space in ((utils, OurPoint), (theirs, TheirPoint)):
    _module.create_empty_array.register(_space, lambda space, n=1, fn=np.zeros: {"xy": fn((n, 2))})
    _module.iterate.register(_space, lambda space, items: (complex(*xy) for xy in items["xy"]))

    @_module.concatenate.register(_space)
    def _concatenate_points(space, items, out):
        out["xy"][:] = [(point.real, point.imag) for point in items]
        return out


@pytest.mark.parametrize("space_class", [OurPoint, TheirPoint])
def test_a_registered_space_is_batched_by_its_functions(backend, space_class):
    space = spaces.Dict({"point": space_class(), "count": spaces.Discrete(4)})
    envs = backend([lambda: Sampler(space, space_class())] * 3)
    expected = [Sampler(space).reset(seed=seed)[0]["point"] for seed in range(3)]
    observations, _ = envs.reset(seed=0)
    assert observations["point"]["xy"].tolist() == [[p.real, p.imag] for p in expected]
    for actions in ({"xy": np.array([[1, 2], [3, 4], [5, 6]])}, (1 + 2j, 3 + 4j, 5 + 6j)):
        envs.reset(seed=0)
        assert envs.step(actions)[4]["action"].tolist() == ["(1+2j)", "(3+4j)", "(5+6j)"]


def test_a_registered_subclass_of_a_stock_space_wins():
    class Doubled(spaces.Discrete):
        pass

    utils.concatenate.register(Doubled, lambda space, items, out: 2 * np.array(items))
    envs = vecenv.SyncVectorEnv([lambda: Sampler(Doubled(1, start=4))] * 2)
    assert envs.reset()[0].tolist() == [8, 8]
    assert Doubled not in gymnasium.vector.utils.concatenate.registry
