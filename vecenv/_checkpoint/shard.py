"""Saving a shard's members, and loading them in two stages so that a refusal changes nothing."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vecenv._checkpoint import old_formats, specs
from vecenv._checkpoint.capture import (
    Exclusions,
    Loading,
    Restoration,
    Saving,
    can_pack,
    capture,
    note_sharing,
)
from vecenv._checkpoint.outside.process import Process
from vecenv._checkpoint.outside.saving import OutsideSaver
from vecenv._checkpoint.target import Target
from vecenv._data.infos import Info
from vecenv._data.values import is_plain
from vecenv._engine.messages import FeatureRequest, Memo, Reply
from vecenv._engine.shard.assignments import is_in_place, replay_settings
from vecenv._engine.shard.envs import ShardEnvs
from vecenv._engine.shard.episodes import Episodes
from vecenv._engine.streams import POLICY, WORKER

_UPCOMING = ("step", "autoreset", "loss")
"""The stored names of what a member's next step will do."""


@dataclass(kw_only=True)
class Save(FeatureRequest):
    """Capture these members."""

    exact: bool
    skipped: list[int]
    """Members whose envs are not captured, because they can copy themselves."""
    saving: Saving | None
    """For shards in the caller's process, whose envs may share objects with each other."""
    exclusions: Exclusions
    is_whole: bool

    def run(self, shard: Any, unfinished: Any) -> Reply:
        return save(shard, shard.envs.indices(self.members), self)


class Saved(NamedTuple):
    """The result of `Save` for one member."""

    env: dict[str, Any] | None
    progress: dict[str, Any]
    memo: Memo
    source: dict[str, Any] | None
    """What its worker process used from outside."""
    matched: set[str]
    """The names in `exclude` that have matched something in that process."""


@dataclass(kw_only=True)
class SaveLarge(FeatureRequest):
    """Add these copies, which `Save` had left out until the caller had compared its own."""

    numbers: list[int]

    def run(self, shard: Any, unfinished: Any) -> Reply:
        if not isinstance(unfinished, OutsideSaver):
            problem = "A worker was lost during `save_state`. Save the state again."
            return Reply(failures={None: RuntimeError(problem)})
        changed = unfinished.add_copies(self.numbers)
        return Reply(results=[changed] * len(shard.envs.indices(self.members)))


@dataclass(kw_only=True)
class PrepareLoad(FeatureRequest):
    """Unpack and check these states, and keep them for `FinishLoad`.

    Each member's result is what differs in its worker, and which excluded names have matched there.
    """

    envs: list[dict[str, Any] | None]
    progress: list[dict[str, Any]]
    memos: list[Memo]
    rows: list[Any]
    """As `Buffers.export` gives them."""
    loading: Loading
    sources: dict[int, Any]
    """What the envs used from outside, by the process that saved it."""
    target: Target | None
    """For shards in the caller's process. A worker process makes its own."""

    def run(self, shard: Any, unfinished: Any) -> Reply:
        load = PreparedLoad(shard.episodes, shard.envs.indices(self.members), self)
        shard.unfinished = load
        return load.reply


@dataclass(kw_only=True)
class FinishLoad(FeatureRequest):
    """Apply the states that `PrepareLoad` has checked."""

    commits: bool
    """If not, the prepared states are dropped."""
    moves_envs = True

    def run(self, shard: Any, unfinished: Any) -> Reply:
        return finish_load(unfinished, self)


def process_of(shards: Sequence[ShardEnvs], members: Sequence[int]) -> Process:
    """For these members, of the shards of one process."""
    envs: dict[int, Any] = {}
    factories: dict[int, Any] = {}
    wanted = set(members)
    for shard in shards:
        factories.update(zip(shard.member_ids, shard.env_fns, strict=True))
        for member in sorted(wanted.intersection(shard.member_ids)):
            envs[member] = shard.envs[member - shard.first]
    host = shards[0].host
    return Process(envs, factories, host.process.given, is_worker=host.isolated)


