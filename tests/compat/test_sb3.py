import functools
import tracemalloc

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common import vec_env as theirs
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from tests import toy_envs
from tests.toy_envs import Sampler, counters, one_faulty
from vecenv.compat import sb3
from vecenv.testing import assert_venvs_equal

pytestmark = pytest.mark.peers

CLASSES = {
    "dummy": sb3.DummyVecEnv,
    "subproc": sb3.SubprocVecEnv,
    "packed": functools.partial(sb3.SubprocVecEnv, start_method="fork", num_workers=2),
}
each_class = pytest.mark.parametrize("cls", CLASSES.values(), ids=CLASSES)


@each_class
@pytest.mark.parametrize(
    "env_fn",
    [
        functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=15),
        functools.partial(gymnasium.make, "Blackjack-v1"),
        functools.partial(
            Sampler,
            spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3)),
            spaces.Box(0, 1, (2,)),
        ),
    ],
)
def test_equal_to_sb3(cls, env_fn):
    ours = cls([env_fn] * 3)
    assert isinstance(ours, theirs.VecEnv)
    assert_venvs_equal(ours, theirs.DummyVecEnv([env_fn] * 3), 60)


@each_class
def test_seeded_ppo_ends_with_the_same_weights(cls):
    def train(vec_env_cls):
        envs = make_vec_env(
            "CartPole-v1", 3, seed=1, vec_env_cls=vec_env_cls, env_kwargs={"max_episode_steps": 20}
        )
        model = PPO(
            "MlpPolicy",
            theirs.VecNormalize(envs),
            n_steps=64,
            batch_size=96,
            n_epochs=2,
            seed=1,
            device="cpu",
        )
        weights = torch.nn.utils.parameters_to_vector(model.learn(600).policy.parameters())
        envs.close()
        return weights

    assert torch.equal(train(cls), train(theirs.DummyVecEnv))


@each_class
def test_attributes_methods_seeds_and_options(cls):
    env_fns = [
        lambda fn=fn, wrap=wrap: Monitor(fn()) if wrap else fn()
        for fn, wrap in zip(counters(3), (1, 0, 0), strict=True)
    ]

    def use(envs):
        envs.set_attr("level", [4], indices=[0, -1])
        envs.set_options([{}, {"level": 1}, {}])
        yield envs.seed(5), envs.get_attr("last_options")
        envs.reset()
        yield envs.get_attr("np_random_seed"), envs.get_attr("last_options"), list(envs.reset_infos)
        envs.reset()
        yield (
            envs.get_attr("last_options"),
            envs.get_attr("level", [2, 0]),
            envs.get_attr("index", 1),
        )
        yield envs.env_method("add", 1, b=10, indices=[2, 1]), envs.env_is_wrapped(Monitor)
        yield envs.has_attr("index"), envs.has_attr("level"), envs.render().tolist()
        envs.close()

    assert list(use(cls(env_fns))) == list(use(theirs.DummyVecEnv(env_fns)))


def test_a_restart_is_a_truncation():
    envs = sb3.SubprocVecEnv(one_faulty(toy_envs.kill), "fork", on_failure="restart")
    envs.reset()
    last_good = envs.step(np.ones(3, int))[0][2]
    _, _, dones, infos = envs.step(np.full(3, 9))
    assert dones.tolist() == [False, False, True]
    assert infos[2]["restarted"] and infos[2]["TimeLimit.truncated"]
    assert (infos[2]["terminal_observation"] == last_good).all()
    envs.close()


def test_a_closed_dummy_can_be_reset_as_sb3s_can():
    envs = sb3.DummyVecEnv(counters(1))
    envs.close()
    envs.reset()
    assert envs.step(np.array([4]))[1].tolist() == [4]


def test_the_start_method_can_be_given_as_context():
    envs = sb3.SubprocVecEnv(counters(1), context="fork")
    assert type(envs.processes[0]).__name__ == "ForkProcess"
    envs.close()
    with pytest.raises(ValueError, match="only one"):
        sb3.SubprocVecEnv(counters(1), "fork", context="spawn")


IN_PROCESS_AND_PACKED = pytest.mark.parametrize("name", ["dummy", "packed"])


@IN_PROCESS_AND_PACKED
@pytest.mark.parametrize("indices", [None, 1])
def test_a_nested_setting_is_refused(name, indices):
    envs = CLASSES[name](counters(2))
    with pytest.raises(ValueError, match=r"'model\.opt\.timestep'.*property"):
        envs.set_attr("model.opt.timestep", 0.01, indices)
    assert not envs.has_attr("model.opt.timestep")
    envs.close()


@IN_PROCESS_AND_PACKED
def test_an_env_that_is_named_twice_is_called_twice(name):
    results = []
    for envs in (CLASSES[name](counters(2)), theirs.DummyVecEnv(counters(2))):
        envs.env_method("reset", indices=[1, 0, 1])
        results.append(envs.reset().tolist())
        envs.close()
    assert results[0] == results[1] == [[0, 1, 0, 0], [1, 2, 0, 0]]


@IN_PROCESS_AND_PACKED
def test_indices_may_come_in_any_order_form_and_number(name):
    envs = CLASSES[name](counters(4))
    for indices, expected in [
        ([3, 0, 3, -2], [3, 0, 3, 2]),
        (np.array([2, 1]), [2, 1]),
        (np.int64(-1), [3]),
        ((index for index in (1, 2)), [1, 2]),
        ([3, 2, 1, 0], [3, 2, 1, 0]),
        ([], []),
    ]:
        assert envs.get_attr("index", indices) == expected
    envs.set_attr("index", 7, [])
    envs.set_attr("index", 9, [2, 0, 2])
    assert envs.get_attr("index") == envs.env_method("add", 0) == [9, 1, 9, 3]
    with pytest.raises(IndexError):
        envs.set_attr("index", 5, [0, 4])
    assert envs.get_attr("index", 0) == [9]
    envs.close()


def test_what_env_method_loads_stays_in_the_workers():
    class Loader(toy_envs.Counter):
        def load(self):
            self.data = np.ones(1 << 20)

    envs = CLASSES["packed"]([Loader] * 4)
    tracemalloc.start()
    envs.env_method("load")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
    assert [data.sum() for data in envs.get_attr("data")] == [1 << 20] * 4
    envs.close()


def test_step_runs_the_halves_of_a_subclass():
    class Doubles(sb3.SubprocVecEnv):
        def step_async(self, actions):
            super().step_async(2 * actions)

    envs = Doubles(counters(2), "fork")
    envs.reset()
    assert envs.step(np.array([1, 2]))[1].tolist() == [2, 4]
    envs.close()
