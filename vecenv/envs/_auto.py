"""Choosing a backend and a number of workers by timing throwaway envs."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from vecenv._engine.workers.resources import usable_cores
from vecenv.envs._async import SharedMemoryVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.envs._timing import FreeLoops, Stepper, interleave

_PROBE_SECONDS = 0.1
_MOSTLY_WAITS = 0.45
"""Below the half that a busy env gets of a core which it has to share."""
_MOST_WORKERS_PER_CORE = 64
_CLEARLY_PARALLEL = 0.002
"""Seconds per batch above which messages cost too little to need a race."""
_SYNC_KEYWORDS = {"copy", "observation_mode"}


def choose_backend(
    env_fns: Sequence[Callable[[], Any]], keywords: dict[str, Any]
) -> tuple[str, dict[str, Any]]:
    """A vectorization mode, and the caller's `keywords` completed for it."""
    if keywords.get("num_workers") or not env_fns:
        return "shared_memory", keywords
    start = {key: keywords[key] for key in ("context", "daemon") if key in keywords}
    with contextlib.closing(FreeLoops(env_fns[0], 1, **start)) as probe:
        probe.paces(0)  # First steps pay for checks and lazy imports.
        (pace,) = probe.paces(_PROBE_SECONDS)

    cores, num_envs = usable_cores(), len(env_fns)
    waits = pace.busy_share < _MOSTLY_WAITS
    per_core = min(_MOST_WORKERS_PER_CORE, 2 / max(pace.busy_share, 1e-6)) if waits else 1
    # The fullest worker sets the pace, so more workers that leave it as full gain nothing.
    envs_per_worker = math.ceil(num_envs / (cores * per_core))
    parallel = {**keywords, "num_workers": math.ceil(num_envs / envs_per_worker)}

    if not keywords.keys() <= {*_SYNC_KEYWORDS, "autoreset_mode"}:
        return "shared_memory", parallel  # Only workers offer what was asked for.
    if parallel["num_workers"] == 1:
        return "sync", keywords
    if waits or num_envs / pace.steps_per_second > _CLEARLY_PARALLEL:
        return "shared_memory", parallel
    timed = {key: keywords[key] for key in keywords.keys() & _SYNC_KEYWORDS}
    return ("sync", keywords) if _sync_wins(env_fns, timed) else ("shared_memory", parallel)


def _sync_wins(env_fns: Sequence[Callable[[], Any]], keywords: dict[str, Any]) -> bool:
    with (
        SharedMemoryVectorEnv[Any, Any](env_fns, **keywords) as parallel,
        SyncVectorEnv[Any, Any](env_fns, **keywords) as serial,
    ):
        contenders = {"serial": Stepper(serial), "parallel": Stepper(parallel)}
        contenders["parallel"].steps_per_second(2 * _PROBE_SECONDS)  # New workers start slowly.
        rates = interleave(contenders, rounds=13, seconds=_PROBE_SECONDS / 4)
    pairs = zip(rates["serial"], rates["parallel"], strict=True)
    return statistics.median(alone / shared for alone, shared in pairs) > 1
