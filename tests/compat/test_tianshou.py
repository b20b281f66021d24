import contextlib
import functools

import gymnasium
import numpy as np
import pytest
import tianshou.env as theirs
from gymnasium import spaces
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer
from tianshou.env import worker

import vecenv
from tests import toy_envs
from tests.support import assert_identical
from tests.toy_envs import Counter, Sampler, counters, fixed, one_faulty, uneven_counters
from vecenv.compat import tianshou
from vecenv.testing import assert_venvs_equal

pytestmark = pytest.mark.peers

CLASSES = {
    "dummy": tianshou.DummyVectorEnv,
    "subproc": tianshou.SubprocVectorEnv,
    "shmem": tianshou.ShmemVectorEnv,
    "packed": functools.partial(tianshou.SubprocVectorEnv, num_workers=2),
}
each_class = pytest.mark.parametrize("cls", CLASSES.values(), ids=CLASSES)


@each_class
@pytest.mark.parametrize(
    "env_fn",
    [
        functools.partial(gymnasium.make, "CartPole-v1"),
        functools.partial(gymnasium.make, "Taxi-v4", max_episode_steps=9),
        functools.partial(
            Sampler,
            spaces.Dict(a=spaces.Box(0, 1, (2,)), b=spaces.Discrete(3)),
            spaces.Box(0, 1, (2,)),
        ),
    ],
)
def test_equal_to_tianshou(cls, env_fn):
    assert_venvs_equal(cls([env_fn] * 3), theirs.DummyVectorEnv([env_fn] * 3), 60)


@each_class
def test_subsets_and_attributes(cls):
    def use(envs):
        yield envs.seed(3), len(envs), envs.is_async, envs.action_space
        yield envs.reset()
        envs.set_env_attr("length", 1, [2, 0])
        yield envs.get_env_attr("length"), envs.get_env_attr("np_random_seed", 1)
        yield envs.step(np.array([4, 5]), [2, 1])
        yield envs.reset(np.array([2]), options={"level": 1})
        yield envs.step([7], 0), envs.render(), envs.get_env_attr("last_options")
        envs.close()
        yield envs.is_closed

    assert_identical(list(use(cls(counters(3)))), list(use(theirs.DummyVectorEnv(counters(3)))))


@pytest.mark.parametrize("name", ["dummy", "packed"])
def test_ragged_observations_and_vector_rewards(name):
    env_fns = fixed("observation", [np.ones(2), np.ones(3), np.ones(2)], reward=[1, 2])
    with (
        contextlib.closing(CLASSES[name](env_fns)) as ours,
        contextlib.closing(theirs.SubprocVectorEnv(env_fns)) as peer,
    ):
        assert_identical(ours.step([0, 0, 0]), peer.step([0, 0, 0]))


@pytest.mark.parametrize("options", [{"wait_num": 2}, {"timeout": 0.2}], ids=str)
@pytest.mark.parametrize("name", ["subproc", "shmem"])
def test_asynchronous_simulation(name, options):
    with contextlib.closing(CLASSES[name](one_faulty(toy_envs.nap), **options)) as envs:
        envs.reset()
        assert {info["env_id"] for info in envs.step([9, 9, 9])[4]} == {0, 1}
        assert (envs.waiting_id, envs.ready_id) == ([2], [0, 1])
        assert envs.reset([0])[0].tolist() == [[0, 1, 0, 0]]
        with pytest.raises(AssertionError, match="env 2"):
            envs.step([1], [2])
        assert envs.step(None)[0].tolist() == [[2, 0, 1, 9]]
        with pytest.raises(vecenv.NoAsyncCallError):
            envs.step(None)


def test_worker_types():
    class Custom(worker.DummyEnvWorker):
        pass

    for ours in (tianshou.SubprocEnvWorker, worker.SubprocEnvWorker):
        with contextlib.closing(tianshou.BaseVectorEnv([Counter], ours)) as envs:
            assert envs.worker_class is tianshou.SubprocEnvWorker
    with pytest.raises(TypeError, match="custom worker"):
        tianshou.BaseVectorEnv([Counter], Custom)


class NextStepNumber(Policy):
    def forward(self, batch, state=None, **_):
        # AsyncCollector fails without a hidden state, on Tianshou's own envs too.
        return Batch(act=batch.obs[:, 2].astype(int) + 1, state=Batch(step=batch.obs[:, 2].copy()))


class Copies(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return observation.copy()


def _collect(collector_class, envs):
    buffer = VectorReplayBuffer(600, 3)
    collector = collector_class(NextStepNumber(action_space=spaces.Discrete(10)), envs, buffer)
    stats = collector.collect(n_episode=9, reset_before_collect=True)
    collector.close()
    return stats, buffer[buffer.sample_indices(0)]


@each_class
def test_the_collector_gathers_the_same(cls):
    env_fns = [lambda fn=fn: Copies(fn()) for fn in uneven_counters(2, 3, 5)]
    (stats, ours), (_, expected) = (
        _collect(Collector, c(env_fns)) for c in (cls, theirs.DummyVectorEnv)
    )
    assert stats.n_collected_episodes == 9
    for key in ("obs", "act", "rew", "obs_next", "terminated", "truncated"):
        assert_identical(ours[key], expected[key])


@each_class
def test_the_async_collector(cls):
    env_fns = [functools.partial(Counter, index, 3, 0.002 * index) for index in range(3)]
    stats, data = _collect(AsyncCollector, cls(env_fns, wait_num=2))
    assert stats.n_collected_episodes >= 9 and set(stats.returns) == {1 + 2 + 3}
    assert (data.obs_next[:, 2] == data.act).all() and (
        data.obs_next[:, :2] == data.obs[:, :2]
    ).all()


def test_an_attribute_that_a_wrapper_shadows():
    class Shadows(gymnasium.Wrapper):
        length = 0

    envs = tianshou.DummyVectorEnv([lambda: Shadows(Counter())])
    envs.set_env_attr("length", 2)
    assert envs.get_env_attr("length") == [2]
