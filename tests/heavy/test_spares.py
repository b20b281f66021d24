"""`spares=k`: an env that has ended leaves its row to one that has been reset already."""

import collections
import contextlib
import functools
import multiprocessing
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

import vecenv
from tests import toy_envs
from tests.engine.test_interrupts import interrupt_after  # noqa: F401
from tests.heavy.heavy_envs import EPISODE, INDEX, LEVEL, EpisodicLifeEnv, Simulator, simulators
from tests.support import assert_identical, is_gone, play, wait_until, within

pytestmark = pytest.mark.posix

NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
each_mode = pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
each_channel = pytest.mark.parametrize("shared_memory", [True, False])
LENGTHS = (2, 2, 3, 1, 4)


class PlainLoop:
    """The manual's rule, written out for envs in this process."""

    def __init__(self, env_fns, spares, mode):
        self.envs, self.spares, self.mode = [make() for make in env_fns], spares, mode

    def reset(self, seed):
        begun = [(env, env.reset(seed=seed + at)) for at, env in enumerate(self.envs)]
        rows, self.queue = begun[: -self.spares], collections.deque(begun[-self.spares :])
        self.rows, self.ended = [env for env, _ in rows], set()
        return np.array([first[0] for _, first in rows])

    def _replace(self, row):
        self.queue.append((self.rows[row], self.rows[row].reset()))
        self.rows[row], first = self.queue.popleft()
        return first

    def step(self, actions):
        """For each row: observation, reward, terminated, info, and the last observation."""
        results, ended, self.ended = [], self.ended, set()
        for row, action in enumerate(actions):
            if row in ended:
                observation, info = self._replace(row)
                results.append((observation, 0.0, False, info, None))
                continue
            observation, reward, terminated, _, info = self.rows[row].step(action)
            last = None
            if terminated and self.mode is SAME_STEP:
                last, (observation, info) = observation, self._replace(row)
            elif terminated:
                self.ended.add(row)
            results.append((observation, reward, terminated, info, last))
        return results


def _assert_follows_the_rule(envs, loop, seed, steps):
    assert_identical(envs.reset(seed=seed)[0], loop.reset(seed))
    for step in range(steps):
        actions = (np.arange(envs.num_envs) + step) % 10
        observations, rewards, terminated, truncated, infos = envs.step(actions)
        assert not truncated.any()
        for row, expected in enumerate(loop.step(actions)):
            keys = [key for key in ("began", "t") if key in infos and infos[f"_{key}"][row]]
            last = infos["final_obs"][row] if "final_obs" in infos else None
            assert_identical((observations[row], last), (expected[0], expected[4]))
            assert (rewards[row], terminated[row]) == expected[1:3]
            assert {key: infos[key][row] for key in keys} == expected[3]


@each_mode
@each_channel
@pytest.mark.parametrize("spares", [1, 2, 4])
def test_the_spare_that_has_waited_longest_takes_the_row(mode, shared_memory, spares):
    env_fns = simulators(*LENGTHS)
    loop = PlainLoop(env_fns, spares, mode)
    with vecenv.AsyncVectorEnv(
        env_fns, shared_memory=shared_memory, autoreset_mode=mode, spares=spares
    ) as envs:
        assert envs.num_envs == len(envs.action_space) == 5 - spares
        _assert_follows_the_rule(envs, loop, seed=3, steps=25)
        _assert_follows_the_rule(envs, loop, seed=50, steps=6)


@each_mode
def test_results_do_not_depend_on_how_long_resets_take(mode):
    pauses = (0.06, 0, 0.02, 0.08, 0)
    slow = [functools.partial(Simulator, at, LENGTHS[at], pauses[at]) for at in range(5)]
    with vecenv.AsyncVectorEnv(slow, autoreset_mode=mode, spares=2) as envs:
        _assert_follows_the_rule(envs, PlainLoop(simulators(*LENGTHS), 2, mode), 0, 14)


def test_nobody_waits_for_a_spare_until_its_turn():
    hangs = functools.partial(Simulator, 1, fault=toy_envs.hang, failing_episode=0)
    envs = vecenv.AsyncVectorEnv([*simulators(3), hangs], spares=1, step_timeout=30)
    with contextlib.ExitStack() as stack, within(20):
        stack.callback(envs.close, terminate=True)
        envs.reset(seed=0)
        envs.set_attr("level", 5)
        assert envs.call("raise_level", 1) == (0,)
        assert [envs.step([0])[2][0] for _ in range(3)] == [False, False, True]
        envs.step_async([0])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.1)


@each_mode
def test_a_wait_for_a_spare_can_time_out_and_go_on(mode):
    slow = [*simulators(1), functools.partial(Simulator, 1, 5, pause=1)]
    with vecenv.AsyncVectorEnv(slow, autoreset_mode=mode, spares=1) as envs:
        envs.reset(seed=0)
        if mode is NEXT_STEP:
            envs.step([7])
        envs.step_async([7])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.05)
        observations, rewards, *_ = envs.step_wait()
    assert (observations[0, INDEX], rewards[0]) == (1, 7 if mode is SAME_STEP else 0)


