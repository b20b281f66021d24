"""What `rollout` does when an env, a worker or the policy's result is at fault."""

import functools
import itertools
import multiprocessing
import os
import time

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import ResetNeeded

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical, within
from tests.toy_envs import Counter, Faulty, Fixed, counters, one_faulty, throw
from vecenv import SyncVectorEnv, collect, rollout


def _ones(rows):
    return np.ones(len(rows), int)


@pytest.mark.parametrize("method", ["step", "step_async", "step_wait"])
def test_a_subclass_that_overrides_a_step_is_refused(method):
    def own(self, *arguments):
        return getattr(SyncVectorEnv, method)(self, *arguments)

    with pytest.raises(TypeError, match=f"skip `Mine.{method}`"):
        rollout(type("Mine", (SyncVectorEnv,), {method: own})(counters(1)), _ones, 1)
    assert rollout(type("Mine", (SyncVectorEnv,), {})(counters(1)), _ones, 2).rewards.sum() == 2


@pytest.mark.thorough
def test_the_time_limit_is_for_each_step(workers):
    envs = workers(one_faulty(toy_envs.hang), step_timeout=0.5)
    envs.reset()
    with within(40), pytest.raises(multiprocessing.TimeoutError, match="env 2"):
        rollout(envs, lambda rows: np.where(rows[:, 2] == 2, 9, 1), 2048)
    envs.close(timeout=0.1)


@pytest.mark.thorough
def test_many_steps_may_outlast_the_limit_of_one(backend):
    options = {} if backend.name == "sync" else {"step_timeout": 1}
    envs = backend(counters(2, length=999, delay=0.02), **options)
    envs.reset()
    steps = rollout(envs, lambda rows: [1] * len(rows), 70)
    assert steps.observations[:, 1, 2].tolist() == list(range(71))


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("fault", [throw(KeyError), toy_envs.kill])
def test_one_workers_failure_does_not_wait_for_the_others(processes, at, fault):
    env_fns = counters(2, length=10**6, delay=0.01)
    env_fns[at] = functools.partial(Faulty, at, fault)
    envs = processes(env_fns)
    envs.reset()
    with within(40), pytest.raises((KeyError, vecenv.WorkerDiedError)):
        rollout(envs, lambda rows: [9], 100_000)
    if fault is not toy_envs.kill:
        with pytest.raises(ResetNeeded):
            envs.step([1, 1])
        assert not envs.reset()[0][:, 2].any()


class Foreign:
    """An array of a library that we have never heard of."""

    def __init__(self, values):
        self.values = values

    def __array__(self, dtype=None, copy=None):
        return np.array(self.values, dtype)


@pytest.mark.parametrize("space", [spaces.Discrete(9), spaces.Box(0, 9, (2,))])
def test_actions_may_change_their_form_from_step_to_step(backend, space):
    def policy(rows):
        step = int(rows[0, 2])
        actions = np.full((len(rows), *space.shape), step, space.dtype)
        return [np.array, np.ndarray.tolist, list, Foreign][step % 4](actions)

    class Takes(Counter):
        def __init__(self):
            super().__init__(length=8)
            self.action_space = space

        def step(self, action):
            return super().step(np.max(action))

    envs = backend([Takes] * 3)
    envs.reset()
    steps = rollout(envs, policy, 8)
    (episode,) = collect(envs, policy, n_episode=1)
    for actions, rewards in [
        (steps.actions[:, 2], steps.rewards[:, 2]),
        (episode.actions, episode.rewards),
    ]:
        assert (actions.shape, actions.dtype.kind) == ((8, *space.shape), space.dtype.kind)
        assert (rewards == actions.T).all() and rewards.tolist() == list(range(8))


def test_a_lost_worker_leaves_the_first_starts_as_they_were():
    env_fns = [functools.partial(Faulty, 0, toy_envs.kill), Counter]
    with vecenv.AsyncVectorEnv(env_fns, on_failure="restart") as envs:
        envs.reset()
        steps = rollout(envs, lambda rows: np.full(len(rows), 9), 1)
    assert steps.truncated[0, 0] and steps.starts[0].all()


