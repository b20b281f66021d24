"""A restart keeps what the run had set up."""

import dataclasses
import functools
import os
import signal
import types

import gymnasium
import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.support import is_gone, wait_until
from tests.toy_envs import Counter, throw

FAIL = 9
FAULTS = [pytest.param(toy_envs.kill, id="death"), pytest.param(throw(KeyError), id="exception")]


class Task(Counter):
    """Observes numbers near 1000, and fails at the action `FAIL`."""

    def __init__(self, fault, curriculum=None, length=50):
        super().__init__(length=length)
        self.fault, self.curriculum = fault, curriculum
        self.level, self.weights, self.limits = 0, np.zeros(2), {"speed": 1}

    def set_level(self, level):
        self.level, self.goals = level, [level] * 2
        self.weights[0], self.limits["speed"] = level, level

    def promote(self):
        self.curriculum["level"] += 1

    def append_to(self, path):
        with open(path, "a") as file:
            file.write("called\n")

    def settings(self):
        return self.level, self.goals, self.weights.tolist(), self.limits

    def reset(self, **arguments):
        return super().reset(**arguments)[0] + 1000, {"mask": np.array([True, False])}

    def step(self, action):
        if action == FAIL:
            self.fault()
        observation, *rest, _ = super().step(action)
        scale = np.nan if action == FAIL - 1 else 1
        return scale * observation + 1000, *rest, {"mask": np.array([False, True])}


def _settings(level):
    return level, [level] * 2, [level, 0], {"speed": level}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("is_loaded", [False, True])
def test_what_a_call_assigned_is_kept_and_the_call_is_not_repeated(
    fault, is_loaded, tmp_path, request
):
    def build():
        envs = vecenv.AsyncVectorEnv(env_fns, num_workers=1, on_failure="restart")
        request.addfinalizer(envs.close)
        return envs

    env_fns = [lambda: gymnasium.wrappers.TimeLimit(Task(fault), 20)] * 2
    envs = build()
    envs.reset()
    envs.call("set_level", 3)
    envs.select([1]).call("set_level", 4)
    envs.select([1]).call("append_to", tmp_path / "calls")
    if is_loaded:
        state, envs = vecenv.save_state(envs), build()
        vecenv.load_state(envs, state)
    assert envs.step([FAIL, FAIL])[3].all()
    assert envs.call("settings") == (_settings(3), _settings(4))
    assert (tmp_path / "calls").read_text() == "called\n"


@dataclasses.dataclass
class Config:
    level: int = 0


class Configured(Task):
    def __init__(self, fault):
        super().__init__(fault)
        self.config, self.nested, self.map = Config(), {"task": {"level": 0}}, np.zeros(100)
        self.open = set()

    def configure(self, level):
        self.config.level = self.nested["task"]["level"] = self.map[:] = level
        self.rules = Config(level)
        self.open.add(level)

    def settings(self):
        return self.config, self.nested, self.map.sum(), self.open, self.rules

    def follow(self, score):
        self.score = score

    def read(self):
        return self.score.value


@pytest.mark.parametrize("fault", FAULTS)
def test_so_are_records_sets_and_nested_values(fault):
    with vecenv.AsyncVectorEnv([lambda: Configured(fault)], on_failure="restart") as envs:
        envs.reset()
        envs.call("configure", 3)
        assert envs.step([FAIL])[3].all()
        assert envs.call("settings") == ((Config(3), {"task": {"level": 3}}, 300, {3}, Config(3)),)


def test_on_threads_the_new_env_shares_an_argument_that_the_old_one_kept():
    score = types.SimpleNamespace(value=1)
    with vecenv.ThreadVectorEnv(
        [lambda: Configured(throw(KeyError))], on_failure="restart"
    ) as envs:
        envs.reset()
        envs.call("follow", score=score)
        assert envs.step([FAIL])[3].all()
        score.value = 2
        assert envs.call("read") == (2,)


