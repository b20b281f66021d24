"""Sharing out the machine: cores, threads, descriptors and random streams."""

from __future__ import annotations

import contextlib
import errno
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

    def _caps(self) -> Iterator[tuple[Any, int]]:
        """Each loaded library that has too many threads, and how many it may have."""
        for library in (
            threadpoolctl.ThreadpoolController().lib_controllers if self._applies else ()
        ):
            # In a forked child, GNU OpenMP would wait for ever for the parent's threads.
            cap = 1 if self._forks and library.prefix == "libgomp" else self._limit
            if library.num_threads > cap:
                yield library, cap

    @contextlib.contextmanager
    def inherited(self) -> Iterator[None]:
        """Around forks. Capped afterwards, each worker's OpenBLAS would start a busy thread."""
        with contextlib.ExitStack() as stack:
            for library, cap in self._caps() if self._forks else ():
                stack.callback(library.set_num_threads, library.num_threads)
                library.set_num_threads(cap)
            yield

    def apply_in_worker(self) -> None:
        if self._applies:  # For libraries yet to load.
            os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(self._limit)))
        for library, cap in () if self._forks else self._caps():
            library.set_num_threads(cap)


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