def test_after_a_lost_worker_the_policy_is_loaded_once(tmp_path):
    def note_load():
        with open(tmp_path / "loads", "a") as file:
            file.write("x")

    class Weights:
        def __reduce__(self):
            return note_load, ()

    weights = Weights()
    with vecenv.AsyncVectorEnv(counters(1, length=999), on_failure="restart") as envs:
        envs.reset()
        envs.processes[0].kill()
        assert rollout(envs, lambda rows: [weights or 1], 100).truncated.sum() == 1
    assert 1 <= os.path.getsize(tmp_path / "loads") <= 2


@pytest.mark.parametrize("count", [20, pytest.param(400, marks=pytest.mark.thorough)])
def test_failed_and_refused_rollouts_leave_nothing_mapped(count):
    class Large(Fixed):
        def __init__(self):
            super().__init__(None, np.zeros(1 << 18, np.uint8), spaces.Box(0, 1, (1 << 18,), "u1"))

        def step(self, action):
            return super().step({0: 0}[int(action)])

    def held():
        return np.array([(len(each.memory_maps(False)), each.num_fds()) for each in workers])

    calls = []
    with vecenv.SharedMemoryVectorEnv([Large] * 2, num_workers=2) as envs:
        workers = [psutil.Process(process.pid) for process in envs.processes]
        for turn in range(count):
            envs.reset()
            if turn == 2:
                before = held()
            with pytest.raises(KeyError):
                rollout(envs, _ones, 4)
            envs.reset()
            with pytest.raises(ValueError, match="changes"):
                rollout(envs, lambda rows: calls.append(0) or [0], 4)
        envs.reset()
        assert (held() - before).max() < 8
        assert rollout(envs, lambda rows: [0], 4).observations.shape[:2] == (5, 2)


def test_a_rollout_makes_the_autoresets_that_collect_held_back(backend):
    envs = backend(counters(2), autoreset_mode="SameStep")
    collect(envs, _ones, n_episode=2)
    with pytest.raises(ZeroDivisionError):
        rollout(envs, lambda rows: 1 / 0, 2)
    steps = rollout(envs, _ones, 2)
    assert steps.observations[:, 0, 1:3].tolist() == [[1, 0], [1, 1], [1, 2]]
    collect(envs, _ones, n_episode=2)
    assert rollout(envs, _ones, 2).starts.tolist() == [[True] * 2, [False] * 2, [False] * 2]


def test_an_env_that_fails_in_a_held_autoreset_needs_a_reset(backend):
    envs = backend(
        [lambda: Faulty(0, throw(KeyError), "reset", length=2)], autoreset_mode="SameStep"
    )
    envs.set_autoreset(options={"fail": True})
    collect(envs, _ones, n_episode=1)
    with pytest.raises(KeyError):
        rollout(envs, _ones, 1)
    with pytest.raises(ResetNeeded):
        envs.step([1])


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_an_env_that_is_lost_in_a_held_autoreset_is_restarted(processes, fault):
    strike = throw(KeyError) if fault == "raises" else functools.partial(time.sleep, 30)

    class FailsInSecondReset(Counter):
        def reset(self, *, seed=None, options=None):
            if self.state[2] == self.length:
                strike()
            return super().reset(seed=seed)

    options = {"autoreset_mode": "SameStep", "on_failure": "restart", "step_timeout": 2}
    envs = processes([FailsInSecondReset], **options)
    collect(envs, _ones, n_episode=1)
    with within(25):
        steps = rollout(envs, _ones, 2)
    assert steps.truncated[:, 0].tolist() == [True, False] and steps.infos[0]["restarted"].all()


def _first_inputs(envs):
    def policy(rows, starts, infos):
        return _ones(rows), {"start": starts, "t": infos.get("t", np.zeros(len(rows), int))}

    extras = rollout(envs, policy, 1, inputs=["starts", "infos"], extras=True).extras
    return extras["start"][0].tolist(), extras["t"][0].tolist()


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("num_workers", [None, 1])
def test_inputs_after_a_masked_reset_of_part_of_an_inner_env(mode, num_workers):
    inner = functools.partial(SyncVectorEnv, counters(2, length=9), autoreset_mode=mode)
    with vecenv.ConcatVectorEnv([inner] * 2, num_workers) as envs:
        envs.reset()
        envs.step([1] * 4)
        envs.reset(options={"reset_mask": np.arange(4) == 1})
        assert _first_inputs(envs) == ([False, True, False, False], [1, 0, 1, 1])


