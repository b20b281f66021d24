"""Sharing out the machine: cores, memory, threads and descriptors."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import threadpoolctl

from vecenv._engine.workers.platform import system

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""By controller. Version 2 of cgroups has one tree for all, with no name."""
_MEMORY_FILES = {
    "": ["memory.max", "memory.current"],
    "memory": ["memory.limit_in_bytes", "memory.usage_in_bytes"],
}


def _limits(files: dict[str, list[str]]) -> Iterator[tuple[Path, int, int]]:
    """The two numbers in these files, for this process's cgroup and each that it is nested in."""
    own = dict.fromkeys(files, "")
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= {name: path.lstrip("/") for name in controllers.split(",") if name in files}
    for controller, path in own.items():
        for level in (Path(path), *Path(path).parents):
            folder = _CGROUP / controller / level
            with contextlib.suppress(OSError):
                limit, other = " ".join((folder / n).read_text() for n in files[controller]).split()
                if limit.isdigit():
                    yield folder, int(limit), int(other)


def _quota() -> float:
    """In cores."""
    return min((quota / period for _, quota, period in _limits(_QUOTA_FILES)), default=math.inf)


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    return math.ceil(min(len(system.allowed_cores()), _quota()))


def may_spin(num_workers: int) -> bool:
    """Each worker needs a core for that, and a quota must be enough for all who spin."""
    cores = len(system.allowed_cores())
    return num_workers <= cores and min(num_workers + 1, cores) <= _quota()


def usable_memory() -> int:
    """The bytes that are available on this machine, and within a container's limit."""
    import psutil

    left = (limit - used + _reclaimable(folder) for folder, limit, used in _limits(_MEMORY_FILES))
    return min([int(psutil.virtual_memory().available), *left])


def _reclaimable(folder: Path) -> int:
    """A container's use includes cached files, which the kernel drops when memory is short."""
    with contextlib.suppress(FileNotFoundError):
        lines = (folder / "memory.stat").read_text().splitlines()
        return max((int(line.split()[1]) for line in lines if "inactive_file " in line), default=0)
    return 0


def has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def fill_standard_descriptors() -> None:
    """Where 0, 1 or 2 is closed, our next descriptor would take its place, and get envs' output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class ThreadCap:
    """Holds BLAS and OpenMP to `limit` threads in workers, unless the user has chosen a number."""

    def __init__(self, limit: int, start_method: str) -> None:
        self._limit, self._start_method = limit, start_method
        self._applies = not any(name in os.environ for name in _THREAD_VARIABLES)

    def _caps(self) -> Iterator[tuple[Any, int]]:
        """Each loaded library that has too many threads, and how many it may have."""
        for library in threadpoolctl.ThreadpoolController().lib_controllers:
            # In a forked child, GNU OpenMP would wait for ever for the parent's threads, whatever
            # number the user has chosen. A fork server has run the top of the main script too.
            would_hang = self._start_method != "spawn" and library.prefix == "libgomp"
            cap = 1 if would_hang else self._limit
            if (would_hang or self._applies) and library.num_threads > cap:
                yield library, cap

    @contextlib.contextmanager
    def inherited(self) -> Iterator[None]:
        """Around forks. Capped afterwards, each worker's OpenBLAS would start a busy thread."""
        with contextlib.ExitStack() as stack:
            for library, cap in self._caps() if self._start_method == "fork" else ():
                stack.callback(library.set_num_threads, library.num_threads)
                library.set_num_threads(cap)
            yield

    def apply_in_worker(self) -> None:
        if self._applies:  # For libraries yet to load.
            os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(self._limit)))
        for library, cap in () if self._start_method == "fork" else self._caps():
            library.set_num_threads(cap)
        # Torch remembers its own count, and would set OpenMP's back to that.
        if self._start_method != "spawn" and (torch := sys.modules.get("torch")):
            torch.set_num_threads(1)
