"""Tell whether an env gives the same results on every backend, and if not, the likely cause."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

from vecenv import AsyncVectorEnv, SharedMemoryVectorEnv, SyncVectorEnv
from vecenv._data.differences import Comparison
from vecenv._engine import RemoteTraceback
from vecenv.cli._causes import find_causes
from vecenv.cli._options import positive
from vecenv.cli._target import BadTarget, find_target
from vecenv.testing import assert_resumes, assert_venvs_equal

_NUM_ENVS = 4
_BACKENDS: dict[str, Callable[..., Any]] = {
    "AsyncVectorEnv with pipes": functools.partial(
        AsyncVectorEnv, shared_memory=False, daemon=False
    ),
    "AsyncVectorEnv": functools.partial(AsyncVectorEnv, daemon=False),
    "AsyncVectorEnv, spawned": functools.partial(AsyncVectorEnv, context="spawn", daemon=False),
    "SharedMemoryVectorEnv": functools.partial(SharedMemoryVectorEnv, num_workers=2, daemon=False),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=positive(int), default=200, help="per trial (default: 200)")
    parser.add_argument("--seed", type=int, default=0, help="of envs and actions (default: 0)")
    parser.add_argument(
        "--ignore-info-key",
        action="append",
        default=["episode.t"],  # The wall time that RecordEpisodeStatistics reports.
        metavar="KEY",
        help="an info key that may differ, such as a timing; a.b is b within a (repeatable)",
    )


def run(arguments: argparse.Namespace) -> int:
    # Gymnasium's checker would repeat its warnings for every env of every trial.
    env_fn = find_target(arguments.env_id, arguments.kwargs, disable_env_checker=True)
    ignored = arguments.ignore_info_key
    comparison = Comparison(ignore_info_keys=ignored)
    try:
        causes = list(find_causes(env_fn, arguments.seed, arguments.steps, comparison))
    except Exception as error:
        if isinstance(error.__cause__, RemoteTraceback) and not isinstance(error, BadTarget):
            print(f"FAIL  Running alone, the env raised: {error.__cause__}")
        raise
    try:
        assert_resumes(env_fn, arguments.steps, seed=arguments.seed, ignore_info_keys=ignored)
        problem = None
    except Exception as error:
        problem = _one_line(error)
    failures: list[Exception] = []
    for name, build in _BACKENDS.items():
        try:
            with build([env_fn] * _NUM_ENVS) as envs:
                reference = SyncVectorEnv[Any, Any]([env_fn] * _NUM_ENVS)
                assert_venvs_equal(
                    envs, reference, arguments.steps, seed=arguments.seed, ignore_info_keys=ignored
                )
            print(f"ok    {name} equals SyncVectorEnv")
        except Exception as error:
            failures.append(error)
            print(f"FAIL  {name}: {_one_line(error)}")
    for cause in causes:
        print(f"\nLikely cause: {cause}" if failures else f"\nFAIL  Even so, {cause}")
    if not (failures or causes):
        print(f"\n{arguments.env_id} gives the same results on every backend.")
        print("Threads were not tried: in them, copies of an env must share no scratch memory.")
    elif not causes and all(type(failure) is AssertionError for failure in failures):
        print("\nThis check cannot tell why. Look for files or servers that envs share.")
    resuming = (
        f"note  It does not resume exactly: {problem}" if problem else "ok    It resumes exactly"
    )
    print(f"\n{resuming}")
    return int(bool(causes or failures))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
