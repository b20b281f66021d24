"""Saving a shard's members, and loading them in two stages so that a refusal changes nothing."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vecenv._checkpoint.capture import (
    Loading,
    Restoration,
    Saving,
    SharedLoader,
    SharedSaver,
    Uncapturable,
    can_pack,
    capture,
    note_sharing,
)
from vecenv._data.infos import Info
from vecenv._data.values import is_plain
from vecenv._engine.messages import FeatureRequest, Memo, Reply
from vecenv._engine.shard.assignments import is_in_place, replay_settings
from vecenv._engine.shard.envs import ShardEnvs
from vecenv._engine.shard.episodes import Episodes
from vecenv._layers import layers_of
from vecenv._reach.reach import reached_by
from vecenv._reach.snapshot import Snapshot
from vecenv._wording import name_envs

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
    is_whole: bool = False

    def run(self, shard: Any, unfinished: Any) -> Reply:
        return save(shard.episodes, shard.envs.indices(self.members), self)


@dataclass(kw_only=True)
class PrepareLoad(FeatureRequest):
    """Unpack and check these states, and keep them for `FinishLoad`."""

    envs: list[dict[str, Any] | None]
    progress: list[dict[str, Any]]
    memos: list[Memo]
    rows: list[Any]
    """As `Buffers.export` gives them."""
    loading: Loading
    sources: dict[int, Any]
    """What the envs shared, by the process that saved it."""
    is_whole: bool
    shared: Any = None
    """In the caller's process, its `SharedLoader`. A worker process makes its own."""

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


def _snapshot(shards: Sequence[ShardEnvs]) -> Snapshot:
    layers, env_fns = {}, {}
    for shard in shards:
        for member, env, env_fn in zip(shard.member_ids, shard.envs, shard.env_fns, strict=True):
            layers[member], env_fns[member] = layers_of(env), env_fn
    flat = [layer for own in layers.values() for layer in own]
    reached = reached_by(flat, env_fns.values()) if shards[0].host.isolated else None
    return Snapshot(layers, env_fns, reached)


def start_saving(
    shards: Sequence[ShardEnvs],
    envs: dict[int, Any],
    members: Sequence[int],
    saving: Saving,
    is_whole: bool,
) -> Saving:
    """For these members, of the `envs` of one process."""
    given = shards[0].host.process.given
    shared = SharedSaver(_snapshot(shards), envs, list(members), given, saving, is_whole)
    return saving.with_shared(shared)


def finish_saving(saving: Saving, states: dict[int, Any]) -> dict[str, Any]:
    """Returns what those envs shared."""
    try:
        shared: dict[str, Any] = saving.shared.finish(states)
    except TypeError as error:
        raise Uncapturable(
            f"The state of {name_envs(states)} cannot be saved: {error}. Keep it in the env, and "
            "give that the methods `state_dict()` and `load_state_dict(state)`."
        ) from error
    return shared


def start_loading(
    shards: Sequence[ShardEnvs], envs: dict[int, Any], members: Sequence[int], request: PrepareLoad
) -> SharedLoader | None:
    """None for a state that holds nothing shared, as those before format 3."""
    states = {m: s for m, s in zip(members, request.envs, strict=True) if s and "process" in s}
    if not states:
        return None
    how = shards[0].host.process.given, request.loading, request.is_whole
    return SharedLoader(_snapshot(shards), envs, states, request.sources, *how)


def save(episodes: Episodes, indices: Sequence[int], request: Save) -> Reply:
    """Each result is the env's capture, what the shard knows of it, and what its process shared."""
    states: dict[int, Any] = dict.fromkeys(indices)
    roster, output, streams = episodes.envs, episodes.output, episodes.envs.streams
    members = [roster.first + index for index in indices]
    # Before any `state_dict` runs, which might draw.
    drawn = {index: streams.saved(index) for index in indices} if streams else {}
    saving = request.saving or start_saving(
        [roster], roster.by_member, members, Saving(request.exact), request.is_whole
    )
    skipped = set(episodes.envs.indices(request.skipped))
    infos = output.records.latest_infos().own()

    async def save_one(index: int) -> None:
        member, env = episodes.members[index], None
        if index not in skipped:
            env = await capture(member.env, member.name, saving, episodes.runner.result)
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
                "spare_info": _storable(member.spare_info),
                "streams": drawn.get(index),
            },
        )

    for index in indices:
        if not episodes.runner.failures:
            episodes.runner.start(index, save_one(index))
    failures = episodes.runner.finish()
    if failures:
        return Reply(failures=failures)
    shared = None
    if not request.saving:
        note_sharing(saving, (env for index, env in enumerate(roster.envs) if index not in states))
        shared = finish_saving(saving, {roster.first + i: env for i, (env, _) in states.items()})
    return Reply(results=[(*states[index], shared, roster.memo(index)) for index in indices])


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
        roster, loading = episodes.envs, request.loading
        self._own_shared = None
        if roster.host.isolated:
            members = [roster.first + index for index in indices]
            self._own_shared = start_loading([roster], roster.by_member, members, request)
        shared = self._own_shared or request.shared

        async def prepare_one(index: int, state: dict[str, Any]) -> None:
            member = episodes.members[index]
            resolver = shared and shared.resolver(member.number)
            self._restorations[index] = Restoration(
                member.env, member.name, state, loading, resolver
            )

        for index, state in zip(indices, request.envs, strict=True):
            if state and not episodes.runner.failures:
                episodes.runner.start(index, prepare_one(index, state))
        self.reply = Reply(failures=episodes.runner.finish())

    def finish(self, request: FinishLoad) -> Reply:
        episodes, rows = self._episodes, self._episodes.rows_of(self._indices)
        if not request.commits:
            for restoration in self._restorations.values():
                restoration.cancel()
            return Reply()
        episodes.output.buffers.absorb(slice(None) if rows is None else rows, self._rows)
        episodes.output.flags_are_clear = False
        if self._own_shared:
            self._own_shared.commit()
        for index, progress, memo in zip(self._indices, self._progress, self._memos, strict=True):
            episodes.runner.start(index, self._load_one(index, progress, memo))
        failures = episodes.runner.finish()
        for index, progress in zip(self._indices, self._progress, strict=True):
            if episodes.envs.streams and progress.get("streams"):
                episodes.envs.streams.load(index, progress["streams"])
        episodes.output.records.tell_forms_again()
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
        member.spare_info, member.statistics = progress.get("spare_info", {}), None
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
            else:  # Format 1 shows a new episode only where it began in the step of an ending.
                has_ended = output.buffers.terminated[row] or output.buffers.truncated[row]
                output.starts[row] = bool(output.keeps_endings and has_ended)
        is_lost = restoration is not None and not restoration.is_exact
        if restoration and is_lost:
            await episodes.start_afresh(index, memo, None)
            restoration.rewind_generators()
        member.forget_loss()
        if is_lost or progress["upcoming"] == "loss":
            member.stand_in(None)
