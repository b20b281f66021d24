"""Envs whose methods are `async def`."""

import asyncio
import contextlib
import contextvars
import functools
import gc
import multiprocessing
import random
import signal
import threading
import time

import anyio
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.support import MODES, assert_identical, assert_same_rollout, run_script
from tests.toy_envs import Counter, Sampler

_SPACE = spaces.Dict({"position": spaces.Box(0, 1, (2,)), "name": spaces.Text(4)})


class Dawdles(Sampler):
    """Finishes in another order than it began."""

    async def _dawdle(self):
        for _ in range(np.random.randint(4)):
            await asyncio.sleep(0)

    async def reset(self, **arguments):
        await self._dawdle()
        return super().reset(**arguments)

    async def step(self, action):
        await self._dawdle()
        return super().step(action)


class Waits(Counter):
    """Action 9 never returns, 8 ignores its cancellation for a while, and 7 raises."""

    cancelled = 0

    async def step(self, action):
        try:
            await asyncio.sleep(600 if action >= 8 else 0)
        except asyncio.CancelledError:
            self.cancelled += 1
            if action != 8:
                raise
            await asyncio.sleep(0.4)
        if action == 7:
            raise KeyError("seven")
        return super().step(action)

    async def loop(self):
        return id(asyncio.get_running_loop())

    async def close(self):
        await asyncio.sleep(0)
        self.closes += 1


gymnasium.register("Waits-v0", Waits)


def _waiting(count):
    return [functools.partial(Waits, index, 99) for index in range(count)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "space", [_SPACE, _SPACE["name"], _SPACE["position"]], ids=["dict", "text", "box"]
)
def test_the_results_are_those_without_async(backend, mode, space):
    plain, waiting = (functools.partial(cls, space, space) for cls in (Sampler, Dawdles))
    envs = backend([waiting, waiting, plain, waiting], autoreset_mode=mode)
    peer = gymnasium.vector.SyncVectorEnv([plain] * 4, autoreset_mode=mode)
    assert assert_same_rollout(envs, peer, 25)