def is_excluded_setting(key: Any, value: Any, exclusions: Exclusions) -> bool:
    """For an item of a memo's settings. The key of what a `call` assigned ends with the name."""
    while type(key) is tuple:
        key = key[-1]
    return exclusions.covers_label(key) or id(value) in exclusions.objects


def save(shard: Any, indices: Sequence[int], request: Save) -> Reply:
    episodes, envs = shard.episodes, shard.envs
    output, streams = episodes.output, envs.streams
    states: dict[int, Any] = dict.fromkeys(indices)
    # This comes before any `state_dict` runs, which might draw.
    drawn = {owner: streams.saved(owner) for owner in (*indices, WORKER, POLICY)} if streams else {}
    saving = request.saving
    if saving is None:
        process = process_of([envs], [envs.first + index for index in indices])
        saving = Saving(request.exact, exclusions=request.exclusions)
        saving = saving.with_outside(OutsideSaver(process, saving, request.is_whole))
    skipped = set(envs.indices(request.skipped))
    infos = output.records.latest_infos().own()

    async def save_one(index: int) -> None:
        member, env = episodes.members[index], None
        if index not in skipped:
            env = await capture(member.env, member.name, saving, episodes.runner.result)
        if env and saving.outside:
            keywords = specs.stored_keywords(member.env, saving.exclusions, saving.outside.node_of)
            env |= {"member": member.number, "keywords": keywords}
        states[index] = (
            env,
            {
                "upcoming": _UPCOMING[episodes.upcoming[index]],
                "once": member.next_autoreset,
                "standing": member.autoreset_options,
                "errand": member.next_reset,
                "halted": [at for at, row in enumerate(member.rows) if row in output.halted],
                "starts": [bool(output.starts[row]) for row in member.rows],
                "infos": [_storable(infos[row]) for row in member.rows],
                "own": member.own_state(),
                "spare_info": _storable(member.hidden_reset_info),
                "streams": drawn.get(index),
            },
        )

    for index in indices:
        if not episodes.runner.failures:
            episodes.runner.start(index, save_one(index))
    failures = episodes.runner.finish()
    if failures:
        return Reply(failures=failures)
    source = None
    if not request.saving:
        note_sharing(saving, (env for index, env in enumerate(envs.envs) if index not in states))
        source = saving.outside.finish()
        if request.is_whole and streams:
            source |= {"worker_streams": drawn[WORKER], "policy_streams": drawn[POLICY]}
        if source["left_out"]:
            shard.unfinished = saving.outside
    results = []
    for index, (env, progress) in states.items():
        memo = storable_memo(envs.memo(index), saving.exclusions)
        results.append(Saved(env, progress, memo, source, saving.exclusions.matched))
    return Reply(results=results)


def storable_memo(memo: Memo, exclusions: Exclusions) -> Memo:
    """A memo serves only a restart, so it is no reason to refuse a save.

    An env that has kept an unpicklable value as an attribute has been refused already, unless its
    `state_dict()` saves it some other way.
    """
    memo = copy.copy(memo)
    settings = memo.settings.items()
    memo.settings = _storable(
        {key: value for key, value in settings if not is_excluded_setting(key, value, exclusions)}
    )
    memo.options = _storable({"": memo.options}).get("")
    return memo


def _storable(info: Info) -> Info:
    """An info is kept only for a rollout's policy, so it is no reason to refuse a save."""
    return {key: value for key, value in info.items() if is_plain(value) or can_pack(value)}


def finish_load(load: Any, request: FinishLoad) -> Reply:
    if isinstance(load, PreparedLoad):
        return load.finish(request)
    problem = "A worker was lost during `load_state`. Load the state again, or call `reset()`."
    return Reply(failures={None: RuntimeError(problem)} if request.commits else {})


