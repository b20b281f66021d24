import functools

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
