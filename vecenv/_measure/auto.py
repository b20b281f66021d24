"""Choosing a backend and a number of workers by timing throwaway envs."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from vecenv import _generators as generators
from vecenv._engine import has_gil, is_async, usable_cores
from vecenv._engine.streams import uncounted
from vecenv._measure.neighbours import faithful_modes
from vecenv._measure.timing import Stepper, interleave, probe_pool, run_freely
from vecenv.envs._async import SharedMemoryVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.envs._thread import ThreadVectorEnv

_PROBE_SECONDS = 0.1
_MOSTLY_WAITS = 0.45
"""An env that computes for less of its time is waiting. One that shares a core gets half."""
_MOST_WORKERS_PER_CORE = 64
_CLEARLY_PARALLEL = 0.002
"""Seconds per batch above which messages cost too little to need a race."""
_SYNC_KEYWORDS = {"copy", "observation_mode"}

_Choice = tuple[str, dict[str, Any]]


@uncounted()
def choose_backend(env_fns: Sequence[Callable[[], Any]], keywords: dict[str, Any]) -> _Choice:
    """A vectorization mode, and the caller's `keywords` completed for it."""
    if keywords.get("num_workers") or not env_fns:
        return "shared_memory", keywords
    cores, num_envs = usable_cores(), len(env_fns)
    needs_processes = not keywords.keys() <= {*_SYNC_KEYWORDS, "autoreset_mode"}
    start: dict[str, Any] = {key: keywords[key] for key in ("context", "daemon") if key in keywords}
    with contextlib.closing(probe_pool([env_fns[0]], start)) as probe:
        if not (awaits := probe.calls.call_all(is_async)[0]):
            probe.calls.call_all(run_freely, 0)  # First steps pay for checks and lazy imports.
            (pace,) = probe.calls.call_all(run_freely, _PROBE_SECONDS)
    allowed = {"shared_memory", "sync"} | (set() if has_gil() else {"thread"})
    if num_envs > 1:
        allowed = faithful_modes(env_fns[0], allowed, start)
    if "shared_memory" not in allowed:
        return "shared_memory", {**keywords, "num_workers": num_envs}
    if needs_processes:  # Only workers offer what was asked for.
        allowed = {"shared_memory"}
    if awaits:  # Such envs wait together, wherever they are.
        return "sync" if "sync" in allowed else "shared_memory", keywords

    waits = pace.busy_share < _MOSTLY_WAITS
    per_core = min(_MOST_WORKERS_PER_CORE, 2 / max(pace.busy_share, 1e-6)) if waits else 1
    # The fullest worker sets the pace, so more workers that leave it as full gain nothing.
    envs_per_worker = math.ceil(num_envs / (cores * per_core))
    parallel = {**keywords, "num_workers": math.ceil(num_envs / envs_per_worker)}

    if parallel["num_workers"] == 1 and "sync" in allowed:
        return "sync", keywords
    rivals: dict[str, Any] = {"thread": ThreadVectorEnv} if "thread" in allowed else {}
    if "sync" in allowed and not waits and num_envs / pace.steps_per_second <= _CLEARLY_PARALLEL:
        rivals["sync"] = SyncVectorEnv
    if not rivals:
        return "shared_memory", parallel
    # The race runs envs in this process, which must not move the caller's generators.
    mode = generators.run_and_restore(generators.loaded(), lambda: _race(env_fns, rivals, parallel))
    return mode, keywords if mode == "sync" else parallel


def _race(
    env_fns: Sequence[Callable[[], Any]], rivals: dict[str, Any], parallel: dict[str, Any]
) -> str:
    """The mode of the fastest of these classes and SharedMemoryVectorEnv."""
    timed = {key: parallel[key] for key in parallel.keys() & _SYNC_KEYWORDS}
    with contextlib.ExitStack() as stack:
        contenders = {}
        for mode, cls in {"shared_memory": SharedMemoryVectorEnv, **rivals}.items():
            count = {} if mode == "sync" else {"num_workers": parallel["num_workers"]}
            contenders[mode] = Stepper(stack.enter_context(cls(env_fns, **timed, **count)))
        # New workers start slowly.
        contenders["shared_memory"].steps_per_second(2 * _PROBE_SECONDS)
        rates = interleave(contenders, rounds=13, seconds=_PROBE_SECONDS / 4)

    def lead(mode: str) -> float:
        pairs = zip(rates[mode], rates["shared_memory"], strict=True)
        return statistics.median(rate / shared for rate, shared in pairs)

    return max(rates, key=lead)
