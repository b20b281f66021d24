"""What a rebuilt env is made from: its factory, options and settings, as they were."""

import multiprocessing
import os
import pickle
import signal
import threading
import types

import numpy as np
import pytest

import vecenv
from tests.support import run_script
from tests.toy_envs import Counter, Faulty, counters, throw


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
