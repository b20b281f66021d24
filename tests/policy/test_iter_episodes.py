"""`iter_episodes` with `for` and `async for`, async policies, and `retries`."""

import asyncio
import contextlib
import functools
import os
import threading
import weakref

import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.policy.modes import each_autoreset
from tests.support import MODES, assert_identical, wait_until, within
from tests.toy_envs import Counter, counters, throw, uneven_counters
from vecenv import SyncVectorEnv, collect, iter_episodes


def _ones(rows):
    return np.ones(len(rows), int)


async def _ones_later(rows):
    await asyncio.sleep(0)
    return _ones(rows)


async def _gathered(stream):
    return [episode async for episode in stream]


@pytest.fixture(
    params=[
        pytest.param("threads", marks=pytest.mark.thorough),
        "processes",
        "thread pool",
        pytest.param("process pool", marks=pytest.mark.thorough),
    ]
)
def front(request):
    """Builds each kind of front that has workers, with a worker for each env."""
    cls = {
        "threads": vecenv.ThreadVectorEnv,
        "processes": vecenv.AsyncVectorEnv,
        "thread pool": functools.partial(vecenv.AsyncPool, batch_size=1, backend="thread"),
        "process pool": functools.partial(vecenv.AsyncPool, batch_size=1),
    }[request.param]
    with contextlib.ExitStack() as stack:
        yield lambda fns, **more: stack.enter_context(cls(fns, num_workers=len(fns), **more))


def assert_usable(envs):
    if isinstance(envs, vecenv.AsyncPool):
        envs.async_reset()
        envs.send([4], envs.recv()[4]["env_id"])
        assert sum(envs.recv()[1][0] for _ in range(envs.num_envs)) == 4
    else:
        envs.reset()
        assert envs.step([4] * envs.num_envs)[1].tolist() == [4] * envs.num_envs
    assert len(collect(envs, _ones, n_episode=3)) == 3


@pytest.mark.parametrize("mode", MODES)
def test_each_episode_comes_as_it_ends_and_none_is_kept(mode):
    envs, earlier = SyncVectorEnv(uneven_counters(9, 2), autoreset_mode=mode), []
    for episode in iter_episodes(envs, _ones, episode_seeds=range(4), infos=True):
        if len(earlier) == 0:
            assert envs.envs[0].state[2] == 2
        assert not any(reference() is not None for _, reference in earlier)
        earlier.append((episode.seed, weakref.ref(episode.observations)))
    assert [seed for seed, _ in earlier] == [1, 3, 0, 2]


def test_bad_arguments_are_refused_at_the_call():
    for keywords, text in [
        ({"n_episode": 1, "retries": 1}, "only with `episode_seeds`"),
        ({"episode_seeds": [0], "retries": -1}, "a count"),
        ({"episode_seeds": [0], "retries": 1}, "on_failure"),
    ]:
        with pytest.raises(ValueError, match=f"`retries`.*{text}"):
            iter_episodes(Counter(), _ones, **keywords)


@pytest.mark.parametrize("policy", [pytest.param(_ones, marks=pytest.mark.thorough), _ones_later])
def test_for_and_async_for_give_what_collect_does(backend, policy):
    def stream(function):
        return function(backend(uneven_counters(1, 4, 2)), policy, n_episode=5, infos=True)

    results = (
        stream(collect),
        [*stream(iter_episodes)],
        asyncio.run(_gathered(stream(iter_episodes))),
    )
    expected, *others = ([(e.env_id, e.observations, e.infos) for e in each] for each in results)
    assert_identical(others, [expected] * 2)


@each_autoreset
def test_leaving_early_leaves_the_envs_usable(front, mode):
    envs = front(uneven_counters(2, 5, 7), autoreset_mode=mode)

    async def main():
        async for _ in iter_episodes(envs, _ones_later, episode_seeds=range(9)):
            break
        assert_usable(envs)
        await asyncio.sleep(0.01)
        assert len(asyncio.all_tasks()) == 1

    for policy in (_ones, _ones_later):
        next(kept := iter_episodes(envs, policy, episode_seeds=range(9)))
        assert_usable(envs)
        del kept
    asyncio.run(main())


@pytest.mark.parametrize("use", ["collect", "load", "look"])
def test_the_loops_body_may_look_at_the_envs_but_not_move_them(use):
    envs = SyncVectorEnv(uneven_counters(2, 5))
    stream = iter_episodes(envs, _ones, n_episode=2)
    assert len(next(stream)) == 2
    state = vecenv.save_state(envs)
    if use == "look":
        assert [len(episode) for episode in stream] == [*envs.get_attr("length")[1:]]
        return
    vecenv.load_state(envs, state) if use == "load" else collect(envs, _ones, n_episode=1)
    with pytest.raises(ValueError, match="inside a loop over their episodes"):
        next(stream)


class Waits(Counter):
    """Its steps last until a file is there."""

    def __init__(self, folder):
        super().__init__(length=2)
        self.folder = folder

    def step(self, action):
        toy_envs.touch(self.folder / "stepping")
        assert wait_until((self.folder / "go").exists, 30)
        return super().step(action)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_the_policy_runs_on_the_callers_loop_which_goes_on_while_envs_step(front, tmp_path):
    envs, places = front([functools.partial(Waits, tmp_path)] * 2), set()

    async def policy(rows):
        places.add((asyncio.get_running_loop(), threading.current_thread()))
        return _ones(rows)

    async def main():
        task = asyncio.create_task(_gathered(iter_episodes(envs, policy, n_episode=2)))
        await until((tmp_path / "stepping").exists)
        toy_envs.touch(tmp_path / "go")
        assert len(await task) == 2
        assert places == {(asyncio.get_running_loop(), threading.current_thread())}

    asyncio.run(main())