@pytest.mark.peers
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("route", ["factory", "set_attr", "call"])
def test_a_shared_network_is_still_followed_after_a_restart_and_a_load(fault, route):
    import torch

    score = torch.nn.Module()
    score.register_buffer("value", torch.zeros(()).share_memory_())

    def build():
        env = Configured(fault)
        env.score = score if route == "factory" else None
        return env

    with vecenv.AsyncVectorEnv([build], context="fork", on_failure="restart") as envs:
        envs.reset()
        if route != "factory":
            envs.call("follow", score) if route == "call" else envs.set_attr("score", score)
        before = vecenv.save_state(envs)
        assert envs.step([FAIL])[3].all()
        for value, state in enumerate((vecenv.save_state(envs), before), 1):
            vecenv.load_state(envs, state)
            score.value.fill_(value)
            assert envs.call("read") == (value,)
        assert envs.step([FAIL])[3].all()
        score.value.fill_(3)
        assert envs.call("read") == (3,)


class Maze(Task):
    layout = None

    def reset(self, **arguments):
        result = super().reset(**arguments)
        Maze.layout = Maze.layout or int(self.np_random.integers(1, 1 << 30))
        return result


def test_a_state_saved_after_a_death_has_what_the_new_envs_first_reset_set_up():
    source, target = (
        vecenv.AsyncVectorEnv([lambda: Maze(toy_envs.kill)], on_failure="restart") for _ in "ab"
    )
    with source, target:
        source.reset(seed=0)
        assert source.step([FAIL])[3].all()
        vecenv.load_state(target, vecenv.save_state(source))
        assert target.get_attr("layout") == source.get_attr("layout") != (None,)


def test_a_state_saved_after_a_death_still_knows_its_settings():
    def build(curriculum):
        env_fns = [lambda: Task(toy_envs.kill, curriculum)]
        return vecenv.AsyncVectorEnv(env_fns, context="fork", on_failure="restart")

    with build(np.zeros(3)) as source, build(np.ones(3)) as target:
        source.reset(seed=0)
        assert source.step([FAIL])[3].all()
        with pytest.raises(ValueError, match="`curriculum`: an array"):
            vecenv.load_state(target, vecenv.save_state(source))


def test_the_later_of_a_call_and_set_attr_wins():
    with vecenv.ThreadVectorEnv([lambda: Task(throw(KeyError))] * 2, on_failure="restart") as envs:
        envs.reset()
        envs.set_attr("level", 7)
        envs.call("set_level", 3)
        envs.select([0]).set_attr("level", 5)
        envs.step([FAIL, FAIL])
        assert envs.get_attr("level") == (5, 3)


@pytest.mark.peers
def test_sb3s_env_method_is_kept():
    from stable_baselines3.common.monitor import Monitor

    from vecenv.compat.sb3 import SubprocVecEnv

    envs = SubprocVecEnv([lambda: Monitor(Task(toy_envs.kill))], "fork", on_failure="restart")
    envs.reset()
    envs.env_method("set_level", 3)
    assert envs.step(np.array([FAIL]))[2].all()
    assert envs.env_method("settings") == [_settings(3)]
    envs.close()


def _normalised(fault):
    env = gymnasium.wrappers.NormalizeObservation(Task(fault))
    return gymnasium.wrappers.NormalizeReward(env)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("before", ["nothing", "NaN", "a load", "a warm start"])
@pytest.mark.filterwarnings("ignore")
def test_normalisers_keep_their_last_finite_statistics(fault, before):
    env_fns = [functools.partial(_normalised, fault)] * 2
    with vecenv.AsyncVectorEnv(env_fns, on_failure="restart") as envs:
        if before == "a warm start":
            envs.set_attr("obs_rms", envs.get_attr("obs_rms"))
        envs.reset(seed=0)
        for step in range(170):
            envs.step([step % 3] * 2)
        if before == "NaN":
            envs.step([FAIL - 1, 0])
        elif before == "a load":
            vecenv.load_state(envs, vecenv.save_state(envs))
        assert envs.step([FAIL, 0])[3].tolist() == [True, False]
        envs.step([1, 1])
        observations, rewards, *_ = envs.step([1, 1])
        assert np.abs(observations).max() < 5 and rewards[0] == pytest.approx(rewards[1], rel=0.3)
        assert envs.get_attr("obs_rms")[0].count > 100


