"""`recycle_after=n`: an env gets a new process after every n episodes, and no row shows it."""

import asyncio
import functools
import gc
import multiprocessing
import socket
import time

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.vector import AutoresetMode

import vecenv
from tests import toy_envs
from tests.heavy.heavy_envs import DRAW, EPISODE, INDEX, LEVEL, STEP, Server, Simulator, simulators
from tests.support import MODES, assert_identical, is_gone, play, run_script
from vecenv._heavy.recycling import CarryOver

pytestmark = pytest.mark.posix

SAME_STEP = AutoresetMode.SAME_STEP


def _run(env_fns, steps=16, seed=0, **options):
    with vecenv.AsyncVectorEnv(env_fns, **options) as envs:
        return [envs.reset(seed=seed), *play(envs, steps)]


def _without_what_starts_afresh(value):
    if isinstance(value, dict):
        return {key: _without_what_starts_afresh(item) for key, item in value.items()}
    if isinstance(value, tuple | list) or getattr(value, "dtype", None) == "O":
        return [_without_what_starts_afresh(item) for item in value]
    is_observation = np.shape(value)[-1:] == (5,)
    return value[..., [INDEX, STEP, LEVEL]] if is_observation else value


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("shared_memory", [True, False])
def test_no_step_shows_a_recycling_and_nothing_is_logged_or_counted(mode, shared_memory, caplog):
    options = {"autoreset_mode": mode, "shared_memory": shared_memory}
    env_fns = simulators(1, 2, 3)
    recycled = _run(env_fns, recycle_after=2, on_failure="restart", max_restarts=0, **options)
    plain = _run(env_fns, **options)
    assert_identical(*map(_without_what_starts_afresh, (recycled, plain)))
    episodes = np.array([result[0][:, EPISODE] for result in recycled])
    assert_identical(episodes, np.array([result[0][:, EPISODE] % 2 for result in plain]))
    assert not caplog.records


def test_a_seeded_run_repeats_and_a_new_env_does_not_replay_the_old_one():
    run = functools.partial(_run, simulators(2), 8, autoreset_mode=SAME_STEP, recycle_after=1)
    first = run()
    assert_identical(run(), first)
    assert len({result[0][0, DRAW] for result in first}) == len(first)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_a_new_env_keeps_its_settings_and_gets_a_seed_and_options(context):
    with vecenv.AsyncVectorEnv(simulators(1), context=context, recycle_after=1) as envs:
        envs.reset(seed=0)
        envs.set_attr("level", 4)
        envs.call("raise_level", 3)
        envs.set_autoreset(seed=77, options={"task": 2})
        (old,) = envs.get_attr("pid")
        assert play(envs, 2)[-1][0][0, LEVEL] == 7
        assert is_gone(old)
        assert envs.get_attr("seeds") == ([77],) and envs.get_attr("options") == ({"task": 2},)
        play(envs, 2)
        assert envs.get_attr("seeds")[0] not in ([77], [None])


def test_episodes_that_the_user_resets_count_too_and_keep_their_seed():
    with vecenv.AsyncVectorEnv(simulators(99), recycle_after=2) as envs:
        pids = []
        for seed in range(5):
            envs.reset(seed=seed)
            envs.reset(seed=seed)  # An episode with no step does not count.
            envs.step([0])
            pids += envs.get_attr("pid")
        assert envs.get_attr("seeds") == ([4, 4],)
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == [2, 2, 1]


def test_the_old_env_is_closed_and_its_port_is_free_before_the_new_one_is_built(
    tmp_path, monkeypatch
):
    monkeypatch.setattr("vecenv._heavy.recycling._SECONDS_TO_END", 0.05)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    env_fn, log = lambda: Server(port, tmp_path / "log"), tmp_path / "log"
    envs = vecenv.AsyncVectorEnv([env_fn], context="fork", recycle_after=1)
    envs.reset(seed=0)
    pids = []
    for _ in range(3):
        (pid,), (child,) = envs.get_attr("pid"), envs.get_attr("child")
        pids.append(str(pid))
        play(envs, 3)
        assert is_gone(pid) and is_gone(child) and log.read_text().split() == pids
    envs.close(terminate=True)


