"""Saving a shard's members, and putting them back."""

from __future__ import annotations

from typing import Any

from vecenv._capture import Restoration, capture
from vecenv._data.values import snapshot
from vecenv._engine.messages import Load, Memo, Reply, Save
from vecenv._engine.shard.episodes import Episodes

_UPCOMING = ("step", "autoreset", "loss")
"""The stored names of what a member's next step will do."""


def save(shard: Episodes, request: Save) -> Reply:
    states: list[Any] = [None] * len(shard.all)
    blobs: dict[bytes, bytes] = {}

    async def save_one(index: int) -> None:
        member = shard.members[index]
        states[index] = {
            "env": None
            if index in skipped
            else capture(member.env, member.name, request.exact, blobs),
            "upcoming": _UPCOMING[shard.upcoming[index]],
            "once": member.next_autoreset,
            "standing": member.autoreset_options,
            "errand": member.next_reset,
            "halted": [at for at, row in enumerate(member.rows) if row in shard.output.halted],
            "own": member.own_state(),
        }

    skipped = set(shard.indices(request.skipped))
    for index in shard.all:
        if not shard.runner.failures:
            shard.runner.start(index, save_one(index))
    return Reply(results=states, failures=shard.runner.finish())


def load(shard: Episodes, request: Load) -> Reply:
    output = shard.output

    async def load_one(index: int, state: dict[str, Any], memo: Memo) -> None:
        member = shard.members[index]
        restoration = state["env"] and Restoration(member.env, member.name, state["env"])
        if request.rows is None:
            if restoration:
                restoration.check()
            return
        if restoration:
            shard.replay_settings(index, memo)
            restoration.apply()
        member.load_own_state(state["own"])
        member.next_autoreset, member.autoreset_options = (
            snapshot(state["once"]),
            snapshot(state["standing"]),
        )
        member.next_reset = snapshot(state["errand"])
        shard.upcoming[index] = _UPCOMING.index(state["upcoming"])
        output.halted.difference_update(member.rows)
        output.halted.update(member.rows[at] for at in state["halted"])
        is_lost = restoration and not restoration.is_exact
        if is_lost:
            await shard.start_afresh(index, memo, None)
            # That reset has drawn from the generators.
            Restoration(member.env, member.name, state["env"]).apply(only_generators=True)
        member.forget_loss()
        if is_lost or state["upcoming"] == "loss":
            member.stand_in(None)

    if request.rows is not None:
        output.buffers.absorb(slice(None), request.rows)
        output.flags_are_clear = False
    for index, state, memo in zip(shard.all, request.states, request.memos, strict=True):
        shard.runner.start(index, load_one(index, state, memo))
    return output.reply(shard.runner.finish(), None, None)
