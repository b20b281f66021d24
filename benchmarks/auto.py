"""What `vectorization_mode="auto"` chooses, beside the best fixed choice."""

import time

import vecenv
from benchmarks.harness import Race, show
from benchmarks.workloads import WORKLOADS
from vecenv._measure.timing import Stepper


def compare(env_id, count):
    start = time.perf_counter()
    chosen = vecenv.make_vec(env_id, count, "auto")
    seconds = time.perf_counter() - start
    choice = f"{chosen.num_workers} workers" if hasattr(chosen, "num_workers") else "sync"
    fixed = {"sync": ("sync", {})}
    fixed.update({f"{n} workers": ("shared_memory", {"num_workers": n}) for n in (2, 4, count)})
    builders = {
        name: lambda way=way: Stepper(vecenv.make_vec(env_id, count, *way))
        for name, way in fixed.items()
    }
    result = Race({"auto": lambda: Stepper(chosen), **builders}, rounds=21)
    best = min(fixed, key=lambda name: result.ratio("auto", name))
    return choice, f"{seconds:.1f}", best, f"{result.ratio('auto', best):.2f}"


if __name__ == "__main__":
    workloads = {**WORKLOADS, "1 ms sleep x16": ("Sleeper-v0", 16)}
    rows = [(title, *compare(*workload)) for title, workload in workloads.items()]
    show("auto", ("workload", "chose", "built in s", "best fixed", "auto / best"), rows)
