"""`rollout`, against a loop over `step`."""

import contextlib
import functools
import os
import pickle
import random
import signal
import threading
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical, run_script
from tests.toy_envs import Counter, Sampler, counters, one_faulty, throw

_SPACE = spaces.Dict({"position": spaces.Box(0, 1, (2,)), "name": spaces.Text(4)})


def _echo(observations):
    return observations


def _next_step_number(observations):
    return observations[:, 2].astype(int) + 1


def _at(batches, step):
    return (
        {key: _at(v, step) for key, v in batches.items()}
        if type(batches) is dict
        else batches[step]
    )


def _assert_is_the_loop(result, envs, observations, policy):
    """Returns the last observations."""
    for step, infos in enumerate(result.infos):
        assert_identical(_at(result.observations, step), observations)
        assert_identical(_at(result.actions, step), actions := policy(observations))
        observations, *outcome = envs.step(actions)
        ours = [result.rewards[step], result.terminated[step], result.truncated[step], infos]
        assert_identical(ours, outcome)
    assert_identical(_at(result.observations, len(result.infos)), observations)
    return observations


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("space", [_SPACE, _SPACE["position"]], ids=["nested", "box"])
@pytest.mark.everywhere
def test_it_is_a_loop_over_step_and_mixes_with_one(backend, mode, space):
    env_fns = [functools.partial(Sampler, space, space)] * 5
    envs = backend(env_fns, autoreset_mode=mode)
    peer = gymnasium.vector.SyncVectorEnv(env_fns, autoreset_mode=mode)
    envs.reset(seed=3)
    observations, _ = peer.reset(seed=3)
    for num_steps in (1, 12, np.int8(7)):
        result = vecenv.rollout(envs, _echo, num_steps)
        assert (len(result.infos), result.extras) == (num_steps, {})
        observations = _assert_is_the_loop(result, peer, observations, _echo)
        assert_identical(envs.step(observations), stepped := peer.step(observations))
        observations = stepped[0]
    assert_identical(pickle.loads(pickle.dumps(result)).infos, result.infos[:])


def test_joined_vector_envs():
    inner = [functools.partial(vecenv.SyncVectorEnv, counters(size)) for size in (2, 1, 3)]
    with vecenv.ConcatVectorEnv(inner, 2) as envs:
        envs.reset()
        result, peer = vecenv.rollout(envs, _next_step_number, 9), vecenv.ConcatVectorEnv(inner)
    _assert_is_the_loop(result, peer, peer.reset()[0], _next_step_number)


def test_extras_and_what_the_policy_or_the_env_edits(backend):
    scratch = np.zeros(3)

    def policy(observations):
        scratch[: len(observations)] = observations[:, 2]
        extras = {"step": scratch[: len(observations)], "who": observations[:, :2].tolist()}
        observations[:] = -1
        return [5] * len(observations), extras

    envs = backend(counters(3, length=99))
    envs.reset()
    result = vecenv.rollout(envs, policy, 4, extras=True)
    assert result.extras["step"].tolist() == result.observations[:-1, :, 2].tolist()
    assert result.extras["who"].shape == (4, 3, 2) and result.actions.tolist() == [[5] * 3] * 4
    for bad, text in [(_next_step_number, "a pair"), (lambda o: (o[:, 0], {"v": 1}), "a row for")]:
        envs.reset()
        with pytest.raises((TypeError, ValueError), match=text):
            vecenv.rollout(envs, bad, 1, extras=True)
    envs.reset()
    with pytest.raises(TypeError, match="pass `extras=True`"):
        vecenv.rollout(envs, policy, 1)


