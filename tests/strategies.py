"""Hypothesis strategies for spaces, nested to some depth."""

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

_shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
_dtypes = st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int16, np.int64, bool])

arrays = st.one_of(
    st.builds(
        lambda shape, dtype: spaces.Box(0, 1 if dtype is bool else 9, shape, dtype),
        _shapes,
        _dtypes,
    ),
    st.builds(
        lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 5), st.integers(-2, 2)
    ),
    st.lists(st.integers(1, 4), min_size=1, max_size=3).map(spaces.MultiDiscrete),
    st.integers(1, 4).map(spaces.MultiBinary),
)
_text = st.integers(1, 5).map(spaces.Text)
_unsized = st.one_of(
    st.builds(
        spaces.Sequence,
        st.builds(spaces.Box, st.just(0), st.just(1), st.just((2,))),
        stack=st.booleans(),
    ),
    st.builds(
        lambda edges: spaces.Graph(spaces.Box(0, 1, (2,)), edges and spaces.Discrete(edges)),
        st.sampled_from([None, 3]),
    ),
)


def _nested(leaves):
    def join(parts):
        keys = st.sampled_from(["b", "a", "some key"])
        return st.one_of(
            st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
            st.dictionaries(keys, parts, min_size=1).map(spaces.Dict),
        )

    return st.recursive(leaves, join, max_leaves=5)


_one_of = st.lists(arrays | _text, min_size=1, max_size=3).map(spaces.OneOf)

sized_spaces = _nested(arrays | _text | _one_of)
any_spaces = _nested(arrays | _text | _one_of | _unsized)
