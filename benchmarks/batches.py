"""Large batches by how the caller uses them, and actions as a tensor. Runs on Windows too."""

import importlib.util
from time import perf_counter

import gymnasium
import numpy as np

import vecenv
from benchmarks.harness import Dialect, Race, show
from benchmarks.workloads import FreeImages, Sleeper
from vecenv._measure.timing import Stepper


def using(envs, use):
    kept = []

    def step(actions):
        use(envs.step(actions)[0], kept)

    return Dialect(envs, envs.single_action_space, envs.num_envs, step)


def keep(batch, kept):
    kept.append(batch)
    if len(kept) == 128:
        kept.clear()


USES = {
    "reads every byte": lambda batch, _: batch.max(),
    "edits every byte": lambda batch, _: np.add(batch, 1, out=batch),
    "keeps 128 batches": keep,
}


def by_use():
    env_fns = [FreeImages] * 8
    for title, use in USES.items():
        classes = vecenv.SharedMemoryVectorEnv, vecenv.SyncVectorEnv, gymnasium.vector.SyncVectorEnv
        result = Race({c: lambda c=c, u=use: using(c(env_fns), u) for c in classes}, 9, 0.35)
        yield title, *(f"{result.ratio(cls, classes[2]):.2f}" for cls in classes[:2])


def full_hd():
    return FreeImages((1080, 1920, 3))


def against_gymnasiums_workers():
    classes = vecenv.AsyncVectorEnv, gymnasium.vector.AsyncVectorEnv
    result = Race({cls: lambda cls=cls: Stepper(cls([full_hd] * 4)) for cls in classes}, 15, 0.2)
    return f"{result.ratio(*classes):.2f}"


def tensor_actions(count):
    import torch

    actions, times = torch.zeros(count, 6), []
    with vecenv.SharedMemoryVectorEnv([lambda: Sleeper(0)] * count) as envs:
        for _ in range(5):
            start = perf_counter()
            envs.step(actions)
            times.append(perf_counter() - start)
    return count, f"{1e6 * np.median(times) / count:.0f}"


if __name__ == "__main__":
    rows = [("AsyncVectorEnv / Gymnasium async", against_gymnasiums_workers())]
    show("1080x1920 frames x4", ("comparison", "ratio"), rows)
    if importlib.util.find_spec("torch"):
        header = ("the caller", "SharedMemoryVectorEnv", "SyncVectorEnv")
        show("Images x8, against Gymnasium sync", header, list(by_use()))
        show("Actions as one tensor", ("envs", "µs per env"), [*map(tensor_actions, (400, 4000))])