def _levels_of_new_episodes(envs, count):
    steps = (envs.step([0]) for _ in range(count))
    return [int(observations[0, LEVEL]) for observations, *_ in steps]


@pytest.mark.parametrize("way", ["set_attr", "call"])
def test_a_setting_reaches_the_spares_after_their_reset(way):
    with vecenv.AsyncVectorEnv(simulators(1, 1, 1), autoreset_mode=SAME_STEP, spares=2) as envs:
        envs.reset(seed=0)
        if way == "set_attr":
            envs.set_attr("level", 4)
        else:
            assert envs.call("raise_level", 4) == (0,)
        assert _levels_of_new_episodes(envs, 6) == [0, 0, 4, 4, 4, 4]
        envs.set_attr("level", 9)
        envs.reset(options={"task": 1})
        assert _levels_of_new_episodes(envs, 2) == [9, 9]
        assert envs.get_attr("options") == ({"task": 1},)


@pytest.mark.timeout(120, method="thread")
def test_settings_reach_the_spares_after_an_interrupt(interrupt_after):  # noqa: F811
    env_fns = simulators(1, 1, pause=0.3)
    with vecenv.AsyncVectorEnv(env_fns, autoreset_mode=SAME_STEP, spares=1) as envs:
        envs.reset(seed=0)
        envs.step([0])
        envs.call("raise_level", 1)
        envs.call("raise_level", 10)
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(0.05)
            envs.step([0])
        assert envs.reset()[0][0, LEVEL] == 11
        assert _levels_of_new_episodes(envs, 1) == [11]


