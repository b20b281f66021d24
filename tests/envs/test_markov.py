import functools
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from mpe2 import simple_adversary_v3, simple_spread_v4

import vecenv
import vecenv.testing
from tests.support import MODES, assert_identical, play
from tests.toy_envs import Skirmish
from vecenv.wrappers import ActionLimit, EpisodeLimit, ObservationLimit

pytestmark = pytest.mark.peers


def _skirmish(mode="NextStep", lives=(1, 2, 3)):
    return vecenv.MarkovVectorEnv(Skirmish(lives), black_death=True, autoreset_mode=mode)


@pytest.mark.parametrize("mode", MODES)
def test_rows_are_the_games_own_results(mode):
    game = simple_spread_v4.parallel_env(max_cycles=4)
    envs = vecenv.MarkovVectorEnv(simple_spread_v4.parallel_env(max_cycles=4), autoreset_mode=mode)

    def rows(by_agent):
        return np.stack([by_agent[agent] for agent in game.possible_agents])

    assert_identical(envs.reset(seed=3)[0], rows(game.reset(seed=3)[0]))
    for _ in range(12):
        actions = envs.action_space.sample()
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        expected = [
            rows(part) for part in game.step(dict(zip(game.agents, actions, strict=True)))[:4]
        ]
        shown = np.stack(infos["final_obs"]) if "final_obs" in infos else observations
        assert_identical([shown, rewards, terminated, truncated], expected)
        if not game.agents:
            if mode is MODES[0]:
                observations = envs.step(actions)[0]
            elif mode is MODES[2]:
                with pytest.raises(ResetNeeded):
                    envs.step(actions)
                observations = envs.reset(options={"reset_mask": truncated})[0]
            assert_identical(observations, rows(game.reset()[0]))


def test_black_death():
    envs = _skirmish()
    assert envs.reset()[1]["alive"].tolist() == [True] * 3
    observations, rewards, terminated, truncated, infos = zip(
        *(envs.step([4, 4, 4]) for _ in range(4)), strict=True
    )
    assert np.array(rewards).tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert np.argwhere(terminated).tolist() == [[0, 0], [1, 1]]
    assert np.argwhere(truncated).tolist() == [[2, 2]]
    assert [info["alive"].tolist() for info in infos] == [
        [0, 1, 1],
        [0, 0, 1],
        [0, 0, 0],
        [1, 1, 1],
    ]
    assert [(batch != 0).any(axis=1).tolist() for batch in observations] == [
        [1, 1, 1],
        [0, 1, 1],
        [0, 0, 1],
        [1, 1, 1],
    ]


def test_an_ending_that_the_game_repeats_is_reported_once():
    class Repeats(Skirmish):
        def step(self, actions):
            observations, rewards, died, timed_out, infos = super().step(actions)
            dead = {agent: True for agent in self.possible_agents if agent not in actions}
            return observations, {**dead, **rewards}, {**dead, **died}, timed_out, infos

    envs = vecenv.MarkovVectorEnv(Repeats((1, 3)), black_death=True)
    envs.reset()
    assert [[part[0] for part in envs.step([0, 0])[1:3]] for _ in range(3)] == [
        [1, 1],
        [0, 0],
        [0, 0],
    ]


def test_every_same_step_ending_has_its_final_observation():
    envs = _skirmish("SameStep")
    envs.reset()
    for turn in range(3):
        *_, terminated, truncated, infos = envs.step([4, 4, 4])
        assert infos["_final_obs"].tolist() == (terminated | truncated).tolist()
        assert infos["final_obs"][turn][1:].tolist() == [turn + 1, 4]
    assert infos["alive"].all()


def test_a_mask_cannot_reset_part_of_a_game():
    envs = _skirmish("Disabled")
    envs.reset()
    observations, _, died, *_ = envs.step([4, 4, 4])
    assert_identical(envs.reset(options={"reset_mask": died})[0], observations)
    with pytest.raises(ValueError, match="as a whole"):
        envs.reset(options={"reset_mask": np.array([False, True, False])})


def test_games_that_do_not_fit():
    envs = vecenv.MarkovVectorEnv(Skirmish())
    envs.reset()
    with pytest.raises(ValueError, match="for 3 envs"):
        envs.step([0, 0])
    with pytest.raises(RuntimeError, match=r"agent_0.*black_death=True"):
        envs.step([0, 0, 0])
    with pytest.raises(ValueError, match="observation space of agent 'agent_0'"):
        vecenv.MarkovVectorEnv(simple_adversary_v3.parallel_env())
    with pytest.raises(TypeError, match="parallel_env"):
        vecenv.MarkovVectorEnv(simple_spread_v4.env())


