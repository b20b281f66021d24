"""What a rebuilt env is made from, and which failures earn one."""

import functools
import multiprocessing
import os
import pickle
import signal
import threading
import types

import gymnasium
import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.support import MODES, run_script
from tests.toy_envs import Counter, Faulty, Fixed, counters, one_faulty, throw

FAIL, FINE = np.array([9, 9, 9]), np.array([1, 2, 3])


def _lose_the_first_env(envs):
    envs.reset()
    os.kill(envs.call("pid")[0], signal.SIGKILL)
    while not envs.step(np.zeros(envs.num_envs, int))[3][0]:
        pass


def test_a_factory_is_rebuilt_as_it_was(workers):
    settings, holder, sizes = {"length": 50}, types.SimpleNamespace(index=7), np.array([1])
    envs = workers(
        [lambda: Counter(holder.index, settings["length"] + int(sizes[0]))] * 3,
        on_failure="restart",
    )
    settings["length"], holder.index, sizes[0] = 60, 8, 2
    _lose_the_first_env(envs)
    assert (envs.get_attr("length"), envs.get_attr("index")) == ((51,) * 3, (7,) * 3)


def test_a_factory_is_rebuilt_as_it_was_in_a_thread():
    settings = {"length": 50}
    env_fn = lambda: Faulty(0, throw(KeyError), length=settings["length"])  # noqa: E731
    with vecenv.ThreadVectorEnv([env_fn], on_failure="restart") as envs:
        settings["length"] = 60
        assert envs.step([9])[3].all() and envs.get_attr("length") == (50,)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_what_cannot_be_copied_stays_shared(context):
    start = multiprocessing.get_context(context)
    settings = {"length": 50, "builds": start.Semaphore(0), "raw": [0]}
    if context == "fork":  # These cannot be sent to a spawned worker at all.
        settings["lock"], settings["generator"] = threading.Lock(), (step for step in ())
        settings["raw"] = start.RawArray("i", 1)

    def build():
        settings["builds"].release()
        settings["raw"][0] += 1
        return Counter(length=settings["length"])

    with vecenv.AsyncVectorEnv([build], context=context, on_failure="restart") as envs:
        settings["length"] = 60
        _lose_the_first_env(envs)
        assert envs.get_attr("length") == (50,)
        assert (settings["builds"].get_value(), settings["raw"][0]) == (2, 2 * (context == "fork"))


@pytest.mark.parametrize("mode", MODES)
def test_an_envs_own_restarted_key_is_no_signal(backend, mode):
    class Boasts(Counter):
        def step(self, action):
            state, reward, over, _, _ = super().step(action)
            return state, reward, False, over, {"restarted": True}

    episodes = vecenv.collect(
        backend([Boasts] * 2, autoreset_mode=mode), lambda _: [1, 1], n_episode=4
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


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_frozen_worker_cannot_hang_a_call(workers, on_failure):
    envs = workers(counters(2), step_timeout=0.5, on_failure=on_failure)
    assert envs.call("run", toy_envs.nap) == (None, None), "a running call has no limit"
    frozen = envs.call("pid")[1]
    os.kill(frozen, signal.SIGSTOP)
    if on_failure == "restart":
        assert envs.get_attr("index") == (0, 1)
    else:
        with pytest.raises(multiprocessing.TimeoutError, match="env 1"):
            envs.get_attr("index")
        os.kill(frozen, signal.SIGCONT)
        assert envs.call_wait() == (0, 1)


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


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_factory_that_sets_the_scripts_globals_for_its_env(tmp_path, context):
    body = f"""
        settings, table, length = {{"level": 0}}, None, 50

        class Reads(Counter):
            def seen(self):
                return settings["level"], table, self.length

        def build():
            global table
            settings["level"], table = 5, [7]
            return Reads(length=length)

        with vecenv.AsyncVectorEnv([build], context={context!r}, on_failure="restart") as envs:
            length = 60
            envs.processes[0].kill()
            print(envs.step([1])[3], envs.call("seen"), settings, table, length)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "[ True] ((5, [7], 50),) {'level': 0} None 60\n", result.stderr


def test_an_unpickled_array_is_frozen_too():
    sizes = pickle.loads(pickle.dumps(np.full(500, 50), 4))
    with vecenv.AsyncVectorEnv([lambda: Counter(length=sizes[0])], on_failure="restart") as envs:
        sizes[0] = 60
        _lose_the_first_env(envs)
        assert envs.get_attr("length") == (50,)


class _RemembersOptions(Counter):
    def reset(self, *, seed=None, options=None):
        self.level = (options or {}).get("level")
        return super().reset(seed=seed)


def test_a_successor_gets_the_options_as_they_were_at_the_call():
    with vecenv.AsyncVectorEnv([_RemembersOptions], on_failure="restart") as envs:
        envs.reset_async(options=(options := {"level": 3}))
        options["level"] = 50
        envs.reset_wait()
        os.kill(envs.processes[0].pid, signal.SIGKILL)
        assert envs.step([0])[3].tolist() == [True]
        assert envs.get_attr("level") == (3,)


def test_a_successor_gets_a_value_that_contains_itself():
    with vecenv.AsyncVectorEnv(counters(1), on_failure="restart") as envs:
        envs.reset()
        envs.set_attr("loop", [loop := {}, loop.update(back=loop)][:1])
        os.kill(envs.processes[0].pid, signal.SIGKILL)
        envs.step([0])
        (loop,) = envs.get_attr("loop")
        assert loop["back"] is loop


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
