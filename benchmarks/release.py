"""Today's code against an earlier commit, on the workloads of `peers`. Needs the git history."""

import argparse
import io
import pathlib
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile

import vecenv
from benchmarks.harness import Race, show
from benchmarks.workloads import WORKLOADS, factories
from vecenv._measure.timing import Stepper

CLASSES = ["SharedMemoryVectorEnv", "AsyncVectorEnv", "SyncVectorEnv"]


def import_commit(commit, folder):
    """Under another name, so that both can take turns in one process."""
    archive = subprocess.run(["git", "archive", commit, "vecenv"], capture_output=True, check=True)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for file in files.getmembers():
            if file.name.endswith(".py"):
                source = re.sub(r"\bvecenv\b", "earlier", files.extractfile(file).read().decode())
                path = pathlib.Path(folder, file.name.replace("vecenv", "earlier", 1))
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(source)
    sys.path.append(folder)
    return __import__("earlier")


def ratio(classes, env_fns, pairs):
    """Over several pairs of instances, as each has its own luck with its memory and its cores."""
    ratios = []
    for pair in range(pairs):
        order = list(enumerate(classes))[:: 1 if pair % 2 else -1]
        result = Race({at: lambda cls=cls: Stepper(cls(env_fns)) for at, cls in order}, 21, 0.03)
        ratios += [
            ours / theirs for ours, theirs in zip(result.rates[0], result.rates[1], strict=True)
        ]
    return statistics.median(ratios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="6139d94")
    parser.add_argument("--pairs", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        packages = vecenv, import_commit(arguments.commit, folder)
        rows = []
        for title, workload in WORKLOADS.items():
            rivals = ([getattr(package, name) for package in packages] for name in CLASSES)
            ratios = [ratio(classes, factories(*workload), arguments.pairs) for classes in rivals]
            rows.append((title, *(f"{each:.2f}" for each in ratios)))
    show(f"Steps per second, as a multiple of {arguments.commit}'s", ("workload", *CLASSES), rows)
