"""Tell whether an env gives the same results on every backend, and if not, the likely cause."""

from __future__ import annotations

import argparse
import functools
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl

from vecenv import AsyncVectorEnv, SharedMemoryVectorEnv, SyncVectorEnv
from vecenv._data.buffers import Buffers
from vecenv._data.layout import Layout
from vecenv._data.values import snapshot
from vecenv._differences import Comparison
from vecenv._engine import RemoteTraceback
from vecenv.cli._options import env_factory, positive
from vecenv.envs._timing import probe_pool
from vecenv.testing import assert_venvs_equal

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
    env_fn = functools.partial(env_factory(arguments.env_id), disable_env_checker=True)
    ignored = arguments.ignore_info_key
    trial = functools.partial(_trial, env_fn, arguments.seed, arguments.steps)
    try:
        causes = list(_causes(trial, Comparison(ignore_info_keys=ignored)))
    except Exception as error:
        if isinstance(error.__cause__, RemoteTraceback):
            print(f"FAIL  Running alone, the env raised: {error.__cause__}")
        raise
    all_equal = True
    for name, build in _BACKENDS.items():
        try:
            envs = build([env_fn] * _NUM_ENVS), SyncVectorEnv[Any, Any]([env_fn] * _NUM_ENVS)
            assert_venvs_equal(
                *envs, arguments.steps, seed=arguments.seed, ignore_info_keys=ignored
            )
            print(f"ok    {name} equals SyncVectorEnv")
        except Exception as error:
            all_equal = False
            print(f"FAIL  {name}: {' '.join(str(error).split())}")
    for cause in causes:
        print(f"\nLikely cause: {cause}" if not all_equal else f"\nFAIL  Even so, {cause}")
    if all_equal and not causes:
        print(f"\n{arguments.env_id} gives the same results on every backend.")
    elif not causes:
        print("\nNo usual cause shows in a single env. Look for files or servers that envs share.")
    return int(bool(causes) or not all_equal)


def _causes(
    trial: Callable[..., tuple[list[Any], str | None]], comparison: Comparison
) -> Iterator[str]:
    """Change one thing at a time, each in a fresh process, and see whether the results change."""
    baseline, outside = trial()

    def difference(**change: Any) -> str | None:
        pairs = enumerate(zip(baseline, trial(**change)[0], strict=True))
        found = ((call, comparison.first_difference(*pair)) for call, pair in pairs)
        return next((f"{_name_call(call)}, {where}" for call, where in found if where), None)

    if outside:
        yield f"the env returns values outside its space ({outside})."
    if where := difference():
        yield (
            f"the env ignores its seed: two runs with one seed differ ({where}). Call "
            "`super().reset(seed=seed)`, draw only from `self.np_random`, and read no clock."
            + (" If that info may differ, pass --ignore-info-key." if ", info[" in where else "")
        )
        return
    if where := difference(global_seed=1):
        yield (
            f"the env uses global state: it draws from `np.random` or `random` ({where}). "
            "Draw from `self.np_random` instead."
        )
    elif where := difference(neighbour=True):
        yield (
            f"the env uses global state: another copy in its process changes it ({where}). Keep "
            "state on the instance, or give each env a process of its own with AsyncVectorEnv."
        )
    if where := difference(context="spawn"):
        yield (
            f"the env differs in a fresh interpreter ({where}). It may iterate over a set of "
            "strings, whose order follows PYTHONHASHSEED; sort it."
        )
    if where := difference(threads=4):
        yield (
            f"the env depends on the BLAS thread count ({where}). "
            "Set OMP_NUM_THREADS=1 for the whole program."
        )


def _name_call(call: int) -> str:
    """As `assert_venvs_equal` names it."""
    return f"step {call - 1}" if call else "the first reset"


def _trial(env_fn: Any, seed: int, steps: int, context: str | None = None, **change: Any) -> Any:
    subject = functools.partial(_Subject, env_fn, **change)
    pool = probe_pool([subject], {"context": context, "daemon": False})
    try:
        return pool.call_all(_Subject.play, seed, steps)[0]
    finally:
        pool.close()


class _Subject:
    """The env under test, in a process whose global state is under our control."""

    def __init__(
        self, env_fn: Any, global_seed: int = 0, neighbour: bool = False, threads: int = 1
    ) -> None:
        np.random.seed(global_seed)
        random.seed(global_seed)
        self._envs = [env_fn() for _ in range(1 + neighbour)]
        threadpoolctl.threadpool_limits(threads)
        env = self._envs[0]
        self.reset, self.step = env.reset, env.step
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def play(self, seed: int, steps: int) -> tuple[list[Any], str | None]:
        """The first env's results, and the first observation that its space does not contain."""
        self.action_space.seed(seed)
        actions = [self.action_space.sample() for _ in range(steps)]
        games = [_play(env, seed + index, actions) for index, env in enumerate(self._envs)]
        results = [together[0] for together in zip(*games, strict=True)]
        for call, result in enumerate(results):
            if not self._contains(result["observation"]):
                shown = " ".join(repr(result["observation"]).split())
                return results, f"{_name_call(call)} gave {shown}, not in {self.observation_space}"
        return results, None

    def _contains(self, observation: Any) -> bool:
        """Judged as a vector env stores it, so float64 for a float32 space is in order."""
        buffers = Buffers(Layout(self.observation_space), 1)
        try:
            buffers.store(0, observation, "the env")
        except ValueError:
            return False
        return bool(self.observation_space.contains(buffers.sample(0)))

    def close(self) -> None:
        for env in self._envs:
            env.close()


def _play(env: Any, seed: int, actions: list[Any]) -> Iterator[dict[str, Any]]:
    fields = ("observation", "reward", "terminated", "truncated", "info")
    first = env.reset(seed=seed)
    if not isinstance(first, tuple) or len(first) != 2:
        raise TypeError("`reset` must return (observation, info), as Gymnasium's API has it.")
    yield snapshot({"observation": first[0], "info": first[1]})
    done = False
    for action in actions:
        if done:
            result = dict(zip(("observation", "info"), env.reset(), strict=True))
        else:
            result = dict(zip(fields, env.step(snapshot(action)), strict=True))
        done = bool(result.get("terminated") or result.get("truncated"))
        yield snapshot(result)
