"""When a failed env is rebuilt, and what its successor must know."""

from __future__ import annotations

import collections
import logging
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._engine.buffers import Buffers, Rows
from vecenv._engine.protocol import Request
from vecenv._engine.values import is_count, snapshot

logger = logging.getLogger("vecenv")

DEFAULT_MAX_RESTARTS = 10


class Recovery:
    def __init__(
        self,
        on_failure: str = "raise",
        step_timeout: float | None = None,
        max_restarts: int | None = DEFAULT_MAX_RESTARTS,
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
        self.restarts = on_failure == "restart"
        self.step_timeout: float | None = step_timeout
        self.seeds: dict[int, Any] = {}
        self._max_restarts = max_restarts
        self._restart_count = 0
        self._rebuilds: collections.Counter[int] = collections.Counter()
        self._settings: dict[int, dict[Any, tuple[Callable[..., Any], Any]]] = {}
        self._last_good: Buffers | None = None

    def grant_restart(self, who: str, cause: BaseException) -> bool:
        if not self.restarts:
            return False
        if self._max_restarts is not None and self._restart_count >= self._max_restarts:
            logger.error("Not restarting %s: max_restarts=%d is used up.", who, self._max_restarts)
            return False
        self._restart_count += 1
        logger.warning(
            "Restarting %s (restart %d) after %r", who, self._restart_count, cause, exc_info=cause
        )
        return True

    def remember_setting(
        self, member: int, name: Any, function: Callable[..., Any], arguments: Any
    ) -> None:
        settings = self._settings.setdefault(member, {})
        settings.pop(name, None)  # Replayed in the order of their latest values.
        settings[name] = (function, snapshot(arguments))

    def keep(self, buffers: Buffers, rows: Rows) -> None:
        """Copy finished observations out of reach of a worker that dies while writing."""
        if self._last_good is None:
            self._last_good = Buffers(buffers.layout, len(buffers.rewards))
        for saved, column in zip(self._last_good.observations, buffers.observations, strict=True):
            saved[rows] = column[rows]

    def rebuild_request(self, members: Sequence[int], rows: Rows) -> Request:
        self._rebuilds.update(members)
        seeds = [self._next_seed(member) for member in members]
        settings = [list(self._settings.get(member, {}).values()) for member in members]
        saved = self._last_good and [column[rows] for column in self._last_good.observations]
        return "rebuild", list(members), (seeds, settings, saved)

    def _next_seed(self, member: int) -> int:
        """A fresh seed, so that the successor does not replay the episodes that led to a crash."""
        given = [seed for seed in np.ravel(self.seeds.get(member, ())).tolist() if seed is not None]
        sequence = np.random.SeedSequence(given or None, spawn_key=(member, self._rebuilds[member]))
        return int(sequence.generate_state(1)[0] >> 1)
