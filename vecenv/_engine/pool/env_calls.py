"""Calls that write no row: running a function on envs, and giving them attributes or options."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from vecenv._data.values import Copier, check_seconds
from vecenv._engine import messages
from vecenv._engine.arguments import ForAnyWorker
from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.messages import Keywords, Request
from vecenv._engine.pool.calls import Order, PendingCall, Volley
from vecenv._engine.pool.core import Core, Part, guarded
from vecenv._engine.pool.state import AsyncState

_MOST_RECENT_CALLS = 128
_Method = TypeVar("_Method", bound=Callable[..., Any])
_MakeRequest = Callable[[list[Any]], Request]
"""Gives the request for some members of one worker, from a list with an entry for each."""


def _guarded_as(name: str) -> Callable[[_Method], _Method]:
    """As `guarded`, but a refusal speaks of the method that users know."""

    def decorate(method: Any) -> Any:
        method.__name__ = name
        return guarded(method)

    return decorate


class EnvCalls(Part):
    """A method takes either one value for all of `members`, or a dict with a value for each member.

    `members` of None stands for every env of the pool, whereas a front that only reads its rows
    names them. A member that is named twice is asked once.
    """

    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self._everyone = range(core.num_members)
        self._local_lane = None if core.backend.has_workers else core.scheduler.lanes[0]
        self._local_call = PendingCall(AsyncState.WAITING_CALL, ())
        self._recent_orders: dict[Any, list[Order]] = {}
        self._awaited: Sequence[int] = ()
        """The members that the pending call has named, which may be a whole call that timed out."""

    @_guarded_as("call")
    def call_all(
        self, function: Callable[..., Any], *arguments: Any, members: Sequence[int] | None = None
    ) -> list[Any]:
        """The results of `function(env, *arguments)` for these members, in their order."""
        if members is None:
            members = self._everyone
        asked = members if len(members) == 1 else self._each_once(members)
        if self._runs_here():
            request = Call(function=function, arguments=[arguments] * len(asked))
            results = self._ask_here("call", request, asked)
        else:
            if _has_only_a_name(function, arguments):
                orders = self._repeated_orders(function, arguments, asked)
            else:
                entries = [arguments] * len(asked)
                orders = self._orders(self._calling(function), asked, entries, True)
            results = self._finish(self._begin("call", orders, members), None)
        return results if asked is members else _in_order(members, asked, results)

    @_guarded_as("call")
    def call_each(
        self, function: Callable[..., Any], arguments: Mapping[int, Any]
    ) -> dict[int, Any]:
        """The result of `function(env, *arguments[member])` for each of these members."""
        asked = sorted(arguments)
        entries = [arguments[member] for member in asked]
        results = self._ask("call", self._calling(function), asked, entries, False)
        return dict(zip(asked, results, strict=True))

    @guarded
    def call_async(
        self, function: Callable[..., Any], *arguments: Any, members: Sequence[int] | None = None
    ) -> None:
        """The first half of `call_all`."""
        if members is None:
            members = self._everyone
        asked = self._each_once(members)
        orders = self._orders(self._calling(function), asked, [arguments] * len(asked), True)
        self._begin("call_async", orders, members)
        self.machine.hand_back()

    @guarded
    def call_wait(self, timeout: float | None = None) -> list[Any]:
        check_seconds(timeout)
        results = self._finish(self.machine.resume(AsyncState.WAITING_CALL), timeout)
        return results and _in_order(self._awaited, self._each_once(self._awaited), results)

    @guarded
    def set_attr(self, name: str, value: Any, members: Sequence[int] | None = None) -> None:
        """By the dialect's setter. A rebuilt env gets the value again."""
        asked = self._everyone if members is None else self._each_once(members)
        self._ask("set_attr", _setting(name), asked, [value] * len(asked), True)

    @_guarded_as("set_attr")
    def set_attr_each(self, name: str, values: Mapping[int, Any]) -> None:
        asked = sorted(values)
        self._ask("set_attr", _setting(name), asked, [values[member] for member in asked], False)

    def _each_once(self, members: Sequence[int]) -> Sequence[int]:
        """In ascending order."""
        if len(members) == 1 or members == self._everyone:
            return members
        return sorted(set(members))

    def _calling(self, function: Callable[..., Any]) -> _MakeRequest:
        notes = self.core.recovery.restarts and getattr(function, "calls_by_name", False)
        return lambda own: Call(function=function, arguments=own, notes_assignments=notes)

    def _ask(
        self,
        method: str,
        make_request: _MakeRequest,
        members: Sequence[int],
        entries: list[Any],
        are_alike: bool,
    ) -> list[Any]:
        """A whole call, with an entry for each of these members. Returns their results."""
        if self._runs_here():
            return self._ask_here(method, make_request(entries), members)
        orders = self._orders(make_request, members, entries, are_alike)
        return self._finish(self._begin(method, orders, members), None)

    def _begin(self, method: str, orders: list[Order], members: Sequence[int]) -> PendingCall:
        call = self.core.begin_asking(method, orders)
        self._awaited = members
        return call

    def _runs_here(self) -> bool:
        """Envs in the caller's own thread can be neither late nor lost, and so need no scheduler.

        It is needed after all if it still awaits a reply, or has a profile's orders to add.
        """
        lane = self._local_lane
        return lane is not None and not (lane.worker.busy or self.core.scheduler.on_submit)

    def _ask_here(self, method: str, request: Request, members: Sequence[int]) -> list[Any]:
        core, machine = self.core, self.machine
        worker = core.scheduler.lanes[0].worker
        if len(members) < len(self._everyone):
            request.members = list(members)
        if machine.call:
            machine.refuse(method)
        machine.begin(self._local_call)
        machine.note_question()
        worker.send(request)
        reply: Any = worker.receive(0)
        if machine.closed_because:  # By a signal handler, or by an env.
            machine.require_open()
        machine.finish()
        for member in reply.failures:
            raise core.supervisor.blamed(member, reply.failures[member])
        return reply.results  # type: ignore[no-any-return]

    def _orders(
        self,
        make_request: _MakeRequest,
        members: Sequence[int],
        entries: list[Any],
        are_alike: bool,
    ) -> list[Order]:
        core = self.core
        if not are_alike or len(members) < len(self._everyone):
            entry_of = dict(zip(members, entries, strict=True))
            return core.maker.orders(
                members, lambda some: make_request([entry_of[m] for m in some])
            )
        orders: list[Order] = []
        message = None
        for lane in core.scheduler.lanes:
            request = make_request(entries[: len(lane.members)])
            if type(message) is not ForAnyWorker:
                message = core.backend.encode(request)
            orders.append(Order(lane, request, message))
        # The pool does not look at a volley's quiet replies, and so could remember nothing of it.
        if core.recovery.restarts and orders[0].request.is_remembered:
            return orders
        return Volley(orders)

    def _repeated_orders(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], members: Sequence[int]
    ) -> list[Order]:
        """A training loop may ask for the same name before every step, as MaskablePPO does."""
        key = function, arguments[0], members if type(members) is range else tuple(members)
        if (orders := self._recent_orders.get(key)) is None:
            if len(self._recent_orders) >= _MOST_RECENT_CALLS:
                self._recent_orders.clear()
            entries = [arguments] * len(members)
            orders = self._orders(self._calling(function), members, entries, True)
            self._recent_orders[key] = orders
        return orders

    def _finish(self, call: PendingCall, timeout: float | None) -> list[Any]:
        core = self.core
        if timeout is not None or not core.scheduler.hear_volley(call):
            core.wait(call, timeout)
        self.machine.finish()
        if call.news:
            core.raise_failure(call)
        results: list[Any] = []
        for order in call.orders:
            results += call.replies[order.lane].results or ()
        return results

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


def _has_only_a_name(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bool:
    """Whether a call passes no value, and so has the same message every time."""
    if getattr(function, "calls_by_name", False):
        return type(arguments[0]) is str and not (arguments[1] or arguments[2])
    return len(arguments) == 1 and type(arguments[0]) is str


def _in_order(members: Sequence[int], asked: Sequence[int], results: list[Any]) -> list[Any]:
    by_member = dict(zip(asked, results, strict=True))
    return [by_member[member] for member in members]


def _setting(name: str) -> _MakeRequest:
    if isinstance(name, str) and "." in name:
        raise ValueError(
            f"Cannot set {name!r}: a name with a dot would only become a new attribute, which the "
            "env never reads. To reach a nested setting, give the env a property whose setter "
            f"assigns to `self.{name}`, and set that property."
        )
    return lambda own: SetAttribute(attribute=name, values=own)
