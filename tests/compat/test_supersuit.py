"""The oracle is SuperSuit 3.11, on real games."""

import contextlib
import os
import signal
import threading

import gymnasium
import numpy as np
import pytest
import supersuit as theirs
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo.butterfly import knights_archers_zombies_v11
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from tests.support import assert_identical
from tests.toy_envs import Skirmish
from vecenv.compat import supersuit as ours
from vecenv.testing import assert_venvs_equal

pytestmark = pytest.mark.peers


def _spread(module):
    return module.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env(max_cycles=10))


@pytest.mark.parametrize("base_class", [None, "gymnasium", "stable_baselines3"])
def test_a_nested_setting_is_refused(base_class):
    envs = _spread(ours)
    if base_class:
        envs = ours.concat_vec_envs_v1(envs, 2, base_class=base_class)
    with pytest.raises(ValueError, match=r"'world\.dt'.*property"):
        envs.set_attr("world.dt", 0.01)
    envs.close()


def test_one_game():
    assert_venvs_equal(_spread(ours), _spread(theirs), 35)


@pytest.mark.parametrize("num_cpus", [0, 2])
def test_joined_games_are_seeded_as_supersuit_seeds_them_in_one_process(num_cpus):
    pair = (
        ours.concat_vec_envs_v1(_spread(ours), 4, num_cpus),
        theirs.concat_vec_envs_v1(_spread(theirs), 4),
    )
    assert_venvs_equal(*pair, 25, check_dtypes=not num_cpus)


def test_the_classes_and_supersuits_own_inner_envs():
    game = _spread(theirs)
    reference = theirs.concat_vec_envs_v1(game, 4)
    halves = [
        lambda module=module: ours.ConcatVecEnv([lambda: _spread(module)] * 2)
        for module in (ours, theirs)
    ]
    envs = ours.ProcConcatVec(halves, game.observation_space, game.action_space, 12, game.metadata)
    assert_venvs_equal(envs, reference, 25, check_dtypes=False)


def test_process_results_have_the_dtypes_of_supersuits():
    results = []
    for module in (ours, theirs):
        with contextlib.closing(module.concat_vec_envs_v1(_spread(module), 2, 2)) as envs:
            envs.reset(seed=0)
            results.append(envs.step(np.ones(6, int)))
    assert_identical(*results)


def test_a_game_in_which_agents_die():
    def build():
        return knights_archers_zombies_v11.parallel_env(
            spawn_delay=2, max_zombies=30, max_cycles=300
        )

    envs = ours.MarkovVectorEnv(build(), black_death=True)
    # SuperSuit's own `black_death=True` asserts. Its wrapper works, but hides the endings.
    reference = theirs.pettingzoo_env_to_vec_env_v1(theirs.black_death_v3(build()))
    assert_identical(envs.reset(seed=1)[0], reference.reset(seed=1)[0])
    endings, rng = [], np.random.default_rng(0)
    while sum(map(len, endings)) < envs.num_envs:
        actions = rng.choice([0, 0, 2, 3], envs.num_envs)
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        expected = reference.step(actions)
        if ended := np.flatnonzero(terminated | truncated).tolist():
            endings.append(ended)
        assert_identical(rewards, expected[1])
        for row in range(envs.num_envs) if sum(map(len, endings)) < envs.num_envs else ended:
            assert_identical(
                infos[row].get("terminal_observation", observations[row]), expected[0][row]
            )
    assert len(endings) > 1, "no agent died early"
    assert sorted(row for ended in endings for row in ended) == list(range(envs.num_envs))


def test_a_final_truncation_is_kept_and_reaches_sb3():
    envs = ours.concat_vec_envs_v1(
        ours.MarkovVectorEnv(Skirmish((1, 2)), True), 1, base_class="stable_baselines3"
    )
    envs.reset()
    for row in range(2):
        _, _, dones, infos = envs.step(np.array([4, 4]))
        assert np.flatnonzero(dones).tolist() == [row]
        assert infos[row]["TimeLimit.truncated"] == (row == 1)
        assert infos[row]["terminal_observation"][1] == row + 1


@pytest.mark.parametrize("num_cpus", [0, 2])
def test_unseeded_copies_differ_and_reset_gives_an_info_per_agent(num_cpus):
    with contextlib.closing(
        ours.concat_vec_envs_v1(ours.MarkovVectorEnv(Skirmish((2, 2))), 4, num_cpus)
    ) as envs:
        observations, infos = envs.reset()
    assert len(set(observations[:, 0])) > 2 and infos == [{}] * 8


def test_single_envs_can_be_joined():
    envs = ours.concat_vec_envs_v1(gymnasium.make("CartPole-v1", max_episode_steps=1), 2)
    assert_identical(
        envs.reset(seed=3)[0], gymnasium.make_vec("CartPole-v1", 2, "sync").reset(seed=3)[0]
    )
    assert [list(info) for info in envs.step([0, 0])[4]] == [["terminal_observation"]] * 2


def test_seeded_ppo_does_not_depend_on_the_workers():
    def train(num_cpus):
        envs = ours.concat_vec_envs_v1(_spread(ours), 2, num_cpus, "stable_baselines3")
        assert isinstance(envs, VecEnv)
        model = PPO(
            "MlpPolicy", VecMonitor(envs), n_steps=32, n_epochs=1, seed=0, device="cpu"
        ).learn(300)
        envs.close()
        return [episode["r"] for episode in model.ep_info_buffer]

    assert train(0) == train(2) != []


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_lost_workers_games_are_restarted(shared_memory):
    options = {"on_failure": "restart", "shared_memory": shared_memory}
    with contextlib.closing(ours.concat_vec_envs_v1(_spread(ours), 2, 2, **options)) as envs:
        envs.reset(seed=0)
        actions = np.zeros(6, int)
        last_good = envs.step(actions)[0]
        os.kill(envs._pool.backend.processes[1].pid, signal.SIGKILL)
        _, rewards, _, truncated, infos = envs.step(actions)
        assert truncated.tolist() == ["restarted" in info for info in infos] == [0] * 3 + [1] * 3
        assert rewards[:3].all() and not rewards[3:].any()
        finals = np.stack([info["terminal_observation"] for info in infos[3:]])
        assert_identical(finals, last_good[3:])
        assert not envs.step(actions)[3].any()


def test_each_agent_keeps_its_own_info_when_the_game_resets():
    class Sparse(Skirmish):
        def reset(self, seed=None, options=None):
            return super().reset(seed, options)[0], {a: {"who": a} for a in self.agents}

        def step(self, actions):
            return *super().step(actions)[:4], {"agent_1": {"who": "agent_1"}}

    envs = ours.pettingzoo_env_to_vec_env_v1(Sparse((1, 1)))
    envs.reset()
    assert [info["who"] for info in envs.step(np.zeros(2, int))[4]] == ["agent_0", "agent_1"]


def test_a_game_that_cannot_be_copied_is_pointed_to_factories():
    game = Skirmish()
    game.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"lock.*ConcatVecEnv\(\[lambda"):
        ours.concat_vec_envs_v1(ours.pettingzoo_env_to_vec_env_v1(game), 2)


@pytest.mark.parametrize("error", [AssertionError, ValueError])
def test_agents_with_different_spaces(error):
    with pytest.raises(error, match="observation space of agent"):
        ours.pettingzoo_env_to_vec_env_v1(simple_adversary_v3.parallel_env())
