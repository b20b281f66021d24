"""Episodes and rollouts that releases wrote: tests/stored/README.rst."""

import pickle

import vecenv
from tests.support import STORED, assert_identical


def test_episodes_that_were_stored_by_version_0_1():
    stored = STORED / "episodes-1.pickle"
    episodes, transitions = pickle.loads(stored.read_bytes())
    assert [(len(e), e.env_id, e.seed, e.infos) for e in episodes] == [
        (2, 0, None, None),
        (3, 1, None, None),
    ]
    assert episodes[1].rewards.tolist() == [1, 2, 3] and "Episode(" in repr(episodes[0])
    assert_identical(vars(vecenv.join_episodes(episodes)), vars(transitions))


def test_what_release_0_2_stored():
    steps = pickle.loads((STORED / "rollout-1.pickle").read_bytes())
    assert (steps.memory, steps.starts, steps.rewards[:, 0].tolist()) == (None, None, [1, 2, 3, 0])
    assert steps.infos[0]["t"].tolist() == [1, 1] and steps.extras["value"].shape == (4, 2)
    (episode,) = pickle.loads((STORED / "episodes-2.pickle").read_bytes())
    assert (episode.seed, episode.infos[-1], episode.extras) == (5, {"t": 3}, {})
