"""Episodes and rollouts that releases wrote: tests/stored/README.rst."""

import pickle

import vecenv
from tests.stored import samples
from tests.support import STORED, assert_identical


def test_episodes_that_were_stored_by_version_0_1():
    stored = STORED / "episodes-1.pickle"
    episodes, transitions = pickle.loads(stored.read_bytes())
    assert [(len(e), e.env_id, e.seed, e.infos) for e in episodes] == [
        (2, 0, None, None),
        (3, 1, None, None),
    ]
    assert episodes[1].rewards.tolist() == [1, 2, 3] and "2 steps" in repr(episodes[0])
    assert_identical(vars(vecenv.join_episodes(episodes)), vars(transitions))


def test_what_release_0_2_stored():
    steps = pickle.loads((STORED / "rollout-1.pickle").read_bytes())
    assert (steps.memory, steps.starts, steps.rewards[:, 0].tolist()) == (None, None, [1, 2, 3, 0])
    assert steps.infos[0]["t"].tolist() == [1, 1] and steps.extras["value"].shape == (4, 2)
    (episode,) = pickle.loads((STORED / "episodes-2.pickle").read_bytes())
    assert (episode.seed, episode.infos[-1], episode.extras) == (5, {"t": 3}, {})


def test_episodes_with_extras_that_release_0_3_stored():
    stored, fresh = pickle.loads((STORED / "episodes-3.pickle").read_bytes()), samples.episodes()
    assert stored[1].extras["value"].tolist() == [0.5, 1, 1.5]
    assert_identical(*([sorted(vars(e).items()) for e in each] for each in (stored, fresh)))
    assert_identical(*(vars(vecenv.join_episodes(each)) for each in (stored, fresh)))


def _fields(steps):
    return {**vars(steps), "infos": list(steps.infos)}


def test_a_rollout_with_memory_that_release_0_3_stored():
    stored = pickle.loads((STORED / "rollout-2.pickle").read_bytes())
    source, target = samples.counters(), samples.counters()
    fresh = samples.first_rollout(source)
    assert stored.starts[:, 0].nonzero()[0].tolist() == [0, 3, 6]
    assert_identical(_fields(stored), _fields(fresh))
    samples.first_rollout(target)
    assert_identical(
        _fields(samples.roll(target, stored.memory)), _fields(samples.roll(source, fresh.memory))
    )
