"""Gymnasium's arguments, attributes and methods."""

import copy
import functools
import inspect
import multiprocessing
import os
import pickle
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import assert_identical, assert_same_rollout
from tests.toy_envs import Counter, Fixed, Sampler, counters, fixed
from vecenv._engine.workers import placement


def test_exports_each_of_gymnasiums_names():
    assert set(gymnasium.vector.__all__) <= set(vecenv.__all__)
    for name in ("ClosedEnvironmentError", "AlreadyPendingCallError", "NoAsyncCallError"):
        assert getattr(vecenv, name) is getattr(gymnasium.error, name)


@pytest.mark.parametrize("name", ["SyncVectorEnv", "AsyncVectorEnv"])
def test_has_gymnasiums_signatures_and_attributes(name):
    classes = getattr(vecenv, name), getattr(gymnasium.vector, name)
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(cls.__init__).parameters.values()]
        for cls in classes
    )
    assert ours[: len(theirs)] == theirs
    ours, theirs = (cls(counters(2)) for cls in classes)
    public = {attribute for attribute in dir(theirs) if not attribute.startswith("_")}
    assert public - set(dir(ours)) <= {"parent_pipes", "error_queue"}
    for attribute in (
        "num_envs",
        "metadata",
        "render_mode",
        "copy",
        "autoreset_mode",
        "closed",
        "spec",
    ):
        assert getattr(ours, attribute) == getattr(theirs, attribute)
    assert repr(ours) == repr(theirs)
    ours.close()
    theirs.close()
    assert ours.closed


def test_call_get_attr_set_attr_and_render(backend):
    envs = backend(counters(3))
    assert envs.call("add", 10, b=100) == (110, 111, 112)
    envs.set_attr("length", [4, 5, 6])
    assert envs.get_attr("length") == (4, 5, 6)
    envs.set_attr("length", 7)
    assert envs.call("length") == (7, 7, 7)
    with pytest.raises(ValueError, match=r"2.* values for 3"):
        envs.set_attr("length", [1, 2])
    assert [frame[0, 0, 0] for frame in envs.render()] == [0, 1, 2]


def test_attributes_are_found_beneath_wrappers(backend):
    envs = backend([lambda: gymnasium.make("CartPole-v1")] * 2)
    envs.set_attr("gravity", [1.0, 2.0])
    assert [env.gravity for env in envs.get_attr("unwrapped")] == [1.0, 2.0]


def test_packed_envs_do_not_share_a_mutable_attribute():
    with vecenv.AsyncVectorEnv([Fixed] * 2, num_workers=1) as envs:
        envs.set_attr("received", [[]] * 2)
        envs.step([0, 1])
        assert envs.get_attr("received") == ([0], [1])


def test_seeds(backend):
    envs = backend(counters(3))
    for seed, expected in [
        (5, (5, 6, 7)),
        ([9, None, 1], (9, 6, 1)),
        (np.int32(2), (2, 3, 4)),
        (np.array([8, 7, 6]), (8, 7, 6)),
    ]:
        envs.reset(seed=seed)
        assert envs.np_random_seed == expected
    assert envs.np_random[0].random() == np.random.default_rng(8).random()
    with pytest.raises(ValueError, match="num_envs=3"):
        envs.reset(seed=[1, 2])
    with pytest.raises(TypeError, match="seed"):
        envs.reset(seed=1.5)


@pytest.mark.parametrize(
    ("mask", "error"),
    [
        ([True, False], TypeError),
        (np.ones(3, bool), ValueError),
        (np.ones(2, int), TypeError),
        (np.zeros(2, bool), ValueError),
    ],
)
def test_a_bad_reset_mask(mask, error):
    with pytest.raises(error, match="reset_mask"):
        vecenv.SyncVectorEnv(counters(2)).reset(options={"reset_mask": mask})


def test_copy_false_reuses_the_observations(backend):
    envs = backend(counters(2), copy=False)
    first, _ = envs.reset()
    assert np.shares_memory(first, envs.step(np.array([4, 5]))[0])
    assert first[:, 3].tolist() == [4, 5]


def _bounded(*highs, shape=(2,)):
    return [functools.partial(Sampler, spaces.Box(0, high, shape)) for high in highs]


def test_observation_modes(backend):
    theirs = gymnasium.vector.SyncVectorEnv(_bounded(1, 2, 3), observation_mode="different")
    assert_same_rollout(backend(_bounded(1, 2, 3), observation_mode="different"), theirs, 5)
    given = (spaces.Box(0, 9, (2, 2)), spaces.Box(0, 9, (2,)))
    envs = backend(_bounded(1, 2), observation_mode=given)
    assert (envs.observation_space, envs.single_observation_space) == given


def test_spaces_that_cannot_be_batched(backend):
    with pytest.raises(RuntimeError, match=r"(?s)observation space of env 1.*'different'"):
        backend(_bounded(1, 2))
    with pytest.raises(RuntimeError, match="common shape"):
        backend(_bounded(1, 2), observation_mode=(spaces.Box(0, 9, (2, 3)), spaces.Box(0, 9, (3,))))
    with pytest.raises(RuntimeError, match="action space of env 1"):
        backend(fixed("action_space", [spaces.Discrete(2), spaces.Discrete(3)]))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"observation_mode": "other"}, ValueError),
        ({"observation_mode": (1, 2)}, TypeError),
        ({"autoreset_mode": "Never"}, ValueError),
        ({"context": "teleport"}, ValueError),
        ({"max_concurrency": 0}, ValueError),
        ({"max_concurrency": 1.5}, ValueError),
        ({"num_workers": 0}, ValueError),
        ({"num_workers": 10**9}, ValueError),
        ({"on_failure": "ignore"}, ValueError),
        ({"step_timeout": 0}, ValueError),
        ({"max_restarts": -1}, ValueError),
        ({"worker": print, "num_workers": 1}, ValueError),
    ],
)
def test_bad_arguments(options, error):
    with pytest.raises(error):
        vecenv.AsyncVectorEnv(counters(2), **options)


