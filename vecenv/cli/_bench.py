"""Measure an env's steps per second on each backend, and say which is fastest."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
from tqdm import tqdm

import vecenv
from vecenv._engine import usable_cores
from vecenv._measure.neighbours import faithful_modes
from vecenv._measure.timing import FreeLoops, Stepper, interleave
from vecenv._wording import import_extra
from vecenv.cli._options import env_factory, positive

_ROUNDS = 5
_MOST_ENVS = 65_536
_MOST_PROCESSES = 256
"""Classes that need a process per env are left out above this many envs."""
LIMIT = "limit"
_UNFAITHFUL = "These modes are left out, because there the env does not do what it does alone"


class _Backend(NamedTuple):
    """One contender of the benchmark."""

    name: str
    library: Any
    mode: str
    keywords: dict[str, Any]

    def code(self, env_id: str, num_envs: int) -> str:
        keywords = f", vector_kwargs={self.keywords!r}" if self.keywords else ""
        arguments = f"{env_id!r}, num_envs={num_envs}, vectorization_mode={self.mode!r}{keywords}"
        return f"envs = {self.library.__name__}.make_vec({arguments})"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", "--num-envs", type=positive(int), default=16, help="envs per batch (default: 16)")
    add("-w", "--num-workers", type=positive(int), help="packed workers (default: cores)")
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
    if num_workers and num_workers > num_envs:
        raise ValueError(f"--num-workers {num_workers} is more than the {num_envs} envs.")
    counts = [num_envs]
    if arguments.plot:
        import_extra("matplotlib", "plot")
        from vecenv.cli import _plot

        _plot.check_path(arguments.plot)
        counts = sorted({2**power for power in range(num_envs.bit_length())} | {num_envs})

    turns = sum(len(_backends(count, None)) + 1 for count in counts) * _ROUNDS
    with _envs_print_to_stderr():
        env_fn = env_factory(arguments.env_id)
        modes = {"shared_memory", "sync", "thread"}
        # A bad env fails here, before the progress bar.
        if left_out := modes - faithful_modes(env_fn, modes, {}):
            print(f"{_UNFAITHFUL}: {', '.join(sorted(left_out))}.", file=sys.stderr)
        with tqdm(total=turns, unit="run", leave=False, disable=None) as bar:
            curve = {n: _measure(env_fn, n, left_out, arguments, bar.update) for n in counts}

    rates = curve[num_envs]
    fastest = max(_backends(num_envs, num_workers), key=lambda backend: rates.get(backend.name, 0))
    report = {
        "env_id": arguments.env_id,
        "num_envs": num_envs,
        "cores": usable_cores(),
        "steps_per_second": rates,
        "fastest": fastest.name,
        "code": fastest.code(arguments.env_id, num_envs),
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


def _backends(num_envs: int, num_workers: int | None) -> list[_Backend]:
    workers = {"num_workers": min(num_workers, num_envs)} if num_workers else {}
    threads = {"num_workers": min(num_workers or usable_cores(), num_envs)}
    backends = [
        _Backend("vecenv.SharedMemoryVectorEnv", vecenv, "shared_memory", workers),
        _Backend("vecenv.AsyncVectorEnv", vecenv, "async", {}),
        _Backend("vecenv.ThreadVectorEnv", vecenv, "thread", threads),
        _Backend("vecenv.SyncVectorEnv", vecenv, "sync", {}),
        _Backend("gymnasium AsyncVectorEnv", gymnasium, "async", {}),
        _Backend("gymnasium SyncVectorEnv", gymnasium, "sync", {}),
    ]
    return [b for b in backends if b.mode != "async" or num_envs <= _MOST_PROCESSES]


def _measure(
    env_fn: Callable[[], Any],
    num_envs: int,
    left_out: set[str],
    arguments: argparse.Namespace,
    progress: Any,
) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Any] = {
            LIMIT: stack.enter_context(contextlib.closing(FreeLoops(env_fn)))
        }
        for backend in _backends(num_envs, arguments.num_workers):
            if backend.mode in left_out:
                continue
            try:
                envs = backend.library.make_vec(
                    arguments.env_id, num_envs, backend.mode, backend.keywords
                )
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
    rows = [
        f"{names[name]:<30}{rate:>12,.0f}{rate / rates[LIMIT]:>10.0%}"
        for name, rate in sorted(rates.items(), key=lambda item: -item[1])
    ]
    return "\n".join(
        [
            f"{report['env_id']} x{report['num_envs']} on {report['cores']} cores, "
            f"median of {_ROUNDS} interleaved rounds\n",
            f"{'':<30}{'steps/s':>12}{'of limit':>10}",
            *rows,
            f"\nThe fastest is {report['fastest']}:\n",
            report["code"],
        ]
    )
