"""The pool's part of a checkpoint, for all of its envs or some. See docs/checkpoints.rst."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vecenv._checkpoint import capture, old_formats, streams
from vecenv._checkpoint.capture import Change, InPlace, Loading, Saving, Uncapturable
from vecenv._checkpoint.outside import caller
from vecenv._checkpoint.outside.caller import Source
from vecenv._checkpoint.outside.process import Process
from vecenv._checkpoint.outside.saving import OutsideSaver
from vecenv._checkpoint.refusals import Difference, Reason, refusal
from vecenv._checkpoint.shard import (
    FinishLoad,
    PrepareLoad,
    Save,
    SaveLarge,
    is_excluded_setting,
    process_of,
    storable_memo,
)
from vecenv._checkpoint.target import Target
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

_STORED_NAMES = {"next_autoreset": "once", "autoreset_options": "standing"}
"""Of the memo's fields that the format knows by other names."""


class Checkpoints(Part, InPlace):
    """A state holds each env's capture, and the *progress*: all that the engine knows besides."""

    @guarded
    def save_state(self, saving: Saving, chosen: Selection | None = None) -> dict[str, Any]:
        self.core.require_support("save_state")
        is_whole = chosen is None
        chosen, machine = chosen or self.core.everyone, self.machine
        machine.require_idle("save_state")
        if not machine.needs_reset.isdisjoint(chosen.members):
            raise ResetRequired(
                "The last call failed or was interrupted, so there is no state that a run could go "
                "on from. Call `reset()` first."
            )
        state = self._gather_state(saving, chosen, (), is_whole)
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
            process = process_of(self._shards, chosen.members)
            saving = saving.with_outside(OutsideSaver(process, saving, is_whole))

        def request(members: Sequence[int]) -> Request:
            return Save(
                exact=saving.exact,
                skipped=[member for member in members if member in skipped],
                saving=saving if is_local else None,
                exclusions=saving.exclusions,
                is_whole=bool(is_whole),
            )

        results = self.core.ask("save_state", self.core.maker.orders(chosen.members, request))
        envs = [results[member].env for member in chosen.members]
        sources = []
        if not is_local:
            sources = list({id(each.source): each.source for each in results.values()}.values())
            sources.sort(key=lambda source: source["members"])
            saving.exclusions.matched.update(*(each.matched for each in results.values()))
            self._finish_sources_of_workers(sources, envs, saving)
        else:
            others = (
                env for s in self._shards for m, env in s.by_member.items() if m not in results
            )
            capture.note_sharing(saving, others)
            if saving.outside:
                sources = [saving.outside.finish()]
                caller.require_capturable(sources[0], own=set())
                sources[0]["generators"] = streams.callers_generators(self.core) if is_whole else {}
        for number, source in enumerate(sources):
            for member in source["members"]:
                results[member].env["process"] = number
            if not is_whole and source["nodes"]:
                num_envs = self.core.num_members
                source["personal"] = caller.find_personal_nodes(source, self._caller(), num_envs)
        memos = [results[member].memo for member in chosen.members]
        if (recovery := self.core.recovery).restarts:
            memos = [storable_memo(recovery.memos[m], saving.exclusions) for m in chosen.members]
        stale = self.machine.needs_reset
        progress = {
            "members": [results[member].progress for member in chosen.members],
            "memos": [
                {_STORED_NAMES.get(k, k): v for k, v in vars(each).items()} for each in memos
            ],
            "rows": self.core.buffers.export(self.core.plan.rows_of(chosen.members), arrays=True),
            "needs_reset": [at for at, member in enumerate(chosen.members) if member in stale],
        }
        traits = self._traits(chosen.members)
        return {"traits": traits, "envs": envs, "processes": sources, "progress": progress}

    def _finish_sources_of_workers(
        self, sources: list[Source], envs: list[Any], saving: Saving
    ) -> None:
        """Finds what is the envs' own, and fetches the large ones among that."""
        here, own, large = self._caller(), [], {}
        for source in sources:
            numbers = set()
            if source["is_whole"]:
                numbers = caller.find_own_nodes(source, here, saving.exclusions)
            own.append(numbers)
            if source["left_out"]:
                wanted = sorted(numbers.intersection(source["left_out"]))
                large[source["members"][0]] = source, wanted
        if large:  # Even a worker that has nothing to add must let go of its survey.
            orders = self.core.maker.orders(
                large, lambda some: SaveLarge(numbers=large[some[0]][1])
            )
            for member, nodes in self.core.ask("save_state", orders).items():
                for number, node in nodes.items():
                    large[member][0]["nodes"][number] = node
        packed = list(envs)
        for source, numbers in zip(sources, own, strict=True):
            caller.require_capturable(source, numbers)
            packed += [node["copy"] for node in source["nodes"] if "copy" in node]
        for each in packed:
            capture.intern_again(each, saving)

    @property
    def _shards(self) -> list[Any]:
        return [shard.envs for shard in self.core.shards]

    def _caller(self) -> Process:
        """This process, without any env."""
        given = {} if self.core.backend.isolates else self._shards[0].host.process.given
        return Process({}, self.core.factories, given, is_worker=False)

    @guarded
    def prepare_load(
        self, state: dict[str, Any], loading: Loading, chosen: Selection | None = None
    ) -> Change:
        """The state of one member may fill any number of `chosen` ones."""
        self.core.require_support("load_state")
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

        for member, memo in memos.items():
            self._keep_excluded_settings(member, memo, loading)
        sources = [dict(source) for source in state.get("processes", ())]
        is_whole = chosen is None and any(source["is_whole"] for source in sources)
        loading.is_whole = is_whole and loading.is_whole
        here = self._caller()
        self._annotate(sources, envs, here, loading)
        differences: list[Difference] = []
        changes: list[Callable[[], Any]] = []
        if loading.is_whole:
            in_streams, changes = streams.deal_streams(
                self.core, progress["members"], sources, loading
            )
            differences = [] if loading.force else in_streams
        target = None
        if not self.core.backend.isolates:
            live = {each.number: each for shard in self._shards for each in shard.members}
            own = [live[member] for member in members], [envs[place[m]] for m in members]
            process = process_of(self._shards, members)
            target = Target(process, *own, dict(enumerate(sources)), loading)
            if differences or target.differences:
                raise refusal(target.differences + differences, loading.passed_names)
            changes.append(target.commit)

        def request(some: Sequence[int]) -> PrepareLoad:
            own = [envs[place[member]] for member in some]
            return PrepareLoad(
                envs=own,
                progress=[progress["members"][place[member]] for member in some],
                memos=[memos[member] for member in some],
                rows=rows_for(some),
                loading=loading,
                sources={e["process"]: sources[e["process"]] for e in own if e and "process" in e},
                target=target,
            )

        late = self._set_aside_late_call()
        try:
            in_workers = self._ask_to_prepare(members, request, loading)
            places = {each.place for each in in_workers if each.reason is Reason.NO_COPY}
            were_lent = [caller.lend_copy(sources[source], node, here) for source, node in places]
            if any(were_lent):
                self._cancel_load(members, None)
                in_workers = self._ask_to_prepare(members, request, loading)
            if differences or in_workers:
                raise refusal(in_workers + differences, loading.passed_names)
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

    def _keep_excluded_settings(self, member: int, memo: Memo, loading: Loading) -> None:
        recovery, exclusions = self.core.recovery, loading.exclusions
        for key in [key for key in memo.settings if is_excluded_setting(key, None, exclusions)]:
            del memo.settings[key]
        if not recovery.restarts:
            return
        for key, value in recovery.memos[member].settings.items():
            if is_excluded_setting(key, None, exclusions):
                memo.settings[key] = value

    def _annotate(
        self, sources: list[Source], envs: list[Any], here: Process, loading: Loading
    ) -> None:
        """Adds to each source what only the caller knows of the target."""
        splits = [list(range(len(envs)))]
        if self.core.backend.isolates:
            splits = [list(lane.members) for lane in self.core.scheduler.lanes]
        own_labels = set().union(*(source.get("own_labels", ()) for source in sources))
        for number, source in enumerate(sources):
            members = [at for at, env in enumerate(envs) if env["process"] == number]
            source |= {"number": number, "is_split_alike": members in splits}
            # Where envs of several saved workers meet, one's setting may be another's own.
            source["own_elsewhere"] = () if members in splits else own_labels
            if loading.is_whole and self.core.backend.isolates and "nodes" in source:
                source["at_load"] = caller.compare(source, here, loading.exclusions).disagreements()

    def _ask_to_prepare(
        self, members: Sequence[int], request: Callable[[Sequence[int]], Request], loading: Loading
    ) -> list[Difference]:
        """Returns what differs in the worker processes."""
        # One at a time: each worker's message may hold a copy of the same large array.
        orders = self.core.maker.orders(members, request, encode_now=False)
        results, differences = self.core.ask("load_state", orders), []
        for own, matched in {id(each): each for each in results.values()}.values():
            differences += own
            loading.exclusions.matched |= matched
        return differences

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
    if "members" in state:
        return old_formats.open_format_1(state)
    if "contents" not in state["progress"]:  # From a copy of the pool, which packs nothing.
        return state["envs"], state["progress"]
    return state["envs"], capture.Unpacker(None, state["progress"], Loading()).load_or_refuse("it")


def _memo(stored: dict[str, Any]) -> Memo:
    names = {name: _STORED_NAMES.get(name, name) for name in vars(Memo())}
    memo = Memo(**{name: stored[key] for name, key in names.items() if key in stored})
    memo.settings = dict(memo.settings)  # The only field that is changed in place.
    return memo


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