@pytest.mark.peers
def test_a_monitor_that_would_empty_its_file_is_refused_and_the_advice_works(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    from vecenv.compat.sb3 import SubprocVecEnv, VecMonitor

    task, path = functools.partial(Task, toy_envs.kill, length=1), str(tmp_path / "monitor.csv")
    with pytest.raises(ValueError, match=r"Monitor.*empties its file.*VecMonitor"):
        SubprocVecEnv([lambda: Monitor(task(), path)], "fork", on_failure="restart")
    envs = VecMonitor(SubprocVecEnv([task], "fork", on_failure="restart"), path)
    envs.reset()
    for action in (1, 1, FAIL, 1):
        envs.step(np.array([action]))
    envs.close()
    assert len((tmp_path / "monitor.csv").read_text().splitlines()) == 2 + 4


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:.*Overwriting existing videos")
def test_earlier_videos_are_not_overwritten(tmp_path):
    def filmed():
        task = Task(throw(KeyError), length=2)
        return gymnasium.wrappers.RecordVideo(task, str(tmp_path), lambda episode: episode < 2)

    with vecenv.ThreadVectorEnv([filmed], on_failure="restart") as envs:
        envs.reset()
        for action in (1, 1, 1, 1, 1, 1):
            envs.step([action])
        before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
        for action in (FAIL, 1, 1, 1):
            envs.step([action])
    assert len(before) == 2 < len([*tmp_path.iterdir()])
    assert {path: path.stat().st_mtime_ns for path in before} == before


@pytest.mark.parametrize("route", ["closure", "partial", "nested", "set_attr"])
def test_on_threads_the_new_env_shares_what_its_predecessor_shared(route):
    curriculum, settings, fault = {"level": 0}, {"length": 50}, throw(KeyError)
    config = {"curriculum": curriculum, "length": 50}
    env_fn = {
        "closure": lambda: Task(fault, curriculum, settings["length"]),
        "partial": functools.partial(Task, fault, curriculum),
        "nested": lambda: Task(fault, **config),
        "set_attr": functools.partial(Task, fault),
    }[route]
    with vecenv.ThreadVectorEnv([env_fn] * 2, on_failure="restart") as envs:
        envs.reset()
        if route == "set_attr":
            envs.set_attr("curriculum", curriculum)
        settings["length"] = config["length"] = 60
        envs.call("promote")
        curriculum["level"] = 7
        for _ in range(2):
            assert envs.step([FAIL, 1])[3].tolist() == [True, False]
            envs.step([1, 1])
            assert all(env.curriculum is curriculum for env in envs.envs)
        assert envs.get_attr("length") == (50, 50) and curriculum == {"level": 7}


def test_workers_that_die_together_count_once():
    def lose_all():
        pids = envs.call("pid")
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        assert wait_until(lambda: all(map(is_gone, pids)), 10)
        return envs.step([1] * 4)

    with vecenv.AsyncVectorEnv([Counter] * 4, on_failure="restart", max_restarts=2) as envs:
        envs.reset()
        for _ in range(2):
            assert lose_all()[4]["restarted"].all()
        with pytest.raises(vecenv.WorkerDiedError):
            lose_all()


def test_each_failed_rebuild_counts(tmp_path):
    def build():
        with open(tmp_path / "builds", "a") as file:
            file.write("x")
        if (tmp_path / "broken").exists():
            toy_envs.kill()
        return Task(toy_envs.kill)

    with vecenv.AsyncVectorEnv([build], on_failure="restart", max_restarts=3) as envs:
        envs.reset()
        (tmp_path / "broken").touch()
        with pytest.raises(vecenv.WorkerDiedError):
            envs.step([FAIL])
    assert (tmp_path / "builds").read_text() == "x" * (1 + 3)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_state_saved_after_a_restart_has_the_infos_for_a_masked_policy(fault, mode):
    def policy(observations, infos):
        return infos["mask"].argmax(1)

    build = functools.partial(vecenv.AsyncVectorEnv, autoreset_mode=mode, on_failure="restart")
    with build([lambda: Task(fault)] * 2) as source, build([lambda: Task(fault)] * 2) as target:
        source.reset(seed=0)
        source.step([FAIL, 1])
        vecenv.load_state(target, vecenv.save_state(source))
        ours, theirs = (
            vecenv.rollout(envs, policy, 3, inputs=["infos"]) for envs in (target, source)
        )
        assert ours.actions.tolist() == theirs.actions.tolist() and ours.actions[-1].all()
