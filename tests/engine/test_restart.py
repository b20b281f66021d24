"""on_failure="restart"."""

import functools
import multiprocessing
import os
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests import toy_envs
from tests.support import MODES, assert_identical
from tests.toy_envs import Counter, Faulty, Fixed, counters, one_faulty, throw

FAIL, FINE = np.array([9, 9, 9]), np.array([1, 2, 3])
FAULTS = {"WorkerDiedError": toy_envs.kill, "overran": toy_envs.hang, "KeyError": throw(KeyError)}


@pytest.mark.parametrize("cause", FAULTS)
@pytest.mark.everywhere
def test_the_lost_envs_are_truncated_and_the_others_unaffected(workers, cause, caplog):
    envs = workers(one_faulty(FAULTS[cause], at=1), on_failure="restart", step_timeout=1)
    reference = vecenv.SyncVectorEnv(counters(3, length=100))
    lost = np.array([workers.is_packed and cause != "KeyError", True, False])
    for both in (envs, reference):
        both.reset(seed=0)
        both.set_attr("length", [50, 60, 70])
        last_good = both.step(FINE)[0]

    observations, rewards, terminated, truncated, infos = envs.step(FAIL)
    expected = reference.step(FAIL)
    assert_identical(observations, np.where(lost[:, None], last_good, expected[0]))
    assert rewards.tolist() == np.where(lost, 0, 9).tolist()
    assert not terminated.any()
    assert (
        truncated.tolist()
        == infos["restarted"].tolist()
        == (~infos["_t"]).tolist()
        == lost.tolist()
    )
    assert len(caplog.records) == 1 and cause in caplog.text
    assert envs.get_attr("length") == (50, 60, 70)

    for step in range(2):
        observations, _, _, truncated, infos = envs.step(FINE)
        assert_identical(observations[~lost], reference.step(FINE)[0][~lost])
        assert (
            (observations[lost, 2] == step).all()
            and not truncated.any()
            and "restarted" not in infos
        )


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("fault", [toy_envs.kill, throw(KeyError)])
def test_the_autoreset_mode_applies(mode, fault):
    with vecenv.AsyncVectorEnv(
        one_faulty(fault), autoreset_mode=mode, on_failure="restart"
    ) as envs:
        envs.reset()
        last_good = envs.step(FINE)[0][2]
        observations, _, _, truncated, infos = envs.step(FAIL)
        assert truncated.tolist() == infos["restarted"].tolist() == [False, False, True]
        if mode is vecenv.AutoresetMode.SAME_STEP:
            assert_identical(infos["final_obs"][2], last_good)
            assert observations[2, 2] == 0
        else:
            assert_identical(observations[2], last_good)
            envs.reset(options={"reset_mask": truncated})
        assert envs.step(FINE)[0][:, 2].tolist() == [3, 3, 1]


def test_new_seeds_follow_from_the_original():
    def seeds_after_restarts(seed):
        with vecenv.AsyncVectorEnv(one_faulty(toy_envs.kill), on_failure="restart") as envs:
            envs.reset(seed=seed)
            for _ in range(2):
                envs.step(FAIL)
                envs.step(FINE)
                yield envs.np_random_seed[2]

    first = list(seeds_after_restarts(0))
    assert list(seeds_after_restarts(0)) == first
    assert len({2, *first, *seeds_after_restarts(1)}) == 5


class Torn(Counter):
    """With action 9, dies after the first leaf of its observation has been written."""

    def __init__(self):
        super().__init__(length=100)
        self.observation_space = spaces.Dict(a=self.observation_space, b=self.observation_space)

    def reset(self, **arguments):
        return dict.fromkeys("ab", super().reset(**arguments)[0]), {}

    def step(self, action):
        class Deadly(dict):
            def __missing__(self, key):
                toy_envs.kill()

        state, *rest = super().step(action)
        return Deadly(dict.fromkeys("a" if action == 9 else "ab", state)), *rest


