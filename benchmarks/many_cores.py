"""The caller's own CPU time per worker, which is what would bound a machine with many cores."""

import contextlib
import multiprocessing
import statistics
import time

import vecenv
from benchmarks.harness import show
from benchmarks.stepping import SUPERVISED
from benchmarks.workloads import factories
from vecenv._measure.timing import FreeLoops

WORKERS, ENVS_PER_WORKER, ROUNDS = 64, 4, 60
SECONDS_FOR_ALL_REPLIES = 0.1


def _echo(request, reply):
    while request.acquire():
        reply.release()


class BareProcesses:
    """The least that a step could cost: one semaphore each way, and nothing else."""

    def __init__(self):
        context = multiprocessing.get_context("fork")
        self._pairs = [(context.Semaphore(0), context.Semaphore(0)) for _ in range(WORKERS)]
        self._processes = [context.Process(target=_echo, args=pair) for pair in self._pairs]
        for process in self._processes:
            process.start()

    def step_async(self, actions):
        for request, _ in self._pairs:
            request.release()

    def step_wait(self):
        for _, reply in self._pairs:
            reply.acquire()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def microseconds_per_worker(envs, actions):
    start = time.thread_time()
    envs.step_async(actions)
    sending = time.thread_time() - start
    time.sleep(SECONDS_FOR_ALL_REPLIES)
    start = time.thread_time()
    envs.step_wait()
    return 1e6 * (sending + time.thread_time() - start) / WORKERS


if __name__ == "__main__":
    env_fns = factories("HalfCheetah-v5", WORKERS * ENVS_PER_WORKER)
    with contextlib.closing(FreeLoops(env_fns[0], 1)) as loop:
        rate = statistics.median(loop.steps_per_second(0.2) for _ in range(9))
    work = 1e6 * ENVS_PER_WORKER / rate
    with contextlib.ExitStack() as stack:
        contenders = {"bare semaphores": stack.enter_context(contextlib.closing(BareProcesses()))}
        for name, options in (("plain step", {}), ("supervised step", SUPERVISED)):
            envs = stack.enter_context(vecenv.SharedMemoryVectorEnv(env_fns, WORKERS, **options))
            contenders[name] = envs
            envs.reset(seed=0)
        actions = envs.action_space.sample()
        rounds = [
            [microseconds_per_worker(each, actions) for each in contenders.values()]
            for _ in range(ROUNDS)
        ]
    rows = []
    for at, name in enumerate(contenders):
        cost = statistics.median(costs[at] for costs in rounds)
        ratios = (statistics.median(costs[at] / costs[base] for costs in rounds) for base in (0, 1))
        # At worst, none of the caller's time overlaps with the workers'.
        bounds = (cores * work / (work + cores * cost) for cores in (16, 64))
        rows.append(
            (name, f"{cost:.1f}", *(f"{r:.2f}" for r in ratios), *(f"{b:.1f}" for b in bounds))
        )
    header = ("", "µs per worker", "/ bare", "/ plain", "bound at 16 cores", "bound at 64 cores")
    show(f"A worker's {ENVS_PER_WORKER} envs take {work:.0f} µs", header, rows)
