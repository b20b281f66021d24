"""A loop over episodes gives whole episodes or a clear error, whatever goes on around it."""

import asyncio
import contextlib
import functools
import gc
import sys

import gymnasium
import numpy as np
import pytest

import vecenv
from tests import toy_envs
from tests.policy.test_iter_episodes import Waits, assert_usable, until
from tests.support import within
from tests.toy_envs import Counter, counters, uneven_counters
from vecenv import collect, iter_episodes

_FRONTS = {
    "sync": vecenv.SyncVectorEnv,
    "threads": vecenv.ThreadVectorEnv,
    "processes": functools.partial(vecenv.AsyncVectorEnv, num_workers=1),
    "pool": functools.partial(vecenv.AsyncPool, batch_size=1, backend="thread"),
    "gymnasium's": gymnasium.vector.SyncVectorEnv,
}
each_front = pytest.mark.parametrize("front", _FRONTS)


def _open(front, env_fns):
    return contextlib.closing(_FRONTS[front](env_fns))


def _ones(rows):
    return np.ones(len(rows), int)


async def _ones_later(rows):
    await asyncio.sleep(0.001)
    return _ones(rows)


async def _gathered(stream):
    return [episode async for episode in stream]


def _run_async_for(*arguments, **keywords):
    return asyncio.run(asyncio.wait_for(_gathered(iter_episodes(*arguments, **keywords)), 20))


def _run_for(*arguments, **keywords):
    return list(iter_episodes(*arguments, **keywords))


each_loop = pytest.mark.parametrize("loop", [collect, _run_for, _run_async_for])


class RunsOutOfTasks(Counter):
    def __init__(self):
        super().__init__()
        self.tasks = iter(range(3))

    def reset(self, **keywords):
        next(self.tasks)
        return super().reset(**keywords)


@each_front
@each_loop
def test_an_envs_spent_iterator_does_not_end_the_loop(front, loop):
    with _open(front, [RunsOutOfTasks] * 2) as envs, pytest.raises(RuntimeError) as caught:
        loop(envs, _ones, n_episode=20)
    assert isinstance(caught.value.__cause__, StopIteration)


@each_loop
@pytest.mark.parametrize("front", ["sync", "pool"])
def test_a_policys_spent_async_iterator_does_not_end_the_loop(front, loop):
    async def answers():
        for _ in range(4):
            yield [1]

    async def policy(rows):
        return await anext(source)

    source = answers()
    with _open(front, counters(1)) as envs, pytest.raises(RuntimeError, match="StopAsyncIteration"):
        loop(envs, policy, n_episode=20)


def _assert_whole(episodes, count):
    assert [episode.observations[:, 2].tolist() for episode in episodes] == [[0, 1, 2, 3]] * count


@each_front
def test_a_second_async_for_raises_and_the_first_goes_on(front):
    async def main():
        loops = [_gathered(iter_episodes(envs, _ones_later, n_episode=4)) for _ in range(2)]
        return await asyncio.gather(*loops, return_exceptions=True)

    with _open(front, counters(2)) as envs:
        first, second = asyncio.run(main())
        _assert_whole(collect(envs, _ones, n_episode=2), 2)
    _assert_whole(first, 4)
    assert isinstance(second, ValueError) and "Another `async for`" in str(second)


def test_two_tasks_cannot_await_one_stream_and_collect_cannot_cut_in():
    async def main():
        stream = iter_episodes(env, _ones_later, n_episode=2)
        task = asyncio.create_task(_gathered(stream))
        await asyncio.sleep(0)
        with pytest.raises(ValueError, match="Another `async for`"):
            await anext(stream)
        with pytest.raises(ValueError, match="Another `async for`"):
            collect(gymnasium.Wrapper(env), _ones, n_episode=1)
        return await task

    env = Counter()
    _assert_whole(asyncio.run(main()), 2)


@each_front
def test_a_second_async_for_raises_while_the_first_is_in_its_body(front):
    async def main():
        episodes = []
        async for episode in iter_episodes(envs, _ones_later, n_episode=4):
            episodes.append(episode)
            if len(episodes) == 1:
                second = _gathered(iter_episodes(envs, _ones_later, n_episode=2))
                with pytest.raises(ValueError, match="Another `async for`"):
                    await asyncio.create_task(second)
        return episodes

    with _open(front, counters(2)) as envs:
        _assert_whole(asyncio.run(main()), 4)