@pytest.mark.parametrize("mode", MODES[:2])
def test_inputs_after_an_inner_envs_restart_are_those_of_the_inner_env_alone(mode):
    def policy(rows, starts, infos):
        seen = [infos.get(key, np.zeros(2, bool)) for key in ("_t", "_start")]
        return rows[:, 2].astype(int) + 1, {"starts": starts, "seen": np.stack(seen, 1)}

    env_fns = one_faulty(throw(KeyError), count=2, at=1)
    inner = functools.partial(
        vecenv.ThreadVectorEnv, env_fns, num_workers=1, autoreset_mode=mode, on_failure="restart"
    )
    results = []
    for envs in (vecenv.ConcatVectorEnv([inner]), inner()):
        with envs:
            envs.reset()
            results.append(rollout(envs, policy, 14, inputs=["starts", "infos"], extras=True))
        assert results[-1].truncated.sum() == 1
    assert_identical(*((each.starts, each.extras) for each in results))


def test_the_caller_may_edit_the_infos_that_it_was_given(backend):
    envs = backend([lambda: Fixed({"t": np.array([3]), "deep": {"t": 3}})] * 2)
    for call in (envs.reset, lambda: envs.step([0, 0])):
        infos = call()[-1]
        infos["t"][:] = 0
        infos.clear()
        assert _first_inputs(envs)[1] == [[3], [3]]


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("function", [rollout, collect])
@pytest.mark.parametrize(
    ("policy", "text"),
    [
        (lambda rows: (_ones(rows), {"value": rows}), "pass `extras=True`"),
        (lambda rows: (_ones(rows), None), "just actions"),
        (lambda rows: None, "an action for each of the"),
        (lambda rows: [1] * 7, "an action for each of the"),
    ],
)
def test_an_error_about_the_result_says_what_was_expected(count, function, policy, text):
    amount = {"num_steps" if function is rollout else "n_episode": 4}
    with pytest.raises((TypeError, ValueError), match=text):
        function(SyncVectorEnv(counters(count)), policy, **amount)


def test_an_extra_that_cannot_travel_is_named(workers):
    def policy(rows):
        return [1] * len(rows), {"stream": [(each for each in "ab") for _ in rows]}

    with pytest.raises(vecenv.WorkerError, match="policy's extra 'stream'"):
        rollout(workers(counters(2)), policy, 2, extras=True)


def test_a_view_is_refused_as_one():
    with pytest.raises(TypeError, match=r"envs.select\(ids\).*episode_env_ids"):
        collect(SyncVectorEnv(counters(2)).select([0]), _ones, n_episode=1)


def test_an_error_in_the_first_call_of_any_rollout_needs_no_reset(backend):
    fails = np.zeros(3)  # Only an array changes, so the policy is not tried again.

    def policy(rows, env_ids):
        if fails[env_ids].any():
            raise KeyError("no action")
        return _ones(rows)

    envs = backend(counters(3, length=99))
    envs.reset()
    rollout(envs, policy, 2, inputs=["env_ids"])
    fails[2] = 1
    with pytest.raises(KeyError, match="no action"):
        rollout(envs, policy, 2, inputs=["env_ids"])
    assert envs.step([1, 1, 1])[0][:, 2].tolist() == [3, 3, 3]


@pytest.mark.parametrize("function", [rollout, collect])
@pytest.mark.parametrize(
    ("answer", "keywords", "text"),
    [
        ([1, 1], {"inputs": range(10**12)}, "too many `inputs`"),
        ([1, 1], {"inputs": itertools.repeat("starts")}, "too many `inputs`"),
        ([1, 1], {"inputs": [np.zeros(2)]}, "`inputs` may name"),
        (([1, 1], {"a": range(10**12)}), {"extras": True}, "extra 'a' must have a row"),
        (([1, 1], range(10**12)), {"memory": np.zeros(2)}, "new memory must be like"),
        (([1, 1], range(10**12)), {"memory": ["a", "b"]}, "new memory must be like"),
    ],
)
def test_a_huge_or_endless_value_is_refused_at_once(function, answer, keywords, text):
    amount = {"num_steps" if function is rollout else "n_episode": 4}
    with pytest.raises(ValueError, match=text):
        function(SyncVectorEnv(counters(2)), lambda rows, **_: answer, **amount, **keywords)
