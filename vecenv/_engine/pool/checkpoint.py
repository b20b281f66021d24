"""The pool's part of a checkpoint, in plain containers: the format is in docs/checkpoints.rst."""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Sequence
from typing import Any

import cloudpickle

from vecenv._capture import InPlace, Uncapturable, forgets_when_pickled, intern_again
from vecenv._data.buffers import Buffers
from vecenv._data.values import snapshot
from vecenv._engine import messages
from vecenv._engine.exceptions import ResetRequired
from vecenv._engine.messages import Memo, Plan, Request
from vecenv._engine.pool.calls import Order, PendingCall
from vecenv._engine.pool.pool import PoolCore, guarded
from vecenv._engine.pool.recovery import Recovery
from vecenv._engine.pool.state import TIMED_OUT
from vecenv._engine.workers.local import LocalBackend
from vecenv._interrupts import pass_on_interrupt

_MEMO_FIELDS = {
    "seed": "seed",
    "once": "next_autoreset",
    "standing": "autoreset_options",
    "rebuilds": "rebuilds",
}


def pack(plan: Plan, buffers: Buffers, recovery: Recovery, members: list[Any]) -> dict[str, Any]:
    blobs: dict[bytes, bytes] = {}
    for env in (member["env"] for member in members if member["env"]):
        intern_again(env, blobs)
    memos = [recovery.memos[member] for member in range(len(members))]
    return {
        "traits": _traits(plan),
        "members": members,
        "memos": [
            {key: snapshot(getattr(memo, name)) for key, name in _MEMO_FIELDS.items()}
            | {"options": snapshot(memo.options) if _pickles(memo.options) else None}
            | {"settings": {key: item for key, item in memo.settings.items() if _pickles(item)}}
            for memo in memos
        ],
        "rows": buffers.export(slice(None), arrays=True),
    }


def unpack(plan: Plan, state: dict[str, Any]) -> tuple[Buffers, list[Memo]]:
    for name, ours in _traits(plan).items():
        if state["traits"][name] != ours:
            raise ValueError(
                f"The state is for other envs: its {name} is {state['traits'][name]}, not {ours}."
            )
    buffers = plan.buffers(plan.row_starts[-1], None)
    buffers.absorb(slice(None), state["rows"])
    return buffers, [
        Memo(**{_MEMO_FIELDS.get(k, k): v for k, v in snapshot(memo).items()})
        for memo in state["memos"]
    ]


def _traits(plan: Plan) -> dict[str, Any]:
    starts = plan.row_starts
    traits: dict[str, Any] = {
        "number of envs": starts[-1],
        "split into games or inner envs": None if starts[-1] == len(starts) - 1 else list(starts),
        "autoreset mode": plan.autoreset_mode and plan.autoreset_mode.value,
        "reward shape": plan.reward_shape,
    }
    for name, layout in (("observation space", plan.observations), ("action space", plan.actions)):
        traits[name] = [(leaf.path, _outline(leaf.space)) for leaf in layout.leaves]
    return traits


def _outline(space: Any) -> str:
    """What tells spaces apart, and is the same in every process and under any print options."""
    counts = [getattr(space, name) for name in ("n", "nvec") if hasattr(space, name)]
    text = f"{type(space).__name__} {space.shape} {space.dtype} {' '.join(map(str, counts))}"
    return re.sub(r"\s+", " ", text).strip()


def _pickles(value: Any) -> bool:
    """If not, an env that has kept the value has been refused already, or speaks for itself."""
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        pass_on_interrupt(error)
        return False
    return True


class Checkpoints(PoolCore, InPlace):
    @guarded
    def save_state(self, exact: bool, skipped: Collection[int] | None = None) -> dict[str, Any]:
        self._machine.require_idle("save_state")
        self.require_not_underway(range(self.num_members))
        if self._machine.needs_reset and skipped is None:
            raise ResetRequired(
                "The last call failed or was interrupted, so there is no state that a run could go "
                "on from. Call `reset()` first."
            )

        def request(members: Sequence[int]) -> Request:
            return messages.Save(exact=exact, skipped=[m for m in members if m in (skipped or ())])

        members = list(self._ask("save_state", self._maker.orders(None, request)).values())
        state = pack(self.plan, self._buffers, self._recovery, members)
        return {**state, "needs_reset": sorted(self._machine.needs_reset)}

    @guarded
    def load_state(self, state: dict[str, Any], only_check: bool) -> None:
        machine = self._machine
        if machine.phase is TIMED_OUT:
            self._abandon()
        machine.require_idle("load_state")
        self.require_not_underway(range(self.num_members))
        buffers, memos = unpack(self.plan, state)

        def request(members: Sequence[int]) -> Request:
            span = slice(members[0], members[-1] + 1)
            rows = None if only_check else buffers.export(self.plan.rows_of(members), arrays=True)
            return messages.Load(states=state["members"][span], memos=memos[span], rows=rows)

        orders = self._maker.orders(None, request)
        if not only_check:
            self._batches.prepare(for_lending=False)
            machine.note_lost(range(self.num_members))
        self._finish_asking(call := self._begin_asking("load_state", orders), None)
        if not only_check:
            self._buffers.absorb(slice(None), state["rows"])
            self._recovery.restore(memos, self._buffers)
            machine.note_halted(
                range(self.num_rows), (r for y in call.replies.values() for r in y.halted)
            )
            machine.note_reset(range(self.num_members))
            machine.note_lost(state["needs_reset"])

    def __reduce__(self) -> tuple[Any, ...]:
        if self.backend.has_workers:
            raise TypeError(f"A {self.owner} cannot be pickled or copied. Use `vecenv.save_state`.")
        envs, state, call = self.envs, None, None
        if not self.closed:
            whole = {at for at, env in enumerate(envs) if not forgets_when_pickled(env)}
            call = self._set_aside()
            try:
                state = self.save_state(True, whole)
            except Uncapturable as error:
                warnings.warn(f"The copy's envs will start afresh. {error}", stacklevel=2)
                state = self.save_state(True, range(len(envs)))
            finally:
                self._take_up(call)
        pending = call and (
            call.state,
            [(o.request.members, call.replies[o.lane]) for o in call.orders],
        )
        return _revive, (type(self), self.owner, list(envs), self.plan, self.config, state, pending)

    @guarded
    def _set_aside(self) -> PendingCall | None:
        """With no workers a pending call has run already, and is no more than its reply."""
        if call := self._machine.call:
            self._wait(self._machine.resume(call.state), None)
            self._machine.finish()
        return call

    def _take_up(self, call: PendingCall | None) -> None:
        if call:
            self._machine.begin(call)
            self._machine.hand_back()


def _revive(
    cls: Any, owner: str, envs: list[Any], plan: Plan, config: Any, state: Any, pending: Any
) -> Any:
    pool = cls(owner, [lambda env=env: env for env in envs], LocalBackend(), lambda _: plan, config)
    if not state:
        pool._lifetime.let_go("after a call to `close()`")
        return pool
    pool.load_state(state, only_check=False)
    if pending:
        (lane,) = pool._scheduler.lanes
        call = PendingCall(pending[0], [Order(lane, Request(members)) for members, _ in pending[1]])
        call.replies.update((lane, reply) for _, reply in pending[1])
        pool._take_up(call)
    return pool
