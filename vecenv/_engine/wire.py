"""Requests and replies as bytes, for workers outside the caller's process.

The commonest request and the commonest reply are both the empty message.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import threading
import traceback
import types
from collections.abc import Iterator
from typing import Any, NoReturn

from vecenv._engine.arguments import ForAnyWorker, pickle_arguments
from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.exceptions import pack_exception, transfer_error, unpack_exception
from vecenv._engine.messages import (
    PLAIN_STEP,
    QUIET,
    Build,
    FeatureRequest,
    Ping,
    Rebuild,
    Reply,
    Request,
    Reset,
    SetAutoreset,
    Step,
)
from vecenv._engine.pickling import dumps, pickle_for_workers
from vecenv._engine.shard.shard import Shard
from vecenv._generators import reduce_global
from vecenv._pickling import COPYING_PROTOCOL, Hook, Pickler
from vecenv._script import adopt_script
from vecenv._sharing import is_shared_on_purpose, is_tensor, reduce_shared

_SHORT = b"s"
"""Starts a request that a worker need decode only once, as a training loop repeats the same few.

That is a step whose actions are in shared memory, or a short call: its arguments stay pickled.
"""
_LONGEST_SHORT_CALL = 512
_NUMBERED: tuple[type[Request], ...] = (Step, Reset, Call, SetAttribute, SetAutoreset, Ping, Build)
_NUMBERS = {kind: number for number, kind in enumerate(_NUMBERED)}
_WITH_USERS_OBJECTS = frozenset({Call, SetAttribute, Rebuild, Reset, SetAutoreset})
"""The requests in which such things as shared tensors stay shared."""
_PLAIN_TYPES = frozenset({bool, int, float, str})
_new_tuple = tuple.__new__  # A named tuple's own constructor runs Python code.


class _CannotShare(TypeError):
    """A refusal, which is no failure to pickle."""


def _refuse_shared(value: Any) -> None:
    if is_tensor(value) and is_shared_on_purpose(value):
        raise _CannotShare(
            "A tensor under `share_memory()` cannot follow its original to a Ray actor. Pass a "
            "clone, and send it again with `set_attr` when it changes."
        )


def pickle_shard(shard: Shard, is_local: bool) -> bytes:
    scripts_globals: dict[str, Any] = {}
    share = reduce_shared if is_local else _refuse_shared

    def reduce(value: Any) -> Any:
        if type(value) is types.FunctionType and value.__globals__.get("__name__") == "__main__":
            # A factory that was copied for a restart has globals of its own, yet may set some for
            # its env's class. So all the script's functions get the same ones in the worker.
            pickler.globals_ref.setdefault(id(value.__globals__), scripts_globals)
        return reduce_global(value) or share(value)

    pickler = Pickler(reduce=reduce)
    try:
        return pickler.dumps((shard, scripts_globals))
    except _CannotShare:
        raise
    except Exception as error:
        problem = (
            "A factory cannot be pickled for its worker. Let it create what it needs itself, or "
            'use `context="fork"` or ThreadVectorEnv. The cause'
        )
        raise transfer_error(problem, error) from error


def unpickle_shard(pickled: bytes) -> tuple[Shard | None, bytes]:
    """The shard, and the reply that tells the caller whether it arrived."""
    try:
        shard, scripts_globals = pickle.loads(pickled)
    except Exception as error:
        problem = (
            "A worker cannot unpickle a factory. Every module that it uses must be importable "
            "where the worker runs. The cause"
        )
        return None, _encode_failure(transfer_error(problem, error))
    adopt_script(scripts_globals)
    return shard, b""


def encode_request(request: Request, forked: bool, is_local: bool) -> bytes:
    if request is PLAIN_STEP:
        return b""
    kind = type(request)
    # Pickle spends far longer on a class than on builtins, so the common ones go by their number.
    content = (_NUMBERS[kind], vars(request)) if kind in _NUMBERS else request
    try:
        if type(request) is Step:
            if request.columns is None:
                return _SHORT + dumps(content)
            if _has_plain_actions(request):
                return dumps(content)
        share = reduce_shared if is_local else _refuse_shared
        if type(request) is Call or type(request) is SetAttribute:
            return _encode_call(request, forked, share)
        return pickle_for_workers(content, forked, share if kind in _WITH_USERS_OBJECTS else _copy)
    except _CannotShare:
        raise
    except Exception as error:
        raise transfer_error("An argument cannot be pickled for the workers", error) from error


def _encode_call(request: Call | SetAttribute, forked: bool, share: Hook) -> bytes:
    fields, are_alike = pickle_arguments(request, forked, share)
    content = _NUMBERS[type(request)], fields
    if fields["handles"]:
        return pickle_for_workers(content, forked, share)
    # All that is left to pickle is the function, and every worker can import one of ours by name.
    if type(request) is Call and not _is_ours(request.function):
        message = pickle_for_workers(content, forked, share)
    else:
        message = dumps(content)
    if len(message) <= _LONGEST_SHORT_CALL:
        message = _SHORT + message
    return ForAnyWorker(message) if are_alike else message


def _is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("vecenv.")


def _copy(value: Any) -> None:
    """Nothing is shared: actions and states are the worker's own."""


