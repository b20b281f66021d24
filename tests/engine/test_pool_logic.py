"""Timeouts, abandonment and restarts, on scripted workers: no process, and no real time."""

import multiprocessing

import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from tests.engine.scripted import DIE, HANG, scripted_pool
from tests.toy_envs import counters
from vecenv import AsyncState
from vecenv._policy.rollout_in_caller import Rollouts
from vecenv._policy.rollout_requests import Begin
from vecenv._policy.signature import Signature

pytestmark = pytest.mark.everywhere

ONES, BOTH = np.ones(2, int), {0: {}, 1: {}}
STEP = AsyncState.WAITING_STEP


def _pool(**config):
    return scripted_pool(counters(2, length=99), **config)


def _indices(pool):
    return pool.calls.call_all(getattr, "index")


def test_a_wait_lasts_its_timeout_and_can_be_resumed():
    pool, backend = _pool()
    backend.script[1, "Step"] = [100]
    pool.lockstep.step_async(ONES)
    with pytest.raises(multiprocessing.TimeoutError):
        pool.lockstep.wait(STEP, 30)
    assert backend.now == pytest.approx(30, abs=0.1)
    with pytest.raises(vecenv.AlreadyPendingCallError):
        _indices(pool)
    assert pool.lockstep.wait(STEP).observations[:, 2].tolist() == [1, 1]
    assert backend.now == pytest.approx(100, abs=0.1)


def test_an_overrun_is_raised_after_step_timeout_each_time_it_is_waited_for():
    pool, backend = _pool(step_timeout=7)
    backend.script[0, "Step"] = [HANG]
    pool.lockstep.step_async(ONES)
    for elapsed in (7, 14):
        with pytest.raises(multiprocessing.TimeoutError, match="step of env 0 overran"):
            pool.lockstep.wait(STEP)
        assert backend.now == pytest.approx(elapsed, abs=0.3)


@pytest.mark.parametrize(("delay", "starts", "elapsed"), [(5, 2, 5), (HANG, 3, 11)])
def test_a_reset_waits_ten_seconds_for_an_interrupted_step(delay, starts, elapsed):
    pool, backend = _pool(on_failure="restart")
    backend.script[1, "Step"], backend.interrupt_at = [delay], 1
    with pytest.raises(KeyboardInterrupt):
        pool.lockstep.step(ONES)
    with pytest.raises(ResetNeeded):
        pool.lockstep.step(ONES)
    assert not pool.lockstep.reset(BOTH).observations[:, 2].any()
    assert (backend.starts, backend.now) == (starts, pytest.approx(elapsed, abs=0.3))
    assert not pool.lockstep.step(ONES).truncated.any()


def test_with_restarts_off_a_reset_gives_up_after_ten_seconds_and_can_wait_again():
    pool, backend = _pool()
    backend.script[1, "Step"], backend.interrupt_at = [15], 1
    with pytest.raises(KeyboardInterrupt):
        pool.lockstep.step(ONES)
    with pytest.raises(multiprocessing.TimeoutError, match="still running in env 1"):
        pool.lockstep.reset(BOTH)
    assert backend.now == pytest.approx(11, abs=0.3)
    assert not pool.lockstep.reset(BOTH).observations[:, 2].any()
    assert (backend.starts, backend.now) == (2, pytest.approx(15, abs=0.3))


def test_an_interrupt_in_the_middle_of_a_repair_starts_it_again():
    pool, backend = _pool(on_failure="restart")
    backend.script = {(1, "Step"): [DIE], (1, "Rebuild"): [50]}
    backend.interrupt_at = 10
    with pytest.raises(KeyboardInterrupt):
        pool.lockstep.step(ONES)
    assert pool.lockstep.reset(BOTH).observations[:, 0].tolist() == [0, 1]
    assert backend.starts == 4


@pytest.mark.parametrize("cue", [DIE, HANG])
def test_a_restart_rebuilds_and_reports_without_stepping_the_other_worker_twice(cue):
    pool, backend = _pool(on_failure="restart", step_timeout=5)
    backend.script[1, "Step"] = [cue]
    result = pool.lockstep.step(ONES)
    assert (result.restarted, result.truncated.tolist()) == ([1], [False, True])
    assert backend.log == [(0, "Step"), (1, "Step"), (1, "Open"), (1, "Rebuild"), (1, "Step")]


