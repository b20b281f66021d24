"""What ran on the library that a front replaces, against that library."""

import contextlib
import functools

import gym
import gymnasium
import numpy as np
import pytest
import supersuit
import tianshou.env
import torch
from gymnasium import spaces
from mpe2 import simple_spread_v4
from skrl.envs.wrappers.torch import wrap_env
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor

import vecenv
from tests.support import assert_identical
from tests.toy_envs import Counter, Fixed, Skirmish, counters, fixed
from vecenv.compat import baselines, gym21, gym26, sb3
from vecenv.compat import supersuit as our_supersuit
from vecenv.compat import tianshou as our_tianshou
from vecenv.testing import assert_venvs_equal

pytestmark = pytest.mark.peers

_forked_sb3 = functools.partial(sb3.SubprocVecEnv, start_method="fork")
_BYTES = spaces.Box(0, 255, (2, 2), np.uint8)
_LENIENT = {
    "sb3": sb3.DummyVecEnv,
    "sb3 workers": _forked_sb3,
    "baselines": baselines.DummyVecEnv,
    "baselines workers": functools.partial(baselines.ShmemVecEnv, context="fork"),
    "gym21": gym21.AsyncVectorEnv,
    "gym26": gym26.SyncVectorEnv,
}


@pytest.mark.parametrize("cls", _LENIENT.values(), ids=_LENIENT)
@pytest.mark.parametrize(
    ("space", "observation"),
    [
        (spaces.Box(0, 1, (1,)), 0.25),
        (_BYTES, 7),
        (_BYTES, np.ones((1, 2, 2))),
        (spaces.Dict(a=spaces.Box(0, 1, (3,))), {"a": 0.5, "extra": 1}),
    ],
)
def test_an_observation_is_broadcast_as_in_the_original(cls, space, observation):
    env_fns = fixed("observation", [space.sample(), observation, observation], space=space)
    expected = vec_env.DummyVecEnv(env_fns).step(np.zeros(3, int))[0]
    with contextlib.closing(cls(env_fns)) as envs:
        for _ in range(3):
            np.testing.assert_equal(
                envs.step(np.zeros(3, int))[0],
                dict(expected) if isinstance(expected, dict) else expected,
            )


@pytest.mark.parametrize("cls", [sb3.DummyVecEnv, _forked_sb3, baselines.DummyVecEnv])
def test_the_first_envs_spaces_stand_for_all(cls):
    env_fns = [
        functools.partial(
            Fixed, None, np.full(2, high), spaces.Box(0, high, (2,)), 0, spaces.Discrete(high)
        )
        for high in (1, 5)
    ]
    with contextlib.closing(cls(env_fns)) as envs:
        peer = vec_env.DummyVecEnv(env_fns)
        assert (envs.observation_space, envs.action_space) == (
            peer.observation_space,
            peer.action_space,
        )
        assert_identical(envs.reset(), peer.reset())


def test_what_the_original_refuses_too():
    env_fns = fixed("observation", [np.ones(3)], space=_BYTES)
    for cls in (vec_env.DummyVecEnv, sb3.DummyVecEnv):
        with pytest.raises(ValueError):
            cls(env_fns).reset()
    for cls in (vec_env.SubprocVecEnv, sb3.SubprocVecEnv):
        envs = cls(counters(1), "fork")
        envs.close()
        with pytest.raises(OSError):
            envs.step(np.zeros(1, int))


def test_sb3s_dummy_after_close_and_between_the_halves():
    def use(envs):
        envs.reset()
        envs.step_async(np.array([4, 5]))
        yield envs.get_attr("index"), envs.actions
        yield envs.step_wait()
        envs.close()
        yield envs.step(np.array([1, 2])), envs.get_attr("closes")

    assert_identical(*(list(use(module.DummyVecEnv(counters(2)))) for module in (sb3, vec_env)))


@pytest.mark.parametrize(("ours", "theirs"), [(sb3, vec_env), (our_tianshou, tianshou.env)])
def test_every_public_name(ours, theirs):
    assert set(theirs.__all__) <= set(ours.__all__)
    replaced = {name for name in theirs.__all__ if getattr(ours, name) is not getattr(theirs, name)}
    assert replaced == {
        name
        for name in theirs.__all__
        if name.endswith(("DummyVecEnv", "SubprocVecEnv", "VectorEnv"))
    }


def test_the_video_recorder_has_the_envs_frame_rate(tmp_path):
    with contextlib.closing(_forked_sb3(counters(2))) as envs:
        assert sb3.VecVideoRecorder(envs, str(tmp_path), lambda _: False).frames_per_sec == 10


class Spaceless:
    def __init__(self):
        self.unwrapped = self

    def reset(self, **arguments):
        return {"count": np.array([0])}, {}

    def step(self, action):
        return {"count": np.array([action])}, 1, False, False, {}

    def close(self):
        pass


class Touchy(Spaceless):
    action_space = spaces.Discrete(9)

    @property
    def observation_space(self):
        raise RuntimeError("never read this")


class Mismatched(Spaceless):
    observation_space, action_space = spaces.Dict(count=spaces.Discrete(9)), spaces.Discrete(9)


class OldSpaces(Counter):
    def __init__(self):
        super().__init__()
        self.observation_space, self.action_space = (
            gym.spaces.Box(-1, 99, (4,)),
            gym.spaces.Discrete(9),
        )