def test_cancelling_while_envs_step_does_not_wait_for_them(front, tmp_path):
    envs = front([functools.partial(Waits, tmp_path)] * 2)

    async def main():
        task = asyncio.create_task(_gathered(iter_episodes(envs, _ones_later, n_episode=2)))
        await until((tmp_path / "stepping").exists)
        task.cancel()
        with within(20), pytest.raises(asyncio.CancelledError):
            await task
        toy_envs.touch(tmp_path / "go")
        assert_usable(envs)

    asyncio.run(main())


@pytest.mark.parametrize("how", ["cancel", "error"])
def test_cancelling_or_an_error_stops_the_policys_calls(front, how):
    envs, running = front(counters(3)), set()
    expected = 3 if isinstance(envs, vecenv.AsyncPool) else 1

    async def policy(rows):
        running.add(call := object())
        try:
            if how == "error" and len(running) == expected:
                raise KeyError
            await asyncio.sleep(600)
        finally:
            running.remove(call)

    async def main():
        task = asyncio.create_task(_gathered(iter_episodes(envs, policy, n_episode=3)))
        if how == "cancel":
            await until(lambda: len(running) == expected)
            task.cancel()
        with pytest.raises(KeyError if how == "error" else asyncio.CancelledError):
            await task
        assert not running

    asyncio.run(main())
    assert_usable(envs)


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("is_async", [False, True])
def test_on_a_pool_a_slow_call_holds_up_no_other(kind, mode, is_async):
    others = []

    async def policy(rows, env_ids, memory, starts):
        if env_ids[0]:
            others.append(env_ids[0])
        else:
            await asyncio.wait_for(until(lambda: len(others) == 12), 30)
        memory[starts] = 0
        return memory + 1, memory + 1

    with vecenv.AsyncPool(counters(3), 1, 3, backend=kind, autoreset_mode=mode) as pool:
        stream = (iter_episodes if is_async else collect)(
            pool, policy, n_episode=6, inputs=["env_ids"], memory=np.zeros(3, int)
        )
        episodes = asyncio.run(_gathered(stream)) if is_async else stream
    assert [episode.actions.tolist() for episode in episodes] == [[1, 2, 3]] * 6


class Cursed(Counter):
    """With seed 1, it fails in step `at`, or for 0 in its reset. It notes each try in a file."""

    def __init__(self, fault, at, path):
        super().__init__(length=4)
        self.fault, self.at, self.path, self.seed = fault, at, path, None

    def _strike(self, step):
        if (self.seed, step) == (1, self.at):
            with open(self.path, "a") as file:
                file.write("x")
            self.fault()

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        self._strike(0)
        return super().reset(seed=seed)

    def step(self, action):
        self._strike(self.state[2] + 1)
        return super().step(action)


def _assert_gives_up(build, fault, at, retries, path, **options):
    envs = build([functools.partial(Cursed, fault, at, path)] * 2, on_failure="restart", **options)
    episodes = collect(
        envs,
        lambda rows, infos: (_ones(rows), {"step": rows[:, 2]}),
        episode_seeds=[0, 1, 2, 3, 4],
        retries=retries,
        infos=True,
        inputs=["infos"],
        extras=True,
    )
    lost = episodes.pop(1)
    assert (lost.seed, lost.restarted, lost.truncated, len(lost)) == (1, True, True, max(at - 1, 0))
    assert lost.observations[:, 2].tolist() == list(range(at)) and len(lost.infos) == at
    assert len(lost.actions) == len(lost) and "restarted" in repr(lost)
    assert [(e.seed, len(e), e.restarted) for e in episodes] == [
        (s, 4, False) for s in (0, 2, 3, 4)
    ]
    envs.close()
    assert os.path.getsize(path) == retries + 1
    assert len(vecenv.join_episodes([lost, *episodes])) == 16 + len(lost)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("retries", [0, 2])
def test_a_task_that_always_fails_is_returned_as_far_as_it_got(tmp_path, mode, at, retries):
    path = tmp_path / "tries"
    _assert_gives_up(
        vecenv.ThreadVectorEnv, throw(KeyError), at, retries, path, autoreset_mode=mode
    )


@each_autoreset
@pytest.mark.parametrize("at", [0, 3])
def test_so_it_is_on_workers(front, tmp_path, mode, at):
    _assert_gives_up(front, throw(KeyError), at, 1, tmp_path / "tries", autoreset_mode=mode)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("is_pool", [False, True])
@pytest.mark.parametrize("fault", [toy_envs.hang, toy_envs.kill])
@pytest.mark.parametrize("count", [1, 2], ids=["beside a sound task", "alone"])
def test_and_if_it_hangs_or_kills_its_worker(tmp_path, mode, at, is_pool, fault, count):
    cls = functools.partial(vecenv.AsyncPool, batch_size=1) if is_pool else vecenv.AsyncVectorEnv
    with contextlib.ExitStack() as stack:

        def build(env_fns, **options):
            return stack.enter_context(cls(env_fns, num_workers=count, step_timeout=0.7, **options))

        _assert_gives_up(build, fault, at, 1, tmp_path / "tries", autoreset_mode=mode)


@pytest.mark.parametrize("at", [0, 1])
def test_many_such_tasks_in_a_row(tmp_path, at):
    make = functools.partial(Cursed, throw(KeyError), at, tmp_path / "tries")
    with vecenv.ThreadVectorEnv([make], on_failure="restart", max_restarts=None) as envs:
        episodes = collect(envs, _ones, episode_seeds=[1, 1, 1, 0], retries=3)
    assert [episode.restarted for episode in episodes] == [True, True, True, False]
