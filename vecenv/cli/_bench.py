"""Measure an env's steps per second on each backend, and say which is fastest."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import os
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from tqdm import tqdm

import vecenv
from vecenv._engine import usable_cores
from vecenv._measure.neighbours import faithful_modes
from vecenv._measure.timing import FreeLoops, Stepper, interleave
from vecenv._wording import import_extra
from vecenv.cli._options import positive, positive_integers
from vecenv.cli._target import Target, find_target

_ROUNDS = 5
_MOST_ENVS = 65_536
_MOST_PROCESSES = 256
"""Classes that need a process per env are left out above this many envs."""
_CLASSES = {
    "shared_memory": "SharedMemoryVectorEnv",
    "async": "AsyncVectorEnv",
    "thread": "ThreadVectorEnv",
    "sync": "SyncVectorEnv",
}
LIMIT = "limit"
_UNFAITHFUL = "These modes are left out, because there the env does not do what it does alone"


class _Backend(NamedTuple):
    """One contender of the benchmark."""

    name: str
    library: Any
    mode: str
    keywords: dict[str, Any]

    @property
    def class_path(self) -> str:
        return _CLASSES[self.mode] if self.library is vecenv else f"vector.{_CLASSES[self.mode]}"

    def build(self, target: Target, num_envs: int) -> Any:
        vector_class = functools.reduce(getattr, self.class_path.split("."), self.library)
        return vector_class([target] * num_envs, **self.keywords)

    def code(self, target: Target, num_envs: int) -> str:
        if target.spec and not target.kwargs:
            keywords = f", vector_kwargs={self.keywords!r}" if self.keywords else ""
            call = f"make_vec({target.text!r}, {num_envs=}, vectorization_mode={self.mode!r}"
        else:
            keywords = "".join(f", {key}={value}" for key, value in self.keywords.items())
            call = f"{self.class_path}([lambda: {target.code()}] * {num_envs}"
        return f"envs = {self.library.__name__}.{call}{keywords})"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--num-envs", type=positive(int), default=16, help="envs per batch (default: 16)")
    add(
        "-w",
        "--num-workers",
        type=positive_integers,
        default=[],
        help="packed workers, or numbers to compare, as in 1,2,4 (default: cores)",
    )
    add(
        "-d",
        "--duration",
        type=positive(float),
        default=1.0,
        help="seconds per backend (default: 1)",
    )
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=Path, metavar="FILE", help="also draw throughput against the number of envs")


def run(arguments: argparse.Namespace) -> int:
    num_envs, num_workers = arguments.num_envs, arguments.num_workers
    if num_envs > _MOST_ENVS:
        raise ValueError(f"--num-envs is limited to {_MOST_ENVS}.")
    if num_workers and max(num_workers) > num_envs:
        raise ValueError(f"--num-workers {max(num_workers)} is more than the {num_envs} envs.")
    counts = [num_envs]
    if arguments.plot:
        import_extra("matplotlib", "plot")
        from vecenv.cli import _plot

        _plot.check_path(arguments.plot)
        counts = sorted({2**power for power in range(num_envs.bit_length())} | {num_envs})

    turns = sum(len(_backends(count, num_workers)) + 1 for count in counts) * _ROUNDS
    with _envs_print_to_stderr():
        target = find_target(arguments.env_id, arguments.kwargs)
        modes = {"shared_memory", "sync", "thread"}
        # A bad env fails here, before the progress bar.
        if left_out := modes - faithful_modes(target, modes, {}):
            print(f"{_UNFAITHFUL}: {', '.join(sorted(left_out))}.", file=sys.stderr)
        with tqdm(total=turns, unit="run", leave=False, disable=None) as bar:
            curve = {n: _measure(target, n, left_out, arguments, bar.update) for n in counts}

    rates = curve[num_envs]
    fastest = max(_backends(num_envs, num_workers), key=lambda backend: rates.get(backend.name, 0))
    report = {
        "env_id": arguments.env_id,
        "num_envs": num_envs,
        "cores": usable_cores(),
        "steps_per_second": rates,
        "fastest": fastest.name,
        "code": fastest.code(target, num_envs),
    }
    if arguments.plot:
        _plot.draw(arguments.plot, arguments.env_id, curve, LIMIT)
        report["steps_per_second_by_num_envs"] = curve
    print(json.dumps(report, indent=2) if arguments.json else _table(report))
    return 0


@contextlib.contextmanager
def _envs_print_to_stderr() -> Iterator[None]:
    """Simulators write banners to descriptor 1, which would spoil the JSON."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _backends(num_envs: int, num_workers: list[int]) -> list[_Backend]:
    def packed(mode: str, default: dict[str, int]) -> list[_Backend]:
        name = f"vecenv.{_CLASSES[mode]}"
        if len(num_workers) > 1:
            return [
                _Backend(f"{name}, {n} worker{'s' * (n > 1)}", vecenv, mode, {"num_workers": n})
                for n in num_workers
                if n <= num_envs
            ]
        keywords = {"num_workers": min(num_workers[0], num_envs)} if num_workers else default
        return [_Backend(name, vecenv, mode, keywords)]

    backends = [
        *packed("shared_memory", {}),
        _Backend("vecenv.AsyncVectorEnv", vecenv, "async", {}),
        *packed("thread", {"num_workers": min(usable_cores(), num_envs)}),
        _Backend("vecenv.SyncVectorEnv", vecenv, "sync", {}),
        _Backend("gymnasium AsyncVectorEnv", gymnasium, "async", {}),
        _Backend("gymnasium SyncVectorEnv", gymnasium, "sync", {}),
    ]
    return [b for b in backends if b.mode != "async" or num_envs <= _MOST_PROCESSES]


def _measure(
    target: Target,
    num_envs: int,
    left_out: set[str],
    arguments: argparse.Namespace,
    progress: Any,
) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Any] = {
            LIMIT: stack.enter_context(contextlib.closing(FreeLoops(target)))
        }
        for backend in _backends(num_envs, arguments.num_workers):
            if backend.mode in left_out:
                continue
            try:
                envs = backend.build(target, num_envs)
                stack.callback(envs.close)
                contenders[backend.name] = Stepper(envs)
            except Exception as error:
                if backend.library is vecenv:
                    raise
                tqdm.write(f"{backend.name} cannot run this env: {error!r}", file=sys.stderr)
        rates = interleave(contenders, _ROUNDS, arguments.duration / _ROUNDS, progress)
    return {name: statistics.median(values) for name, values in rates.items()}


def _table(report: dict[str, Any]) -> str:
    rates = report["steps_per_second"]
    names = {name: name for name in rates} | {LIMIT: "limit (a bare loop per core)"}
    width = max(map(len, names.values())) + 2
    rows = [
        f"{names[name]:<{width}}{rate:>12,.0f}{rate / rates[LIMIT]:>10.0%}"
        for name, rate in sorted(rates.items(), key=lambda item: -item[1])
    ]
    return "\n".join(
        [
            f"{report['env_id']} x{report['num_envs']} on {report['cores']} cores, "
            f"median of {_ROUNDS} interleaved rounds\n",
            f"{'':<{width}}{'steps/s':>12}{'of limit':>10}",
            *rows,
            f"\nThe fastest is {report['fastest']}:\n",
            report["code"],
        ]
    )
