"""When a failed env may be rebuilt, and what its successor must know."""

from __future__ import annotations

import collections
import logging
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._data.buffers import Rows
from vecenv._data.last_good import LastGood
from vecenv._data.values import Copier, is_count, is_plain
from vecenv._engine.call_requests import Argument, Call, SetAttribute, arguments_in
from vecenv._engine.messages import (
    EnvFn,
    Memo,
    Rebuild,
    Reply,
    Request,
    Reset,
    SetAutoreset,
    lasting_options,
)
from vecenv._engine.normalisers import MOMENTS
from vecenv._engine.pool.calls import Order, PendingCall

logger = logging.getLogger("vecenv")

DEFAULT_MAX_RESTARTS = 10
_MOST_RESTARTS_IN_A_ROW = 4
"""With `max_restarts=None`, nothing else would end a call that always fails."""


class Recovery:
    """Counts restarts, and keeps each env's memo and last good observation.

    Without restarts it remembers nothing.
    """

    def __init__(
        self,
        on_failure: str = "raise",
        step_timeout: float | None = None,
        max_restarts: int | None = DEFAULT_MAX_RESTARTS,
        plans_restarts: bool = False,
    ) -> None:
        if on_failure not in ("raise", "restart"):
            raise ValueError(f"`on_failure` must be 'raise' or 'restart', got {on_failure!r}.")
        if step_timeout is not None and not (
            isinstance(step_timeout, numbers.Real) and step_timeout > 0
        ):
            raise ValueError(
                f"`step_timeout` must be positive seconds or None, got {step_timeout!r}."
            )
        if max_restarts is not None and not is_count(max_restarts, least=0):
            raise ValueError(f"`max_restarts` must be a count or None, got {max_restarts!r}.")
        self.survives_failures = on_failure == "restart"
        self.restarts = self.survives_failures or plans_restarts
        """Whether an env may be rebuilt, after a failure or as planned."""
        self.step_timeout: float | None = step_timeout
        self.memos: dict[int, Memo] = collections.defaultdict(Memo)
        self._max_restarts = max_restarts
        self._restart_count = 0
        self._last_counted_call: int | None = None
        self.bystanders: set[int] = set()
        """The members whose last loss came of another env's crashing or hanging their worker."""
        self.last_good: LastGood | None = None
        """With restarts, from when the pool is open."""

    def grant_restart(
        self, who: str, cause: BaseException, in_a_row: int, call_number: int | None, is_free: bool
    ) -> bool:
        """Workers that are lost in one call, as with a node, pass its number and count once."""
        if not self.survives_failures:
            return False
        is_counted = not is_free and (call_number is None or call_number != self._last_counted_call)
        if self._max_restarts is None and in_a_row > _MOST_RESTARTS_IN_A_ROW:
            logger.error("Not restarting %s: one call has failed %d times in a row.", who, in_a_row)
            return False
        if self._max_restarts is not None and self._restart_count + is_counted > self._max_restarts:
            logger.error("Not restarting %s: max_restarts=%d is used up.", who, self._max_restarts)
            return False
        self._restart_count += is_counted
        if call_number is not None:
            self._last_counted_call = call_number
        logger.warning(
            "Restarting %s (restart %d) after %s: %s",
            *(who, self._restart_count, type(cause).__name__, cause),
            exc_info=cause if cause.__cause__ or cause.__traceback__ else None,
        )
        return True

    def copy_arguments(self, call: PendingCall) -> None:
        """Before the caller can change them. They reach the memos once the envs have accepted."""
        if not self.restarts:
            return
        call.copier = Copier()
        searched: set[int] = set()
        for order in call.orders:
            if not order.request.is_remembered:
                continue
            for place, member in enumerate(order.members):
                if isinstance(order.request, SetAttribute):
                    value = order.request.values[place]
                    if id(value) not in searched and not is_plain(value):
                        searched.add(id(value))
                        call.copier.keep(_shared_parts(value))
                _remember(Memo(), order.request, member, place, call.copier)

    def note(self, order: Order, reply: Reply, call: PendingCall) -> None:
        """Remember what these members have accepted."""
        request, members, copy = order.request, order.members, call.copier
        if request.is_remembered and None not in reply.failures:
            for place, member in enumerate(members):
                if member not in reply.failures:
                    _remember(self.memos[member], request, member, place, copy)
        for member, assigned in reply.assigned.items():
            for name, value in assigned.items():
                self.memos[member].settings.pop(name, None)
                if type(value) is not Argument:
                    self.memos[member].settings[name] = value
                elif isinstance(request, Call) and copy:
                    given = arguments_in(request.arguments[members.index(member)])[value.place]
                    if not copy.has(given):
                        copy.keep(_shared_parts(given))
                    self.memos[member].settings[name] = copy(given)
        for member, statistics in reply.statistics.items():
            self.memos[member].statistics = statistics
        for member in reply.reseeded:
            memo = self.memos[member]
            memo.seed, memo.next_autoreset = memo.next_autoreset.get("seed", memo.seed), {}

    def restore(self, memos: dict[int, Memo], rows: Rows) -> None:
        if not self.restarts:
            return
        for member, memo in memos.items():
            live = self.memos[member].settings
            for name in memo.settings.keys() & live.keys():
                if not is_plain(live[name]) and _shared_parts(live[name]):
                    memo.settings[name] = live[name]  # The state has only a frozen copy.
        self.memos.update(memos)
        if self.last_good:
            self.last_good.keep(rows)

    def rebuild_request(
        self, members: Sequence[int], rows: Rows, env_fns: list[EnvFn] | None
    ) -> Rebuild:
        saved = self.last_good.of_rows(rows) if self.last_good else None
        seeds = [self._next_seed(member) for member in members]
        memos = [self.memos[member] for member in members]
        return Rebuild(list(members), memos=memos, seeds=seeds, observations=saved, env_fns=env_fns)

    def _next_seed(self, member: int) -> int:
        """A fresh seed, so that the successor does not replay the episodes that led to a crash."""
        memo = self.memos[member]
        memo.rebuilds += 1
        given = [abs(seed) for seed in np.ravel(memo.seed).tolist() if isinstance(seed, int)]
        sequence = np.random.SeedSequence(given or None, spawn_key=(member, memo.rebuilds))
        return int(sequence.generate_state(1)[0] >> 1)


def _shared_parts(value: Any) -> dict[int, Any]:
    from vecenv._reach.sharing import shared_parts  # Only a vector env with restarts needs it.

    return shared_parts(value)


def _remember(memo: Memo, request: Request, member: int, place: int, copy: Any) -> None:
    if isinstance(request, Reset):
        _remember_reset(memo, request.keywords[member], copy)
    elif isinstance(request, SetAttribute):
        memo.settings.pop(request.attribute, None)  # Replayed in the order of their latest values.
        memo.settings[request.attribute] = copy(request.values[place])
        if request.attribute in MOMENTS:
            memo.statistics = None
    elif isinstance(request, SetAutoreset):
        memo.next_autoreset = {**memo.next_autoreset, **copy(request.next_autoreset[place])}
        if request.autoreset_options[place] is not None:
            memo.autoreset_options = copy(request.autoreset_options[place])


def _remember_reset(memo: Memo, keywords: dict[str, Any], copy: Callable[[Any], Any]) -> None:
    if keywords.get("seed") is not None:
        memo.seed = keywords["seed"]
    memo.options = lasting_options(copy(keywords.get("options")), memo.options)
