"""The shared-memory channel (Linux): a message slot and a semaphore for each direction.

A message is written, and then its semaphore is posted. Only the semaphore says that it is there: on
ARM, a plain flag could be seen before the data. Reading takes nothing away, which is why Ctrl-C
cannot split a message here, and why a request that repeats the last one is not written again.

Ctrl-C cannot lose a post either. Taking one and recording that happen within one C call, and
Python runs signal handlers only between those.

The semaphores are POSIX ones inside the segment. Those of `multiprocessing` would need room in
/dev/shm, and under spawn would stay there if the caller were killed.
"""

from __future__ import annotations

import collections
import ctypes
import operator
import os
import time
from itertools import compress, filterfalse
from typing import Any, NamedTuple

from vecenv._engine.messages import QUIET, Reply
from vecenv._engine.wire import decode_reply
from vecenv._engine.workers.placement import Home
from vecenv._engine.workers.platform.posix import Segment
from vecenv._engine.workers.process.worker import ProcessWorker
from vecenv._engine.workers.spin import Spinner

_blocking = ctypes.CDLL(None)
_instant = ctypes.PyDLL(None)  # Keeps the GIL, which is cheaper for calls that never wait.
_post, _try_wait = _instant.sem_post, _instant.sem_trywait
# `sem_timedwait` follows the wall clock. Before glibc 2.30 there is no other, and we poll.
_wait_until = getattr(_blocking, "sem_clockwait", None)
_CLOCK_MONOTONIC = 1
_POLL_SECONDS = 0.0002

_DOOR_BYTES, _SIZE = 64, 32
"""A slot's *door* is a cache line, with its semaphore and at this offset the size of its message.

The doors of all the workers lie side by side, so that the caller's pass over them is quick.
"""
_SLOT_BYTES = 1 << 16
_MAPPED = 2 * _SLOT_BYTES
"""Longer messages are written to the segment's file, which grows to hold them."""
_LONGEST_KEPT = 1 << 23
"""The room for a longer message is freed once that has been read."""
_REQUESTS_BETWEEN_LOOKS = 4


class _Timespec(ctypes.Structure):
    """C's `struct timespec`."""

    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


_exhaust = collections.deque[Any](maxlen=0).extend


def _sleep_on(semaphore: Any, timeout: float, silent: set[Any]) -> None:
    """Removes the semaphore from `silent` if it was taken in time."""
    deadline = time.monotonic_ns() + int(timeout * 1e9)
    if _wait_until:
        moment = ctypes.byref(_Timespec(*divmod(deadline, 10**9)))
        results = map(_wait_until, [semaphore], [_CLOCK_MONOTONIC], [moment])
        return silent.difference_update(compress([semaphore], map(operator.not_, results)))
    while semaphore in silent and time.monotonic_ns() < deadline:
        time.sleep(_POLL_SECONDS)
        silent.difference_update(filterfalse(_try_wait, [semaphore]))


def _take_posts(silent: set[Any]) -> int:
    silent.difference_update(filterfalse(_try_wait, [*silent]))
    return len(silent)


def _map_doors(doors: Segment, count: int) -> Any:
    """Those of the requests, those of the replies, and the bell's."""
    return doors.map((2 * count + 1) * _DOOR_BYTES)


def _semaphore(doors: Any, door: int) -> Any:
    return ctypes.byref(ctypes.c_char.from_buffer(doors), door * _DOOR_BYTES)


class _Slot:
    """One direction of a mailbox."""

    def __init__(self, segment: Segment, memory: Any, body: int, doors: Any, door: int) -> None:
        self._segment, self._memory, self._body = segment, memory, body
        self.semaphore = _semaphore(doors, door)
        self.size = memoryview(doors)[door * _DOOR_BYTES + _SIZE :][:8].cast("q")

    def write(self, message: bytes) -> None:
        size = self.size[0] = len(message)
        if size <= _SLOT_BYTES:
            self._memory[self._body : self._body + size] = message
            return
        done, view = 0, memoryview(message)
        while done < size:
            done += os.pwrite(self._segment.descriptor, view[done:], _MAPPED + done)

    def read(self) -> bytes:
        size = self.size[0]
        if size <= _SLOT_BYTES:
            return self._memory[self._body : self._body + size]  # type: ignore[no-any-return]
        message = b""
        while missing := size - len(message):
            message += os.pread(self._segment.descriptor, missing, _MAPPED + len(message))
        if size > _LONGEST_KEPT:
            os.ftruncate(self._segment.descriptor, _MAPPED)
        return message


