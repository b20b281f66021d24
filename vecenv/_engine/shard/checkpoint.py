"""Saving a shard's members, and loading them in two stages so that a refusal changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv._checkpoint.capture import Loading, Restoration, Saving, can_pack, capture, note_sharing
from vecenv._data.infos import Info
from vecenv._data.values import is_plain, snapshot
from vecenv._engine.messages import FinishLoad, Memo, PrepareLoad, Reply, Save
from vecenv._engine.shard.episodes import Episodes

_UPCOMING = ("step", "autoreset", "loss")
"""The stored names of what a member's next step will do."""


def save(episodes: Episodes, indices: Sequence[int], request: Save) -> Reply:
    """Each result is the env's capture, and what the shard knows about that env."""
    states: dict[int, Any] = dict.fromkeys(indices)
    saving, output = request.saving or Saving(request.exact), episodes.output
    skipped = set(episodes.roster.indices(request.skipped))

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
                "infos": [_storable(output.latest_infos.get(row, {})) for row in member.rows],
                "own": member.own_state(),
            },
        )

    for index in indices:
        if not episodes.runner.failures:
            episodes.runner.start(index, save_one(index))
    failures = episodes.runner.finish()
    if not request.saving:
        note_sharing(
            saving, (env for index, env in enumerate(episodes.roster.envs) if index not in states)
        )
    return Reply(results=list(states.values()), failures=failures)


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
        loading = request.loading or Loading()

        async def prepare_one(index: int, state: dict[str, Any]) -> None:
            member = episodes.members[index]
            self._restorations[index] = Restoration(member.env, member.name, state, loading)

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
        for index, progress, memo in zip(self._indices, self._progress, self._memos, strict=True):
            episodes.runner.start(index, self._load_one(index, progress, memo))
        return episodes.output.reply(episodes.runner.finish(), rows, None)

    async def _load_one(self, index: int, progress: dict[str, Any], memo: Memo) -> None:
        episodes, restoration = self._episodes, self._restorations.get(index)
        member, output = episodes.members[index], episodes.output
        if restoration:
            episodes.replay_settings(index, memo)
            await restoration.apply(episodes.runner.result)
        member.load_own_state(progress["own"])
        # These three are never changed in place, so branches of one env may share them.
        member.next_autoreset, member.next_reset = progress["once"], progress["errand"]
        member.autoreset_options = progress["standing"]
        episodes.upcoming[index] = _UPCOMING.index(progress["upcoming"])
        output.halted.difference_update(member.rows)
        output.halted.update(member.rows[at] for at in progress["halted"])
        for at, row in enumerate(member.rows):
            if "starts" in progress:
                output.starts[row] = progress["starts"][at]
                output.latest_infos[row] = snapshot(progress["infos"][at])
            else:  # Format 1 shows a new episode only where it began in the step of an ending.
                has_ended = output.buffers.terminated[row] or output.buffers.truncated[row]
                output.starts[row] = bool(output.keeps_endings and has_ended)
                output.latest_infos.pop(row, None)
        is_lost = restoration is not None and not restoration.is_exact
        if restoration and is_lost:
            await episodes.start_afresh(index, memo, None)
            restoration.rewind_generators()
        member.forget_loss()
        if is_lost or progress["upcoming"] == "loss":
            member.stand_in(None)