def test_the_errors_for_a_turn_based_game_name_the_way_that_works():
    from pettingzoo.classic import tictactoe_v3
    from pettingzoo.utils import turn_based_aec_to_parallel

    for vector_class in (vecenv.SyncVectorEnv, vecenv.ConcatVectorEnv):
        with pytest.raises(TypeError, match=r"pettingzoo\.utils\.turn_based_aec_to_parallel"):
            vector_class([tictactoe_v3.env])
    with pytest.raises(TypeError, match="turn_based_aec_to_parallel"):
        vecenv.MarkovVectorEnv(tictactoe_v3.env())
    with vecenv.MarkovVectorEnv(turn_based_aec_to_parallel(tictactoe_v3.env())) as game:
        assert game.reset(seed=0)[0]["action_mask"].sum(1).tolist() == [9, 0]


def test_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo", None)
    with pytest.raises(ImportError, match=r"vecenv\[pettingzoo\]"):
        _skirmish()


def test_attributes_rendering_and_gymnasiums_wrappers():
    game = vecenv.MarkovVectorEnv(simple_spread_v4.parallel_env(render_mode="rgb_array"))
    game.set_attr("max_cycles", 2)
    assert game.get_attr("max_cycles") == (2, 2, 2)
    wrappers = gymnasium.wrappers.vector
    envs = wrappers.NormalizeObservation(wrappers.RecordEpisodeStatistics(game))
    envs.reset(seed=0)
    assert [frame.ndim for frame in envs.render()] == [3, 3, 3]
    envs.step([0, 0, 0])
    assert envs.step([0, 0, 0])[4]["episode"]["l"].tolist() == [2, 2, 2]
    envs.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("num_workers", [None, 0, 2])
def test_collect_skips_dead_rows(mode, num_workers):
    games = [lambda: _skirmish(mode), lambda: _skirmish(mode, (5, 1))]
    lives = [1, 2, 3] if num_workers is None else [1, 2, 3, 5, 1]
    with games[0]() if num_workers is None else vecenv.ConcatVectorEnv(games, num_workers) as envs:
        episodes = vecenv.collect(
            envs, lambda rows: np.full(len(rows), 4), n_episode=3 * len(lives)
        )
    assert sorted(episode.env_id for episode in episodes) == sorted([*range(len(lives))] * 3)
    for episode in episodes:
        assert episode.observations[:, 1].tolist() == list(range(lives[episode.env_id] + 1))
        assert len(set(episode.observations[:, 0])) == 1
        assert episode.rewards.all()


@pytest.mark.parametrize(("mode", "steps"), [("NextStep", 4), ("SameStep", 3)])
def test_budgets_skip_dead_rows(mode, steps):
    actions = ActionLimit(_skirmish(mode), 99)
    observations = ObservationLimit(actions, 99)
    episodes = EpisodeLimit(observations, 99)
    episodes.reset()
    for _ in range(steps):
        episodes.step([0, 0, 0])
    seen = 3 + (3 + 2 + 1 + 3 if mode == "NextStep" else 3 + 2 + 3)
    assert (actions.action_count, observations.observation_count, episodes.episode_count) == (
        6,
        seen,
        3,
    )


def test_joined_games_do_not_depend_on_the_workers():
    games = [simple_spread_v4.parallel_env] * 3
    for num_workers in (1, 2):
        pair = vecenv.ConcatVectorEnv(games), vecenv.ConcatVectorEnv(games, num_workers)
        vecenv.testing.assert_venvs_equal(*pair, 30)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_joined", [False, True])
def test_dead_steps_lengthen_no_episode(mode, is_joined):
    game = functools.partial(_skirmish, mode, (1, 2, 4))
    envs = vecenv.ConcatVectorEnv([game]) if is_joined else game()
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset()
    play(envs, 15)
    assert list(envs.length_queue)[:9] == list(envs.return_queue)[:9] == [1, 2, 4] * 3


def test_a_game_is_chosen_and_told_as_a_whole():
    envs = _skirmish(lives=(1, 1))
    with pytest.raises(ValueError, match="share one game"):
        envs.select([0])
    envs.reset()
    envs.set_autoreset(seed=5)
    assert envs.select([1, 0]).step([3, 4])[0][:, 2].tolist() == [3, 4]
    assert_identical(envs.step([0, 0])[0], envs.reset(seed=5)[0])
    assert vecenv.rollout(envs, lambda rows: [1, 2], 3).observations[1, :, 2].tolist() == [1, 2]


def test_a_decorated_wrapper_does_not_hide_the_statistics():
    def decorated(step):
        def inner(*arguments):
            return step(*arguments)

        return inner

    class Between(vecenv.VectorWrapper):
        @decorated
        def step(self, actions):
            return super().step(actions)

    envs = vecenv.MarkovVectorEnv(Skirmish(), black_death=True)
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(Between(envs))
    envs.reset()
    for _ in range(9):
        envs.step([0, 0, 0])
    assert list(envs.length_queue) == [1, 2, 4, 1, 2, 4]


def test_an_agents_first_observation_is_its_start():
    envs = vecenv.MarkovVectorEnv(Skirmish(), black_death=True)
    envs.reset()
    starts = vecenv.rollout(envs, lambda rows: [0, 0, 0], 6).starts
    assert starts.tolist() == [[step in (0, 5)] * 3 for step in range(7)]
