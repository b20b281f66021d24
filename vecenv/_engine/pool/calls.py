"""The pool's records: a call is an order for each worker, and gets a reply from each."""

from __future__ import annotations

import collections
import enum
from collections.abc import Sequence
from typing import Any

from gymnasium.vector.async_vector_env import AsyncState

from vecenv._data.values import Copier
from vecenv._engine.messages import QUIET, Reply, Request
from vecenv._engine.pool.selection import Selection
from vecenv._engine.workers.base import Worker


class Lane:
    """A worker's place in the pool. It outlasts the worker, which may be replaced.

    Only the scheduler writes to it.
    """

    worker: Worker

    def __init__(self, index: int, members: range) -> None:
        self.index = index
        self.members = members
        self.order: Order | None = None
        """What the worker is doing."""
        self.queue: collections.deque[tuple[Order, PendingCall | None]] = collections.deque()
        """What it will do next. Nobody wants the reply of an order that has no call."""
        self.waiting_since: float | None = None
        """Set by the first health check that finds `order` running, so a step reads no clock."""
        self.needs_repair = False
        """Whether an env is missing, from its failure until its replacement is built."""
        self.failures_in_a_row = 0
        self.postponed: tuple[Reply, PendingCall | None] | None = None
        """A reply to `order` whose failures are still to be judged, and the call that wants it."""


class Role(enum.Enum):
    """Why a worker has an order, if that is not simply because the caller asked."""

    RETRY = "what is left of an order after a restart"
    REPAIR = "starting a worker or rebuilding envs"
    ABANDONED = "an order whose caller was interrupted or has given up"


class Order:
    """A request for one worker, with its encoded `message`. A step reuses its orders."""

    __slots__ = ("lane", "members", "message", "request", "role")

    def __init__(
        self, lane: Lane, request: Request, message: Any = None, role: Role | None = None
    ) -> None:
        self.lane, self.request, self.message, self.role = lane, request, message, role
        self.members: Sequence[int] = request.members or lane.members


class Volley(list[Order]):
    """An order for every worker. They can be sent in one pass, and heard from in one pass."""

    def __init__(self, orders: list[Order]) -> None:
        self.extend(orders)
        self.messages: list[Any] = []
        self.quiet_replies: dict[Lane, Reply] = {}
        for order in orders:
            self.messages.append(order.message)
            self.quiet_replies[order.lane] = QUIET


class PendingCall:
    """One call of the user's, from its start until each of its workers has replied.

    `chosen` are the envs whose rows the call returns.
    """

    # Few calls have these, and a class default costs the others nothing.
    earlier_replies: dict[Lane, list[Reply]] | None = None
    """From before a restart. They are merged into the worker's last reply."""
    news: tuple[Reply, ...] = ()
    """Those of the replies that have failures or halted rows."""
    copier: Copier | None = None
    """It holds the copies of those arguments that are kept for restarts."""
    finished: collections.deque[tuple[Order, Reply]] | None = None
    """For a caller who takes each worker's reply as it comes: where to put it."""

    def __init__(
        self, state: AsyncState, orders: Sequence[Order], chosen: Selection | None = None
    ) -> None:
        self.state, self.orders, self.chosen = state, orders, chosen
        self.replies: dict[Lane, Reply] = {}

    @property
    def is_done(self) -> bool:
        return len(self.replies) == len(self.orders)

    @property
    def members(self) -> list[int]:
        return [member for order in self.orders for member in order.members]

    def results(self) -> dict[int, Any]:
        """What each member returned."""
        results: dict[int, Any] = {}
        for order in self.orders:
            results.update(zip(order.members, self.replies[order.lane].results or (), strict=False))
        return results


def split_evenly(num_members: int, num_workers: int) -> list[Lane]:
    size, extra = divmod(num_members, num_workers)
    bounds = [index * size + min(index, extra) for index in range(num_workers + 1)]
    return [Lane(index, range(bounds[index], bounds[index + 1])) for index in range(num_workers)]
