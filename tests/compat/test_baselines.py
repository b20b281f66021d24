import functools
import os

import gym
import gymnasium
import numpy as np
import pytest

from tests.support import assert_identical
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


class Team(Counter):
    """Gives whatever `reward_of` makes of its action, and raises for the action 9."""

    def __init__(self, reward_of):
        super().__init__(length=2)
        self.reward_of = reward_of

    def step(self, action):
        if action == 9:
            raise RuntimeError("The simulator has crashed.")
        observation, _, done, _, info = super().step(action)
        return observation, self.reward_of(action), done, info


@pytest.mark.parametrize("cls", [DummyVecEnv, SubprocVecEnv, ShmemVecEnv])
@pytest.mark.parametrize(
    "reward_of",
    [lambda a: [a, 0.5, -a], lambda a: (a, 1), lambda a: np.full(3, a), lambda a: [[a], [2.5]]],
    ids=["list", "tuple", "array", "column"],
)
def test_a_reward_for_each_agent_is_stacked(cls, reward_of):
    options = {} if cls is DummyVecEnv else {"context": "fork", "num_workers": 2}
    venv = cls([lambda: Team(reward_of)] * 3, **options)
    venv.reset()
    for t in (1, 2, 1):
        _, rewards, dones, infos = venv.step([1, 2, t])
        assert_identical(rewards, np.stack([reward_of(a) for a in (1, 2, t)]).astype(np.float32))
        assert (dones.tolist(), infos) == ([t == 2] * 3, [{"t": t}] * 3)
    venv.close()


def test_a_lone_agent_keeps_its_axis_only_on_the_process_classes():
    env_fns = [lambda: Team(lambda action: [action])] * 2
    for venv, expected in [
        (DummyVecEnv(env_fns), [1, 2]),
        (SubprocVecEnv(env_fns, context="fork"), [[1], [2]]),
    ]:
        venv.reset()
        assert venv.step([1, 2])[1].tolist() == expected
        venv.close()


def test_a_restarted_env_gives_each_agent_zero():
    env_fns = [lambda: Team(lambda action: [action, 1])] * 2
    venv = SubprocVecEnv(env_fns, context="fork", on_failure="restart")
    venv.reset()
    assert venv.step([9, 3])[1].tolist() == [[0, 0], [3, 1]]
    assert venv.step([9, 9])[1].tolist() == [[0, 0], [0, 0]]
    venv.close()


@pytest.mark.parametrize(
    ("reward_of", "message"),
    [
        (lambda a: [1.0] * a, r"env 1 has shape \(3,\), but that of env 0 has \(2,\)"),
        (lambda a: [1.0, 2.0] if a == 2 else 0.0, r"env 1 has shape \(\)"),
        (lambda a: ["1", "2"], "list of one for each agent"),
        (lambda a: [1.0, [2.0, 3.0]], "list of one for each agent"),
    ],
)
def test_rewards_that_cannot_be_stacked_are_refused(reward_of, message):
    venv = DummyVecEnv([lambda: Team(reward_of)] * 2)
    venv.reset()
    with pytest.raises(ValueError, match=message):
        venv.step([2, 3])


def test_a_done_flag_for_each_agent_is_refused():
    class Flags(Counter):
        def step(self, action):
            return self.state, [0.0, 0.0], [False, False], {}

    venv = DummyVecEnv([Flags])
    venv.reset()
    with pytest.raises(ValueError, match=r"one flag for the whole env.*all\(dones\)"):
        venv.step([0])
