"""Handing large batches of observations to the caller without a copy.

Observations are written to one of several *blocks* of shared memory. The caller is *lent* a
private, copy-on-write map of that block, so its edits reach nothing of ours. A block is written
again only once nothing refers to that loan. Block 0 is part of the buffers and is never lent: it
serves when all the others are out, and for calls that write only some rows. With restarts, the
block that was written last is left alone, as it holds the last good observations.

A new map costs a page fault for every few pages read, and a slower one for every page written. So
a map that comes back unedited is lent again. A caller who edits its batches gets copies for a
while, and so does one whose system cannot tell whether a map was edited.
"""

from __future__ import annotations

import ctypes
import mmap
import threading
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
_SECOND_OWN = _LENDABLE.stop
"""Takes turns with block 0, when that must be left alone."""
_ALIGNMENT = 1 << 16
_COSTLY_SHARE_OF_EDITS = 0.1
_COPIES_AFTER_EDITS = 1000


class Blocks:
    """The columns of each block, mapped when they are first needed."""

    def __init__(self, buffers: Buffers, spare: Spare) -> None:
        self._buffers, self._spare = buffers, spare
        # One extra page takes the test write in `lend`.
        self._size = -(-(buffers.observation_bytes + mmap.PAGESIZE) // _ALIGNMENT) * _ALIGNMENT
        self._columns = {0: buffers.observations}

    def columns(self, block: int) -> list[Array]:
        if block not in self._columns:
            self._columns[block] = self._buffers.observations_in(self._map(block, private=False))
        return self._columns[block]

    def _map(self, block: int, private: bool) -> Any:
        return self._spare(self._size, (block - 1) * self._size, private)


class Lender(Blocks):
    """The caller's side, which chooses the block for each call.

    `child_may_use` says that the buffers are this process's own, so that a forked child may go on
    stepping its copy of the envs.
    """

    def __init__(
        self, buffers: Buffers, spare: Spare, edit_counter: EditCounter, child_may_use: bool
    ) -> None:
        super().__init__(buffers, spare)
        self._edit_counter, self._child_may_use = edit_counter, child_may_use
        self._maps: dict[int, tuple[mmap.mmap, Callable[[], int]]] = {}
        self._copies_to_come = 0
        self._lendable = _LENDABLE
        self._lent: dict[int, weakref.ref[Any]] = {}
        _lenders.add(self)

    def use_free_block(self, last_good: int | None) -> None:
        """Before a call that writes every row."""
        if not self._copies_to_come:
            for block in self._lendable:
                is_lent = block in self._lent and self._lent[block]() is not None
                if block != last_good and not is_lent:
                    return self._use(block)
        self._use(_SECOND_OWN if last_good == 0 else 0)

    def use_own_block(self, latest: list[Array] | None = None) -> None:
        """Before a call that writes only some rows, and so needs the others to be there."""
        for own, column in zip(self._columns[0], latest or self._buffers.observations, strict=True):
            if own is not column:
                own[...] = column
        self._use(0)

    def lend(self) -> list[Array] | None:
        """The columns that were written last, unless they must be copied."""
        if (block := self._buffers.block[0]) not in _LENDABLE:
            self._copies_to_come = max(0, self._copies_to_come - 1)
            return None
        memory, count_edits = self._maps.get(block, (None, None))
        edits = count_edits() - 1 if count_edits else 0  # Less our own test write, below.
        if edits < 0 or edits * mmap.PAGESIZE > self._size * _COSTLY_SHARE_OF_EDITS:
            self._maps.clear()
            self._copies_to_come = _COPIES_AFTER_EDITS
            return None
        if edits or memory is None:
            memory = self._map(block, private=True)
            memory[-1] = 0  # If the count misses this edit of ours, the system cannot tell.
            self._maps[block] = memory, self._edit_counter(memory)
        # The arrays keep `loan` alive, so its weak reference shows when they are gone. A memoryview
        # would not do, as NumPy would look through it and refer to the map.
        loan = (ctypes.c_char * self._size).from_buffer(memory)
        self._lent[block] = weakref.ref(loan)
        # In this order, a fork in another thread either finds the loan above or is seen here.
        return None if _forks else self._buffers.observations_in(loan)

    def _use(self, block: int) -> None:
        self._buffers.observations, self._buffers.block[0] = self.columns(block), block

    def before_fork(self) -> list[Array] | None:
        """Returns the latest observations, if the child needs a copy of them.

        We will write to a block again while the child still reads it, so each lent map gets its
        own pages. Another thread may be stepping, so this changes nothing that a step relies on.
        """
        self._maps.clear()
        for reference in list(self._lent.values()):
            if (loan := reference()) is not None:
                np.frombuffer(loan, np.uint8)[:: mmap.PAGESIZE] |= 0
        return [c.copy() for c in self._buffers.observations] if self._child_may_use else None

    def stop_lending(self, latest: list[Array]) -> None:
        """In a forked child, whose other blocks are the parent's too."""
        self._lendable = range(0)
        self.use_own_block(latest)


_lenders: weakref.WeakSet[Lender] = weakref.WeakSet()
_forks: dict[int, dict[Lender, list[Array] | None]] = {}
"""For each thread that is forking now, what its child is to have. Nothing is lent meanwhile.

This is no lock, because an interrupt could leave a lock held, and block every later fork.
"""


def before_fork() -> None:
    for_child = _forks[threading.get_ident()] = {}
    for lender in _lenders.copy():
        for_child[lender] = lender.before_fork()


def after_fork_in_parent() -> None:
    _forks.pop(threading.get_ident(), None)


def after_fork_in_child() -> None:
    for lender, latest in _forks.get(threading.get_ident(), {}).items():
        if latest:
            lender.stop_lending(latest)
    _forks.clear()