class Leaky(Simulator):
    leaked = []

    def reset(self, **keywords):
        self.leaked.append(np.ones(1 << 20))
        return super().reset(**keywords)


def test_what_an_env_queues_or_leaves_to_a_thread_is_not_lost(tmp_path):
    body = """
        import multiprocessing, threading, time

        queue = multiprocessing.get_context("fork").Queue()

        class Reports(Counter):
            def close(self):
                queue.put(bytes(1 << 20))  # More than a pipe holds.
                threading.Timer(0.2, queue.put, [b"late"]).start()

        def read_slowly():
            time.sleep(1)
            print([len(queue.get(timeout=20)) for _ in range(2)])

        envs = vecenv.AsyncVectorEnv([lambda: Reports(length=1)], recycle_after=1, context="fork")
        envs.reset()
        envs.step([0])
        threading.Thread(target=read_slowly).start()
        envs.step([0])
        envs.close(terminate=True)
    """
    result = run_script(tmp_path, body)
    assert result.stdout == "[1048576, 4]\n", result.stderr


def test_a_leak_lives_no_longer_than_its_process():
    with vecenv.AsyncVectorEnv(
        [lambda: Leaky(0, 1)], autoreset_mode=SAME_STEP, recycle_after=3
    ) as envs:
        envs.reset(seed=0)
        gc.collect()  # Or an earlier test's garbage might close its descriptors meanwhile.
        descriptors, counts = psutil.Process().num_fds(), []
        for _ in range(12):
            envs.step([0])
            counts.append(len(envs.get_attr("leaked")[0]))
        assert max(counts) == 3 and psutil.Process().num_fds() == descriptors


def test_normalisers_keep_their_exact_statistics():
    def env_fn():
        return gymnasium.wrappers.NormalizeReward(Simulator(0, 40))

    def statistics(**options):
        with vecenv.AsyncVectorEnv([env_fn], **options) as envs:
            envs.reset(seed=0)
            play(envs, 41)
            return vars(envs.get_attr("return_rms")[0])

    assert_identical(statistics(recycle_after=1), statistics())


class AsyncSimulator(Simulator):
    async def step(self, action):
        await asyncio.sleep(0)
        return super().step(action)


def test_an_async_env_is_recycled():
    results = _run([lambda: AsyncSimulator(0, 2)], 4, autoreset_mode=SAME_STEP, recycle_after=1)
    assert [result[2][0] for result in results[1:]] == [False, True, False, True]
    assert results[-1][4]["final_obs"][0][[EPISODE, STEP]].tolist() == [0, 2]


@pytest.mark.parametrize("fault", [toy_envs.throw(KeyError), toy_envs.kill], ids=["raises", "dies"])
def test_a_close_that_fails_is_logged_and_stops_nothing(fault, caplog):
    envs = vecenv.AsyncVectorEnv([lambda: toy_envs.Faulty(0, fault, "close", 1)], recycle_after=1)
    envs.reset(seed=0)
    assert not any(result[3][0] for result in play(envs, 3))
    assert "`close` of env 0 failed" in caplog.text
    envs.close(terminate=True)


@pytest.mark.parametrize("on_failure", ["raise", "restart"])
def test_a_factory_that_fails_at_a_recycling_is_a_failure_like_any_other(tmp_path, on_failure):
    def env_fn():
        (tmp_path / f"{len(list(tmp_path.iterdir()))}").touch()
        if len(list(tmp_path.iterdir())) == 2:
            raise KeyError("no licence")
        return Simulator(0, 1)

    with vecenv.AsyncVectorEnv([env_fn], recycle_after=1, on_failure=on_failure) as envs:
        envs.reset(seed=0)
        envs.step([0])
        if on_failure == "raise":
            with pytest.raises(KeyError, match="no licence"):
                envs.step([0])
        else:
            assert envs.step([0])[4]["restarted"][0]
            assert play(envs, 2)[-1][2][0]