def test_a_half_written_observation_is_never_returned():
    with vecenv.AsyncVectorEnv([Torn], on_failure="restart") as envs:
        envs.reset()
        last_good = envs.step([1])[0]
        assert_identical(envs.step([9])[0], last_good)


@pytest.mark.parametrize(
    ("cause", "error"),
    [
        ("WorkerDiedError", vecenv.WorkerDiedError),
        ("overran", multiprocessing.TimeoutError),
        ("KeyError", KeyError),
    ],
)
def test_past_max_restarts_the_error_is_raised(cause, error):
    envs = vecenv.AsyncVectorEnv(
        one_faulty(FAULTS[cause]), on_failure="restart", step_timeout=0.5, max_restarts=2
    )
    envs.reset()
    for _ in range(2):
        assert envs.step(FAIL)[3][2]
        envs.step(FINE)
    with pytest.raises(error):
        envs.step(FAIL)
    envs.close(terminate=True)


@pytest.mark.parametrize("call", ["reset", "masked reset", "get_attr"])
def test_a_worker_that_died_idle_is_replaced_by_any_call(processes, call):
    envs = processes(counters(2), on_failure="restart")
    envs.reset()
    last_good = envs.step([4, 5])[0]
    os.kill(envs.processes[1].pid, signal.SIGKILL)
    if call == "get_attr":
        assert envs.get_attr("index") == (0, 1)
    else:
        observations, _ = envs.reset(options={"reset_mask": np.array([True, call == "reset"])})
        assert observations[1, 2] == (0 if call == "reset" else last_good[1, 2])
    assert envs.step([1, 1])[3].tolist() == [False, call != "reset"]


@pytest.mark.parametrize("failures", [2, 9])
@pytest.mark.parametrize("fault", [toy_envs.kill, throw(KeyError)])
def test_a_rebuild_that_fails_is_tried_again(tmp_path, fault, failures):
    def build():
        builds = len(os.listdir(tmp_path))
        toy_envs.touch(tmp_path / str(builds))
        return Faulty(0, fault, "init" if 0 < builds <= failures else "step")

    with vecenv.AsyncVectorEnv([build], on_failure="restart", max_restarts=3) as envs:
        envs.reset()
        if failures < 3:
            assert envs.step([9])[4]["restarted"].tolist() == [True]
        else:
            with pytest.raises((KeyError, vecenv.WorkerDiedError)):
                envs.step([9])
    assert len(os.listdir(tmp_path)) == 4


def test_waiting_for_a_permit_is_not_an_overrun():
    env_fns = [functools.partial(Faulty, 0, toy_envs.hang), *counters(3)[1:]]
    with vecenv.AsyncVectorEnv(
        env_fns, max_concurrency=1, on_failure="restart", step_timeout=0.5
    ) as envs:
        envs.reset()
        assert envs.step(FAIL)[3].tolist() == [True, False, False]


def test_a_call_that_kills_its_worker_is_not_repeated_for_ever():
    with vecenv.AsyncVectorEnv(counters(1), on_failure="restart", max_restarts=None) as envs:
        with pytest.raises(vecenv.WorkerDiedError):
            envs.call("run", toy_envs.kill)
        assert envs.step([0])[4]["restarted"].all()


def test_a_setting_is_kept_where_it_worked():
    class Refuses(Counter):
        level = property()

    with vecenv.AsyncVectorEnv([Counter, Refuses], on_failure="restart") as envs:
        with pytest.raises(AttributeError):
            envs.set_attr("level", 5)
        envs.processes[0].kill()
        assert envs._pool.calls.call_all(getattr, "level", members=[0]) == [5]


@pytest.mark.parametrize("mode", MODES)
def test_an_envs_own_restarted_key_is_no_signal(backend, mode):
    class Boasts(Counter):
        def step(self, action):
            state, reward, over, _, _ = super().step(action)
            return state, reward, False, over, {"restarted": True}

    episodes = vecenv.collect(
        backend([Boasts] * 2, autoreset_mode=mode), lambda rows: [1] * len(rows), n_episode=4
    )
    assert [(len(episode), episode.restarted) for episode in episodes] == [(3, False)] * 4


