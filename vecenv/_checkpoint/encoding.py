"""A state as bytes: a header with a checksum, and a pickle in gzip. See docs/checkpoints.rst."""

from __future__ import annotations

import gzip
import hashlib
import pickle
import struct
import zlib
from typing import Any

from vecenv._checkpoint import old_formats
from vecenv._interrupts import pass_on_interrupt

VERSION = 4
_MAGIC = b"vecenv state"
_HEADER = struct.Struct(f">{len(_MAGIC)}sI32s")
"""The magic, the version, and the SHA-256 of the rest."""
_PIECE_BYTES, _SAMPLE_BYTES = 1 << 20, 1 << 12


def encode(state: Any) -> bytes:
    deflater = _Deflater()
    pickle.dump(state, deflater, 4)
    checksum = hashlib.sha256()
    for piece in deflater.pieces:
        checksum.update(piece)
    return b"".join([_HEADER.pack(_MAGIC, VERSION, checksum.digest()), *deflater.pieces])


class _Deflater:
    """Writes each piece as a gzip member of its own.

    Compressing takes fifty times as long as pickling an array does, unless the data shrinks a lot.
    So the larger a state grows, the more a piece must shrink to be compressed.
    """

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self._num_bytes = 0

    def write(self, data: Any) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            piece = view[start : start + _PIECE_BYTES]
            self._num_bytes += len(piece)
            self.pieces.append(gzip.compress(piece, int(self._is_worth_it(piece)), mtime=0))

    def _is_worth_it(self, piece: memoryview) -> bool:
        if self._num_bytes <= _PIECE_BYTES:
            return True
        sample = piece[len(piece) // 2 :][:_SAMPLE_BYTES]
        least_factor = 1.5 if self._num_bytes <= 8 * _PIECE_BYTES else 8
        return len(zlib.compress(sample, 1)) * least_factor < len(sample)


class _Inflater:
    """Reads gzip as a stream, which needs less memory. `GzipFile`'s finalizer swallows Ctrl-C."""

    def __init__(self, data: memoryview) -> None:
        self._rest, self._given = data, b""
        self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 16)

    def read(self, size: int) -> bytes:
        parts = []
        while size:
            if not self._given:
                self._given, self._rest = self._rest[: 1 << 16].tobytes(), self._rest[1 << 16 :]
            has_input = bool(self._given)
            parts.append(self._zlib.decompress(self._given, size))
            size -= len(parts[-1])
            self._given = self._zlib.unconsumed_tail
            if self._zlib.eof:  # Another member may follow.
                self._given = self._zlib.unused_data
                self._zlib = zlib.decompressobj(zlib.MAX_WBITS | 16)
            elif not (has_input or parts[-1]):
                break
        return b"".join(parts)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 4 has no lines")


def decode(state: Any) -> tuple[int, Any]:
    """The version of its format, and what it holds."""
    try:
        data = state if type(state) is bytes else memoryview(state).tobytes()
    except TypeError:
        raise TypeError(
            f"`state` must be the bytes that `save_state` gave, got {type(state).__name__}."
        ) from None
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("This is no state from `save_state`, or it is cut short or damaged.")
    (_, version, checksum), body = _HEADER.unpack_from(data), memoryview(data)[_HEADER.size :]
    if not 1 <= version <= VERSION:
        raise ValueError(
            f"The state has format version {version}, and this vecenv knows none above "
            f"{VERSION}. It is from a later release, or damaged."
        )
    if hashlib.sha256(body).digest() != checksum:
        raise ValueError("The state is cut short or damaged: its checksum does not match.")
    try:
        if version == 1:
            return version, old_formats.decode_format_1(body)
        return version, pickle.load(_Inflater(body))
    except Exception as error:
        pass_on_interrupt(error)
        raise ValueError(
            f"The state is damaged or for other envs: it does not unpickle ({error!r})."
        ) from error
