"""Closing a pool's envs and ending its workers, within a time limit whatever they do."""

from __future__ import annotations

import contextlib
import math
from time import monotonic

from vecenv._engine.dispatcher import SLICE, Dispatcher

CLOSE_GRACE = 20.0
"""Seconds that `close()` gives the envs by default: enough to flush a video."""
DROP_GRACE = 3.0
"""The same, when the caller exits or drops the vector env, or its construction fails."""
_STRAGGLER_GRACE = 1.0
"""After a worker's death, seconds for the others to finish the call that they are in."""
_EXIT_GRACE = 1.0


def shut_down(dispatcher: Dispatcher, timeout: float, terminate: bool = False) -> None:
    """Raises the first exception of an env's `close`, but only once everything is released."""
    failures: dict[int | None, BaseException] = {}
    patience = 0.0
    try:
        if not terminate or not dispatcher.backend.isolates:
            patience = _close_envs(dispatcher, timeout, failures)
    finally:
        dispatcher.backend.stop(patience)
    if failures:
        member = min(failures, key=lambda member: member or 0)
        raise dispatcher.blamed(member, failures[member])


def shut_down_quietly(dispatcher: Dispatcher) -> None:
    with contextlib.suppress(Exception):
        shut_down(dispatcher, DROP_GRACE)


def _close_envs(
    dispatcher: Dispatcher, timeout: float, failures: dict[int | None, BaseException]
) -> float:
    """Returns the seconds that the workers deserve for exiting."""
    backend, start = dispatcher.backend, monotonic()
    message = backend.encode(("close", None, None))
    # Whether each worker that is still open has been told to close.
    told = {lane.worker: False for lane in dispatcher.lanes if hasattr(lane, "worker")}
    straggling_ends = start + _STRAGGLER_GRACE if dispatcher.fatal else math.inf
    patience = _EXIT_GRACE
    while True:
        for worker in list(told):
            is_dead = worker.failure(()) is not None
            if not worker.busy and not told[worker] and not is_dead:
                told[worker] = True
                worker.send(message)
            reply = worker.receive(0) if worker.busy else None
            if reply and told[worker]:
                failures.update(reply.failures)
                del told[worker]
            elif is_dead:
                del told[worker]
            elif not told[worker] and worker.busy and monotonic() > straggling_ends:
                del told[worker]
                patience = 0.0
        remaining = start + timeout - monotonic()
        if not told:
            return min(patience, remaining)
        if all(worker.busy for worker in told):
            if remaining <= 0:
                return 0.0
            backend.wait(list(told), min(SLICE, remaining))
