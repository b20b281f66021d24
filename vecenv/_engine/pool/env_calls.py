"""Calls that write no row: running a function on envs, and giving them attributes or options."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from vecenv._data.values import Copier, check_seconds
from vecenv._engine import messages
from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.messages import Keywords, Request
from vecenv._engine.pool.calls import Order
from vecenv._engine.pool.core import Part, guarded
from vecenv._engine.pool.state import AsyncState


class EnvCalls(Part):
    """Arguments and results are dicts by member, and only the members in them are asked."""

    @guarded
    def call(self, function: Callable[..., Any], arguments: Mapping[int, Any]) -> dict[int, Any]:
        """Run `function(env, *arguments[member])` for each of these members."""
        return self.core.ask("call", self._call_orders(function, arguments))

    def call_all(
        self, function: Callable[..., Any], *arguments: Any, members: Iterable[int] | None = None
    ) -> list[Any]:
        chosen = range(self.core.num_members) if members is None else list(members)
        results = self.call(function, dict.fromkeys(chosen, arguments))
        return [results[member] for member in chosen]

    @guarded
    def call_async(self, function: Callable[..., Any], arguments: Mapping[int, Any]) -> None:
        self.core.begin_asking("call_async", self._call_orders(function, arguments))
        self.machine.hand_back()

    @guarded
    def call_wait(self, timeout: float | None = None) -> dict[int, Any]:
        check_seconds(timeout)
        return self.core.finish_asking(self.machine.resume(AsyncState.WAITING_CALL), timeout)

    def _call_orders(
        self, function: Callable[..., Any], arguments: Mapping[int, Any]
    ) -> list[Order]:
        def request(members: Sequence[int]) -> Request:
            notes = self.core.recovery.restarts and getattr(function, "calls_by_name", False)
            own = [arguments[member] for member in members]
            return Call(function=function, arguments=own, notes_assignments=notes)

        return self.core.maker.orders(arguments, request)

    @guarded
    def set_attr(self, name: str, values: Mapping[int, Any]) -> None:
        """By the dialect's setter. A rebuilt env gets the value again."""

        def request(members: Sequence[int]) -> Request:
            return SetAttribute(attribute=name, values=[values[m] for m in members])

        self.core.ask("set_attr", self.core.maker.orders(values, request))

    @guarded
    def set_autoreset(self, keywords: Mapping[int, Keywords], options: Mapping[int, Any]) -> None:
        """Keywords for these members' next autoreset, and options for all their later ones."""
        if not self.core.backend.isolates:
            copy = Copier()  # Members may share a copy, because each autoreset gets its own.
            options = {member: copy(given) for member, given in options.items()}

        def request(members: Sequence[int]) -> Request:
            return messages.SetAutoreset(
                next_autoreset=[keywords[member] for member in members],
                autoreset_options=[options.get(member) for member in members],
            )

        self.core.ask("set_autoreset", self.core.maker.orders(keywords, request))

    @guarded
    def set_next_reset(self, keywords: Mapping[int, Keywords]) -> None:
        """Keywords for one autoreset, from `collect`, which must leave the user's own alone."""

        def request(members: Sequence[int]) -> Request:
            return messages.SetNextReset(keywords=[keywords[member] for member in members])

        self.core.ask("collect", self.core.maker.orders(keywords, request))

    def note_seeds(self, seeds: Sequence[int | None]) -> None:
        """For a front that seeds its envs by a call: a restart derives its seed from these."""
        for member, seed in enumerate(seeds):
            self.core.recovery.memos[member].seed = seed
