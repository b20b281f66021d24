"""Shared memory with no name: nothing in /dev/shm to fill up, unlink or leak."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
import weakref
from multiprocessing import reduction
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Segment:
    """An anonymous file that a worker inherits at its start, and that can grow afterwards.

    That order lets workers build their envs before anyone knows how large the buffers must be.
    """

    def __init__(self, inherited: Any = None) -> None:
        if inherited is not None:
            self.file = open(inherited.detach(), "r+b", buffering=0)  # noqa: SIM115
        elif sys.platform == "linux":
            self.file = open(os.memfd_create("vecenv"), "r+b", buffering=0)  # noqa: SIM115
        else:
            self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def __reduce__(self) -> tuple[Any, ...]:
        return Segment, (reduction.DupFd(self.file.fileno()),)

    def map(self, size: int) -> Any:
        """The first `size` bytes, valid for as long as anything refers to them.

        `mmap.mmap` would hold a descriptor for that long too, and so past the env's `close()`.
        """
        descriptor, size = self.file.fileno(), max(size, 1)
        if os.fstat(descriptor).st_size < size:
            self.file.truncate(size)
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            code = ctypes.get_errno()
            raise OSError(
                code,
                f"Cannot map {size:,} bytes of shared memory ({os.strerror(code)}). "
                "Use fewer envs or smaller observations.",
            )
        memory = (ctypes.c_char * size).from_address(address)
        weakref.finalize(memory, _libc.munmap, address, size).atexit = False
        return memory

    def close(self) -> None:
        self.file.close()