class Meets(Counter):
    """No method returns before all the envs of its worker are in it."""

    inside = 0

    async def meet(self):
        Meets.inside += 1
        target = -(-Meets.inside // 50) * 50
        while Meets.inside < target:
            await asyncio.sleep(0)
        return self.index

    async def reset(self, **arguments):
        await self.meet()
        return super().reset(**arguments)

    async def step(self, action):
        await self.meet()
        return super().step(action)


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("cls", ["SyncVectorEnv", "SharedMemoryVectorEnv", "ThreadVectorEnv"])
def test_the_envs_of_a_worker_wait_together(cls, mode):
    workers = {} if cls == "SyncVectorEnv" else {"num_workers": 1}
    with getattr(vecenv, cls)([Meets] * 50, autoreset_mode=mode, **workers) as envs:
        envs.reset()
        assert sum(envs.step([1] * 50)[2].sum() for _ in range(8)) == 100
        assert envs.call("meet") == (0,) * 50
        assert vecenv.rollout(envs, lambda rows: [1] * 50, 4).terminated.any()


def test_one_loop_lives_as_long_as_the_envs(backend):
    envs = backend(_waiting(4))
    loops = envs.call("loop")
    envs.step([1] * 4)
    assert envs.call("loop") == loops and (loops[0] == loops[1] or not backend.is_packed)


def test_an_async_factory_and_an_async_close():
    async def build():
        await asyncio.sleep(0)
        return Waits()

    with vecenv.SyncVectorEnv([build] * 2) as envs:
        assert envs.step([1, 2])[1].tolist() == [1, 2]
    assert [env.closes for env in envs.envs] == [1, 1]


@pytest.mark.everywhere
def test_under_the_callers_own_loop(backend):
    async def notebook():
        with backend(_waiting(2)) as envs:
            envs.reset()
            await asyncio.sleep(0)
            return envs.step([1, 2])[1].tolist()

    assert asyncio.run(notebook()) == [1, 2]


def test_an_exception_names_its_env(backend):
    envs = backend(_waiting(3))
    with pytest.raises(KeyError, match="seven") as caught:
        envs.step([1, 7, 1])
    assert "env 1" in caught.value.__notes__[0]


@pytest.mark.parametrize("action", [8, 9])
@pytest.mark.parametrize(
    "cls",
    ["AsyncVectorEnv", "ThreadVectorEnv", pytest.param("RayVectorEnv", marks=pytest.mark.ray)],
)
def test_an_overrun_costs_that_env_alone(cls, action, caplog):
    build = functools.partial(getattr(vecenv, cls), _waiting(3), num_workers=1, step_timeout=0.3)
    with build(on_failure="restart") as envs:
        envs.reset()
        pids = envs.call("pid")
        _, rewards, _, truncated, _ = envs.step([1, action, 2])
        assert (rewards.tolist(), truncated.tolist()) == ([1, 0, 2], [False, True, False])
        assert "env 1 overran" in caplog.text and "in step\n" in caplog.text
        envs.step([1, 1, 1])
        envs.call("run", lambda: asyncio.sleep(0.5))  # The stubborn one wakes meanwhile.
        observations = envs.reset(options={"reset_mask": np.arange(3) == 0})[0]
        assert observations[1:, 2:].tolist() == [[0, 0], [2, 1]] and envs.call("pid") == pids
    with build() as envs:
        with pytest.raises(multiprocessing.TimeoutError, match="env 1 overran"):
            envs.step([1, action, 2])
        assert envs.get_attr("cancelled") == (0, 1, 0)


def test_envs_that_were_kept_from_the_loop_have_not_overrun():
    class Hogs(Waits):
        async def step(self, action):
            end = time.thread_time() + 0.15 * (action == 9)
            while time.thread_time() < end:
                pass
            for _ in range(5):
                await asyncio.sleep(0)
            return await super().step(action)

    with vecenv.ThreadVectorEnv([Hogs] * 3, 1, step_timeout=0.1, on_failure="restart") as envs:
        assert envs.step([1, 9, 2])[3].tolist() == [False, True, False]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer signals here")
@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("in_notebook", [False, True])
def test_ctrl_c_cancels_what_waits(in_notebook):
    def use():
        envs = vecenv.SyncVectorEnv(_waiting(2))
        previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            envs.step([9, 9])
        signal.signal(signal.SIGALRM, previous)
        envs.reset()
        with contextlib.closing(envs):
            return envs.step([1, 2])[1].tolist(), envs.get_attr("cancelled")

    async def notebook():
        return use()

    assert (asyncio.run(notebook()) if in_notebook else use()) == ([1, 2], (1, 1))


@pytest.mark.parametrize(
    "env_fn",
    [
        lambda: gymnasium.wrappers.TimeLimit(Waits(), 5),
        functools.partial(gymnasium.make, gymnasium.spec("Waits-v0")),
    ],
)
def test_a_wrapper_that_cannot_await(backend, env_fn):
    with pytest.raises(TypeError, match=r"env 0 is `async def`.*cannot await.*Wrap the vector env"):
        backend([env_fn])


@pytest.mark.parametrize("mode", ["sync", "auto"])
def test_make_vec_collect_and_a_pool(mode):
    with vecenv.make_vec("Waits-v0", 2, mode) as envs:
        (episode,) = vecenv.collect(envs, lambda rows: [1] * len(rows), episode_seeds=[0])
    with vecenv.AsyncPool([Waits] * 2, 1, backend="thread") as pool:
        (other,) = vecenv.collect(pool, lambda rows: [1] * len(rows), episode_seeds=[0])
    assert_identical(episode.observations, other.observations)


def _keep_stepping(envs):
    for _ in range(10_000):
        envs.step([1] * envs.num_envs)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="no timer signals here")