def test_a_step_that_is_abandoned_during_a_recycling_does_not_come_back(monkeypatch):
    carry_over = CarryOver.run

    def slowly(*arguments):
        time.sleep(0.5)
        return carry_over(*arguments)

    monkeypatch.setattr(CarryOver, "run", slowly)
    options = {"autoreset_mode": SAME_STEP, "recycle_after": 1, "context": "fork"}
    with vecenv.AsyncVectorEnv(simulators(2), **options) as envs:
        (lane,) = envs._pool.core.scheduler.lanes
        envs.reset(seed=0)
        envs.step([0])
        envs.step_async([0])
        # Give up at the moment when the new env is being told of its predecessor's last step.
        while True:
            with pytest.raises(multiprocessing.TimeoutError):
                envs.step_wait(timeout=0)
            if isinstance(lane.order.request, CarryOver):
                break
        envs.reset(seed=0)
        observations, _, terminated, truncated, _ = envs.step([0])
    assert observations[0, STEP] == 1 and not (terminated | truncated).any()


def test_recycling_alone_does_not_restart_a_failed_env():
    with vecenv.AsyncVectorEnv(simulators(9), recycle_after=1) as envs:
        envs.reset(seed=0)
        envs.processes[0].kill()
        with pytest.raises(vecenv.WorkerDiedError):
            envs.step([0])


@pytest.mark.parametrize("mode", MODES[:2])
def test_spares_are_recycled_too_and_runs_repeat(mode):
    env_fns, options = simulators(1, 2, 3, 2), {"autoreset_mode": mode, "spares": 2}
    recycled = _run(env_fns, recycle_after=2, **options)
    assert_identical(*map(_without_what_starts_afresh, (recycled, _run(env_fns, **options))))
    assert max(result[0][:, EPISODE].max() for result in recycled) == 1
    assert_identical(_run(env_fns, recycle_after=2, **options), recycled)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("retries", [None, 1])
def test_collect_gives_each_episode_its_seed(mode, retries):
    def draws(**options):
        with vecenv.AsyncVectorEnv(
            simulators(2) * 2, autoreset_mode=mode, on_failure="restart", **options
        ) as envs:
            episodes = vecenv.collect(
                envs, lambda rows: [0] * len(rows), episode_seeds=range(6), retries=retries
            )
        return [episode.observations[:, DRAW] for episode in episodes]

    assert_identical(draws(recycle_after=1), draws())


def test_a_resumed_run_recycles_at_the_same_episodes():
    build = functools.partial(vecenv.AsyncVectorEnv, simulators(1, 2), recycle_after=2)
    with build() as source, build() as target:
        source.reset(seed=0)
        play(source, 7)
        vecenv.load_state(target, vecenv.save_state(source))
        assert_identical(play(target, 12), play(source, 12))


def test_a_rollout_is_refused():
    with vecenv.AsyncVectorEnv(simulators(1), recycle_after=1) as envs:
        envs.reset(seed=0)
        with pytest.raises(ValueError, match="`recycle_after` ends"):
            vecenv.rollout(envs, lambda rows: [0], 4)


@pytest.mark.peers
def test_a_monitors_file_is_refused_and_no_film_is_overwritten(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    with pytest.raises(ValueError, match="VecMonitor"):
        vecenv.AsyncVectorEnv([lambda: Monitor(Simulator(0), str(tmp_path))], recycle_after=1)

    def filmed():
        return gymnasium.wrappers.RecordVideo(Simulator(0), tmp_path / "films", lambda _: True)

    _run([filmed], 8, recycle_after=1)
    assert len(list((tmp_path / "films").iterdir())) == 3
