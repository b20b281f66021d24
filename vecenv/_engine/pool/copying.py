"""Copying or pickling a pool whose envs are in the caller's thread."""

from __future__ import annotations

import warnings
from typing import Any

from vecenv._capture import (
    Loading,
    Saving,
    Uncapturable,
    copy_without_displays,
    forgets_when_pickled,
)
from vecenv._engine.messages import Plan, Reply, Request
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.checkpoint import Checkpoints
from vecenv._engine.pool.pool import Config, guarded
from vecenv._engine.pool.state import AsyncState
from vecenv._engine.workers.local import LocalBackend

_Pending = tuple[AsyncState, list[tuple[list[int] | None, Reply]]]
"""With no workers a pending call has run already, and is no more than its members and reply."""


class Copying(Checkpoints):
    """The envs copy themselves. Those that would forget their state get a checkpoint too."""

    def __reduce__(self) -> tuple[Any, ...]:
        if self.backend.has_workers:
            raise TypeError(f"A {self.owner} cannot be pickled or copied. Use `vecenv.save_state`.")
        state, pending = (None, None) if self.closed else self.copy()
        envs = copy_without_displays(list(self.envs))
        return _revive, (type(self), self.owner, envs, self.plan, self.config, state, pending)

    @guarded
    def copy(self) -> tuple[dict[str, Any], _Pending | None]:
        machine = self._machine
        if call := machine.call:
            self._wait(machine.resume(call.state), None)
            machine.finish()
        complete = {at for at, env in enumerate(self.envs) if not forgets_when_pickled(env)}
        try:
            state = self._gather_state(Saving(exact=True), self.everyone, complete)
        except Uncapturable as error:
            warnings.warn(f"The copy's envs will start afresh. {error}", stacklevel=2)
            state = self._gather_state(Saving(exact=True), self.everyone, self.everyone.members)
        finally:
            self._make_pending(call)
        if not call:
            return state, None
        return state, (call.state, [(o.request.members, call.replies[o.lane]) for o in call.orders])

    def _make_pending(self, call: PendingCall | None) -> None:
        if call:
            self._machine.begin(call)
            self._machine.hand_back()


def _revive(
    cls: type[Copying],
    owner: str,
    envs: list[Any],
    plan: Plan,
    config: Config,
    state: dict[str, Any] | None,
    pending: _Pending | None,
) -> Copying:
    env_fns = [lambda env=env: env for env in envs]
    pool = cls(owner, env_fns, LocalBackend(), lambda _: plan, config)
    if not state:
        pool._lifetime.let_go("after a call to `close()`")
        return pool
    pool.prepare_load(state, Loading()).commit()
    if pending:
        (lane,), (kind, done) = pool._scheduler.lanes, pending
        call = PendingCall(kind, [Order(lane, Request(members)) for members, _ in done])
        call.replies.update((lane, reply) for _, reply in done)
        pool._make_pending(call)
    return pool