@pytest.mark.parametrize("in_generator", [False, True])
def test_an_async_for_that_was_left_keeps_no_loop_out(in_generator):
    async def passed_on(stream):
        async for episode in stream:
            yield episode

    async def main():
        stream = iter_episodes(envs, _ones_later, n_episode=9)
        async for _ in passed_on(stream) if in_generator else stream:
            break
        return await asyncio.create_task(_gathered(iter_episodes(envs, _ones_later, n_episode=4)))

    with _open("sync", counters(2)) as envs:
        _assert_whole(asyncio.run(main()), 4)


def test_the_body_of_the_last_episode_may_start_another_loop():
    async def main():
        async for _ in iter_episodes(envs, _ones_later, n_episode=1):
            return await asyncio.create_task(_gathered(iter_episodes(envs, _ones, n_episode=4)))

    with _open("sync", counters(2)) as envs:
        _assert_whole(asyncio.run(main()), 4)


@each_front
def test_a_loop_whose_envs_were_taken_during_its_body_raises(front):
    async def main():
        first = iter_episodes(envs, _ones_later, n_episode=9)
        await anext(first)
        second = asyncio.create_task(_gathered(iter_episodes(envs, _ones_later, n_episode=4)))
        await asyncio.sleep(0)
        with pytest.raises(ValueError, match="spoilt the episodes"):
            await anext(first)
        return await second

    with _open(front, counters(2)) as envs:
        _assert_whole(asyncio.run(main()), 4)


@pytest.mark.parametrize("front", ["sync", "processes"])
def test_a_reset_by_another_task_is_noticed(front):
    async def policy(rows):
        if rows[0, 2] == 1 and not asked.is_set():
            asked.set()
            await asyncio.sleep(0.01)
        return _ones(rows)

    async def main():
        task = asyncio.create_task(_gathered(iter_episodes(envs, policy, n_episode=2)))
        await asked.wait()
        envs.reset()
        await task

    asked = asyncio.Event()
    with _open(front, counters(2)) as envs, pytest.raises(ValueError, match="another task"):
        asyncio.run(main())


@pytest.mark.parametrize("front", ["threads", "processes", "pool"])
@pytest.mark.parametrize("how", ["twice", pytest.param("anyio", marks=pytest.mark.peers)])
def test_the_envs_are_free_at_once_however_the_loop_is_cancelled(front, how, tmp_path):
    async def consume():
        await _gathered(iter_episodes(envs, _ones_later, n_episode=2))

    async def cancel_twice():
        task = asyncio.create_task(consume())
        await until((tmp_path / "stepping").exists)
        for _ in range(2):
            task.cancel()
            await asyncio.sleep(0)
        await asyncio.wait([task])
        assert task.cancelled()

    async def move_on():
        import anyio

        with anyio.move_on_after(0.22) as scope:
            await consume()
        assert scope.cancelled_caught

    async def main():
        with within(20):
            await (cancel_twice() if how == "twice" else move_on())
        toy_envs.touch(tmp_path / "go")
        assert_usable(envs)

    with _open(front, [functools.partial(Waits, tmp_path)] * 2) as envs:
        asyncio.run(main())


@pytest.mark.parametrize("front", ["sync", "processes", "pool"])
def test_a_profile_may_open_and_close_in_the_loops_body(front):
    lengths = []
    with _open(front, uneven_counters(2, 5)) as envs, contextlib.ExitStack() as stack:
        for episode in iter_episodes(envs, _ones, n_episode=6):
            lengths.append(len(episode))
            if len(lengths) == 1:
                report = stack.enter_context(vecenv.profile(envs))
            elif len(lengths) == 4:
                stack.close()
    assert sorted(lengths) == [2, 2, 2, 5, 5, 5] and report.step_seconds.any()


@pytest.mark.parametrize("progress", [False, True])
def test_collect_leaves_no_finalizer_that_could_swallow_ctrl_c(progress):
    def note(frame, event, _):
        called.add(frame.f_code.co_name)

    envs, called = vecenv.SyncVectorEnv(counters(2)), set()
    gc.collect()
    sys.setprofile(note)
    try:
        collect(envs, _ones, n_episode=2, progress=progress)
        gc.collect()
    finally:
        sys.setprofile(None)
    assert "_ones" in called and "__del__" not in called
