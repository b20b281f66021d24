"""Finding the classes on which an env, beside a copy of itself, does what it does alone."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
from collections.abc import Callable, Collection, Iterator
from time import perf_counter
from typing import Any

from vecenv._data.differences import Comparison
from vecenv._interrupts import pass_on_interrupt
from vecenv._measure.timing import probe_pool, sample_actions
from vecenv.envs._async import AsyncVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.envs._thread import ThreadVectorEnv

_MOST_STEPS, _MOST_SECONDS = 32, 0.2
_SECONDS_FOR_A_HANG = 10.0
_IN_THE_CALLER = {"sync": SyncVectorEnv, "thread": ThreadVectorEnv}


def faithful_modes(
    env_fn: Callable[[], Any], modes: Collection[str], options: dict[str, Any]
) -> set[str]:
    """Those of "shared_memory", "sync" and "thread" that do as a process for each env does.

    No env is built in the caller. `options` say how to start a process.
    """

    def in_workers(count: int, num_steps: int, seconds: float = math.inf) -> list[Any]:
        with _ended(AsyncVectorEnv([env_fn] * 2, num_workers=count, **options)) as envs:
            return _play(envs, num_steps, seconds)

    def in_probe(mode: str) -> list[Any]:
        """A worker stands in for the caller, as a second copy may raise, crash or hang."""
        with _ended(probe_pool([_Nothing], options)) as probe:
            probe.calls.call_async(_play_here, mode, env_fn, len(alone) - 1)
            return list(probe.calls.call_wait(patience)[0])

    def agrees(mode: str) -> bool:
        try:
            is_packed = mode == "shared_memory"
            results = in_workers(1, len(alone) - 1) if is_packed else in_probe(mode)
        except multiprocessing.TimeoutError:
            hung.append(mode)
            return False
        except Exception as error:
            pass_on_interrupt(error)
            return False
        return not Comparison().first_difference(alone, results) or not is_repeatable()

    @functools.cache
    def is_repeatable() -> bool:
        """If not, as for an env that reads a clock, no class can be faulted for a difference."""
        return not Comparison().first_difference(alone, in_workers(2, len(alone) - 1))

    start = perf_counter()
    alone = in_workers(2, _MOST_STEPS, _MOST_SECONDS)
    patience = _SECONDS_FOR_A_HANG + 3 * (perf_counter() - start)
    hung: list[str] = []
    # The sync class goes first, because only its trial can be given up if it hangs.
    tried = dict.fromkeys(("sync", *modes))
    return {mode for mode in tried if not hung and agrees(mode)}.intersection(modes)


@contextlib.contextmanager
def _ended(envs: Any) -> Iterator[Any]:
    try:
        yield envs
    except BaseException:
        getattr(envs, "_pool", envs).discard()
        raise
    envs.close()


class _Nothing:
    """What a probe holds in place of an env."""

    observation_space = action_space = step = reset = None


def _play_here(nothing: _Nothing, mode: str, env_fn: Any, num_steps: int) -> list[Any]:
    with _IN_THE_CALLER[mode]([env_fn] * 2) as envs:
        return _play(envs, num_steps, math.inf)


def _play(envs: Any, num_steps: int, seconds: float) -> list[Any]:
    """Infos are left out, as they often hold timings."""
    results, start = [envs.reset(seed=0)[0]], perf_counter()
    for actions in sample_actions(envs.action_space)[:num_steps]:
        envs.step_async(actions)
        try:
            results.append(envs.step_wait(10 * seconds)[:4])
        except multiprocessing.TimeoutError:  # So slow an env is judged by its steps so far.
            envs._pool.discard()
            break
        if perf_counter() - start > seconds and len(results) > 2:
            break
    return results