class PreparedLoad:
    """The states of some members, unpacked and checked."""

    def __init__(self, episodes: Episodes, indices: Sequence[int], request: PrepareLoad) -> None:
        self._episodes, self._indices = episodes, indices
        self._progress, self._memos, self._rows = request.progress, request.memos, request.rows
        self._restorations: dict[int, Restoration] = {}
        envs, loading = episodes.envs, request.loading
        self._own_target = None
        self._streams: dict[int, Any] = {}
        """The saved ones of the worker and of a policy, if this worker has the same envs."""
        if envs.host.isolated:
            members = [episodes.members[index] for index in indices]
            process = process_of([envs], [member.number for member in members])
            self._own_target = Target(process, members, request.envs, request.sources, loading)
            for source in request.sources.values():
                if loading.is_whole and source["is_split_alike"] and "worker_streams" in source:
                    self._streams[WORKER] = source["worker_streams"]
                    self._streams[POLICY] = source["policy_streams"]
        target = self._own_target or request.target
        assert target

        async def prepare_one(index: int, state: dict[str, Any]) -> None:
            member = episodes.members[index]
            resolver = target.resolver(member.number)
            self._restorations[index] = Restoration(
                member.env, member.name, state, loading, resolver
            )

        for index, state in zip(indices, request.envs, strict=True):
            if state and not (episodes.runner.failures or target.differences):
                episodes.runner.start(index, prepare_one(index, state))
        failures = episodes.runner.finish()
        differences = self._own_target.differences if self._own_target else []
        results = [(differences, loading.exclusions.matched)] * len(indices)
        self.reply = Reply(results=results, failures=failures)

    def finish(self, request: FinishLoad) -> Reply:
        episodes, rows = self._episodes, self._episodes.rows_of(self._indices)
        if not request.commits:
            for restoration in self._restorations.values():
                restoration.cancel()
            return Reply()
        episodes.output.buffers.absorb(slice(None) if rows is None else rows, self._rows)
        episodes.output.flags_are_clear = False
        if self._own_target:
            self._own_target.commit()
        for index, progress, memo in zip(self._indices, self._progress, self._memos, strict=True):
            episodes.runner.start(index, self._load_one(index, progress, memo))
        failures = episodes.runner.finish()
        for index, progress in zip(self._indices, self._progress, strict=True):
            self._streams[index] = progress.get("streams")
        for owner, saved in self._streams.items():
            if episodes.envs.streams and saved:
                episodes.envs.streams.load(owner, saved)
        return episodes.output.reply(failures, rows)

    async def _load_one(self, index: int, progress: dict[str, Any], memo: Memo) -> None:
        episodes, restoration = self._episodes, self._restorations.get(index)
        member, output = episodes.members[index], episodes.output
        if restoration:
            # A change in place would reach a shared object, whose contents are settled by now.
            replayed = copy.copy(memo)
            replayed.settings = {k: v for k, v in memo.settings.items() if not is_in_place(k)}
            replay_settings(episodes.envs, index, replayed)
            await restoration.apply(episodes.runner.result)
        member.seed, member.options = memo.seed, memo.options
        member.load_own_state(progress["own"])
        member.hidden_reset_info, member.statistics = progress.get("spare_info", {}), None
        # These three are never changed in place, so branches of one env may share them.
        member.next_autoreset, member.next_reset = progress["once"], progress["errand"]
        member.autoreset_options = progress["standing"]
        episodes.upcoming[index] = _UPCOMING.index(progress["upcoming"])
        output.halted.difference_update(member.rows)
        output.halted.update(member.rows[at] for at in progress["halted"])
        output.records.clear(member.rows)
        for at, row in enumerate(member.rows):
            if "starts" in progress:
                output.starts[row] = progress["starts"][at]
                output.note_info(row, progress["infos"][at])
            else:
                output.starts[row] = old_formats.starts_in_format_1(output, row)
        is_lost = restoration is not None and not restoration.is_exact
        if restoration and is_lost:
            await episodes.start_afresh(index, memo, None)
            restoration.rewind_generators()
        member.forget_loss()
        if is_lost or progress["upcoming"] == "loss":
            member.stand_in(None)
