"""The pool's part of a checkpoint, for all of its envs or some. See docs/checkpoints.rst."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vecenv._checkpoint import capture
from vecenv._checkpoint.capture import Change, InPlace, Loading, Saving, Uncapturable
from vecenv._checkpoint.dealing import deal
from vecenv._checkpoint.shard import (
    FinishLoad,
    PrepareLoad,
    Save,
    finish_saving,
    start_loading,
    start_saving,
)
from vecenv._data.values import is_plain
from vecenv._engine import bullet
from vecenv._engine.exceptions import ResetRequired
from vecenv._engine.messages import Memo, Plan, Request
from vecenv._engine.pool import supervisor
from vecenv._engine.pool.calls import PendingCall
from vecenv._engine.pool.core import Config, Part, guarded
from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.selection import Selection
from vecenv._engine.pool.state import IDLE, TIMED_OUT
from vecenv._engine.workers.local import LocalBackend
from vecenv._generators import BY_NAME

_STORED_NAMES = {"next_autoreset": "once", "autoreset_options": "standing"}
"""Of the memo's fields that the format knows by other names."""


class Checkpoints(Part, InPlace):
    """A state holds each env's capture, and the *progress*: all that the engine knows besides."""

    @guarded
    def save_state(self, saving: Saving, chosen: Selection | None = None) -> dict[str, Any]:
        is_whole = chosen is None
        chosen, machine = chosen or self.core.everyone, self.machine
        machine.require_idle("save_state")
        if not machine.needs_reset.isdisjoint(chosen.members):
            raise ResetRequired(
                "The last call failed or was interrupted, so there is no state that a run could go "
                "on from. Call `reset()` first."
            )
        state = self._gather_state(saving, chosen, (), is_whole)
        for memo in state["progress"]["memos"]:
            # These serve only a restart. An env that has kept an unpicklable one as an attribute
            # has been refused already, unless its `state_dict()` saves it some other way.
            memo["options"] = memo["options"] if _is_storable(memo["options"]) else None
            memo["settings"] = {k: v for k, v in memo["settings"].items() if _is_storable(v)}
        try:
            # A new `Saving`, or an array in a memo would count as shared between envs.
            progress = capture.pack(state["progress"], Saving(True, saving.chunks))
        except Exception as error:
            problem = "The last observations or the options of `set_autoreset` do not pickle"
            raise Uncapturable(f"{problem}: {error}") from error
        return {**state, "progress": progress}

    def for_copy(self, envs: list[Any]) -> tuple[Any, dict[str, Any] | None]:
        """The envs copy themselves. Those that would forget their state get a checkpoint too."""
        state = None if self.machine.closed_because else self._state_for_copy(envs)
        return capture.copy_without_displays(list(envs)), state

    @guarded
    def _state_for_copy(self, envs: list[Any]) -> dict[str, Any]:
        self.machine.require_idle("copy")
        if bullet.has_client():
            raise ValueError(
                "A copy of these envs would share their PyBullet world, which is outside them. "
                "Build another vector env from the factories instead."
            )
        everyone = self.core.everyone
        complete = {at for at, env in enumerate(envs) if not capture.forgets_when_pickled(env)}
        try:
            return self._gather_state(Saving(exact=True), everyone, complete)
        except Uncapturable as error:
            warnings.warn(f"The copy's envs will start afresh. {error}", stacklevel=2)
        state = self._gather_state(Saving(exact=True), everyone, everyone.members)
        state["progress"]["needs_reset"] += [at for at in everyone.members if at not in complete]
        return state

    def _gather_state(
        self,
        saving: Saving,
        chosen: Selection,
        skipped: Collection[int],
        is_whole: bool | None = None,
    ) -> dict[str, Any]:
        """With no word on `is_whole` it is for a copy, which is to share nothing."""
        self.core.require_not_underway(chosen.members)
        is_local = not self.core.backend.isolates
        if is_local and is_whole is not None:
            saving = start_saving(self._shards, self._envs, chosen.members, saving, is_whole)

        def request(members: Sequence[int]) -> Request:
            own = [member for member in members if member in skipped]
            return Save(
                exact=saving.exact,
                skipped=own,
                saving=saving if is_local else None,
                is_whole=bool(is_whole),
            )

        results = self.core.ask("save_state", self.core.maker.orders(chosen.members, request))
        envs = [results[member][0] for member in chosen.members]
        if is_local:
            others = (env for member, env in self._envs.items() if member not in results)
            capture.note_sharing(saving, others)
        shared = [results[member][2] for member in chosen.members]
        if is_local and saving.shared:
            own = finish_saving(saving, dict(zip(chosen.members, envs, strict=True)))
            shared = [own | {"generators": self._callers_generators(bool(is_whole))}] * len(envs)
        processes = list({id(each): each for each in shared if each}.values())
        numbers = {id(each): number for number, each in enumerate(processes)}
        for env, each in zip(envs, shared, strict=True):
            if each:
                env["process"] = numbers[id(each)]
        copies = (entry.get("copy") for each in processes for entry in each["entries"])
        packed = (*envs, *copies, *(each["packed"] for each in processes))
        for each in () if is_local else filter(None, packed):
            capture.intern_again(each, saving)
        recovery = self.core.recovery
        memos = (
            vars(recovery.memos[member] if recovery.restarts else results[member][3])
            for member in chosen.members
        )
        stale = self.machine.needs_reset
        progress = {
            "members": [results[member][1] for member in chosen.members],
            "memos": [{_STORED_NAMES.get(k, k): v for k, v in memo.items()} for memo in memos],
            "rows": self.core.buffers.export(self.core.plan.rows_of(chosen.members), arrays=True),
            "needs_reset": [at for at, member in enumerate(chosen.members) if member in stale],
        }
        traits = self._traits(chosen.members)
        return {"traits": traits, "envs": envs, "processes": processes, "progress": progress}

    @property
    def _shards(self) -> list[Any]:
        return [shard.envs for shard in self.core.shards]

    @property
    def _envs(self) -> dict[int, Any]:
        return {m: env for shard in self.core.shards for m, env in shard.envs.by_member.items()}

    def _callers_generators(self, is_whole: bool) -> dict[str, Any]:
        """The states of those that the envs were seen to draw from."""
        seen = self.core.draw_watch.seen if self.core.draw_watch and is_whole else ()
        return {name: BY_NAME[name].now() for name in sorted(seen)}

    @guarded
    def prepare_load(
        self, state: dict[str, Any], loading: Loading, chosen: Selection | None = None
    ) -> Change:
        """The state of one member may fill any number of `chosen` ones."""
        if self.machine.phase is not TIMED_OUT:
            self.machine.require_idle("load_state")
        members = (chosen or self.core.everyone).members
        self.core.require_not_underway(members)
        envs, progress = _opened(state)
        is_branching = chosen is not None and len(envs) == 1
        for group in [[member] for member in members] if is_branching else [members]:
            self._require_traits(state["traits"], group)
        place = {member: 0 if is_branching else at for at, member in enumerate(members)}

        sizes = [len(self.core.plan.row_list([member])) for member in members[: len(envs)]]
        starts = list(itertools.accumulate(sizes, initial=0))
        saved = self.core.plan.buffers(state["traits"]["number of envs"], None)
        saved.absorb(slice(None), progress["rows"])
        memos = {member: _memo(progress["memos"][place[member]]) for member in members}

        def rows_for(some: Sequence[int]) -> list[Any]:
            spans = (range(starts[place[member]], starts[place[member] + 1]) for member in some)
            return saved.export([row for span in spans for row in span], arrays=True)

        sources = dict(enumerate(state.get("processes", ())))
        is_whole = chosen is None and any(each["is_whole"] for each in sources.values())
        is_whole = loading.is_whole = is_whole and loading.is_whole
        shared = None

        def request(some: Sequence[int]) -> PrepareLoad:
            own = [envs[place[member]] for member in some]
            return PrepareLoad(
                envs=own,
                progress=[progress["members"][place[member]] for member in some],
                memos=[memos[member] for member in some],
                rows=rows_for(some),
                loading=loading,
                sources={e["process"]: sources[e["process"]] for e in own if e and "process" in e},
                is_whole=is_whole,
                shared=shared,
            )

        changes: list[Callable[[], Any]] = []
        if is_whole:
            changes += deal(self.core, envs, progress["members"], sources, loading)
        if not self.core.backend.isolates and (
            shared := start_loading(self._shards, self._envs, members, request(members))
        ):
            changes.append(shared.commit)
        late = self._set_aside_late_call()
        try:
            # One at a time: each worker's message may hold a copy of the same large array.
            self.core.ask("load_state", self.core.maker.orders(members, request, encode_now=False))
        except Exception:
            if self.machine.phase is IDLE:
                self._cancel_load(members, late)
            raise
        stale = [member for member in members if place[member] in progress["needs_reset"]]
        if late:  # Its result is dropped, so the envs that are not loaded must be reset.
            changes.append(lambda: self.machine.note_lost(self.core.everyone.members))
        return Change(
            commit=lambda: self.load_state(memos, rows_for(members), stale, changes),
            cancel=lambda: self._cancel_load(members, late),
            fail=lambda: self.machine.note_lost(members),
        )

    def _set_aside_late_call(self) -> PendingCall | None:
        """A call that has timed out must end first, yet still be there if the load is refused."""
        if not (call := self.machine.call):
            return None
        self.core.wait(self.machine.resume(call.state), supervisor.ABANDONED_GRACE)
        self.machine.finish()
        return call

    def _cancel_load(self, members: Sequence[int], late: PendingCall | None) -> None:
        orders = self.core.maker.orders(members, lambda _: FinishLoad(commits=False))
        self.core.ask("load_state", orders)
        if late:
            self.machine.begin(late)
            self.machine.time_out()

    @guarded
    def load_state(
        self, memos: dict[int, Memo], rows: list[Any], stale: list[int], changes: list[Any]
    ) -> None:
        """Commit what `prepare_load` has left in the workers of these memos' members."""
        machine, own_rows = self.machine, self.core.plan.row_list(list(memos))
        machine.require_idle("load_state")
        machine.note_lost(memos)
        for change in changes:
            change()
        self.core.batches.prepare(for_lending=False)
        orders = self.core.maker.orders(memos, lambda _: FinishLoad(commits=True))
        self.core.finish_asking(call := self.core.begin_asking("load_state", orders), None)
        self.core.buffers.absorb(own_rows, rows)
        self.core.recovery.restore(memos, own_rows)
        machine.note_halted(
            own_rows, (row for each in call.replies.values() for row in each.halted)
        )
        machine.note_reset(memos.keys() - stale)

    def _traits(self, members: Sequence[int]) -> dict[str, Any]:
        """What must be the same in the envs that are to take a state."""
        plan = self.core.plan
        sizes = (plan.row_starts[member + 1] - plan.row_starts[member] for member in members)
        starts = list(itertools.accumulate(sizes, initial=0))
        return {
            "number of envs": starts[-1],
            "split into games or inner envs": None if starts[-1] == len(members) else starts,
            "autoreset mode": plan.autoreset_mode and plan.autoreset_mode.value,
            "reward shape": plan.reward_shape,
            "observation space": [(f.path, _outline(f.space)) for f in plan.observations.leaves],
            "action space": [(f.path, _outline(f.space)) for f in plan.actions.leaves],
        }

    def _require_traits(self, saved: dict[str, Any], members: Sequence[int]) -> None:
        for name, ours in self._traits(members).items():
            if saved[name] != ours:
                raise ValueError(
                    f"The state is for other envs: its {name} is {saved[name]}, not {ours}."
                )


