"""In `collect`, an env plays only the episodes that are returned."""

import collections
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import vector
from packaging.version import Version

import vecenv
from tests import toy_envs
from tests.policy.modes import each_mode
from tests.support import MODES
from tests.toy_envs import Counter, counters, one_faulty, throw, uneven_counters
from vecenv import SyncVectorEnv, ThreadVectorEnv, collect
from vecenv.wrappers import ActionLimit, EpisodeLimit

pytestmark = pytest.mark.filterwarnings("ignore:.*autoreset")

_GOALS = [{"n_episode": 2}, {"n_episode": 7}, {"n_step": 13}, {"episode_seeds": range(5)}]


def _ones(rows):
    return np.ones(len(rows), int)


class Tallies(Counter):
    resets = steps = 0

    def reset(self, **keywords):
        self.resets += 1
        return super().reset(**keywords)

    def step(self, action):
        self.steps += 1
        return super().step(action)


_TALLIES = [functools.partial(Tallies, at, length) for at, length in enumerate((1, 9, 3))]


def _assert_plays_just_those(envs, wrapped):
    resets, steps = [0] * 3, [0] * 3
    for goal in _GOALS:
        for episode in collect(wrapped, _ones, **goal):
            assert episode.observations[0].tolist() == [
                episode.env_id,
                resets[episode.env_id],
                0,
                0,
            ]
            assert episode.observations[-1, 2] == len(episode) == (1, 9, 3)[episode.env_id]
            resets[episode.env_id] += 1
            steps[episode.env_id] += len(episode)
        assert [list(envs.get_attr(name)) for name in ("resets", "steps")] == [resets, steps], goal


@each_mode
@pytest.mark.parametrize(
    "wrap", [lambda envs: envs, pytest.param(vector.DictInfoToList, marks=pytest.mark.thorough)]
)
def test_no_env_is_reset_or_stepped_for_nothing(backend, mode, wrap):
    envs = backend(_TALLIES, autoreset_mode=mode)
    _assert_plays_just_those(envs, wrap(envs))


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("kind", ["process", "thread"])
def test_nor_in_a_pool(mode, kind):
    with vecenv.AsyncPool(_TALLIES, 2, 2, autoreset_mode=mode, backend=kind) as pool:
        _assert_plays_just_those(pool, pool)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("goal", _GOALS)
def test_statistics_log_just_the_returned_episodes(mode, goal):
    is_old = Version(gymnasium.__version__) < Version("1.4")
    if is_old and mode is not vecenv.AutoresetMode.NEXT_STEP:
        pytest.skip("older wrappers count as if every autoreset took a step")

    def build():
        return SyncVectorEnv(uneven_counters(1, 9, 3), autoreset_mode=mode)

    envs = vector.RecordEpisodeStatistics(build())
    episodes = collect(envs, _ones, infos=True, **goal)
    assert all("episode" in episode.infos[-1] for episode in episodes)
    assert len(envs.length_queue) == len(episodes)
    assert sorted(envs.length_queue) == sorted(envs.return_queue) == sorted(map(len, episodes))


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_statistics_leave_an_envs_rest_out_of_its_next_episode(mode):
    if mode == "SameStep" and Version(gymnasium.__version__) < Version("1.4"):
        pytest.skip("older wrappers count as if every autoreset took a step")
    envs = vector.RecordEpisodeStatistics(SyncVectorEnv(uneven_counters(2, 9), autoreset_mode=mode))
    collect(envs, _ones, n_episode=2)
    vecenv.rollout(envs, _ones, 3)
    assert list(envs.length_queue) == [2, 9, 2]


@each_mode
def test_a_wrapper_sees_a_resting_row_stand_still(backend, mode):
    seen = []

    class Watches(vecenv.VectorWrapper):
        def step(self, actions):
            result = super().step(actions)
            seen.append([*(part[0].tolist() for part in result[:4]), result[4]["_t"][0]])
            return result

    collect(Watches(backend(uneven_counters(1, 5), autoreset_mode=mode)), _ones, n_episode=2)
    assert seen[1:4] == [[[0, 0, 1, 1], 0, False, False, False]] * 3


