import multiprocessing

import gymnasium.vector.utils as theirs
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import CustomSpaceError
from hypothesis import given
from hypothesis import strategies as st

from tests.strategies import sized_spaces
from tests.support import assert_identical
from tests.toy_envs import Point
from vecenv import utils


@given(sized_spaces, st.integers(1, 3))
def test_what_is_written_is_read(space, n):
    space.seed(0)
    samples = [space.sample() for _ in range(n)]
    memory = utils.create_shared_memory(space, n)
    for index, sample in enumerate(samples):
        utils.write_to_shared_memory(space, index, sample, memory)
    batch = utils.read_from_shared_memory(space, memory, n)
    np.testing.assert_equal(list(utils.iterate(utils.batch_space(space, n), batch)), samples)
    assert_identical(batch, theirs.read_from_shared_memory(space, memory, n))


def test_one_of_may_hold_nested_spaces():
    space = spaces.OneOf(
        [spaces.Dict({"words": spaces.Tuple([spaces.Text(3)] * 2)}), spaces.Discrete(3)]
    )
    samples = ((0, {"words": ("a", "bc")}), (1, 2), (0, {"words": ("d", "e")}))
    memory = utils.create_shared_memory(space, 3)
    for index, sample in enumerate(samples):
        utils.write_to_shared_memory(space, index, sample, memory)
    assert utils.read_from_shared_memory(space, memory, 3) == samples


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_view_sees_another_process_write(method):
    context, space = multiprocessing.get_context(method), spaces.Box(0, 9, (2,))
    memory = utils.create_shared_memory(space, 2, ctx=context)
    view = utils.read_from_shared_memory(space, memory, 2)
    writer = context.Process(target=utils.write_to_shared_memory, args=(space, 1, [3, 4], memory))
    writer.start()
    writer.join()
    assert view.tolist() == [[0, 0], [3, 4]]


@pytest.mark.parametrize(
    "space", [spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None)]
)
def test_a_space_of_no_fixed_size_is_refused(space):
    with pytest.raises(TypeError, match="dynamic shape"):
        utils.create_shared_memory(spaces.Dict({"inner": space}))


def test_a_custom_space_needs_one_registration():
    class Registered(Point):
        pass

    with pytest.raises(CustomSpaceError):
        utils.create_shared_memory(Registered())
    theirs.create_shared_memory.register(Registered, lambda space, n=1, ctx=None: [0j] * n)
    assert utils.create_shared_memory(spaces.Tuple([Registered()]), 2) == ([0j, 0j],)
