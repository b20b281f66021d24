"""The pipe channel: length-prefixed messages over a socket pair.

The caller's end never blocks for long, so a worker that dies in mid-message cannot hang it. And it
survives Ctrl-C in mid-message: each system call and the record of its result happen within one C
call, `extend(map(...))`, and Python runs signal handlers only between those.
"""

from __future__ import annotations

import selectors
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

from vecenv._engine.messages import Reply
from vecenv._engine.wire import decode_reply
from vecenv._engine.workers.platform import system
from vecenv._engine.workers.process.worker import ProcessWorker

_HEADER = struct.Struct("Q")
_CHUNK = 1 << 16
_LARGEST_CHUNK = 1 << 20
_PATIENCE = 0.01
"""Seconds to wait for the other side to go on with a message that is under way."""


def stream_pair() -> tuple[StreamWorker, StreamServer]:
    callers_end, workers_end = socket.socketpair()
    return StreamWorker(callers_end), StreamServer(workers_end)


class _Exchange:
    """One request and its reply, however far they have got."""

    def __init__(self, request: bytes) -> None:
        self.request = memoryview(request)
        self.sent = _Tally(int)
        self.received = _Tally(len)


class _Tally(list[Any]):
    """A list with a running total, so that a message in many small chunks takes linear time."""

    def __init__(self, size: Callable[[Any], int]) -> None:
        self._size, self._counted = size, (0, 0)

    def total(self) -> int:
        count, total = self._counted
        self._counted = len(self), total + sum(map(self._size, self[count:]))
        return self._counted[1]


class StreamWorker(ProcessWorker):
    """The caller's end, which never blocks for long."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._exchange: _Exchange | None = None

    @property
    def busy(self) -> bool:
        return self._exchange is not None

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: bytes) -> None:
        self._exchange = _Exchange(_HEADER.pack(len(message)) + message)
        self._flush(self._exchange)

    def _flush(self, exchange: _Exchange) -> bool:
        """Write for as long as the worker reads. Returns whether the whole request is out."""
        while rest := exchange.request[exchange.sent.total() :]:
            try:
                exchange.sent.extend(map(self._socket.send, [rest]))
            except BlockingIOError:
                if not _becomes_writable(self._socket):
                    return False
            except ConnectionError:
                return True  # The worker is gone, and its exit status will say why.
        return True

    def receive(self, timeout: float) -> Reply | None:
        exchange = self._exchange
        assert exchange is not None
        if not self._flush(exchange):
            return None
        chunks = exchange.received
        while missing := _missing(chunks):
            try:
                chunks.extend(map(self._socket.recv, [min(missing, _LARGEST_CHUNK)]))
                if not chunks[-1]:
                    raise ConnectionResetError
            except BlockingIOError:
                if not (chunks or timeout) or not system.wait_readable(
                    [self._socket], _PATIENCE if chunks else timeout
                ):
                    return None
            except ConnectionError:
                exchange.received = _Tally(len)
                time.sleep(min(timeout, _PATIENCE))
                return None
        self._exchange = None
        return decode_reply(b"".join(chunks)[_HEADER.size :])

    def close_descriptors(self) -> None:
        self._exchange = None
        self._socket.close()
        super().close_descriptors()


def _missing(chunks: _Tally) -> int:
    """How many more bytes to ask for."""
    received = chunks.total()
    if received < _HEADER.size:
        return _CHUNK
    header = chunks[0] if len(chunks[0]) >= _HEADER.size else b"".join(chunks[: _HEADER.size])
    return int(_HEADER.size + _HEADER.unpack_from(header)[0] - received)


def _becomes_writable(end: socket.socket) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(end, selectors.EVENT_WRITE)
        return bool(selector.select(_PATIENCE))


class StreamServer:
    """The worker's end, which blocks."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    def open(self) -> None:
        self._socket.setblocking(True)
        self._reader = self._socket.makefile("rb")

    def receive(self) -> bytes:
        header = self._reader.read(_HEADER.size)
        if len(header) < _HEADER.size:
            raise ConnectionResetError
        return self._reader.read(_HEADER.unpack(header)[0])

    def send(self, message: bytes) -> None:
        self._socket.sendall(_HEADER.pack(len(message)) + message)

    def close_in_caller(self) -> None:
        self._socket.close()