def test_workers_share_out_the_envs():
    with vecenv.AsyncVectorEnv(counters(5), num_workers=3) as envs:
        a, b, c = (process.pid for process in envs.processes)
        assert envs.call("pid") == (a, a, b, b, c)
    with vecenv.AsyncVectorEnv(counters(3), daemon=False) as envs:
        assert [process.daemon for process in envs.processes] == [False] * 3
    assert [process.exitcode for process in envs.processes] == [0] * 3


def test_shared_memory_class_has_a_worker_per_usable_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        with vecenv.SharedMemoryVectorEnv(counters(4)) as envs:
            assert envs.num_workers == 1
    finally:
        os.sched_setaffinity(0, cores)


def test_a_worker_goes_back_to_its_core_and_is_not_pinned_there(monkeypatch):
    """What an env starts would inherit a pin."""
    cores, seen = os.sched_getaffinity(0), []
    allow_cores = placement.system.allow_cores

    def allow_and_look(allowed):
        allow_cores(allowed)
        seen.append(placement.system.current_core())

    monkeypatch.setattr(placement.system, "allow_cores", allow_and_look)
    monkeypatch.setattr(placement, "_current_core", lambda: -1)  # Wherever it is, it must move.
    for core in sorted(cores)[:2]:
        seen.clear()
        placement.Home(core).go_back()
        assert (seen[:1], os.sched_getaffinity(0)) == ([core], cores)


def test_no_env_is_built_in_the_caller():
    built_here = []
    with vecenv.AsyncVectorEnv(
        [lambda: built_here.append(1) or Counter()] * 2,
        context="fork",
        observation_mode="different",
    ):
        assert built_here == []


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_factory_may_close_over_a_multiprocessing_event(context):
    event = multiprocessing.get_context(context).Event()
    with vecenv.AsyncVectorEnv([lambda: event.set() or Counter()], context=context):
        assert event.is_set()


class Timed(Counter):
    def step(self, action):
        start = time.monotonic()
        time.sleep(0.05)
        return *super().step(action)[:4], {"start": start, "end": time.monotonic()}


@pytest.mark.parametrize("limit", [1, 2])
def test_max_concurrency(limit):
    with vecenv.AsyncVectorEnv([Timed] * 5, max_concurrency=limit) as envs:
        envs.reset()
        infos = envs.step(np.zeros(5, int))[4]
    running = [((infos["start"] <= at) & (at < infos["end"])).sum() for at in infos["start"]]
    assert max(running) == limit


def _custom_worker(index, env_fn, *arguments):
    gymnasium.vector.async_vector_env._async_worker(index, lambda: Counter(index + 50), *arguments)


def test_a_custom_worker():
    with vecenv.AsyncVectorEnv(counters(2), worker=_custom_worker) as envs:
        assert envs.reset()[0][:, 0].tolist() == [50, 51]


def test_call_refuses_to_step_a_worker():
    with vecenv.AsyncVectorEnv(counters(1)) as envs, pytest.raises(ValueError, match="directly"):
        envs.call("step", 0)


def test_sync_envs_are_the_live_ones():
    envs = vecenv.SyncVectorEnv(counters(2))
    envs.envs[1] = Counter(8)
    assert envs.reset()[0][:, 0].tolist() == [0, 8]
    envs.close()
    envs.close()
    assert [env.closes for env in envs.envs] == [1, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
@pytest.mark.parametrize(
    "space", [spaces.Box(0, 1, (2,)), spaces.Tuple([spaces.Text(4), spaces.Discrete(9)])]
)
def test_a_sync_vector_env_can_be_copied(clone, space):
    envs = vecenv.SyncVectorEnv([functools.partial(Sampler, space)] * 3)
    envs.reset(seed=0)
    twin = clone(envs)
    options = {"reset_mask": np.array([True, False, False])}
    assert_identical(twin.reset(options=options), envs.reset(options=options))
    for _ in range(20):
        actions = envs.action_space.sample()
        assert_identical(twin.step(actions), envs.step(actions))


def test_close_refuses_a_misspelt_keyword_where_gymnasium_does():
    for module in (gymnasium.vector, vecenv):
        module.SyncVectorEnv(counters(1)).close(terminat=True)
        envs = module.AsyncVectorEnv(counters(1))
        with pytest.raises(TypeError, match="terminat"):
            envs.close(terminat=True)
        envs.close()
        assert envs.closed


def test_a_misspelt_mode_or_an_id_for_factories_is_explained():
    with pytest.raises(ValueError, match=r"SameStep.*got 'same_step'"):
        vecenv.SyncVectorEnv(counters(1), autoreset_mode="same_step")
    with pytest.raises(TypeError, match=r"list of functions.*'CartPole-v1'"):
        vecenv.SharedMemoryVectorEnv("CartPole-v1", 4)
