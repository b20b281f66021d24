import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical, assert_same_rollout, is_gone
from tests.toy_envs import Counter, Sampler, counters, one_faulty, throw

_NESTED = spaces.Dict({"position": spaces.Box(0, 1, (2,)), "name": spaces.Text(4)})


def _native(count):
    return functools.partial(gymnasium.make_vec, "CartPole-v1", count)


def _sync(env_fns, mode="NextStep"):
    return functools.partial(vecenv.SyncVectorEnv, env_fns, autoreset_mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("space", [_NESTED, _NESTED["position"]])
@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 3, "shared_memory": False}], ids=str
)
def test_equal_to_one_flat_vector_env(mode, space, options):
    env_fn = functools.partial(Sampler, space, space)
    classes = {1: vecenv.SyncVectorEnv, 3: gymnasium.vector.SyncVectorEnv, 2: vecenv.AsyncVectorEnv}
    inner = [
        functools.partial(cls, [env_fn] * size, autoreset_mode=mode)
        for size, cls in classes.items()
    ]
    with vecenv.ConcatVectorEnv(inner, **options) as envs:
        assert_same_rollout(
            envs, gymnasium.vector.SyncVectorEnv([env_fn] * 6, autoreset_mode=mode), 25
        )


@pytest.mark.parametrize("num_workers", [0, 1, 2])
def test_natively_batched_envs(num_workers):
    parts = _native(5)(), _native(3)()
    with vecenv.ConcatVectorEnv([_native(5), _native(3)], num_workers) as envs:
        expected = np.concatenate([parts[0].reset(seed=1)[0], parts[1].reset(seed=6)[0]])
        assert_identical(envs.reset(seed=1)[0], expected)
        for _ in range(60):
            actions = envs.action_space.sample()
            halves = zip(
                parts[0].step(actions[:5])[:4], parts[1].step(actions[5:])[:4], strict=True
            )
            np.testing.assert_equal(
                envs.step(actions)[:4], [np.concatenate(pair) for pair in halves]
            )
        envs.set_attr("gravity", [1.0] * 5 + [2.0] * 3)
        assert envs.get_attr("gravity") == (1.0,) * 5 + (2.0,) * 3
        with pytest.raises(ValueError, match="inner env 0 ignored `reset_mask`"):
            envs.reset(options={"reset_mask": np.arange(8) == 0})


def test_attributes_and_seed_lists_are_per_row():
    with vecenv.ConcatVectorEnv([_sync(counters(2)), _sync(counters(1))], 2) as envs:
        envs.set_attr("index", [7, 8, 9])
        assert envs.call("add", 1) == (8, 9, 10)
        assert len(envs.render()) == 3
        envs.reset(seed=[5, 3, 1])
        assert envs.np_random_seed == (5, 3, 1)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_inner_envs_that_do_not_fit(num_workers):
    for second, error, text in [
        (_native(2), RuntimeError, "observation space of inner env 1"),
        (_sync(counters(1), "SameStep"), RuntimeError, "autoreset mode of inner env 1"),
        (Counter, TypeError, "not a vector env"),
    ]:
        with pytest.raises(error, match=text):
            vecenv.ConcatVectorEnv([_sync(counters(2)), second], num_workers)


def test_a_dead_worker_names_its_rows():
    with vecenv.ConcatVectorEnv([_sync(counters(2)), _sync(one_faulty(toy_envs.kill))], 2) as envs:
        with pytest.raises(vecenv.WorkerDiedError) as caught:
            envs.step(np.full(5, 9))
        assert caught.value.env_ids == (2, 3, 4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("fault", [toy_envs.kill, throw(KeyError)])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_restart(mode, fault, shared_memory):
    inner = [_sync(counters(2, length=9), mode), _sync(one_faulty(fault), mode)]
    with vecenv.ConcatVectorEnv(
        inner, 2, on_failure="restart", shared_memory=shared_memory
    ) as envs:
        envs.reset(seed=0)
        last_good = envs.step(np.ones(5, int))[0]
        observations, rewards, _, truncated, infos = envs.step(np.full(5, 9))
        assert truncated.tolist() == infos["restarted"].tolist() == [False] * 2 + [True] * 3
        assert rewards.tolist() == [9, 9, 0, 0, 0]
        reported = np.stack(infos["final_obs"][2:]) if mode is MODES[1] else observations[2:]
        assert_identical(reported, last_good[2:])
        if mode is MODES[2]:
            envs.reset(options={"reset_mask": truncated})
        observations, _, _, truncated, _ = envs.step(np.ones(5, int))
        assert observations[:, 2].tolist() == [3, 3] + [mode is not MODES[0]] * 3
        assert not truncated.any()


def test_dropping_it_ends_the_inner_envs_workers_without_a_collection():
    envs = vecenv.ConcatVectorEnv([lambda: vecenv.AsyncVectorEnv(counters(2))])
    pids = envs.call("pid")
    del envs
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("keyword", ["adapter", "first_ready", "per_core", "pool_class"])
def test_the_engines_keywords_are_not_accepted(keyword):
    with pytest.raises(
        TypeError, match=f"ConcatVectorEnv.*unexpected keyword argument '{keyword}'"
    ):
        vecenv.ConcatVectorEnv([_native(2)], 1, **{keyword: None})


def test_a_partial_mask_that_meets_a_restart_is_refused_with_the_reason():
    with vecenv.ConcatVectorEnv([_sync(counters(2))], 1, on_failure="restart") as envs:
        envs.reset()
        envs.processes[0].kill()
        with pytest.raises(ValueError, match=r"restart has rebuilt all of inner env 0.*all of its"):
            envs.reset(options={"reset_mask": np.array([True, False])})
        envs.reset()
        assert not envs.step([1, 1])[3].any()