def test_a_last_call_reaches_the_spares_before_they_close(tmp_path):
    with vecenv.AsyncVectorEnv(simulators(2, 2, 2, pause=0.1), spares=2) as envs:
        envs.reset()
        envs.call("write", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


def test_reading_reaches_only_the_envs_in_the_rows():
    with vecenv.AsyncVectorEnv(simulators(1, 9, 9), autoreset_mode=SAME_STEP, spares=1) as envs:
        envs.reset(seed=0)
        observations = envs.step([0, 0])[0]
        assert envs.get_attr("index") == (2, 1)
        assert [frame[0, 0, 0] for frame in envs.render()] == [2, 1]
        assert_identical(envs.observations, observations)


def test_a_call_that_fails_in_the_rows_does_not_fail_again_in_a_spare():
    with vecenv.AsyncVectorEnv(simulators(1, 1), spares=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(AttributeError):
            envs.call("no_such_method")
        assert len(play(envs, 6)) == 6


@pytest.mark.parametrize(
    ("fault", "error"),
    [(toy_envs.throw(KeyError), KeyError), (toy_envs.kill, vecenv.WorkerDiedError)],
    ids=["raises", "dies"],
)
@each_channel
def test_a_spares_failure_is_raised_when_it_would_take_a_row(fault, error, shared_memory):
    env_fns = [*simulators(4), functools.partial(Simulator, 1, fault=fault, failing_episode=0)]
    with vecenv.AsyncVectorEnv(env_fns, shared_memory=shared_memory, spares=1) as envs:
        envs.reset(seed=0)
        for _ in range(4):
            envs.call("raise_level", 0)
            time.sleep(0.06)  # Long enough for a check of the workers' health.
            envs.step([0])
        with pytest.raises(error):
            envs.step([0])
        if error is KeyError:
            with pytest.raises(gymnasium.error.ResetNeeded):
                envs.step([0])
            envs.reset(seed=0)
            assert play(envs, 5)[-1][0][0, INDEX] == 1


@each_mode
@pytest.mark.parametrize("fault", ["raises", "dies", "hangs", "is killed later"])
def test_a_failed_spare_is_restarted_when_it_would_take_a_row(mode, fault, caplog):
    faults = {"raises": toy_envs.throw(KeyError), "dies": toy_envs.kill, "hangs": toy_envs.hang}
    spare = functools.partial(Simulator, 1, 9, fault=faults.get(fault), failing_episode=0)
    with vecenv.AsyncVectorEnv(
        [*simulators(3), spare],
        autoreset_mode=mode,
        spares=1,
        on_failure="restart",
        step_timeout=2 if fault == "hangs" else None,
    ) as envs:
        envs.reset(seed=0)
        envs.set_attr("level", 4)
        if fault == "is killed later":
            time.sleep(0.2)
            envs.processes[1].kill()
            assert wait_until(lambda: is_gone(envs.processes[1].pid), 10)
        play(envs, 3 if mode is NEXT_STEP else 2)
        assert not caplog.records
        observations, _, _, truncated, infos = envs.step([0])
        assert observations[0, [INDEX, 2]].tolist() == [1, 0] and infos["began"][0] == 1
        assert not truncated[0] and "restarted" not in infos and len(caplog.records) == 1
        assert envs.step([5])[1][0] == 5 and envs.get_attr("level") == (4,)


@each_mode
def test_an_env_that_is_lost_in_its_row_is_reported_and_then_replaced(mode):
    with vecenv.AsyncVectorEnv(
        simulators(9, 9), autoreset_mode=mode, spares=1, on_failure="restart"
    ) as envs:
        first = envs.reset(seed=0)[0]
        envs.processes[0].kill()
        observations, _, _, truncated, infos = envs.step([1])
        assert truncated[0] and infos["restarted"][0]
        assert_identical(infos["final_obs"][0] if mode is SAME_STEP else observations[0], first[0])
        assert envs.step([1])[0][0, [INDEX, EPISODE]].tolist() == [1, 0]


_REFUSED = {
    "a value for each row": lambda envs: envs.set_attr("level", [1, 2]),
    "arguments for each row": lambda envs: envs.call_each("raise_level", [1, 2]),
    "a seed for each row": lambda envs: envs.reset(seed=[5, 1]),
    "options for each row": lambda envs: envs.reset(options=[{"a": 1}, {"a": 2}]),
    "reset_mask": lambda envs: envs.reset(options={"reset_mask": np.array([True, False])}),
    "set_autoreset": lambda envs: envs.set_autoreset(seed=1),
    "select": lambda envs: envs.select([0]),
    "collect": lambda envs: vecenv.collect(envs, np.zeros_like, n_episode=1),
    "rollout": lambda envs: vecenv.rollout(envs, np.zeros_like, 2),
    "save_state": vecenv.save_state,
}


def test_what_ties_a_value_to_a_row_is_refused_and_changes_nothing():
    with vecenv.AsyncVectorEnv(simulators(9, 9, 9), spares=1) as envs:
        envs.reset(seed=0)
        for what, attempt in _REFUSED.items():
            with pytest.raises(ValueError, match=f"{what}.*changes its env"):
                attempt(envs)
        assert envs.step([0, 0])[0][:, [EPISODE, 2]].tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("keyword", ["spares", "recycle_after"])
@pytest.mark.parametrize(
    "build",
    [
        vecenv.SyncVectorEnv,
        vecenv.ThreadVectorEnv,
        vecenv.SharedMemoryVectorEnv,
        functools.partial(vecenv.AsyncVectorEnv, num_workers=2),
        functools.partial(vecenv.AsyncPool, batch_size=1),
    ],
)
def test_both_keywords_need_a_process_for_each_env(build, keyword):
    with pytest.raises(ValueError, match=f"`{keyword}` needs one env in each worker process"):
        build(simulators(1, 1, 1), **{keyword: 1})


@pytest.mark.parametrize("keyword", ["spares", "recycle_after"])
def test_both_keywords_refuse_episodes_that_are_lives(keyword):
    env_fns = [*simulators(1), lambda: gymnasium.Wrapper(EpisodicLifeEnv(Simulator(1)))]
    with pytest.raises(ValueError, match="Env 1 has the wrapper EpisodicLifeEnv"):
        vecenv.AsyncVectorEnv(env_fns, **{keyword: 1})


@pytest.mark.parametrize(
    ("options", "text"),
    [
        *(({"spares": count}, "from 0 to 1") for count in (2, -1, 0.5, True, "1")),
        *(({"recycle_after": count}, "positive number") for count in (0, 1.5, True)),
        ({"spares": 1, "autoreset_mode": "Disabled"}, "next-step or same-step"),
    ],
)
def test_bad_keywords_are_refused(options, text):
    with pytest.raises(ValueError, match=text):
        vecenv.AsyncVectorEnv(simulators(1, 1), **options)


def test_a_spare_with_other_spaces_is_refused():
    with pytest.raises(ValueError, match="Env 1 is a spare"):
        vecenv.AsyncVectorEnv([*simulators(1), toy_envs.Counter], spares=np.int64(1))


@pytest.mark.peers
def test_sb3_trains_with_spares_and_recycling():
    from stable_baselines3 import PPO
    from stable_baselines3.common.monitor import Monitor

    from vecenv.compat.sb3 import SubprocVecEnv

    env_fns = [lambda make=make: Monitor(make()) for make in simulators(*LENGTHS)]
    loop = PlainLoop(simulators(*LENGTHS), 2, SAME_STEP)
    with contextlib.closing(SubprocVecEnv(env_fns, "fork", spares=2, recycle_after=6)) as envs:
        envs.seed(7)
        assert_identical(envs.reset(), loop.reset(7))
        for _ in range(5):
            observations, _, dones, infos = envs.step(np.ones(3, int))
            for row, (expected, _, done, _, last) in enumerate(loop.step([1] * 3)):
                assert_identical((observations[row], bool(dones[row])), (expected, done))
                assert_identical(infos[row].get("terminal_observation"), last)
        assert envs.env_method("raise_level", 1, indices=[2]) == [loop.rows[2].index]
        assert envs.env_is_wrapped(Monitor) == [True] * 3 and envs.has_attr("level")
        with pytest.raises(ValueError, match="some of the rows"):
            envs.set_attr("level", 1, indices=[0])
        model = PPO("MlpPolicy", envs, n_steps=32, batch_size=32, n_epochs=1).learn(96)
    assert {episode["l"] for episode in model.ep_info_buffer} == set(LENGTHS)
