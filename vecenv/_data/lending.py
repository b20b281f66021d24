"""Handing large batches of observations to the caller without a copy.

Observations are written to one of several blocks, and the caller gets a private, copy-on-write map
of that block. So its edits reach nothing of ours. A block is written again only once nothing refers
to that loan. InnerVectorEnv 0 is part of the buffers and is never lent: it serves when all the others are
out, and for calls that write only some rows.

A new map costs a fault for every few pages read, and a dearer one for every page written. So a map
that comes back unedited is lent again, and a caller who edits its batches gets copies for a while.
"""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv._data.buffers import Buffers
from vecenv._data.values import Array

Spare = Callable[..., Any]
"""Maps shared memory, given a size, an offset, and whether writes are to stay private."""
EditCounter = Callable[[mmap.mmap], Callable[[], int]]
"""For a private map, how many of its pages have been written to. Zero if the system cannot tell."""

LEAST_BYTES_TO_LEND = 1 << 19
"""A smaller batch is copied faster than it is mapped and its pages are touched."""
_LENDABLE = range(1, 5)
_ALIGNMENT = 1 << 16
_DEAR_SHARE_OF_EDITS = 0.1
_COPIES_AFTER_EDITS = 1000


class Blocks:
    """The columns of each block, mapped when they are first needed."""

    def __init__(self, buffers: Buffers, spare: Spare) -> None:
        self._buffers, self._spare = buffers, spare
        # The last page holds no data.
        self._size = -(-(buffers.observation_bytes + mmap.PAGESIZE) // _ALIGNMENT) * _ALIGNMENT
        self._columns = {0: buffers.observations}

    def columns(self, block: int) -> list[Array]:
        if block not in self._columns:
            self._columns[block] = self._buffers.observations_in(self._map(block, private=False))
        return self._columns[block]

    def _map(self, block: int, private: bool) -> Any:
        return self._spare(self._size, (block - 1) * self._size, private)


class Lender(Blocks):
    """The caller's side, which chooses the block. `forks_apart` says that the buffers are not
    shared with other processes, so that a forked child may go on using its copy of them."""

    def __init__(
        self, buffers: Buffers, spare: Spare, edit_counter: EditCounter, forks_apart: bool
    ) -> None:
        super().__init__(buffers, spare)
        self._edit_counter, self._forks_apart = edit_counter, forks_apart
        self._maps: dict[int, tuple[mmap.mmap, Callable[[], int]]] = {}
        self._copies_to_come = 0
        self._lendable = _LENDABLE
        self._lent: dict[int, weakref.ref[Any]] = {}
        _lenders.add(self)

    def move_on(self) -> None:
        """Before a call that writes every row."""
        for block in () if self._copies_to_come else self._lendable:
            if block not in self._lent or self._lent[block]() is None:
                return self._use(block)
        self._use(0)

    def come_home(self) -> None:
        """Before a call that writes only some."""
        self._copy_home()
        self._use(0)

    def lend(self) -> list[Array] | None:
        """The columns that were written last, unless they must be copied."""
        if not (block := self._buffers.block[0]):
            self._copies_to_come = max(0, self._copies_to_come - 1)
            return None
        memory, count_edits = self._maps.get(block, (None, None))
        edits = count_edits() - 1 if count_edits else 0
        if edits * mmap.PAGESIZE > self._size * _DEAR_SHARE_OF_EDITS:
            self._maps.clear()
            self._copies_to_come = _COPIES_AFTER_EDITS
            return None
        if edits or memory is None:
            memory = self._map(block, private=True)
            memory[-1] = 0  # A count that misses this edit of ours proves nothing.
            self._maps[block] = memory, self._edit_counter(memory)
        # NumPy would look through a memoryview, and refer to the map itself.
        loan = (ctypes.c_char * self._size).from_buffer(memory)
        self._lent[block] = weakref.ref(loan)
        return self._buffers.observations_in(loan)

    def _use(self, block: int) -> None:
        self._buffers.observations, self._buffers.block[0] = self.columns(block), block

    def _copy_home(self) -> None:
        for home, column in zip(self._columns[0], self._buffers.observations, strict=True):
            if home is not column:
                home[...] = column

    def before_fork(self) -> None:
        """The child could not stop us from writing to a block again, so lent maps get a copy."""
        self._maps.clear()
        for block, reference in list(self._lent.items()):
            if (loan := reference()) is not None:
                np.frombuffer(loan, np.uint8)[:: mmap.PAGESIZE] |= 0
            self._lent.pop(block, None)
        if self._forks_apart:
            self._copy_home()

    def after_fork_in_child(self) -> None:
        if self._forks_apart:
            self._lendable = range(0)
            self._use(0)


_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()


def before_fork() -> None:
    for lender in list(_lenders):
        lender.before_fork()


def after_fork_in_child() -> None:
    for lender in list(_lenders):
        lender.after_fork_in_child()
