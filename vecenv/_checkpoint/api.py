"""`save_state` and `load_state`. The format of the bytes is in docs/checkpoints.rst."""

from __future__ import annotations

import gzip
import hashlib
import io
import pickle
import struct
import zlib
from collections.abc import Coroutine
from typing import Any

from vecenv._checkpoint.capture import Loading, Restoration, Saving, capture
from vecenv._checkpoint.pool import Checkpoints
from vecenv._engine import awaited
from vecenv._interrupts import pass_on_interrupt
from vecenv._wording import not_a
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._select import Selected

_MAGIC = b"vecenv state"
_VERSION = 3
_HEADER = struct.Struct(f">{len(_MAGIC)}sI32s")
"""The magic, the version, and the SHA-256 of the rest."""
_NAME = "the vector env"


def save_state(envs: Any, *, exact: bool = True) -> bytes:
    """Return the state of a vector env and its wrappers, for `load_state`.

    That includes their random streams, and what they have changed in their classes and modules.
    The envs are not disturbed.

    Args:
        envs: A lock-step vector env of ours, with or without wrappers. Or `envs.select(ids)`, to
            save only those envs, without the vector wrappers.
        exact: If False, an env that cannot be saved keeps only its random generator. After a load
            it is reset, and its next step reports a truncation.

    Raises:
        ValueError: An env could not be resumed exactly. The message names the env and the
            attribute. Give that class `state_dict()` and `load_state_dict(state)`.
    """
    if isinstance(envs, Selected):
        state = {"selection": Checkpoints(envs._pool.core).save_state(Saving(exact), envs._chosen)}
    else:
        _require_ours(envs, "save_state")
        state = _run(capture(envs, _NAME, Saving(exact), _resolve, may_truncate=False))
    file = io.BytesIO(bytes(_HEADER.size))
    file.seek(_HEADER.size)
    with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1, mtime=0) as stream:
        pickle.dump(state, stream, 4)
    checksum = hashlib.sha256(file.getbuffer()[_HEADER.size :]).digest()
    file.seek(0)
    file.write(_HEADER.pack(_MAGIC, _VERSION, checksum))
    return file.getvalue()


def load_state(envs: Any, state: bytes, *, force: bool = False) -> None:
    """Put a saved state into `envs`. From here on, results are those of the run that was saved.

    Args:
        envs: A vector env built from the same factories, with the same wrappers and autoreset
            mode, on any backend. Or `envs.select(ids)`, to load only those envs, in that order.
            The state of one env loads into a selection of any size.
        state: What `save_state` returned. It is a pickle, so load only what you trust.
        force: Let the saved values win where a load would be refused: over the settings that
            `envs` were built with, and over objects of your own process that they share.

    Raises:
        ValueError: The state is damaged, from a later release or for other envs, or it would
            override a value of yours. Nothing has changed. After any other error in the middle of
            a load, the envs need a `reset`.
    """
    if not isinstance(envs, Selected):
        _require_ours(envs, "load_state")
    saved, loading = _decoded(state), Loading(bool(force))
    if isinstance(envs, Selected):
        Checkpoints(envs._pool.core).prepare_load(
            _of_the_envs(saved), loading, envs._chosen
        ).commit()
    elif "selection" not in saved:
        _run(Restoration(envs, _NAME, saved, loading).apply(_resolve))
    elif isinstance(envs, PoolVectorEnv):
        Checkpoints(envs._pool.core).prepare_load(saved["selection"], loading).commit()
    else:
        raise ValueError(
            "The state is for other envs: it is of a selection, and so lacks the state of "
            f"{type(envs).__name__}. Load it into `envs.unwrapped.select(ids)`."
        )


def _of_the_envs(saved: dict[str, Any]) -> Any:
    """Leaves out the vector wrappers, if the state is of a whole vector env."""
    pools = (state for path, state in saved.get("natives", {}).items() if path[-1] == "_pool")
    return saved.get("selection") or next(pools)


async def _resolve(value: Any) -> Any:
    return awaited(value)


def _run(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """With `_resolve` it never suspends, and so needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    except Exception as error:
        pass_on_interrupt(error)
        raise


class _Inflater:
    """Reads gzip as a stream, which needs less memory. `GzipFile`'s finalizer swallows Ctrl-C."""

    def __init__(self, data: memoryview) -> None:
        self._rest, self._zlib = data, zlib.decompressobj(zlib.MAX_WBITS | 16)

    def read(self, size: int) -> bytes:
        parts = []
        while size and not self._zlib.eof:
            if not (given := self._zlib.unconsumed_tail):
                given, self._rest = self._rest[: 1 << 16].tobytes(), self._rest[1 << 16 :]
            parts.append(self._zlib.decompress(given, size))
            size -= len(parts[-1])
            if not (given or parts[-1]):
                break
        return b"".join(parts)

    def readline(self) -> bytes:
        raise pickle.UnpicklingError("protocol 4 has no lines")


def _decoded(state: Any) -> Any:
    try:
        data = state if type(state) is bytes else memoryview(state).tobytes()
    except TypeError:
        raise TypeError(
            f"`state` must be the bytes that `save_state` gave, got {type(state).__name__}."
        ) from None
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("This is no state from `save_state`, or it is cut short or damaged.")
    (_, version, checksum), body = _HEADER.unpack_from(data), memoryview(data)[_HEADER.size :]
    if not 1 <= version <= _VERSION:
        raise ValueError(
            f"The state has format version {version}, and this vecenv knows none above "
            f"{_VERSION}. It is from a later release, or damaged."
        )
    if hashlib.sha256(body).digest() != checksum:
        raise ValueError("The state is cut short or damaged: its checksum does not match.")
    try:
        if version == 1:
            return pickle.loads(zlib.decompress(body))
        return pickle.load(_Inflater(body))
    except Exception as error:
        pass_on_interrupt(error)
        raise ValueError(
            f"The state is damaged or for other envs: it does not unpickle ({error!r})."
        ) from error


def _require_ours(envs: Any, function: str) -> None:
    core = envs
    while not hasattr(type(core), "_state_name"):
        attributes = getattr(core, "__dict__", {})
        if (core := attributes.get("venv", attributes.get("env"))) is None:
            raise TypeError(
                f"`{function}` needs one of vecenv's lock-step vector envs, with or without "
                f"wrappers, {not_a(envs)}"
            )
