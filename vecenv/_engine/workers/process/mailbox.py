"""The shared-memory channel (Linux): one message slot, and a semaphore for each direction.

A message is written, and then its semaphore is posted. Only the semaphore says that it is there: on
ARM, a plain flag could be seen before the data. Requests and replies alternate strictly, so they
share the slot. Reading takes nothing away, which is why Ctrl-C cannot split a message here.

Nor can it lose a post. Taking one and recording that happen within one C call, and Python runs
signal handlers only between those.

The semaphores are POSIX ones inside the segment. Those of `multiprocessing` would need room in
/dev/shm, and under spawn would stay there if the caller were killed.
"""

from __future__ import annotations

import ctypes
import os
import time
from typing import Any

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

# Offsets, a cache line apart where different sides write.
_REQUEST_SEMAPHORE, _REPLY_SEMAPHORE, _WORDS, _BODY = 0, 64, 128, 192
_SIZE = 0
_MAPPED = 1 << 16
"""Longer messages are written to the segment's file, which grows to hold them."""
_BODY_BYTES = _MAPPED - _BODY
_LONGEST_KEPT = 1 << 23
"""The room for a longer message is freed once that has been read."""
_REQUESTS_BETWEEN_LOOKS = 4


class _Timespec(ctypes.Structure):
    """C's `struct timespec`."""

    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def _sleep_on(semaphore: Any, timeout: float, missing: list[int]) -> None:
    """Puts zero into `missing` if the semaphore was taken in time."""
    deadline = time.monotonic_ns() + int(timeout * 1e9)
    if _wait_until:
        moment = ctypes.byref(_Timespec(*divmod(deadline, 10**9)))
        missing[:] = map(_wait_until, [semaphore], [_CLOCK_MONOTONIC], [moment])
        return
    while missing[0] and time.monotonic_ns() < deadline:
        time.sleep(_POLL_SECONDS)
        missing[:] = map(_try_wait, [semaphore])


def _semaphore_in(segment: Segment) -> Any:
    return ctypes.byref(ctypes.c_char.from_buffer(segment.map(_REPLY_SEMAPHORE)))


class Bell:
    """A semaphore that every worker posts after its reply, for a caller who waits for any."""

    def __init__(self, spin: bool) -> None:
        self.segment, self._spinner = Segment(), Spinner(spin)
        self._semaphore = _semaphore_in(self.segment)
        _instant.sem_init(self._semaphore, 1, 0)

    def wait(self, workers: list[MailboxWorker], timeout: float) -> list[MailboxWorker]:
        # Old posts are taken before the look at the workers, so no later reply goes unheard.
        while not _try_wait(self._semaphore):
            pass
        if (ready := [worker for worker in workers if not worker.is_silent()]) or not timeout:
            return ready
        if not self._spinner.spin(_try_wait, self._semaphore):
            _sleep_on(self._semaphore, timeout, [-1])
        return [worker for worker in workers if not worker.is_silent()]


def mailbox_pair(
    spin: bool, core: int | None, bell: Bell | None
) -> tuple[MailboxWorker, MailboxServer]:
    segment = Segment()
    server = MailboxServer(segment, spin, core, bell.segment if bell else None)
    return MailboxWorker(segment, spin), server


class _Mailbox:
    """The slot and its two semaphores, as both ends see them."""

    def __init__(self, segment: Segment, spin: bool) -> None:
        self._segment = segment
        self._may_spin = spin

    def open(self) -> None:
        memory = self._segment.map(_MAPPED)
        view, start = memoryview(memory), ctypes.c_char.from_buffer(memory)
        self._request_semaphore = ctypes.byref(start, _REQUEST_SEMAPHORE)
        self._reply_semaphore = ctypes.byref(start, _REPLY_SEMAPHORE)
        self._words = view[_WORDS:_BODY].cast("q")
        self._memory = memory
        self._spinner = Spinner(self._may_spin)

    def _write(self, message: bytes) -> None:
        size = self._words[_SIZE] = len(message)
        if size <= _BODY_BYTES:
            self._memory[_BODY : _BODY + size] = message
            return
        done, view = 0, memoryview(message)
        while done < size:
            done += os.pwrite(self._segment.descriptor, view[done:], _MAPPED + done)

    def _read(self) -> bytes:
        size = self._words[_SIZE]
        if size <= _BODY_BYTES:
            return self._memory[_BODY : _BODY + size]
        message = b""
        while missing := size - len(message):
            message += os.pread(self._segment.descriptor, missing, _MAPPED + len(message))
        if size > _LONGEST_KEPT:
            os.ftruncate(self._segment.descriptor, _MAPPED)
        return message


class MailboxWorker(_Mailbox, ProcessWorker):
    """The caller's end."""

    busy = False

    def __init__(self, segment: Segment, spin: bool) -> None:
        super().__init__(segment, spin)
        self.open()
        for semaphore in (self._request_semaphore, self._reply_semaphore):
            _instant.sem_init(semaphore, 1, 0)
        self._missing = [0]
        """Holds zero once the post of the last reply has been taken."""

    def send(self, message: bytes) -> None:
        if message:
            self._write(message)
        else:
            self._words[_SIZE] = 0
        # Python runs no signal handler between these assignments and the C call after them.
        self._missing[0] = -1
        self.busy = True
        _post(self._request_semaphore)

    def receive(self, timeout: float) -> Reply | None:
        if self.is_silent() and timeout and not self._spinner.spin(MailboxWorker.is_silent, self):
            self.wait(timeout)
        if self._missing[0]:
            return None
        self.busy = False
        return decode_reply(self._read()) if self._words[_SIZE] else QUIET

    def is_silent(self) -> int:
        if self._missing[0]:
            self._missing[:] = map(_try_wait, [self._reply_semaphore])
        return self._missing[0]

    def wait(self, timeout: float) -> None:
        """Sleep until the reply is there, and leave it for `receive`."""
        if self._missing[0]:
            _sleep_on(self._reply_semaphore, timeout, self._missing)

    def close_descriptors(self) -> None:
        self._segment.close()
        super().close_descriptors()


class MailboxServer(_Mailbox):
    """The worker's end."""

    def __init__(
        self, segment: Segment, spin: bool, core: int | None, bell: Segment | None
    ) -> None:
        super().__init__(segment, spin)
        self._home = None if core is None else Home(core)
        self._bell_segment, self._answered = bell, 0

    def open(self) -> None:
        super().open()
        self._bell = _semaphore_in(self._bell_segment) if self._bell_segment else None

    def receive(self) -> bytes:
        semaphore = self._request_semaphore
        if not self._spinner.spin(_try_wait, semaphore):
            while _blocking.sem_wait(semaphore):
                pass  # Woken by a signal.
        elif self._home and not self._answered % _REQUESTS_BETWEEN_LOOKS:
            self._home.go_back()  # A worker that slept has been placed well by its wake-up.
        return self._read() if self._words[_SIZE] else b""

    def send(self, message: bytes) -> None:
        if message or self._words[_SIZE]:
            self._write(message)
        _post(self._reply_semaphore)
        self._answered += 1
        if self._bell:
            _post(self._bell)

    def close_in_caller(self) -> None:
        """The segment is the caller's too, and stays open."""
