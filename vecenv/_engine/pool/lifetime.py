"""Ending a pool's workers with its owner, and keeping a forked child away from them."""

from __future__ import annotations

import math
import multiprocessing.util
import weakref

from vecenv._data import lending
from vecenv._engine.pool import shutdown
from vecenv._engine.pool.recovery import logger
from vecenv._engine.pool.state import TIMED_OUT, WORKING, StateMachine
from vecenv._engine.pool.supervisor import Supervisor
from vecenv._engine.workers.base import Backend
from vecenv._engine.workers.platform import system


class Lifetime:
    """Ends the workers when it is dropped. Only its pool refers to it, so the two go together."""

    def __init__(self, backend: Backend, machine: StateMachine, supervisor: Supervisor) -> None:
        self.backend, self._machine, self._supervisor = backend, machine, supervisor
        self._finalizer = None
        if backend.has_workers:
            _with_workers.add(self)
            # Unlike `atexit`, this runs before `multiprocessing` joins its children, and also when
            # the caller is itself such a child.
            self._finalizer = multiprocessing.util.Finalize(
                self, shutdown.shut_down_quietly, (backend,), exitpriority=10
            )

    def close(self, timeout: float | None, terminate: bool) -> None:
        backend = self.backend
        had_trouble = self._supervisor.fatal or self._machine.phase in (WORKING, TIMED_OUT)
        self.let_go("after a call to `close()`")
        self._machine.is_free(patient=True)  # Another thread's call now ends by itself.
        limits: shutdown.Limits | None
        if timeout is None:
            limits = shutdown.Limits(math.inf, shutdown.CLOSE_GRACE, shutdown.CLOSE_GRACE)
        else:
            limits = shutdown.Limits(in_all=timeout)
        if self._supervisor.fatal or not backend.isolates:
            limits = limits._replace(for_a_call=shutdown.HURRIED_GRACE)
        if terminate:  # Nothing but their `close` would release what a thread's envs hold.
            hurried = shutdown.Limits(min(limits.in_all, shutdown.HURRIED_GRACE))
            limits = None if backend.isolates else hurried
        failures, losses = shutdown.shut_down(backend, limits)
        if failures:
            raise self._supervisor.blamed(*min(failures.items(), key=lambda item: item[0] or 0))
        if losses and not had_trouble:
            raise losses[0]
        for loss in losses:
            logger.warning("%s", loss)

    def discard(self) -> None:
        """Close quickly and quietly, because the front's construction has failed."""
        self.let_go("after its construction failed")
        limits = shutdown.Limits(shutdown.DROP_GRACE, for_a_call=shutdown.HURRIED_GRACE)
        shutdown.shut_down_quietly(self.backend, limits)

    def let_go(self, reason: str) -> None:
        """Mark the pool as closed, without touching its workers."""
        self._machine.close(reason)
        _with_workers.discard(self)
        if self._finalizer:
            self._finalizer.cancel()


_with_workers: weakref.WeakSet[Lifetime] = weakref.WeakSet()


def _after_fork_in_child() -> None:
    lending.after_fork_in_child()
    for lifetime in list(_with_workers):
        lifetime.let_go("in a forked child of the process that created it")
        lifetime.backend.disown()


system.on_fork(
    before=lending.before_fork,
    after_in_parent=lending.after_fork_in_parent,
    after_in_child=_after_fork_in_child,
)