def _has_plain_actions(request: Step) -> bool:
    """Such actions skip cloudpickle, which is slower and swallows a signal handler's KeyError."""
    for column in request.columns or ():
        if column.dtype.hasobject and not _PLAIN_TYPES.issuperset(map(type, column.flat)):
            return False
    return True


def _decode_request(message: bytes) -> Any:
    content = pickle.loads(message)
    if type(content) is not tuple:
        return content
    request = object.__new__(_NUMBERED[content[0]])
    request.__dict__ = content[1]
    return request


@functools.lru_cache(maxsize=64)
def _decode_short(message: bytes) -> Any:
    return _decode_request(message[1:])


def answer(shard: Shard, message: bytes, attachment: bytes | None = None) -> bytes:
    """Run one request in a worker."""
    request: Any
    try:
        if not message:
            request = PLAIN_STEP
        elif message[0] == _SHORT[0]:
            request = _decode_short(message)
        else:
            request = _decode_request(message)
    except Exception as error:
        return _encode_failure(transfer_error("A worker cannot unpickle an argument", error))
    try:
        if attachment:
            request.attachment = attachment
        reply = shard.handle(request)
    except Exception as error:
        return _encode_failure(error)
    if reply is QUIET:
        return b""
    failures: Any = reply.failures
    if failures:
        for raised in failures.values():
            if isinstance(raised, SystemExit):
                _exit(shard, raised)
        failures = {member: pack_exception(error) for member, error in failures.items()}
        for raised in reply.failures.values():
            raised.__traceback__ = None  # Its frames may hold a rollout's memory, in a cycle.
        reply = reply._replace(failures=failures)
    protocol = COPYING_PROTOCOL if type(request) is Call else pickle.HIGHEST_PROTOCOL
    try:
        return dumps(tuple(reply), protocol)  # Pickle takes far longer over a class than a tuple.
    except Exception as error:
        culprit = next(_unpicklable_parts(shard, request, reply), "An observation")
        problem = f"{culprit} cannot be pickled, as it must be to leave its worker"
        failures = {**failures, None: pack_exception(transfer_error(problem, error))}
        return dumps(tuple(Reply(failures=failures)))


def _exit(shard: Shard, request: SystemExit) -> NoReturn:
    """End the worker within a second. An orderly exit might wait for ever for an env's threads."""
    status = request.code if isinstance(request.code, int) else int(request.code is not None)
    threading.Timer(1, os._exit, [status]).start()
    try:
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
        _flush_output()
        traceback.clear_frames(request.__traceback__)
        shard.envs.close()
        shard.envs.drop_envs()
        _flush_output()
    finally:
        os._exit(status)


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It is None, or closed.
            stream.flush()


def _encode_failure(error: BaseException) -> bytes:
    failures: Any = {None: pack_exception(error)}
    return dumps(tuple(Reply(failures=failures)))


def _unpicklable_parts(shard: Shard, request: Request, reply: Reply) -> Iterator[str]:
    for name, value in _named_parts(shard, request, reply):
        with contextlib.suppress(Exception):
            dumps(value)
            continue
        yield name


def _named_parts(shard: Shard, request: Request, reply: Reply) -> Iterator[tuple[str, Any]]:
    if isinstance(request, FeatureRequest):
        yield from request.parts(reply)
        return
    what = "spaces or metadata" if isinstance(request, Build) else "result"
    members = request.members or shard.member_ids
    for member, result in zip(members, reply.results or (), strict=False):
        yield f"The {what} of env {member}", result
    if reply.infos:
        output = shard.episodes.output
        yield from output.records.latest_infos().named_values(output.first_row)


def decode_reply(message: bytes) -> Reply:
    if not message:
        return QUIET
    try:
        reply = _new_tuple(Reply, pickle.loads(message))
    except Exception as error:
        return Reply(failures={None: transfer_error("A worker's reply cannot be unpickled", error)})
    if packed := reply.failures:
        failures = {member: unpack_exception(error) for member, error in packed.items()}  # type: ignore[arg-type]
        return reply._replace(failures=failures)
    return reply
