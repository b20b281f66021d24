"""Closing a pool's envs and ending its workers, within a time limit whatever they do.

All of it works from the backend alone. A finalizer holds that, and it must not lead back to the
pool, as the factories or an exception's traceback can.
"""

from __future__ import annotations

import math

from vecenv._engine.clock import SLICE
from vecenv._engine.host import CANCELLED
from vecenv._engine.messages import Close, Failures
from vecenv._engine.workers.base import Backend
from vecenv._interrupts import pass_on_interrupt

CLOSE_GRACE = 20.0
"""Seconds that `close()` gives the envs by default: enough to flush a video."""
DROP_GRACE = 3.0
"""The same, when the caller exits or drops the vector env, or its construction fails."""
HURRIED_GRACE = 1.0
"""After a failure, seconds for a worker to finish the call that it is in, and again to exit."""


def shut_down(backend: Backend, timeout: float | None, hurry: bool) -> Failures:
    """Returns what the envs' `close` raised. With no `timeout`, they are not closed at all."""
    failures: Failures = {}
    patience = 0.0
    try:
        if timeout is not None:
            patience = _close_envs(backend, timeout, HURRIED_GRACE if hurry else math.inf, failures)
    finally:
        backend.stop(patience)
    return failures


def shut_down_quietly(backend: Backend, hurry: bool = False) -> None:
    try:
        shut_down(backend, DROP_GRACE, hurry)
    except Exception as error:
        pass_on_interrupt(error)


def _close_envs(backend: Backend, timeout: float, grace: float, failures: Failures) -> float:
    """Returns the seconds that the workers deserve for exiting."""
    start, patience = backend.clock(), grace
    message = backend.encode(Close())
    # Whether each worker that is still open has been told to close.
    told = dict.fromkeys(backend.workers.values(), False)
    for worker in told:
        worker.board[CANCELLED] = 1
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
            elif not told[worker] and worker.busy and backend.clock() > start + grace:
                del told[worker]
                patience = 0.0
        remaining = start + timeout - backend.clock()
        if not told:
            return min(patience, remaining)
        if all(worker.busy for worker in told):
            if remaining <= 0:
                return 0.0
            backend.wait(list(told), min(SLICE, remaining))