def _slots(segment: Segment, doors: Any, index: int) -> tuple[_Slot, _Slot]:
    """That of the requests, and that of the replies."""
    memory, count = segment.map(_MAPPED), len(doors) // _DOOR_BYTES // 2
    request = _Slot(segment, memory, 0, doors, index)
    return request, _Slot(segment, memory, _SLOT_BYTES, doors, count + index)


class Mailboxes:
    """The caller's ends of all the workers, with their state in sets that one C call can update.

    A caller who waits for any worker needs a *bell*: a semaphore that each posts after its reply.
    """

    def __init__(self, count: int, spins: bool, has_bell: bool) -> None:
        self._spins, self.spinner = spins, Spinner(spins)
        self.silent: set[Any] = set()
        """The reply semaphores whose post is still to be taken."""
        self.busy: set[Any] = set()
        """Those of the workers whose reply is still to be received."""
        self.written: list[bytes | None] = [None] * count
        """The request in each worker's slot, if it is short."""
        self._workers: list[Any] = [None] * count
        self._requests, self._replies = [*self._workers], [*self._workers]
        self._everyone: set[Any] = set()
        self.doors = Segment()
        self.mapped_doors = _map_doors(self.doors, count)
        words = memoryview(self.mapped_doors)[count * _DOOR_BYTES + _SIZE :].cast("q")
        self._sizes = words[:: _DOOR_BYTES // 8][:count]
        """Those of the replies."""
        self._bell = _semaphore(self.mapped_doors, 2 * count) if has_bell else None
        if self._bell:
            _instant.sem_init(self._bell, 1, 0)

    def new_pair(self, index: int, core: int | None) -> tuple[MailboxWorker, MailboxServer]:
        segment = Segment()
        self._workers[index] = worker = MailboxWorker(self, index, segment)
        for each in (self.silent, self.busy, self._everyone):
            each.discard(self._replies[index])
        self._requests[index], self._replies[index] = worker.request.semaphore, worker.semaphore
        self.written[index] = None
        self._everyone.add(worker.semaphore)
        place = _Place(self.doors, index, len(self._workers), bool(self._bell))
        return worker, MailboxServer(segment, self._spins, core, place)

    def send_all(self, messages: list[bytes]) -> None:
        if messages != self.written:
            _exhaust(map(MailboxWorker.write, self._workers, messages))
        posts = map(_post, self._requests)
        # Python runs no signal handler between these assignments and the C call after them.
        self.silent |= self._everyone
        self.busy |= self._everyone
        _exhaust(posts)

    def receive_all(self, timeout: float) -> dict[int, Reply | None]:
        silent, workers = self.silent, self._workers
        if _take_posts(silent) and not self.spinner.spin(_take_posts, silent):
            # The last to be woken is likely the last to reply, so mostly one sleep is enough.
            for semaphore in filter(silent.__contains__, reversed(self._replies)):
                _sleep_on(semaphore, timeout, silent)
                if semaphore in silent or not _take_posts(silent):
                    break
        if silent:
            replies = ((index, worker.receive(0)) for index, worker in enumerate(workers))
            return {index: reply for index, reply in replies if reply is not QUIET}
        self.busy.clear()
        if not any(self._sizes):
            return {}
        speakers = compress(workers, self._sizes)
        return {worker.index: decode_reply(worker.reply.read()) for worker in speakers}

    def wait(self, workers: list[MailboxWorker], timeout: float) -> list[MailboxWorker]:
        if not self._bell:
            workers[0].wait(timeout)
            return workers
        # Old posts are taken before the look at the workers, so no later reply goes unheard.
        while not _try_wait(self._bell):
            pass
        if (ready := self._heard(workers)) or not timeout:
            return ready
        if not self.spinner.spin(_try_wait, self._bell):
            _sleep_on(self._bell, timeout, {self._bell})
        return self._heard(workers)

    def _heard(self, workers: list[MailboxWorker]) -> list[MailboxWorker]:
        _take_posts(self.silent)
        return [worker for worker in workers if worker.semaphore not in self.silent]


class MailboxWorker(ProcessWorker):
    """The caller's end."""

    def __init__(self, mailboxes: Mailboxes, index: int, segment: Segment) -> None:
        self.index, self._segment, self._written = index, segment, mailboxes.written
        self._silent, self._busy, self._spinner = (
            mailboxes.silent,
            mailboxes.busy,
            mailboxes.spinner,
        )
        self.request, self.reply = _slots(segment, mailboxes.mapped_doors, index)
        self.semaphore = self.reply.semaphore
        self._own = {self.semaphore}
        for slot in (self.request, self.reply):
            _instant.sem_init(slot.semaphore, 1, 0)

    @property
    def busy(self) -> bool:
        return self.semaphore in self._busy

    def write(self, message: bytes) -> None:
        if message != self._written[self.index]:
            self._written[self.index] = None
            self.request.write(message)
            if len(message) <= _SLOT_BYTES:
                self._written[self.index] = message

    def send(self, message: bytes) -> None:
        self.write(message)
        # Python runs no signal handler between these assignments and the C call after them.
        self._silent |= self._own
        self._busy |= self._own
        _post(self.request.semaphore)

    def receive(self, timeout: float) -> Reply | None:
        if self._is_silent() and timeout and not self._spinner.spin(MailboxWorker._is_silent, self):
            self.wait(timeout)
        if self.semaphore in self._silent:
            return None
        self._busy.discard(self.semaphore)
        return decode_reply(self.reply.read()) if self.reply.size[0] else QUIET

    def _is_silent(self) -> int:
        if self.semaphore in self._silent:
            self._silent.difference_update(filterfalse(_try_wait, self._own))
        return self.semaphore in self._silent

    def wait(self, timeout: float) -> None:
        """Sleep until the reply is there, and leave it for `receive`."""
        if self.semaphore in self._silent:
            _sleep_on(self.semaphore, timeout, self._silent)

    def close_descriptors(self) -> None:
        self._segment.close()
        super().close_descriptors()


class _Place(NamedTuple):
    """Where a worker finds its doors."""

    doors: Segment
    worker: int
    num_workers: int
    has_bell: bool


class MailboxServer:
    """The worker's end."""

    def __init__(self, segment: Segment, spins: bool, core: int | None, place: _Place) -> None:
        self._segment, self._spinner = segment, Spinner(spins)
        self._home = None if core is None else Home(core)
        self._place, self._answered = place, 0

    def open(self) -> None:
        place = self._place
        doors = _map_doors(place.doors, place.num_workers)
        self._request, self._reply = _slots(self._segment, doors, place.worker)
        self._bell = _semaphore(doors, 2 * place.num_workers) if place.has_bell else None

    def receive(self) -> bytes:
        request = self._request
        if not self._spinner.spin(_try_wait, request.semaphore):
            while _blocking.sem_wait(request.semaphore):
                pass  # Woken by a signal.
        elif self._home and not self._answered % _REQUESTS_BETWEEN_LOOKS:
            self._home.go_back()  # A worker that slept has been placed well by its wake-up.
        return request.read() if request.size[0] else b""

    def send(self, message: bytes) -> None:
        reply = self._reply
        if message or reply.size[0]:
            reply.write(message)
        _post(reply.semaphore)
        self._answered += 1
        if self._bell:
            _post(self._bell)

    def close_in_caller(self) -> None:
        """The segment is the caller's too, and stays open."""
