"""Sharing out the machine: cores, threads, descriptors and random streams."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import threadpoolctl

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_DESCRIPTORS_PER_WORKER = 4
_SPARE_DESCRIPTORS = 16


def usable_cores() -> int:
    """The cores that affinity and cgroup quotas leave to this process."""
    import loky  # Slow to import, and of no use to a worker.

    return int(loky.cpu_count())


class ThreadCap:
    """Holds BLAS and OpenMP to `limit` threads in workers, unless the user has chosen a number."""

    def __init__(self, limit: int, forks: bool) -> None:
        self._limit, self._forks = limit, forks
        self._applies = not any(name in os.environ for name in _THREAD_VARIABLES)

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadCap, (self._limit, self._forks)

    @functools.cached_property
    def _excessive(self) -> list[tuple[Any, int]]:
        libraries = threadpoolctl.ThreadpoolController().lib_controllers if self._applies else []
        return [(lib, lib.num_threads) for lib in libraries if lib.num_threads > self._limit]

    @contextlib.contextmanager
    def inherited(self) -> Iterator[None]:
        """Around forks. Capped afterwards, each worker's OpenBLAS would start a busy thread."""
        with contextlib.ExitStack() as stack:
            for library, threads in self._excessive if self._forks else ():
                stack.callback(library.set_num_threads, threads)
                library.set_num_threads(self._limit)
            yield

    def apply_in_worker(self) -> None:
        if self._applies:  # For libraries yet to load.
            os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(self._limit)))
        for library, _ in () if self._forks else self._excessive:
            library.set_num_threads(self._limit)


def reserve_descriptors(num_workers: int) -> None:
    """Raise the soft limit on open files if the workers need that, or fail before any starts."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/dev/fd")) + num_workers * _DESCRIPTORS_PER_WORKER + _SPARE_DESCRIPTORS
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise OSError(
            errno.EMFILE,
            f"{num_workers} workers need about {needed} file descriptors, but the limit is {hard}. "
            "Raise it with `ulimit -n`, or pass a smaller `num_workers`.",
        )
    roomy = needed + soft
    resource.setrlimit(
        resource.RLIMIT_NOFILE,
        (roomy if hard == resource.RLIM_INFINITY else min(roomy, hard), hard),
    )


def global_random_entropy() -> int:
    """A number that follows from the state of `np.random`, and leaves that state alone."""
    state = pickle.dumps(np.random.get_state(legacy=False))
    return int.from_bytes(hashlib.sha256(state).digest(), "little")


def seed_global_random(entropy: int, stream: tuple[int, ...]) -> None:
    np.random.seed(np.random.SeedSequence(entropy, spawn_key=stream).generate_state(4))
