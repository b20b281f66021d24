"""`save_state` and `load_state`. The format of the bytes is in docs/checkpoints.rst."""

from __future__ import annotations

import hashlib
import pickle
import struct
import zlib
from typing import Any

import cloudpickle

from vecenv._capture import Restoration, Uncapturable, capture
from vecenv._interrupts import pass_on_interrupt
from vecenv._wording import not_a

_MAGIC = b"vecenv state"
_VERSION = 1
_HEADER = struct.Struct(f">{len(_MAGIC)}sI32s")
"""The magic, the version, and the SHA-256 of the rest."""
_NAME = "the vector env"


def save_state(envs: Any, *, exact: bool = True) -> bytes:
    """The state of a vector env and its wrappers, for `load_state`. The envs are not disturbed.

    An env that cannot be captured raises ValueError, unless it has the methods `state_dict()` and
    `load_state_dict(state)`. With `exact=False` such an env keeps only its generator instead, and
    after loading its next step reports a truncation. State outside the env object is not covered.
    """
    _require_ours(envs, "save_state")
    state = capture(envs, _NAME, exact, lenient=False)
    try:
        body = zlib.compress(cloudpickle.dumps(state, 4), 1)
    except (TypeError, pickle.PicklingError) as error:
        pass_on_interrupt(error)
        problem = f"The last observations or the options of `set_autoreset` do not pickle: {error}"
        raise Uncapturable(problem) from error
    return _HEADER.pack(_MAGIC, _VERSION, hashlib.sha256(body).digest()) + body


def load_state(envs: Any, state: bytes) -> None:
    """Put what `save_state` gave into a vector env from the same factories, on any backend.

    From here on, results are those of the run that was saved. State that is damaged, from a later
    format or for other envs raises ValueError and changes nothing. It is a pickle: load only what
    you trust.
    """
    _require_ours(envs, "load_state")
    restoration = Restoration(envs, _NAME, _decoded(state))
    restoration.check()
    restoration.apply()


def _decoded(state: Any) -> Any:
    try:
        data = memoryview(state).tobytes()
    except TypeError:
        raise TypeError(
            f"`state` must be the bytes that `save_state` gave, got {type(state).__name__}."
        ) from None
    if len(data) < _HEADER.size or not data.startswith(_MAGIC):
        raise ValueError("This is no state from `save_state`, or it is cut short or damaged.")
    (_, version, checksum), body = _HEADER.unpack_from(data), data[_HEADER.size :]
    if version != _VERSION:
        raise ValueError(
            f"The state has format version {version}, and this vecenv knows only {_VERSION}. "
            "It is from a later release, or damaged."
        )
    if hashlib.sha256(body).digest() != checksum:
        raise ValueError("The state is cut short or damaged: its checksum does not match.")
    try:
        return pickle.loads(zlib.decompress(body))
    except Exception as error:
        pass_on_interrupt(error)
        raise ValueError(
            f"The state is for other envs: it does not unpickle ({error!r})."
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
