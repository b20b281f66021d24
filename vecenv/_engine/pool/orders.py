"""Splitting a call into an order for each worker that it concerns.

Every message is encoded here, before any is sent. So an argument that cannot be pickled raises
while no env has been touched.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.actions import ARRAYS, as_array
from vecenv._data.buffers import Buffers
from vecenv._data.layout import Layout
from vecenv._data.values import Array
from vecenv._engine.messages import PLAIN_STEP, Keywords, Plan, Request, Reset, Step
from vecenv._engine.pool.calls import Lane, Order, Volley
from vecenv._engine.pool.selection import Selection, UsualStep
from vecenv._engine.pool.step_options import StepOptions
from vecenv._engine.workers.base import Backend

_MOST_FORMS = 16
MakeRequest = Callable[[Sequence[int]], Request]
"""Gives the request for some members of one worker."""


class _StepFields(NamedTuple):
    """The fields of a `Step` that come from `StepOptions`."""

    holds: tuple[int, ...] = ()
    runs_tasks: bool = False
    reports_losses: bool = False

    def request(self, members: Sequence[int], **actions: Any) -> Step:
        own = tuple(sorted(set(self.holds).intersection(members))) if self.holds else ()
        return Step(
            holds=own, runs_tasks=self.runs_tasks, reports_losses=self.reports_losses, **actions
        )


_NO_OPTIONS = _StepFields()


class OrderMaker:
    """Knows which worker holds each member."""

    def __init__(self, backend: Backend, lanes: list[Lane], restarts: bool) -> None:
        self._restarts = restarts
        self._encode, self._lanes = backend.encode, lanes
        self._lane_of = [lane for lane in lanes for _ in lane.members]
        self._all_by_lane: dict[Lane, Sequence[int]] = {lane: lane.members for lane in lanes}
        message = backend.encode(PLAIN_STEP)
        self._plain_steps = {lane: Order(lane, PLAIN_STEP, message) for lane in lanes}

    def orders(
        self, members: Iterable[int] | None, make_request: MakeRequest, encode_now: bool = True
    ) -> list[Order]:
        """None stands for all members. Without `encode_now`, each is encoded as it is sent."""
        groups = self._by_lane(members).items()
        orders = [self._order(lane, some, make_request(some), encode_now) for lane, some in groups]
        return self._as_volley(orders) if encode_now else orders

    def _as_volley(self, orders: list[Order]) -> list[Order]:
        is_volley = len(orders) == len(self._lanes)
        # The pool does not look at a volley's quiet replies, and so could remember nothing of it.
        if is_volley and not (self._restarts and orders[0].request.is_remembered):
            return Volley(orders)
        return orders

    def _by_lane(self, members: Iterable[int] | None) -> dict[Lane, Sequence[int]]:
        if members is None:
            return self._all_by_lane
        if len(self._lanes) == 1 and (ascending := sorted(members)):
            return {self._lanes[0]: ascending}
        by_lane: dict[Lane, Any] = {}
        for member in sorted(members):
            by_lane.setdefault(self._lane_of[member], []).append(member)
        return by_lane

    def _order(self, lane: Lane, some: Any, request: Request, encode_now: bool = True) -> Order:
        request.members = some if len(some) < len(lane.members) else None
        if type(request) is Step and request.columns is None and request == PLAIN_STEP:
            return self._plain_steps[lane]
        return Order(lane, request, self._encode(request) if encode_now else None)

    def reset_orders(
        self,
        keywords: Mapping[int, Keywords],
        is_partial: bool,
        step_options: StepOptions | None,
    ) -> list[Order]:
        runs_tasks = reports_losses = False
        if step_options:
            runs_tasks, reports_losses = step_options.runs_tasks, step_options.retries
        is_for_all = len(keywords) == len(self._lane_of)
        orders = []
        for lane, some in self._by_lane(None if is_for_all else keywords).items():
            own = keywords
            if len(some) < len(keywords):
                own = {member: keywords[member] for member in some}
            request = Reset(
                keywords=own,
                is_partial=is_partial,
                runs_tasks=runs_tasks,
                reports_losses=reports_losses,
            )
            orders.append(self._order(lane, some, request))
        return self._as_volley(orders)

    def step_orders(
        self,
        plan: Plan,
        buffers: Buffers,
        actions: Any,
        chosen: Selection,
        step_options: StepOptions | None,
    ) -> list[Order]:
        """The actions go into shared memory if they can, and else into the requests."""
        if chosen.usual_step and type(actions) is np.ndarray and not step_options:
            dtype, shape, shared_actions, orders = chosen.usual_step
            if actions.dtype is dtype and actions.shape == shape:
                shared_actions[chosen.index] = actions
                return orders
        return self._step_orders(plan, buffers, actions, chosen, step_options)

    def _step_orders(
        self,
        plan: Plan,
        buffers: Buffers,
        actions: Any,
        chosen: Selection,
        step_options: StepOptions | None,
    ) -> list[Order]:
        fields = _NO_OPTIONS
        if step_options:
            fields = _StepFields(step_options.holds, step_options.runs_tasks, step_options.retries)
        arrays, leaves = _as_arrays(plan.actions, actions)
        form = (*leaves, fields)
        if known := chosen.step_orders.get(form) or self._note_form(form, buffers, chosen):
            rooms, orders = known
            for room, array in zip(rooms, arrays):  # noqa: B905 - a keyword makes `zip` slow
                room[chosen.index] = array
            if arrays[0] is actions and not step_options:
                chosen.usual_step = UsualStep(actions.dtype, actions.shape, rooms[0], orders)
            return orders
        given_as = _given_as(leaves)
        batch = plan.actions.nest(arrays) if arrays else actions
        columns = plan.actions.columns(batch, len(chosen.rows))
        place = {} if chosen.is_everyone else {row: at for at, row in enumerate(chosen.rows)}

        def with_actions(some: Sequence[int]) -> Step:
            places = [place[row] for row in plan.row_list(some)] if place else plan.rows_of(some)
            own = [column[places] for column in columns]
            return fields.request(some, columns=own, given_as=given_as)

        return self.orders(None if chosen.is_everyone else chosen.members, with_actions)

    def autoreset_orders(self, members: Sequence[int], step_options: StepOptions) -> list[Order]:
        fields = _StepFields((), step_options.runs_tasks, step_options.retries)
        return self.orders(members, lambda some: fields.request(some, columns=[]))

    def _note_form(
        self, form: tuple[Any, ...], buffers: Buffers, chosen: Selection
    ) -> tuple[list[Array], list[Order]] | None:
        """The shared room and the orders for actions of this form, if there is such a room."""
        *leaves, fields = form
        shapes = [(len(chosen.rows), *shape) for shape in buffers.action_shapes]
        if not shapes or shapes != [shape for _, shape, _ in leaves]:
            return None
        if not (shared := buffers.actions(tuple(dtype for dtype, _, _ in leaves))):
            return None
        dtypes = () if shared is buffers.plain_actions else tuple(d.str for d, _, _ in leaves)
        orders = self.orders(
            chosen.members,
            lambda some: fields.request(some, dtypes=dtypes, given_as=_given_as(leaves)),
        )
        if len(chosen.step_orders) >= _MOST_FORMS:
            chosen.step_orders.clear()
        chosen.step_orders[form] = shared, orders
        return shared, orders


def _as_arrays(layout: Layout, actions: Any) -> tuple[list[Array], list[Any]]:
    """An array for each leaf, and its dtype, its shape and what it was. Or neither."""
    if not layout.has_only_arrays:
        return [], []
    arrays, leaves = [], []
    for leaf in layout.leaves:
        array, given_as = as_array(leaf.pick(actions, "actions", "the batch"))
        if array is None or not array.ndim:
            return [], []
        arrays.append(array)
        leaves.append((array.dtype, array.shape, given_as))
    return arrays, leaves


def _given_as(leaves: Sequence[Any]) -> tuple[str, ...]:
    given_as = tuple(leaf[-1] for leaf in leaves)
    return given_as if set(given_as) - {ARRAYS} else ()
