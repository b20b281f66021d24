"""The caller's own CPU time per worker, which is what would bound a machine with many cores."""

import contextlib
import functools
import multiprocessing
import os
import statistics
import time
import types
from unittest import mock

from gymnasium.wrappers import RecordEpisodeStatistics

import vecenv
from benchmarks.harness import show
from benchmarks.workloads import Idle, RichInfos, factories
from vecenv._engine.workers.process import mailbox
from vecenv._measure.timing import FreeLoops

WORKERS, ENVS_PER_WORKER, WARM_UP, ROUNDS = 64, 4, 40, 100
SECONDS_FOR_ALL_REPLIES = 0.03
_ending = functools.partial(Idle, ends=2 / (WORKERS * ENVS_PER_WORKER))


class WithoutInfos(Idle):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {}

    def step(self, action):
        return *super().step(action)[:4], {}


CASES = {
    "none": (WithoutInfos, {}),
    "four floats": (Idle, {}),
    "two episodes end, with statistics": (lambda: RecordEpisodeStatistics(_ending()), {}),
    "the same, same-step autoreset": (
        lambda: RecordEpisodeStatistics(_ending()),
        {"autoreset_mode": vecenv.AutoresetMode.SAME_STEP},
    ),
    "rich infos": (lambda: RichInfos(Idle()), {}),
}


def _echo(request, reply):
    while request.acquire():
        reply.release()


class BareProcesses:
    """The least that a step could cost: one semaphore each way, and nothing else."""

    def __init__(self):
        context = multiprocessing.get_context("fork")
        self._pairs = [(context.Semaphore(0), context.Semaphore(0)) for _ in range(WORKERS)]
        self.processes = [context.Process(target=_echo, args=pair) for pair in self._pairs]
        for process in self.processes:
            process.start()

    def step_async(self, actions):
        for request, _ in self._pairs:
            request.release()

    def step_wait(self):
        for _, reply in self._pairs:
            reply.acquire()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _poll(semaphore):
    time.sleep(0.004)
    return mailbox._try_wait(semaphore)


def build(case, workers=WORKERS, wakes=True):
    """With a core each, workers spin and need no waking. Here they look now and then instead."""
    env_fn, options = CASES[case]
    waiting = mailbox._blocking if wakes else types.SimpleNamespace(sem_wait=_poll)
    with mock.patch.object(mailbox, "_blocking", waiting):
        env_fns = [env_fn] * (workers * ENVS_PER_WORKER)
        envs = vecenv.SharedMemoryVectorEnv(env_fns, workers, context="fork", **options)
    envs.reset(seed=0)
    return envs


def _microseconds(envs, actions):
    start = time.thread_time()
    envs.step_async(actions)
    sending = time.thread_time() - start
    # A caller that slept would find its caches cold. On a large machine it spins, as here.
    until = time.perf_counter() + SECONDS_FOR_ALL_REPLIES
    while time.perf_counter() < until:
        pass
    start = time.thread_time()
    envs.step_wait()
    return 1e6 * (sending + time.thread_time() - start)


def costs(contenders):
    """Each one's microseconds in each round, with the caller on a core of its own."""
    cores = os.sched_getaffinity(0)
    with contextlib.ExitStack() as stack:
        for envs in contenders:
            stack.enter_context(contextlib.closing(envs))
            for process in envs.processes:
                os.sched_setaffinity(process.pid, cores - {min(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        os.sched_setaffinity(0, {min(cores)})
        actions = [hasattr(e, "action_space") and e.action_space.sample() for e in contenders]
        rounds = [[*map(_microseconds, contenders, actions)] for _ in range(WARM_UP + ROUNDS)]
    return list(zip(*rounds[WARM_UP:], strict=True))


def main():
    bare, *ours = costs([BareProcesses(), *map(build, CASES)])
    rows = [("bare semaphores", f"{statistics.median(bare):.0f}", "1")]
    for case, own in zip(CASES, ours, strict=True):
        ratio = statistics.median(a / b for a, b in zip(own, bare, strict=True))
        rows.append((case, f"{statistics.median(own):.0f}", f"{ratio:.2f}"))
    show(f"The caller's step with {WORKERS} workers", ("infos", "µs", "/ bare"), rows)

    with contextlib.closing(FreeLoops(factories("HalfCheetah-v5", 1)[0], 1)) as loop:
        rate = statistics.median(loop.steps_per_second(0.2) for _ in range(9))
    work, rows = 1e6 * ENVS_PER_WORKER / rate, []
    for case in ("none", "four floats", "rich infos"):
        for cores in (16, 64):
            cost = statistics.median(costs([build(case, cores, wakes=False)])[0])
            # At worst, none of the caller's time overlaps with the workers'.
            rows.append((case, cores, f"{cost:.0f}", f"{cores * work / (work + cost):.1f}"))
    title = f"A projection without wake-ups, where four HalfCheetahs take {work:.0f} µs"
    show(title, ("infos", "cores", "the caller's µs", "speed-up"), rows)


if __name__ == "__main__":
    main()
