"""Requests and replies as bytes, for workers outside the caller's process.

The commonest request and the commonest reply are both the empty message.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

import cloudpickle

from vecenv._engine.exceptions import pack_exception, transfer_error, unpack_exception
from vecenv._engine.protocol import PLAIN_STEP, QUIET, Reply, Request
from vecenv._engine.shard import Shard

_TABLE = b"t"
"""Starts a reply that is only a table of infos. No pickle starts like this."""


def dumps(value: Any) -> bytes:
    """Pickle by name where that works, which is faster, and by value where it does not."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        return cloudpickle.dumps(value)  # type: ignore[no-any-return]


def pickle_shard(shard: Shard) -> bytes:
    try:
        return cloudpickle.dumps(shard)  # type: ignore[no-any-return]
    except Exception as error:
        raise transfer_error("A factory cannot be pickled for its worker", error) from error


def unpickle_shard(pickled: bytes) -> tuple[Shard | None, bytes]:
    """The shard, and the reply that tells the caller whether it arrived."""
    try:
        return pickle.loads(pickled), b""
    except Exception as error:
        return None, _encode_failure(transfer_error("A worker cannot unpickle a factory", error))


def encode_request(request: Request, forked: bool) -> bytes:
    """Only a forked worker has the caller's `__main__`; any other needs its classes by value."""
    if request is PLAIN_STEP:
        return b""
    try:
        by_name = forked or (request[0] == "step" and not _holds_objects(request[2]))
        return dumps(request) if by_name else cloudpickle.dumps(request)
    except Exception as error:
        raise transfer_error("An argument cannot be pickled for the workers", error) from error


def _holds_objects(actions: Any) -> bool:
    return isinstance(actions, list) and any(column.dtype.hasobject for column in actions)


def answer(shard: Shard, message: bytes) -> bytes:
    """Run one request in a worker."""
    try:
        request = pickle.loads(message) if message else PLAIN_STEP
    except Exception as error:
        return _encode_failure(transfer_error("A worker cannot unpickle an argument", error))
    try:
        reply = shard.handle(request)
    except Exception as error:
        return _encode_failure(error)
    if reply is QUIET:
        return b""
    if type(reply.value) is bytes and not reply.rows and not reply.failures:
        return _TABLE + reply.value
    for raised in reply.failures.values():
        if isinstance(raised, SystemExit):
            _exit(raised)
    failures = {member: pack_exception(error) for member, error in reply.failures.items()}
    try:
        return dumps((reply.value, reply.rows, failures))
    except Exception as error:
        culprit = next(_unpicklable_parts(shard, request, reply), "An observation")
        failures[None] = pack_exception(transfer_error(f"{culprit} cannot be pickled", error))
        return dumps((None, None, failures))


def _exit(request: SystemExit) -> NoReturn:
    """At once: an orderly exit would first wait for the env's threads, perhaps for ever."""
    if not isinstance(request.code, int | None):
        print(request.code, file=sys.stderr, flush=True)
    os._exit(request.code if isinstance(request.code, int) else int(request.code is not None))


def _encode_failure(error: BaseException) -> bytes:
    return dumps((None, None, {None: pack_exception(error)}))


def _unpicklable_parts(shard: Shard, request: Request, reply: Reply) -> Iterator[str]:
    for name, value in shard.name_results(request, reply.value):
        with contextlib.suppress(Exception):
            dumps(value)
            continue
        yield name


def decode_reply(message: bytes) -> Reply:
    if not message:
        return QUIET
    if message.startswith(_TABLE):
        return Reply(message[1:])
    try:
        value, rows, failures = pickle.loads(message)
    except Exception as error:
        return Reply(failures={None: transfer_error("A worker's reply cannot be unpickled", error)})
    if failures:
        failures = {member: unpack_exception(packed) for member, packed in failures.items()}
    return Reply(value, rows, failures)
