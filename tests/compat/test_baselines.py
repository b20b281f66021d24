import functools
import os

import gym
import gymnasium
import numpy as np
import pytest

from tests.toy_envs import Counter, OldEnv, counters
from vecenv.compat.baselines import DummyVecEnv, ShmemVecEnv, SubprocVecEnv, VecEnvWrapper
from vecenv.testing import assert_venvs_equal

pytestmark = pytest.mark.peers


def _old_envs(count, dtype="float32", spaces=gymnasium.spaces):
    return [
        functools.partial(OldEnv, seed, spaces.Box(0, 100, (3, 8), dtype)) for seed in range(count)
    ]


@pytest.mark.parametrize("spaces", [gym.spaces, gymnasium.spaces])
def test_dummy_equals_a_plain_loop(spaces):
    env_fns = _old_envs(3, spaces=spaces)
    venv, envs = DummyVecEnv(env_fns), [build() for build in env_fns]
    assert type(venv.observation_space) is type(venv.action_space) is spaces.Box
    np.testing.assert_array_equal(venv.reset(), [env.reset() for env in envs])
    for _ in range(10):
        actions = np.stack([venv.action_space.sample() for _ in envs])
        observations, rewards, dones, infos = venv.step(actions)
        for row, env in enumerate(envs):
            observation, reward, done, info = env.step(actions[row])
            np.testing.assert_array_equal(observations[row], env.reset() if done else observation)
            assert (rewards[row], dones[row], infos[row]) == (np.float32(reward), done, info)


@pytest.mark.parametrize("cls", [ShmemVecEnv, SubprocVecEnv])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_equal_to_dummy(cls, dtype):
    assert_venvs_equal(DummyVecEnv(_old_envs(3, dtype)), cls(_old_envs(3, dtype)), 100)


@pytest.mark.parametrize("in_series", [3, 4, 6])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_in_series(in_series, dtype):
    env_fns = _old_envs(12, dtype)
    for reference in (DummyVecEnv(env_fns), SubprocVecEnv(env_fns, context="fork", in_series=1)):
        packed = SubprocVecEnv(env_fns, in_series=in_series)
        assert packed._pool.num_workers == 12 // in_series
        assert_venvs_equal(reference, packed, 100)


def test_in_series_must_divide_the_envs():
    with pytest.raises(ValueError, match="in_series=5"):
        SubprocVecEnv(_old_envs(12), in_series=5)


@pytest.mark.parametrize("context", ["spawn", "fork"])
def test_workers_see_no_mpi_variables(monkeypatch, context):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("PMI_RANK", "0")
    venv = ShmemVecEnv(
        [lambda: Counter(sum("MPI_" in name or "PMI_" in name for name in os.environ))],
        context=context,
    )
    assert venv.reset()[0, 0] == 0 and os.environ["PMI_RANK"] == "0"
    venv.close()


def test_a_wrapper_gymnasium_envs_and_images():
    class Doubles(VecEnvWrapper):
        def reset(self):
            return self.venv.reset()

        def step_wait(self):
            observations, rewards, dones, infos = self.venv.step_wait()
            return observations, 2 * rewards, dones, infos

    venv = Doubles(SubprocVecEnv(counters(3, length=1), context="fork", num_workers=2))
    venv.step_async([0, 0, 0])
    venv.reset()
    _, rewards, dones, infos = venv.step([1, 2, 3])
    assert (rewards.tolist(), dones.all(), infos) == ([2, 4, 6], True, [{"t": 1}] * 3)
    assert venv.render("rgb_array")[::4, ::6, 0].tolist() == [[0, 1], [2, 0]]
    assert venv.render() is True and venv.spec is None
    venv.close()
    assert venv.unwrapped.closed


def test_old_rendering_nested_actions_and_a_bare_action():
    class Nested:
        observation_space = action_space = gym.spaces.Tuple(
            [gym.spaces.Discrete(9), gym.spaces.Dict(a=gym.spaces.Discrete(9))]
        )

        def reset(self):
            return 1, {"a": 2}

        def step(self, action):
            return action, 0, False, {}

        def render(self, mode="human"):
            return mode

    venv = DummyVecEnv([Nested])
    assert venv.reset() == ([1], {"a": [2]})
    assert venv.step([(3, {"a": 4})])[0] == venv.step((3, {"a": 4}))[0] == ([3], {"a": [4]})
    assert venv.get_images() == ["rgb_array"]
