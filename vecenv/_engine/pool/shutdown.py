"""Closing a pool's envs and ending its workers, within a time limit whatever they do.

All of it works from the backend alone. A finalizer holds that, and it must not lead back to the
pool, as the factories or an exception's traceback can.
"""

from __future__ import annotations

import math
import multiprocessing
from typing import NamedTuple

from vecenv._engine.clock import SLICE
from vecenv._engine.host import CANCELLED, CLOSING, RUNNING
from vecenv._engine.messages import Close, Failures
from vecenv._engine.pool.recovery import logger
from vecenv._engine.workers.base import Backend, Worker
from vecenv._interrupts import pass_on_interrupt
from vecenv._wording import name_envs

CLOSE_GRACE = 20.0
"""Seconds that each env's `close` gets by default: enough to flush a video."""
DROP_GRACE = 3.0
"""For a worker that is still in a call when the caller exits or drops the vector env."""
HURRIED_GRACE = 1.0
"""After a failure, seconds for a worker to finish the call that it is in, and again to exit."""


class Limits(NamedTuple):
    """In seconds."""

    in_all: float = math.inf
    for_each_env: float = math.inf
    for_a_call: float = math.inf
    """For a worker to finish what it is doing, before it can be told to close."""


class Outcome(NamedTuple):
    """What went wrong in the envs' `close`."""

    failures: Failures
    """What they raised."""
    losses: list[BaseException]
    """For each worker that overran or died in one."""


def shut_down(backend: Backend, limits: Limits | None) -> Outcome:
    """With no `limits`, the envs are not closed at all."""
    outcome, patience = Outcome({}, []), 0.0
    try:
        if limits:
            patience = _close_envs(backend, limits, outcome)
    finally:
        backend.stop(patience)
    return outcome


def shut_down_quietly(backend: Backend, limits: Limits | None = None) -> None:
    try:
        for loss in shut_down(backend, limits or Limits(math.inf, CLOSE_GRACE, DROP_GRACE)).losses:
            logger.warning("%s", loss)
    except Exception as error:
        pass_on_interrupt(error)


def _close_envs(backend: Backend, limits: Limits, outcome: Outcome) -> float:
    """Returns the seconds that the workers deserve for exiting."""
    start = backend.clock()
    patience = min(limits.for_a_call, limits.for_each_env)
    message = backend.encode(Close())
    # For each worker that is still open and has been told to close: which env it is at, since when.
    progress: dict[Worker, tuple[int, float] | None] = dict.fromkeys(backend.workers.values())
    for worker in progress:
        worker.board[CANCELLED] = 1
    while progress:
        now = backend.clock()
        for worker, known in list(progress.items()):
            death = worker.failure(worker.members)
            if not (worker.busy or known or death):
                known = progress[worker] = 0, now
                worker.send(message)
            reply = worker.receive(0) if worker.busy else None
            if reply and known:
                outcome.failures.update(reply.failures)
            elif death:
                if known and worker.board[CLOSING]:
                    outcome.losses.append(death)
            elif not known:
                if not worker.busy or now <= start + limits.for_a_call:
                    continue
                patience = 0.0
            elif known[0] != worker.board[RUNNING]:
                progress[worker] = worker.board[RUNNING], now
                continue
            elif now - known[1] > _seconds_without_progress(backend, worker, limits):
                outcome.losses.extend(_overrun(backend, worker, limits.for_each_env))
                patience = min(patience, HURRIED_GRACE)
            else:
                continue
            del progress[worker]
        remaining = start + limits.in_all - backend.clock()
        if progress and all(worker.busy for worker in progress):
            if remaining <= 0:
                return 0.0
            backend.wait(list(progress), min(SLICE, remaining))
    return min(patience, start + limits.in_all - backend.clock())


def _seconds_without_progress(backend: Backend, worker: Worker, limits: Limits) -> float:
    """Without a shared board we cannot see one env's `close` end, and so allow for them all."""
    return limits.for_each_env * (1 if backend.shares_boards else len(worker.members))


def _overrun(backend: Backend, worker: Worker, seconds: float) -> list[BaseException]:
    if backend.shares_boards and not worker.board[CLOSING]:
        return []  # The worker is frozen, which is no fault of an env's `close`.
    members, number = worker.members, worker.board[RUNNING]
    late, unclosed = (members[number - 1 : number], members[number:]) if number else (members, ())
    others = f" The `close` of {name_envs(unclosed)} was never called." if unclosed else ""
    return [
        multiprocessing.TimeoutError(
            f"The `close` of {name_envs(late)} took more than {seconds:g} s, and was cut short, so "
            f"what it was writing may be lost.{others} Pass `close` a larger `timeout`."
        )
    ]
