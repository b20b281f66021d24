"""Sharing out the machine: cores, memory, threads and descriptors."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Container, Iterator
from typing import Any

from vecenv._engine.workers.platform import system
from vecenv._interrupts import pass_on_interrupt

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_CGROUP = "/sys/fs/cgroup"
_OWN_CGROUPS = "/proc/self/cgroup"
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
"""By controller. Version 2 of cgroups has one tree for all, with no name."""
_MEMORY_FILES = {
    "": ["memory.max", "memory.current"],
    "memory": ["memory.limit_in_bytes", "memory.usage_in_bytes"],
}


def _read(*path: str) -> str:
    """Empty if there is no such file. Importing `pathlib` would slow each spawned worker."""
    try:
        with open(os.path.join(*path), encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError as error:
        pass_on_interrupt(error)
        return ""


def _cgroup_folders(controller: str) -> Iterator[str]:
    """That of this process's cgroup, and those of the cgroups that it is nested in."""
    levels = []
    for line in _read(_OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            levels = [level for level in path.split("/") if level]
    for depth in range(len(levels) + 1):
        yield os.path.join(_CGROUP, controller, *levels[:depth])


def _limits(files: dict[str, list[str]]) -> Iterator[tuple[str, int, int]]:
    """For each cgroup that sets a limit in these files, its folder and the two numbers in them."""
    for controller, names in files.items():
        for folder in _cgroup_folders(controller):
            words = " ".join(_read(folder, name) for name in names).split()
            if len(words) == 2 and words[0].isdigit():
                yield folder, int(words[0]), int(words[1])


def _quota() -> float:
    """The cores that a container may keep busy."""
    return min((quota / period for _, quota, period in _limits(_QUOTA_FILES)), default=math.inf)


def _ranks() -> tuple[int | None, int]:
    """This process's place among the ranks that share its cores, if known, and their number.

    Launchers such as torchrun start several ranks on a node, and tell each by these variables.
    """
    rank, count = os.environ.get("LOCAL_RANK", ""), os.environ.get("LOCAL_WORLD_SIZE", "")
    if not count.isdecimal() or int(count) <= 1:
        return 0, 1
    if system.allowed_cores() != system.allowed_cores(os.getppid()):
        return 0, 1  # The launcher or the script has given this rank its cores already.
    is_known = rank.isdecimal() and int(rank) < int(count)
    return (int(rank) if is_known else None), int(count)


def own_cores() -> list[int]:
    """The cores that this process's workers may claim. Ranks get equal shares, or none."""
    cores = system.allowed_cores()
    rank, num_ranks = _ranks()
    share = len(cores) // num_ranks
    return [] if rank is None else cores[rank * share : (rank + 1) * share]


def _share() -> tuple[int, float]:
    """This rank's number of cores, and its part of a container's quota."""
    _, num_ranks = _ranks()
    return len(system.allowed_cores()) // num_ranks, _quota() / num_ranks


def usable_cores() -> int:
    """The cores that affinity, a container's quota and other ranks leave to this process."""
    return max(1, math.ceil(min(_share())))


def may_spin(num_workers: int) -> bool:
    """Each worker needs a core for that, and a quota must be enough for all who spin."""
    cores, quota = _share()
    return num_workers <= cores and min(num_workers + 1, cores) <= quota


def usable_memory() -> int:
    """The bytes that are available on this machine, and within a container's limit."""
    import psutil

    left = (limit - used + _reclaimable(folder) for folder, limit, used in _limits(_MEMORY_FILES))
    return min([int(psutil.virtual_memory().available), *left])


def _reclaimable(folder: str) -> int:
    """A container's use includes cached files, which the kernel drops when memory is short."""
    sizes = dict(line.split() for line in _read(folder, "memory.stat").splitlines())
    # In version 1, only the names with this prefix include the nested cgroups.
    prefix = "total_" if "total_inactive_file" in sizes else ""
    return sum(int(sizes.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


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
        import threadpoolctl

        for library in threadpoolctl.ThreadpoolController().lib_controllers:
            # In a forked child, GNU OpenMP would wait for ever for the parent's threads, whatever
            # number the user has chosen. A fork server has run the top of the main script too.
            would_hang = self._start_method != "spawn" and library.prefix == "libgomp"
            cap = 1 if would_hang else self._limit
            if (would_hang or self._applies) and library.num_threads > cap:
                yield library, cap

    @contextlib.contextmanager
    def inherited(self) -> Iterator[None]:
        """Cap the caller while it forks. A worker that capped OpenBLAS would start its threads."""
        with contextlib.ExitStack() as stack:
            if self._start_method == "fork":
                for library, cap in self._caps():
                    stack.callback(library.set_num_threads, library.num_threads)
                    library.set_num_threads(cap)
            yield

    def apply_in_worker(self, own_variables: Container[str]) -> None:
        """`own_variables` are those that the user has given to this worker alone."""
        for name in _THREAD_VARIABLES:
            if name in own_variables:
                return
        if self._applies:  # These are for the libraries that are yet to load.
            for name in _THREAD_VARIABLES:
                os.environ[name] = str(self._limit)
        if self._start_method != "fork":
            for library, cap in self._caps():
                library.set_num_threads(cap)
        # Torch remembers its own count, and would set OpenMP's back to that.
        if self._start_method != "spawn" and (torch := sys.modules.get("torch")):
            torch.set_num_threads(1)
