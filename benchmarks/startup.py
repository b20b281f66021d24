"""Start-up time and memory with a process per env, against Gymnasium's `AsyncVectorEnv`.

Each figure comes from a new Python, which imports only the library that it measures.
"""

import argparse
import functools
import importlib
import json
import statistics
import subprocess
import sys
import time

LIBRARIES = ("gymnasium.vector", "vecenv")
CASES = (("CartPole-v1", 8), ("CartPole-v1", 64), ("Hopper-v5", 8))


def footprint(library, env_id, num_envs, context):
    """Seconds to import the class, seconds from then to the first observations, and megabytes.

    The megabytes are the PSS of the caller and all its descendants, after 100 steps.
    """
    import gymnasium

    start = time.perf_counter()
    vector_class = importlib.import_module(library).AsyncVectorEnv
    imported = time.perf_counter()
    envs = vector_class([functools.partial(gymnasium.make, env_id)] * num_envs, context=context)
    envs.reset(seed=0)
    started = time.perf_counter()
    for _ in range(100):
        envs.step(envs.action_space.sample())

    import psutil

    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    megabytes = sum(process.memory_full_info().pss for process in processes) / 1e6
    envs.close()
    return imported - start, started - imported, megabytes


def in_new_python(*arguments):
    command = [sys.executable, "-m", "benchmarks.startup", "--one", json.dumps(arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def medians(env_id, num_envs, context, rounds):
    """The median footprint of each library, from interleaved runs."""
    runs = {library: [] for library in LIBRARIES}
    for _ in range(rounds):
        for library in LIBRARIES:
            runs[library].append(in_new_python(library, env_id, num_envs, context))
    return [list(map(statistics.median, zip(*each, strict=True))) for each in runs.values()]


def main(context="fork", rounds=5):
    from benchmarks.harness import show

    rows = []
    for env_id, num_envs in CASES:
        theirs, ours = medians(env_id, num_envs, context, rounds)
        _, their_seconds, their_megabytes = theirs
        import_seconds, seconds, megabytes = ours
        rows.append(
            (
                f"{env_id} x{num_envs}",
                f"{seconds:.3f}",
                f"{seconds / their_seconds:.2f}",
                f"{megabytes:.0f}",
                f"{megabytes / their_megabytes:.2f}",
                f"{import_seconds:.3f}",
            )
        )
    header = ("envs", "start-up s", "/ Gymnasium", "PSS MB", "/ Gymnasium", "import s")
    show(f"AsyncVectorEnv under {context}", header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", default="fork", help="the start method")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(footprint(*options.one)))
    else:
        main(options.context, options.rounds)
