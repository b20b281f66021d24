"""Ending a pool's workers with its owner, and keeping a forked child away from them."""

from __future__ import annotations

import multiprocessing.util
import weakref

from vecenv._data import lending
from vecenv._engine.pool import shutdown
from vecenv._engine.pool.state import StateMachine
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
        self.let_go("after a call to `close()`")
        self._machine.is_free(patient=True)  # Another thread's call now ends by itself.
        timeout = shutdown.CLOSE_GRACE if timeout is None else timeout
        if terminate and backend.isolates:
            timeout = None
        elif terminate:  # Nothing else would release what a thread's envs hold.
            timeout = min(timeout, shutdown.HURRIED_GRACE)
        hurry = self._supervisor.fatal is not None or not backend.isolates
        if failures := shutdown.shut_down(backend, timeout, hurry):
            raise self._supervisor.blamed(*min(failures.items(), key=lambda item: item[0] or 0))

    def discard(self) -> None:
        """Close quickly and quietly, because the front's construction has failed."""
        self.let_go("after its construction failed")
        shutdown.shut_down_quietly(self.backend, hurry=True)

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