@pytest.mark.timeout(60, method="thread")
@pytest.mark.parametrize("error_class", [KeyboardInterrupt, ValueError])
def test_an_interrupt_at_any_moment_leaves_no_step_running(error_class):
    def handler(*_):
        raise error_class

    envs, moments = vecenv.SyncVectorEnv(_waiting(16)), random.Random(0)
    envs.step([1] * 16)
    previous = signal.signal(signal.SIGALRM, handler)
    gc.disable()
    try:
        for _ in range(150):
            with pytest.raises(error_class):
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, 3e-3))
                _keep_stepping(envs)
            envs.reset()
            assert envs.step([2] * 16)[0][:, 2:].tolist() == [[1, 2]] * 16
    finally:
        gc.enable()
        signal.signal(signal.SIGALRM, previous)
        envs.close()


def test_an_attribute_that_is_a_task_is_not_waited_for():
    class Beats(Counter):
        async def reset(self, **arguments):
            self.heartbeat = asyncio.create_task(asyncio.sleep(600))
            return super().reset(**arguments)

    with vecenv.SyncVectorEnv([Beats]) as envs:
        envs.reset()
        (heartbeat,) = envs.get_attr("heartbeat")
    assert heartbeat.cancelled()


_LEVEL = contextvars.ContextVar("level", default=None)


class Scoped(Counter):
    """Sets a context variable and enters a task group in `reset`, and leaves that in `close`."""

    async def reset(self, **arguments):
        _LEVEL.set(self.index)
        self.group = await anyio.create_task_group().__aenter__()
        self.group.start_soon(anyio.sleep_forever)
        self.thread = threading.get_ident()
        return super().reset(**arguments)

    async def step(self, action):
        info = {"level": _LEVEL.get(), "moved": threading.get_ident() != self.thread}
        return *super().step(action)[:4], info

    async def close(self):
        self.group.cancel_scope.cancel()
        await self.group.__aexit__(None, None, None)


@pytest.mark.parametrize("in_notebook", [False, True])
@pytest.mark.everywhere
def test_an_env_stays_in_one_task_on_one_thread(backend, in_notebook):
    envs = backend([functools.partial(Scoped, index) for index in range(3)])
    envs.reset()

    def use():
        with envs:
            return [envs.step([1] * 3)[4] for _ in "ab"][-1]

    async def notebook():
        return use()

    infos = asyncio.run(notebook()) if in_notebook else use()
    assert (infos["level"].tolist(), infos["moved"].any()) == ([0, 1, 2], False)


@pytest.mark.parametrize(
    "change",
    [
        "import nest_asyncio; nest_asyncio.apply()",
        "loop.set_task_factory(getattr(asyncio, 'eager_task_factory', None))",
    ],
)
def test_a_changed_asyncio_still_gives_the_right_rows(tmp_path, change):
    body = f"""
        import asyncio

        class Changes(Counter):
            async def reset(self, **arguments):
                loop = asyncio.get_running_loop()
                {change}
                return super().reset(**arguments)

            async def step(self, action):
                if action % 2:
                    await asyncio.sleep(0)
                return super().step(action)

        def use():
            envs = vecenv.SyncVectorEnv([Changes] * 2)  # It is dropped unclosed, and says nothing.
            envs.reset()
            print([envs.step([action, 3])[0][:, 3].tolist() for action in (1, 2)])

        async def notebook():
            use()

        use()
        use()
        asyncio.run(notebook())
        import gc; gc.collect()
    """
    result = run_script(tmp_path, body)
    assert (result.stdout, result.stderr) == ("[[1.0, 3.0], [2.0, 3.0]]\n" * 3, "")


def test_a_plain_step_may_return_a_future():
    class Delegates(Counter):
        async def reset(self, **arguments):
            self.loop = asyncio.get_running_loop()
            return super().reset(**arguments)

        def step(self, action):
            return self.loop.run_in_executor(None, super().step, action)

    with vecenv.SyncVectorEnv([Delegates]) as envs:
        envs.reset()
        assert envs.step([2])[1].tolist() == [2]