def _opened(state: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Each env's capture, and the progress."""
    if "members" in state:  # Format 1 has both in one.
        members = state["members"]
        progress = [{key: item for key, item in each.items() if key != "env"} for each in members]
        return [each["env"] for each in members], {**state, "members": progress}
    if "contents" not in state["progress"]:  # From a copy of the pool, which packs nothing.
        return state["envs"], state["progress"]
    try:
        return state["envs"], capture.Unpacker(None, state["progress"], Loading()).load()
    except Exception as error:
        raise ValueError(
            f"The state is for other envs: it does not unpickle ({error!r})."
        ) from error


def _memo(stored: dict[str, Any]) -> Memo:
    names = {name: _STORED_NAMES.get(name, name) for name in vars(Memo())}
    memo = Memo(**{name: stored[key] for name, key in names.items() if key in stored})
    memo.settings = dict(memo.settings)  # The only field that is changed in place.
    return memo


def _is_storable(value: Any) -> bool:
    return is_plain(value) or capture.can_pack(value)


def _outline(space: Any) -> str:
    """What tells spaces apart, and is the same in every process and under any print options."""
    counts = [getattr(space, name) for name in ("n", "nvec") if hasattr(space, name)]
    text = f"{type(space).__name__} {space.shape} {space.dtype} {' '.join(map(str, counts))}"
    return re.sub(r"\s+", " ", text).strip()


def reduce_pool(pool: Pool) -> tuple[Callable[..., Pool], tuple[Any, ...]]:
    """How to copy a pool whose envs are in the caller's thread."""
    envs, state = Checkpoints(pool.core).for_copy(pool.envs)
    return _revive, (pool.core.owner, envs, pool.plan, pool.config, state)


def _revive(owner: str, envs: list[Any], plan: Plan, config: Config, state: Any) -> Pool:
    env_fns = [lambda env=env: env for env in envs]
    pool = Pool(owner, env_fns, LocalBackend(), lambda _: plan, config)
    if state:
        Checkpoints(pool.core).prepare_load(state, Loading()).commit()
    else:
        pool.core.lifetime.let_go("after a call to `close()`")
    return pool
