"""The PPO example from construction to the last update, on each vector class."""

import statistics
import time

import gymnasium

import vecenv
from benchmarks.harness import show
from examples import ppo_cartpole

CLASSES = {
    "SharedMemoryVectorEnv": [vecenv.SharedMemoryVectorEnv],
    "the same, --rollout": [vecenv.SharedMemoryVectorEnv, ppo_cartpole.step_in_the_workers],
    "Gymnasium sync": [gymnasium.vector.SyncVectorEnv],
    "Gymnasium async": [gymnasium.vector.AsyncVectorEnv],
}


def seconds_to_train(vector_class, gather=ppo_cartpole.step_in_the_caller, steps=75_000):
    start = time.perf_counter()
    with ppo_cartpole.make_envs(vector_class) as envs:
        ppo_cartpole.train(envs, steps, gather=gather)
        return time.perf_counter() - start


if __name__ == "__main__":
    seconds_to_train(gymnasium.vector.SyncVectorEnv, steps=5000)  # Torch imports much on first use.
    rounds = [{name: seconds_to_train(*how) for name, how in CLASSES.items()} for _ in range(3)]
    rows = []
    for name in CLASSES:
        seconds = statistics.median(times[name] for times in rounds)
        ratio = statistics.median(times[name] / times["SharedMemoryVectorEnv"] for times in rounds)
        rows.append((name, f"{seconds:.1f}", f"{ratio:.2f}"))
    show("PPO on CartPole x64, 75,000 steps", ("class", "seconds", "/ ours"), rows)