@pytest.mark.parametrize(
    ("name", "env_fn"),
    [
        ("SubprocVectorEnv", Spaceless),
        ("DummyVectorEnv", Touchy),
        ("DummyVectorEnv", Mismatched),
        ("SubprocVectorEnv", Mismatched),
        ("SubprocVectorEnv", OldSpaces),
    ],
)
def test_tianshou_needs_no_spaces(name, env_fn):
    def use(module):
        with contextlib.closing(getattr(module, name)([env_fn] * 2)) as envs:
            return envs.reset(), envs.step(np.array([3, 4])), envs.step([5], [1]), envs.reset(-1)

    assert_identical(use(our_tianshou), use(tianshou.env))


def test_tianshous_errors_ids_and_wrappers():
    for module in (tianshou.env, our_tianshou):
        envs = module.DummyVectorEnv(counters(3))
        assert envs.get_env_attr("index", [-1, 0, 0]) == [2, 0, 0]
        with pytest.raises(IndexError):
            envs.reset([3])
        with pytest.raises(AssertionError):
            envs.step([1], [0, 1])
        envs.close()
        with pytest.raises(AssertionError):
            envs._assert_is_not_closed()
    normalised = (
        m.VectorEnvNormObs(m.SubprocVectorEnv(counters(2))) for m in (our_tianshou, tianshou.env)
    )
    with contextlib.ExitStack() as stack:
        both = [stack.enter_context(contextlib.closing(envs)) for envs in normalised]
        assert_identical(*((envs.reset(), envs.step(np.array([1, 2]))) for envs in both))


@pytest.mark.parametrize("name", ["DummyVectorEnv", "SubprocVectorEnv", "ShmemVectorEnv"])
def test_a_subclass_of_two_of_tianshous_classes(name):
    def use(module):
        class Finite(module.BaseVectorEnv):
            def __init__(self, env_fns, **arguments):
                super().__init__(env_fns, **arguments)
                self.alive = set(range(self.env_num))

            def step(self, action, id=None):
                self._assert_is_not_closed()
                ids = self._wrap_id(id)
                self._assert_id(ids)
                chosen = [at for at, env_id in enumerate(ids) if env_id in self.alive]
                result = super().step(action[chosen], [ids[at] for at in chosen])
                self.alive -= {info["env_id"] for info in result[4][result[2]]}
                return result

        class Both(Finite, getattr(module, name)):
            pass

        with contextlib.closing(
            Both([functools.partial(Counter, at, at + 1) for at in range(3)])
        ) as envs:
            envs.reset()
            return [envs.step(np.arange(3)), envs.step(np.array([7]), 2), envs.step(np.arange(3))]

    assert_identical(use(our_tianshou), use(tianshou.env))


@pytest.mark.parametrize("num_cpus", [0, 2])
def test_supersuits_wrappers_and_name(num_cpus):
    for module in (supersuit, our_supersuit):
        env = Monitor(gymnasium.make("CartPole-v1"))
        with contextlib.closing(
            module.concat_vec_envs_v1(env, 2, num_cpus, "stable_baselines3")
        ) as envs:
            assert envs.env_is_wrapped(Monitor) == [True, True]
            assert envs.env_is_wrapped(gymnasium.wrappers.ClipAction) == [False, False]
        game = module.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
        with contextlib.closing(
            module.concat_vec_envs_v1(game, 2, num_cpus, "stable_baselines3")
        ) as envs:
            assert envs.unwrapped.metadata["name"] == "simple_spread_v4"
            assert envs.env_is_wrapped(Monitor) == [False] * 6


def test_vec_monitor_counts_no_dead_steps():
    game = our_supersuit.MarkovVectorEnv(Skirmish((1, 2, 4)), black_death=True)
    envs = vec_env.VecMonitor(our_supersuit.concat_vec_envs_v1(game, 2, 0, "stable_baselines3"))
    envs.reset()
    infos = [envs.step(np.zeros(6, int))[3] for _ in range(12)]
    lengths = {
        (row % 3, info["episode"]["l"])
        for step in infos
        for row, info in enumerate(step)
        if "episode" in info
    }
    assert lengths == {(0, 1), (1, 2), (2, 4)}


class Subclass(vecenv.SyncVectorEnv):
    pass


@pytest.mark.parametrize(
    "cls",
    [
        vecenv.SyncVectorEnv,
        vecenv.AsyncVectorEnv,
        vecenv.SharedMemoryVectorEnv,
        vecenv.ThreadVectorEnv,
        Subclass,
    ],
)
def test_skrl(cls):
    def use(envs):
        envs = wrap_env(envs, verbose=False)
        envs._seed = 0
        results = [envs.reset()[0], *envs.step(torch.ones(3, 1))[:4]]
        envs.close()
        return type(envs).__name__, [tensor.numpy() for tensor in results]

    env_fns = [functools.partial(gymnasium.make, "Pendulum-v1")] * 3
    assert_identical(use(cls(env_fns)), use(gymnasium.vector.SyncVectorEnv(env_fns)))


def test_skrl_takes_the_gym_front():
    envs = gym26.SyncVectorEnv([lambda: gym.make("Pendulum-v1")] * 2)
    assert type(wrap_env(envs, verbose=False)).__name__ == "GymWrapper"


class OddAttributes(Counter):
    single_observation_space = spaces.Discrete(2)

    @property
    def reward_space(self):
        raise NotImplementedError


def test_attributes_that_only_look_like_ours():
    for ours, theirs in [
        (sb3.DummyVecEnv, vec_env.DummyVecEnv),
        (vecenv.SyncVectorEnv, gymnasium.vector.SyncVectorEnv),
    ]:
        assert_venvs_equal(ours([OddAttributes]), theirs([OddAttributes]), 2)
    envs = vecenv.SyncVectorEnv(counters(1))
    envs.reset(options=np.arange(3.0))
    assert envs.envs[0].last_options.tolist() == [0, 1, 2]