def test_a_normaliser_learns_nothing_while_rows_rest():
    ours, theirs = (
        vector.NormalizeObservation(vector.NormalizeReward(cls(uneven_counters(2, 9))))
        for cls in (SyncVectorEnv, gymnasium.vector.SyncVectorEnv)
    )
    collect(ours, _ones, n_episode=2)
    theirs.reset()
    for _ in range(2):
        theirs.step([1, 1])
    np.testing.assert_equal(*([vars(e.obs_rms), vars(e.env.return_rms)] for e in (ours, theirs)))
    assert ours.update_running_mean and ours.env.update_running_mean


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("goal", [{"n_episode": 3}, {"episode_seeds": range(3)}])
@pytest.mark.parametrize(("budget", "limit"), [(EpisodeLimit, 3), (ActionLimit, 24)])
def test_resting_envs_spend_no_budget(mode, goal, budget, limit):
    envs = budget(SyncVectorEnv(uneven_counters(1, 20, 3), autoreset_mode=mode), limit)
    episodes = collect(envs, _ones, **goal)
    assert sorted((len(e), e.terminated) for e in episodes) == [(1, True), (3, True), (20, True)]


@each_mode
def test_the_envs_go_on_as_usual_after_a_reset(backend, mode):
    envs = backend(counters(3, length=2), autoreset_mode=mode)
    collect(envs, _ones, n_episode=2)
    envs.reset()
    assert envs.step([4, 5, 6])[1].tolist() == [4, 5, 6]
    assert envs.step([4, 5, 6])[0][:, 2].tolist() == [0 if mode is MODES[1] else 2] * 3


@pytest.mark.parametrize("mode", MODES)
def test_inner_and_foreign_vector_envs_play_on(mode):
    inner = functools.partial(SyncVectorEnv, uneven_counters(1, 5), autoreset_mode=mode)
    foreign = gymnasium.vector.SyncVectorEnv(uneven_counters(1, 5), autoreset_mode=mode)
    for envs in (vecenv.ConcatVectorEnv([inner]), foreign):
        assert collections.Counter(map(len, collect(envs, _ones, n_episode=4))) == {1: 2, 5: 2}


@pytest.mark.parametrize("mode", MODES)
def test_an_env_that_always_fails_at_once_does_not_keep_it_going(mode):
    env_fns = one_faulty(throw(KeyError), count=1, at=0)
    envs = ThreadVectorEnv(env_fns, on_failure="restart", max_restarts=None, autoreset_mode=mode)
    with envs, pytest.raises(RuntimeError, match="Env 0 has been lost 11 times"):
        collect(envs, lambda _: [9], n_episode=1)


def test_a_second_call_on_a_dead_pool_leaves_the_first_errors_episodes():
    env_fns = [functools.partial(Counter, 0, 2), one_faulty(toy_envs.kill, at=1)[1]]
    errors = []
    with vecenv.AsyncVectorEnv(env_fns) as envs:
        for _ in range(2):
            with pytest.raises(vecenv.WorkerDiedError) as caught:
                collect(envs, lambda rows: rows[:, 2].astype(int) + 1, n_episode=2)
            errors.append(caught.value)
    assert [len(error.episodes) for error in errors] == [1, 0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrap", [lambda envs: envs, vecenv.VectorWrapper])
def test_the_episode_after_a_loss_does_not_report_it(mode, wrap):
    env_fns, actions = one_faulty(throw(KeyError), count=1, at=0), iter([1, 9])
    with ThreadVectorEnv(env_fns, on_failure="restart", autoreset_mode=mode) as envs:
        lost, sound = collect(wrap(envs), lambda _: [next(actions, 1)], n_episode=2, infos=True)
    assert (lost.restarted, len(lost), sound.restarted) == (True, 1, False)
    assert sound.infos[0] == {"start": True}
