"""States that releases wrote: tests/stored/README.rst."""

import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import vector
from packaging.version import Version

import vecenv
from tests.checkpoint.surrounded_envs import WAYS, future
from tests.stored import samples, shared_samples
from tests.support import STORED, assert_close, assert_identical, play, run_script
from vecenv.wrappers import ActionLimit, EpisodeLimit

_needs_gymnasium_1_4 = pytest.mark.skipif(
    Version(gymnasium.__version__) < Version("1.4"), reason="it holds Gymnasium 1.4's wrappers"
)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="The file holds code compiled by 3.11.")
@pytest.mark.parametrize("context", ["sync", "fork"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_with_a_scripts_class(tmp_path, context, version):
    """tests/stored/README.rst says how the file was made."""
    program = (STORED / "script_class.py").read_text()
    path = STORED / f"state-{version}-script.bin"
    assert path.exists()  # Or the script would write it.
    body = f"main({str(path)!r}, {context!r})"
    result = run_script(tmp_path, body, preamble=program)
    assert result.stdout == "[32.0, 32.0] [41.0, 41.0]\n", result.stderr


def _wrapped(envs):
    envs = vector.NormalizeReward(vector.NormalizeObservation(vector.RecordEpisodeStatistics(envs)))
    return EpisodeLimit(ActionLimit(envs, 10_000), 1000)


def _stored_run():
    return _wrapped(vecenv.make_vec("CartPole-v1", 3, "sync", max_episode_steps=9))


@_needs_gymnasium_1_4
def test_a_state_of_format_1():
    """The file is what `save_state` gave for `source`, in version 0.2.0."""
    source, target = _stored_run(), _stored_run()
    source.reset(seed=0)
    play(source, 9)
    vecenv.load_state(target, (STORED / "state-1.bin").read_bytes())
    assert target.action_count == source.action_count == 27
    for ours, theirs in zip(play(target, 30), play(source, 30), strict=True):
        np.testing.assert_allclose(ours[0], theirs[0], atol=1e-5)


@_needs_gymnasium_1_4
@pytest.mark.parametrize("version", [2, 3, 4])
def test_vector_wrappers_as_stored(version):
    source, target = samples.played(samples.wrappers()), samples.wrappers()
    vecenv.load_state(target, (STORED / f"state-{version}-wrappers.bin").read_bytes())
    assert target.episode_count == source.episode_count == 3
    assert target.action_count == source.action_count > 0
    assert_close(play(target, 30), play(source, 30))


@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_selection_as_stored(version):
    source, target = samples.played(samples.counters()), samples.counters()
    target.reset(seed=1)
    vecenv.load_state(
        target.select([2, 0]), (STORED / f"state-{version}-selection.bin").read_bytes()
    )
    for step in range(12):
        assert_identical(*(envs.select([2, 0]).step([step % 9, 1]) for envs in (target, source)))
    assert target.get_attr("state")[1].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("version", [3, 4])
def test_what_lies_around_the_envs_as_stored(version):
    with samples.surroundings() as source, samples.surroundings() as target:
        vecenv.load_state(target, (STORED / f"state-{version}-surroundings.bin").read_bytes())
        assert_identical(play(target, 6), play(samples.played(source), 6))


@pytest.mark.peers
@pytest.mark.parametrize("version", [2, 3, 4])
def test_a_game_with_a_dead_agent_as_stored(version):
    source, target = samples.played(samples.game()), samples.game()
    vecenv.load_state(target, (STORED / f"state-{version}-game.bin").read_bytes())
    results = play(target, 20)
    assert results[0][0].any(axis=1).tolist() == [False, True, True]
    assert_identical(results, play(source, 20))


_VERSIONS_WITH_SHARED_OBJECTS = [3, 4]
_NEXT_DRAWS = {
    3: ("(-1.3573773895868886, 22)", "-0.9576076855367786"),
    4: ("(-0.4849388115925069, 13)", "-2.5739695627035477"),
}
_of_python_3_11 = pytest.mark.skipif(
    sys.version_info[:2] != (3, 11), reason="The file holds code compiled by 3.11."
)


@pytest.mark.parametrize("version", _VERSIONS_WITH_SHARED_OBJECTS)
@pytest.mark.parametrize(
    "name",
    [
        *("variables", "links", "given", "drawing", "joined"),
        pytest.param("closures", marks=_of_python_3_11),
        pytest.param("tensors", marks=pytest.mark.peers),
    ],
)
def test_every_kind_of_shared_object_as_stored(name, version):
    if (name, version) == ("joined", 4) and sys.version_info[:2] != (3, 11):
        pytest.skip("The file holds code compiled by 3.11.")
    state = (STORED / f"state-{version}-{name}.bin").read_bytes()
    with shared_samples.RUNS[name]() as source:
        expected = future(shared_samples.played(source))
    with shared_samples.RUNS[name]() as target:
        is_in_this_process = isinstance(target, vecenv.SyncVectorEnv)
        vecenv.load_state(target, state, force=is_in_this_process)
        seen = future(target)
    if name == "variables":  # Each run has other numbers where nobody has seeded a generator.
        assert (seen[0][0], seen[0][4]) == _NEXT_DRAWS[version]
        ways = [way for way in WAYS if way != "Cycles"]
        for way in ("Unseeded", "DrawsFromRandom", "DrawsFromNumPy"):
            for row in (*seen, *expected):
                del row[2 * ways.index(way) : 2 * ways.index(way) + 2]
    assert seen == expected


@_of_python_3_11
@pytest.mark.parametrize("version", _VERSIONS_WITH_SHARED_OBJECTS)
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_scripts_variables_as_stored(tmp_path, context, version):
    program = (STORED / "script_variables.py").read_text()
    path = STORED / f"state-{version}-script-variables.bin"
    assert path.exists()  # Or the script would write it.
    result = run_script(tmp_path, f"main({str(path)!r}, {context!r})", preamble=program)
    assert result.stdout == "[560.0, 672.0]\n", result.stderr


@_needs_gymnasium_1_4
def test_of_format_3_the_spec_is_compared_and_can_be_excluded():
    envs = vecenv.make_vec("CartPole-v1", 3, "sync", max_episode_steps=7)
    envs = vector.NormalizeObservation(vector.RecordEpisodeStatistics(envs))
    envs = EpisodeLimit(ActionLimit(envs, 10_000), 1000)
    state = (STORED / "state-3-wrappers.bin").read_bytes()
    with pytest.raises(ValueError, match="`max_episode_steps`: 6, now 7"):
        vecenv.load_state(envs, state)
    vecenv.load_state(envs, state, exclude=["max_episode_steps"])
    assert envs.episode_count == 3 and envs.unwrapped.get_attr("_max_episode_steps") == (7,) * 3


def test_format_3_writes_to_the_callers_process_only_with_force():
    with shared_samples.given() as envs:
        with pytest.raises(ValueError, match="would overwrite `table`"):
            vecenv.load_state(envs, (STORED / "state-3-given.bin").read_bytes())
        assert envs.envs[0].table == {0: 0}


def test_what_envs_had_changed_in_format_3_needs_the_same_split():
    state = (STORED / "state-3-surroundings.bin").read_bytes()
    with samples.surroundings() as alike:
        env_fns = alike.env_fns
    envs = vecenv.AsyncVectorEnv(env_fns, num_workers=1, context="fork")
    with envs, pytest.raises(ValueError, match=r"(?s)Level\.level`.*as many workers"):
        vecenv.load_state(envs, state)


def test_data_sets_and_an_exclusion_as_stored():
    with shared_samples.data() as source, shared_samples.data() as target:
        vecenv.load_state(target, (STORED / "state-4-data.bin").read_bytes())
        assert future(target) == future(shared_samples.played(source))