def test_the_policy_has_the_latest_weights_and_is_pickled_once(tmp_path):
    body = """
        class Weights:
            value, pickles = 1, 0
            def __reduce__(self):
                Weights.pickles += 1
                return int, (self.value,)
            def __int__(self):
                return self.value

        weights = Weights()
        def policy(observations):
            return np.full(len(observations), int(weights))

        with vecenv.AsyncVectorEnv(counters(3, length=9)) as envs:
            for weights.value in (2, 3):
                print(vecenv.rollout(envs, policy, 2).rewards.sum(), Weights.pickles)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "12.0 1\n18.0 2\n", result.stderr


def _draws(observations):
    return np.ones(len(observations), int), {"draw": np.random.random(len(observations))}


def test_a_stream_for_each_worker(backend):
    envs = backend(counters(4, length=99))
    before = np.random.get_state()[1:3]
    seeded = [
        vecenv.rollout(envs, _draws, 5, extras=True, seed=s).extras["draw"] for s in (0, 0, 1)
    ]
    assert_identical(np.random.get_state()[1:3], before)
    fresh = [vecenv.rollout(envs, _draws, 5, extras=True).extras["draw"] for _ in range(2)]
    assert_identical(seeded[0], seeded[1])
    assert len(np.unique([*seeded[1:], *fresh])) == 4 * 5 * 4


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_stream_for_each_copy_of_the_policys_own_generator(workers, kind):
    envs, generator = workers(counters(4, length=99)), kind(0)

    def policy(observations):
        return [1] * len(observations), {"draw": [generator.random() for _ in observations]}

    seeds = (0, 0, 1, None, None)
    draws = [vecenv.rollout(envs, policy, 5, extras=True, seed=s).extras["draw"] for s in seeds]
    assert_identical(draws[0], draws[1])
    assert len(np.unique(draws)) == 4 * 5 * 4 and generator.random() == kind(0).random()


def test_refusals_come_before_any_step(backend):
    envs = backend(counters(2))
    envs.reset()
    wrapped = gymnasium.wrappers.vector.ClipReward(envs, 0, 1)  # Dropped, Gymnasium 1.1's closes.
    for arguments, error, text in [
        ((wrapped, _echo, 1), TypeError, "ClipReward.*each env"),
        ((backend(counters(1), autoreset_mode="Disabled"), _echo, 1), ValueError, "disabled"),
        ((envs, _echo, 10**13), ValueError, "smaller `num_steps`"),
        ((envs, _echo, 0), ValueError, "positive integer"),
        ((envs, None, 1), TypeError, "function"),
        ((gymnasium.vector.SyncVectorEnv(counters(1)), _echo, 1), TypeError, "vecenv's"),
    ]:
        with pytest.raises(error, match=text):
            vecenv.rollout(*arguments)
    envs.step_async([1, 1])
    with pytest.raises(vecenv.AlreadyPendingCallError):
        vecenv.rollout(envs, _echo, 1)
    assert envs.step_wait()[0][:, 2].tolist() == [1, 1]


def test_a_policy_that_cannot_travel(workers):
    envs, lock = workers(counters(2)), threading.Lock()
    with pytest.raises(vecenv.WorkerError, match=r"policy cannot be pickled.*`policy\.lock"):
        vecenv.rollout(envs, lambda _: lock, 1)
    assert envs.step([1, 1])[0][:, 2].tolist() == [1, 1]


@pytest.mark.parametrize(
    "policy",
    [
        _next_step_number,
        lambda rows: {0: [1] * len(rows)}[rows[0, 2]],
        lambda rows: [1] * (9 if rows[0, 2] else len(rows)),
    ],
)
def test_an_error_of_the_env_or_the_policy(backend, policy):
    envs = backend(one_faulty(throw(KeyError)))
    envs.reset()
    with pytest.raises((KeyError, ValueError)):
        vecenv.rollout(envs, policy, 20)
    with pytest.raises(ResetNeeded):
        vecenv.rollout(envs, _next_step_number, 1)
    envs.reset()
    assert vecenv.rollout(envs, _next_step_number, 2).rewards.tolist() == [[1] * 3, [2] * 3]


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_an_env_that_raises_is_restarted_as_in_a_step(mode, shared_memory):
    options = {"on_failure": "restart", "autoreset_mode": mode, "max_restarts": None}
    env_fns = one_faulty(throw(KeyError), at=1)
    envs, peer = (
        vecenv.AsyncVectorEnv(env_fns, shared_memory, num_workers=2, **options) for _ in "ab"
    )
    with envs, peer:
        envs.reset(seed=0)
        result = vecenv.rollout(envs, _next_step_number, 70)
        assert result.truncated.sum() > 5
        _assert_is_the_loop(result, peer, peer.reset(seed=0)[0], _next_step_number)


@pytest.mark.parametrize("fault", [toy_envs.kill, toy_envs.hang])
@pytest.mark.thorough
def test_a_lost_worker_reports_at_once_and_no_crash_undoes_a_step_twice(workers, fault):
    envs = workers(one_faulty(fault), on_failure="restart", step_timeout=0.25)
    envs.reset()
    last_good = envs.step([1, 1, 1])[0]
    # A lambda, or each new worker would import this module within the time limit.
    result = vecenv.rollout(envs, lambda rows: rows[:, 2].astype(int) + 1, 12)
    assert result.observations[:, 0, 2].tolist() == list(range(1, 14))
    # On a busy machine, the worker has reported some steps before it is lost.
    lost = int(result.truncated[:, 2].argmax())
    ages, losses = (
        [*range(1, lost + 2), lost + 1, *range(9), 8, 0],
        [lost, lost + 10][: 1 + (lost < 2)],
    )
    assert result.observations[:, 2, 2].tolist() == ages[:13]
    assert np.argwhere(result.truncated).tolist() == [[step, 2] for step in losses]
    assert [step for step, infos in enumerate(result.infos) if "restarted" in infos] == losses
    assert_identical(result.observations[0], last_good)


def test_ctrl_c_ends_it_in_the_workers_too(processes, caplog):
    envs = processes(counters(2, length=10**6, delay=0.01))
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1))
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    timer.start()
    with contextlib.suppress(KeyboardInterrupt):
        vecenv.rollout(envs, lambda rows: [1] * len(rows), 100_000)
        time.sleep(1)
    signal.signal(signal.SIGUSR1, previous)
    with pytest.raises(ResetNeeded):
        envs.step([1, 1])
    assert not envs.reset()[0][:, 2].any() and not caplog.records


def test_set_autoreset_holds_in_a_rollout(backend):
    envs = backend([Counter] * 2)
    envs.reset()
    envs.set_autoreset(seed=5, options={"level": 2})
    vecenv.rollout(envs, _next_step_number, 9)
    assert (envs.np_random_seed, envs.get_attr("last_options")) == ((5, 6), ({"level": 2},) * 2)


def test_a_name_from_numpy_random_draws_from_the_workers_own_stream(tmp_path):
    body = """
        from numpy.random import rand

        def draws(draw):
            policy = lambda _: ([1], {"draw": [draw()]})
            return vecenv.rollout(envs, policy, 3, extras=True, seed=0).extras["draw"].tolist()

        with vecenv.AsyncVectorEnv([lambda: Fixed({"draw": rand()})] * 2, context="spawn") as envs:
            print(len(set(envs.reset()[1]["draw"])), draws(rand) == draws(lambda: np.random.rand()))
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "2 True\n", result.stderr