def test_a_worker_that_is_lost_again_during_its_repair_still_reports_the_step():
    pool, backend = _pool(on_failure="restart")
    backend.script = {(1, "Step"): [DIE], (1, "Open"): [DIE], (1, "Rebuild"): [DIE]}
    assert pool.lockstep.step(ONES).restarted == [1]
    assert backend.starts == 5


def test_a_rebuild_gets_a_minute_more_than_a_step():
    pool, backend = _pool(on_failure="restart", step_timeout=5, max_restarts=1)
    backend.script = {(1, "Step"): [DIE], (1, "Rebuild"): [HANG]}
    with pytest.raises(multiprocessing.TimeoutError, match="restart of env 1"):
        pool.lockstep.step(ONES)
    assert backend.now == pytest.approx(65, abs=0.3)


@pytest.mark.parametrize("request_name", ["Reset", "Rebuild"])
def test_with_no_limit_on_restarts_one_call_still_gives_up(request_name):
    pool, backend = _pool(on_failure="restart", max_restarts=None)
    backend.script = {(0, "Reset"): [DIE], (0, request_name): [DIE] * 99}
    with pytest.raises(vecenv.WorkerDiedError):
        pool.lockstep.reset(BOTH)
    assert backend.starts == 2 + 4


def test_failures_of_different_calls_are_not_in_a_row():
    pool, backend = _pool(on_failure="restart", max_restarts=None)
    for _ in range(20):
        backend.script[0, "Step"] = [DIE]
        assert pool.lockstep.step(ONES).restarted == [0]


def test_step_timeout_bounds_a_call_only_until_it_has_begun():
    pool, backend = _pool(step_timeout=2)
    backend.script[0, "Call"] = [500]
    assert _indices(pool) == [0, 1]
    backend.script[1, "Ping"] = [HANG]
    with pytest.raises(multiprocessing.TimeoutError, match=r"env 1 overran .* to begin a call"):
        _indices(pool)
    assert backend.now == pytest.approx(502, abs=0.3)


def test_permits_run_out_and_waiting_for_one_is_no_overrun():
    pool, backend = _pool(max_concurrency=1, step_timeout=4)
    backend.script = {(0, "Step"): [3], (1, "Step"): [3]}
    pool.lockstep.step(ONES)
    assert backend.now == pytest.approx(6, abs=0.3)


def test_a_rollout_must_show_a_sign_of_life_within_about_step_timeout():
    pool, backend = _pool(step_timeout=2)
    backend.script[0, "Proceed"] = [2, 4]
    request = Begin(policy=lambda rows: [1], signature=Signature(), num_steps=10, seed=None)
    assert len(Rollouts(pool.core).rollout(request).rewards) == 10
    with pytest.raises(multiprocessing.TimeoutError, match="rollout of env 0"):
        Rollouts(pool.core).rollout(request)


def test_first_ready_and_a_call_share_the_scheduler():
    pool, backend = scripted_pool(counters(3))
    backend.script = {(0, "Step"): [30], (1, "Step"): [10], (2, "Step"): [20]}
    pool.first_ready.send([1, 2, 3], pool.select([0, 1, 2]))
    assert (pool.first_ready.receive(1, 1, None).rows, backend.now) == ([1], pytest.approx(10))
    assert _indices(pool) == [0, 1, 2]
    result = pool.first_ready.receive(None, None, 0)
    assert (result.rows, result.rewards.tolist()) == ([2, 0], [3, 1])


def test_a_call_that_overruns_behind_a_first_ready_step_loses_nothing():
    pool, backend = _pool(step_timeout=10)
    backend.script[0, "Step"] = [15]
    pool.first_ready.send([1, 2], pool.select([0, 1]))
    with pytest.raises(multiprocessing.TimeoutError):
        _indices(pool)
    assert sorted(pool.first_ready.receive(None, None, None).rewards) == [1, 2]


@pytest.mark.parametrize(("timeout", "elapsed"), [(None, 20), (3, 3)])
def test_close_gives_up_on_an_env_that_hangs(timeout, elapsed):
    pool, backend = _pool()
    backend.script[1, "Close"] = [HANG]
    pool.close(timeout)
    assert backend.now == pytest.approx(elapsed, abs=0.1)
    assert backend.workers[0].shard.envs.envs[0].closes == 1
