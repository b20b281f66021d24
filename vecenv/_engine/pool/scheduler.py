"""Getting orders to workers and replies back, and carrying out the supervisor's decisions.

A worker has one order at a time, so a reply can only be that order's. An order goes straight to an
idle worker, and its reply straight into its call. The queues and the supervisor come in only when
a worker is busy, is late or has failed.

To keep the usual step cheap, a volley to idle workers is sent without being recorded in their
lanes. A lane gets its order afterwards, and only if its worker is late or its reply is not empty.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from vecenv._engine.clock import SLICE
from vecenv._engine.host import CANCELLED
from vecenv._engine.messages import Greeting, Rebuild, Reply, Request, merge_replies
from vecenv._engine.pool.calls import Lane, Order, PendingCall, Role, Volley
from vecenv._engine.pool.state import AsyncState, Cancelled, StateMachine
from vecenv._engine.pool.supervisor import Decision, Supervisor
from vecenv._engine.workers.base import Backend, Worker
from vecenv._engine.workers.resources import fill_standard_descriptors


class Scheduler:
    """The only writer of the lanes."""

    absorb: Callable[[Sequence[int], Reply], None]
    """Puts some members' rows from a reply into the buffers, once there are any."""

    def __init__(
        self,
        backend: Backend,
        lanes: list[Lane],
        supervisor: Supervisor,
        machine: StateMachine,
        max_concurrency: int | None,
    ) -> None:
        self.lanes = lanes
        self.on_submit: Callable[[], None] | None = None
        """Lets a feature add orders inside a call, so that `abandon` covers an interrupt there."""
        self._backend, self._clock = backend, backend.clock
        self._supervisor, self._machine = supervisor, machine
        self._max_concurrency = max_concurrency
        self._busy: dict[Lane, PendingCall | None] = {}
        """The lanes that have an order, each with the call that wants its reply."""
        self._backlog: dict[Lane, None] = {}
        """The lanes that have a queue, the longest waiting first."""
        self._lane_of: dict[Worker, Lane] = {}
        self._volley: PendingCall | None = None
        """The call whose volley has been sent, but is not recorded in the lanes."""
        self._has_postponed = False
        self._next_check = 0.0

    def launch(self) -> PendingCall:
        """Start every worker. The call is done when they are all up."""
        call = PendingCall(AsyncState.DEFAULT, [Order(lane, Greeting()) for lane in self.lanes])
        self._start_workers(call.orders, call)
        return call

    def _start_workers(self, greetings: Sequence[Order], call: PendingCall | None) -> None:
        shards = self._supervisor.new_shards([order.lane for order in greetings])
        fill_standard_descriptors()
        with self._backend.starting():
            self._machine.require_open()  # Nothing would end a worker that began after `close`.
            for order, shard in zip(greetings, shards, strict=True):
                lane = order.lane
                lane.worker = self._backend.start(lane.index, shard)
                lane.worker.members = lane.members
                lane.order, lane.waiting_since, self._busy[lane] = order, None, call
            self._lane_of = {lane.worker: lane for lane in self.lanes}

    # Sending

    def submit(self, orders: Iterable[Order], call: PendingCall | None) -> None:
        if self.on_submit:
            self.on_submit()
        if self._volley:
            self._give_lanes_their_orders()
        is_free = not (self._busy or self._backlog or self._max_concurrency or self._has_postponed)
        if type(orders) is Volley and is_free and call:
            self._volley = call
            return self._backend.send_all(orders.messages)
        ready = []
        for order in orders:
            lane = order.lane
            if lane.order or lane.queue or self._max_concurrency or order.message is None:
                lane.queue.append((order, call))
                self._backlog[lane] = None
            else:
                lane.order, lane.waiting_since, self._busy[lane] = order, None, call
                ready.append((lane.worker.send, order.message))
        # We send last, because a worker that wakes may take our core and evict our cached data.
        for send, message in ready:
            send(message)
        if self._backlog:
            self._send_backlog()

    def _give_lanes_their_orders(self, indices: Iterable[int] | None = None) -> None:
        """Record the volley's orders in these lanes, or in all, to follow each one separately."""
        call, self._volley = self._volley, None
        assert call
        for order in call.orders if indices is None else map(call.orders.__getitem__, indices):
            lane = order.lane
            lane.order, lane.waiting_since, self._busy[lane] = order, None, call
            call.replies.pop(lane, None)

    def _send_backlog(self) -> None:
        # `max_concurrency` is counted here, so that a dead worker cannot keep one of its permits.
        permits = self._max_concurrency or len(self.lanes)
        if self._max_concurrency:
            permits -= sum(lane.order.request.writes_rows for lane in self._busy if lane.order)
        for lane in list(self._backlog):
            needs_permit = lane.queue[0][0].request.writes_rows
            if lane.order or (needs_permit and permits <= 0):
                continue
            permits -= needs_permit
            order, call = lane.queue.popleft()
            del self._backlog[lane]
            if lane.queue:
                self._backlog[lane] = None
            message = (
                self._backend.encode(order.request) if order.message is None else order.message
            )
            lane.order, lane.waiting_since, self._busy[lane] = order, None, call
            lane.worker.send(message)

    # Receiving

    def deadline(self, timeout: float | None) -> float:
        return math.inf if timeout is None else self._clock() + timeout

    def wait(self, call: PendingCall, timeout: float | None) -> bool:
        """Returns whether every worker of the call has replied in time."""
        deadline = math.inf if timeout is None else self._clock() + timeout
        replies = call.replies
        # Waiting for one worker is cheaper than for any, but keeps others from their turn.
        one_by_one = timeout is None and not self._max_concurrency
        for order in call.orders:
            lane = order.lane
            is_running = lane.order is order and not lane.postponed
            if one_by_one and is_running and (reply := lane.worker.receive(SLICE)):
                self._machine.require_open()  # A signal handler may have closed the pool.
                self._finish(order, reply)
            while lane not in replies:
                if not self.advance(deadline) and not call.is_done:
                    return False
        return True

    def hear_volley(self, call: PendingCall) -> bool:
        """If this call is the unrecorded volley, wait one slice. Returns whether all replied."""
        if call is not self._volley:
            return False
        others = self._backend.receive_all(SLICE)
        if self._machine.closed_because:  # By a signal handler, which has taken the replies.
            self._machine.require_open()
        call.replies = call.orders.quiet_replies  # type: ignore[attr-defined]
        if not others:
            self._volley = None
            return True
        call.replies = call.replies.copy()
        self._give_lanes_their_orders(others)
        for index, reply in others.items():
            if reply:
                self._finish(call.orders[index], reply)
        return call.is_done

    def accept(self, call: PendingCall, reply: Reply) -> None:
        """The reply to a call's only order, which its caller has sent and received itself."""
        (order,) = call.orders
        self._busy[order.lane] = call
        self._finish(order, reply)

    def advance(self, deadline: float) -> bool:
        """Wait for any reply, for one slice at most. Returns whether there is time left."""
        if self._volley:
            self._give_lanes_their_orders()
        timeout = SLICE if deadline == math.inf else min(SLICE, max(0.0, deadline - self._clock()))
        workers = (lane.worker for lane in self._busy)
        ready = self._backend.wait(workers, timeout) if self._busy else ()
        self._machine.require_open()  # A signal handler may have closed the pool meanwhile.
        if self._machine.is_cancelled:
            raise Cancelled
        for worker in ready:
            lane = self._lane_of.get(worker)
            if lane and lane.order and (reply := worker.receive(0)):
                self._finish(lane.order, reply)
        now = self._clock()
        if now >= self._next_check:
            self._next_check = now + SLICE
            for lane in list(self._busy):
                self._check_health(lane, now)
        return now < deadline

    def _finish(self, order: Order, reply: Reply) -> None:
        lane = order.lane
        lane.order, call = None, self._busy.pop(lane)
        if call and (reply.rows or reply.infos):
            self.absorb(order.members, reply)
        recovery = self._supervisor.recovery
        has_news = reply.reseeded or reply.assigned or reply.statistics
        if call and recovery.restarts and (has_news or order.request.is_remembered):
            recovery.note(order, reply, call)
        if order.role or reply.failures or reply.results:  # Results may come in parts.
            self._finish_after_trouble(order, reply, call)
        elif call:
            self._deliver(order, reply, call)
        if self._backlog:
            self._send_backlog()

    def _deliver(self, order: Order, reply: Reply, call: PendingCall) -> None:
        lane = order.lane
        lane.failures_in_a_row = 0
        if call.earlier_replies and (earlier := call.earlier_replies.pop(lane, None)):
            reply = merge_replies([*earlier, reply], self._supervisor.plan)
        call.replies[lane] = reply
        if reply.failures or reply.halted:
            call.news += (reply,)
        if call.finished is not None:
            if order.role:  # A retry is for only some of the members that the caller asked for.
                order = next(asked for asked in call.orders if asked.lane is lane)
            self._supervisor.keep_rows(order, reply)
            call.finished.append((order, reply))

    # Trouble

    def _finish_after_trouble(self, order: Order, reply: Reply, call: PendingCall | None) -> None:
        lane = order.lane
        if order.role is Role.ABANDONED:
            lane.worker.board[CANCELLED] = 0
            return
        if reply.restarted:
            lane.failures_in_a_row = 0
        if reply.failures:
            decision = self._supervisor.judge_failures(order, reply)
            if decision.postpones:
                lane.order, lane.postponed = order, (reply, call)
                self._has_postponed = True
                return
            if decision.rebuild or decision.error:
                _set_aside(lane, reply, call)
                return self._carry_out(decision, order, call)
        elif isinstance(order.request, Rebuild):
            lane.needs_repair = False
        elif rest := order.request.rest(reply):
            if reply.results:
                lane.failures_in_a_row = 0
                self._supervisor.keep_rows(order, reply)
            _set_aside(lane, reply, call)
            return self._queue_first(lane, [rest], Role.RETRY, call)
        if call:
            self._deliver(order, reply, call)

    def resume(self, lane: Lane) -> None:
        """Judge the failure, if any, that was put off while this lane was in the background."""
        if lane.postponed and lane.order:
            order, (reply, call) = lane.order, lane.postponed
            lane.order = lane.postponed = None
            self._has_postponed = any(other.postponed for other in self.lanes)
            self._finish_after_trouble(order, reply, call)
            self._send_backlog()

    def _check_health(self, lane: Lane, now: float) -> None:
        if not (order := lane.order):
            return
        # We look for a death before a reply, because a worker may reply and then die.
        death = self._supervisor.death(lane)
        self._machine.require_open()
        if lane.waiting_since is None:
            lane.waiting_since = now
        is_overdue = now - lane.waiting_since > self._supervisor.allowance(order)
        if reply := lane.worker.receive(SLICE if is_overdue else 0):
            return self._finish(order, reply)
        decision = self._supervisor.judge_silence(
            order, death, is_overdue, now - lane.waiting_since
        )
        if decision.restarts_clock:
            lane.waiting_since = now
        self._carry_out(decision, order, self._busy[lane])

    def _carry_out(self, decision: Decision, order: Order, call: PendingCall | None) -> None:
        """Rebuild what the supervisor says, and then repeat what is left of `order`."""
        lane = order.lane
        if decision.error:
            raise decision.error
        if not decision.rebuild:
            return
        lane.needs_repair = True
        lane.failures_in_a_row += order.role is not Role.ABANDONED
        if order.role is Role.REPAIR:
            order, call = _drop_repair(lane) or (order, call)
        if call and decision.failure:
            self._deliver(order, Reply(failures={None: decision.failure}), call)
        elif order.role in (None, Role.RETRY):
            rebuilt = set(decision.rebuild)
            lost = [member for member in order.members if member in rebuilt]
            again = order.request.again(lost, decision.replaces_worker)
            self._queue_first(lane, [again], Role.RETRY, call)
        self._repair(lane, decision.rebuild, decision.replaces_worker)

    def _repair(self, lane: Lane, members: Sequence[int], new_worker: bool) -> None:
        if new_worker:
            self._start_workers([Order(lane, Greeting(), role=Role.REPAIR)], None)
        self._queue_first(
            lane, self._supervisor.repairs(lane, members, new_worker), Role.REPAIR, None
        )

    def _queue_first(
        self, lane: Lane, requests: list[Request], role: Role, call: PendingCall | None
    ) -> None:
        orders = [Order(lane, request, self._backend.encode(request), role) for request in requests]
        lane.queue.extendleft((order, call) for order in reversed(orders))
        self._backlog[lane] = None

    # Giving up

    def abandon(self) -> None:
        """Forget every order. After an interrupt, only the workers' own state can be trusted."""
        self._volley, self._has_postponed = None, False
        self._backlog.clear()
        self._busy.clear()
        for lane in self.lanes:
            lane.queue.clear()
            lane.postponed = None
            lane.order, lane.waiting_since, lane.failures_in_a_row = None, None, 0
            if lane.needs_repair:
                self._repair(lane, lane.members, new_worker=True)
                continue
            lane.worker.board[CANCELLED] = int(lane.worker.busy)
            if lane.worker.busy:
                lane.order, self._busy[lane] = Order(lane, Request(), role=Role.ABANDONED), None

    def withdraw(self, call: PendingCall) -> None:
        """Drop those of this call's orders that have not begun."""
        for lane in list(self._backlog):
            for entry in [entry for entry in lane.queue if entry[1] is call]:
                lane.queue.remove(entry)
            if not lane.queue:
                del self._backlog[lane]


def _drop_repair(lane: Lane) -> tuple[Order, PendingCall | None] | None:
    """Drop the rest of a repair that has failed. Returns the retry that waited for it, if any."""
    while lane.queue and lane.queue[0][0].role is Role.REPAIR:
        lane.queue.popleft()
    return lane.queue.popleft() if lane.queue and lane.queue[0][0].role is Role.RETRY else None


def _set_aside(lane: Lane, reply: Reply, call: PendingCall | None) -> None:
    if call:
        call.earlier_replies = call.earlier_replies or {}
        call.earlier_replies.setdefault(lane, []).append(reply)