def test_an_envs_own_final_keys_are_no_ending():
    from vecenv.compat import gym21

    info = {"final_obs": 1, "final_info": 2}
    assert gym21.SyncVectorEnv([lambda: Fixed(info)]).step([0])[3] == [info]


def test_a_restart_beneath_a_joined_env_reaches_collect():
    inner = functools.partial(
        vecenv.AsyncVectorEnv, one_faulty(toy_envs.kill, count=1, at=0), on_failure="restart"
    )
    with vecenv.ConcatVectorEnv([inner]) as envs:
        (episode,) = vecenv.collect(envs, lambda rows: rows[:, 2].astype(int) + 1, n_episode=1)
    assert (len(episode), episode.restarted) == (8, True)


def test_a_reset_that_always_kills_is_given_up():
    env_fns = one_faulty(toy_envs.kill, "reset")
    with (
        vecenv.AsyncVectorEnv(env_fns, on_failure="restart", max_restarts=None) as envs,
        pytest.raises(vecenv.WorkerDiedError),
    ):
        envs.reset(options={"fail": True})


def test_a_refused_seed_is_not_remembered():
    def seed_after_a_restart(*seeds):
        with vecenv.AsyncVectorEnv(one_faulty(toy_envs.kill), on_failure="restart") as envs:
            envs.reset(seed=0)
            for seed in seeds:
                with pytest.raises(Exception, match="Seed must"):
                    envs.reset(seed=[1, 1, seed])
            envs.reset()
            assert envs.step(FAIL)[3][2]
            return envs.np_random_seed[2]

    assert seed_after_a_restart(-1) == seed_after_a_restart()


class Flaky(Counter):
    """Its reset fails as often as there are files in the folder."""

    def __init__(self, folder):
        super().__init__(length=1)
        self.folder = folder

    def reset(self, *, seed=None, options=None):
        if options is not None and (faults := os.listdir(self.folder)):
            os.remove(self.folder / faults[0])
            raise KeyError("flaky")
        return super().reset(seed=seed, options=options)


def test_a_masked_reset_is_tried_once_more_and_a_full_one_is_not(workers, tmp_path, caplog):
    env_fns = [Counter, Counter, functools.partial(Flaky, tmp_path)]
    envs = workers(env_fns, on_failure="restart", autoreset_mode="Disabled")
    envs.reset()
    before, _, ended, *_ = envs.step(FINE)
    toy_envs.touch(tmp_path / "a")
    observations, _ = envs.reset(options={"reset_mask": ended})
    assert observations[:2].tolist() == before[:2].tolist() and observations[2, 2] == 0
    assert not envs.step(FINE)[3].any() and len(caplog.records) == 1

    for options, faults, restarts in (({"reset_mask": ended}, "ab", 2), ({}, "a", 2)):
        for name in faults:
            toy_envs.touch(tmp_path / name)
        with pytest.raises(KeyError, match="flaky"):
            envs.reset(options=options)
        assert len(caplog.records) == restarts


def test_an_env_that_raises_stop_iteration(backend):
    envs = backend(one_faulty(throw(StopIteration), "reset"))
    with pytest.raises(StopIteration):
        envs.reset(options={"fail": True})


def test_a_step_before_the_first_reset_spends_no_restart(workers, caplog):
    envs = workers([lambda: gymnasium.make("Pendulum-v1")] * 2, on_failure="restart")
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(envs.action_space.sample())
    assert not caplog.records


def test_a_successors_row_has_no_info_of_the_env_that_failed_in_its_autoreset():
    class FailsToBeginAgain(Counter):
        is_used = False

        def step(self, action):
            self.is_used = True
            return *super().step(action)[:2], True, False, {"last": 7}

        def reset(self, **arguments):
            return throw(KeyError()) if self.is_used else (super().reset(**arguments)[0], {})

    options = {"on_failure": "restart", "autoreset_mode": "SameStep"}
    with vecenv.AsyncVectorEnv([FailsToBeginAgain], **options) as envs:
        envs.reset()
        assert "last" not in envs.step([0])[4]
