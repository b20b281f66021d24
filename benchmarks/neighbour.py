"""SharedMemoryVectorEnv when it does not have the machine to itself."""

import contextlib
import subprocess
import sys
import time

import gymnasium
import psutil

import vecenv
from benchmarks.harness import Dialect, Race, show
from benchmarks.workloads import WORKLOADS, factories


@contextlib.contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def with_policy(envs, seconds):
    def step(actions):
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            pass
        envs.step(actions)

    return Dialect(envs, envs.single_action_space, envs.num_envs, step)


def against_gymnasium_sync(env_fns, is_busy, policy_seconds):
    builders = {
        "ours": lambda: with_policy(vecenv.SharedMemoryVectorEnv(env_fns), policy_seconds),
        "theirs": lambda: with_policy(gymnasium.vector.SyncVectorEnv(env_fns), policy_seconds),
    }
    with busy_process() if is_busy else contextlib.nullcontext():
        return Race(builders, rounds=15, seconds=0.15).ratio("ours", "theirs")


def idle_share(seconds=3):
    with vecenv.SharedMemoryVectorEnv(factories("CartPole-v1", 64)) as envs:
        envs.reset()
        for _ in range(1000):
            envs.step(envs.action_space.sample())
        workers = [psutil.Process(process.pid) for process in envs.processes]
        before = sum(sum(worker.cpu_times()[:2]) for worker in workers)
        time.sleep(seconds)
        return (sum(sum(worker.cpu_times()[:2]) for worker in workers) - before) / seconds


if __name__ == "__main__":
    conditions = {
        "a busy process": (True, 0),
        "a 0.3 ms policy": (False, 3e-4),
        "both": (True, 3e-4),
    }
    rows = [
        (
            title,
            *(
                f"{against_gymnasium_sync(factories(*WORKLOADS[title]), *c):.2f}"
                for c in conditions.values()
            ),
        )
        for title in ("CartPole x64", "CartPole x8", "HalfCheetah x16")
    ]
    show("SharedMemoryVectorEnv / Gymnasium sync", ("beside", *conditions), rows)
    print(f"\nIdle workers together use {idle_share():.1%} of a core.")
