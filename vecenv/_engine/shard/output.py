"""Where a shard's members put their results: its rows of the buffers, and its next reply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.buffers import Rows
from vecenv._data.infos import ENDING_INFO, ENDING_OBS, WAS_RESTARTED, Info
from vecenv._data.lending import Blocks
from vecenv._data.row_writer import RowWriter
from vecenv._data.values import Array, snapshot, snapshot_info
from vecenv._engine.host import Host
from vecenv._engine.messages import QUIET, Failures, Plan, Reply


class Output:
    """Rows are numbered from the shard's first, until they go into a reply."""

    def __init__(self, plan: Plan, host: Host, members: range) -> None:
        self.plan = plan
        self.first_row, stop = plan.row_starts[members.start], plan.row_starts[members.stop]
        self.num_rows = stop - self.first_row
        self.names = [f"env {row}" for row in range(self.first_row, stop)]
        self._is_shared, self._is_isolated = host.memory is not None, host.isolated
        self._span = slice(self.first_row, stop) if self._is_shared else slice(None)
        self._whole = plan.buffers(
            plan.row_starts[-1] if host.memory else self.num_rows, host.memory
        )
        self.buffers = self._whole.part(self._span)
        self.exports = not (self._is_shared and plan.observations.has_only_arrays)
        self._action_views: dict[tuple[str, ...], list[Array]] = {}
        is_one_array = plan.actions.is_one_array and self._whole.plain_actions
        self.plain_actions = self.actions(())[0] if is_one_array else None

        self.rewards: Any = self.buffers.rewards.data
        self._terminated: Any = self.buffers.terminated.data
        self._truncated: Any = self.buffers.truncated.data
        self._no_rewards = np.zeros(self.num_rows).data
        self._no_flags = np.zeros(self.num_rows, np.bool_).data
        self.starts: Any = np.zeros(self.num_rows, np.bool_).data
        """Whether each row holds the first observation of an episode."""
        self.flags_are_clear = False
        self.records = self._whole.info_writer(range(self.first_row, stop), plan.infos_as_list)
        self.writer = RowWriter(self.buffers)
        self.blocks = Blocks(self._whole, host.spare) if plan.lends and host.spare else None
        self._views = {0: (self.buffers.observations, self.writer)}

        self.keeps_endings = plan.autoreset_mode is AutoresetMode.SAME_STEP
        self.halted: set[int] = set()
        self.forget_news()

    def forget_news(self) -> None:
        """Clear all that was noted for the next reply."""
        self.infos: dict[int, Info] = {}
        """They are sent after the last env's turn, when that code stays in the cache."""
        self._endings: dict[int, Info] = {}
        self.restarted: list[int] = []
        self.reseeded: list[int] = []

    def follow_block(self) -> None:
        """Write observations to the block that the caller has chosen: see `_data/lending.py`."""
        assert self.blocks
        block = self._whole.block[0]
        if block not in self._views:
            self.buffers.observations = [
                column[self._span] for column in self.blocks.columns(block)
            ]
            self._views[block] = self.buffers.observations, RowWriter(self.buffers)
        self.buffers.observations, self.writer = self._views[block]

    def actions(self, dtypes: tuple[str, ...]) -> list[Array]:
        if dtypes not in self._action_views:
            views = self._whole.actions(dtypes) if dtypes else self._whole.plain_actions
            self._action_views[dtypes] = [view[self._span] for view in views or ()]
        return self._action_views[dtypes]

    def store(self, row: int, observation: Any, owner: str) -> None:
        if not self.writer.write(row, observation):
            self.cast(row, observation, owner)

    def cast(self, row: int, observation: Any, owner: str) -> None:
        self.buffers.store(row, observation, owner, self.plan.broadcasts)

    def flag(self, row: int, terminated: bool, truncated: bool) -> None:
        self.flags_are_clear = False
        self._terminated[row], self._truncated[row] = terminated, truncated

    def clear_flags(self, rows: list[int] | None) -> None:
        if rows is None:
            self._terminated[:] = self._truncated[:] = self.starts[:] = self._no_flags
            self.flags_are_clear = True
        else:
            for row in rows:
                self._terminated[row] = self._truncated[row] = self.starts[row] = False

    def clear_rewards(self, rows: Sequence[int] | None) -> None:
        if rows is None:
            self.rewards[:] = self._no_rewards
        else:
            for row in rows:
                self.rewards[row] = 0.0
        if self.plan.reward_shape:
            self.buffers.reward_vectors[slice(None) if rows is None else rows] = 0.0

    def mark_start(self, row: int) -> None:
        self.starts[row], self.flags_are_clear = True, False

    def note_info(self, row: int, info: Info | None) -> None:
        """The info is copied now, because the next env may reuse what is in it."""
        if info:
            self.infos[row] = snapshot_info(info, self.names[row])
        else:
            self.infos.pop(row, None)

    def note_ending(self, row: int, observation: Any) -> None:
        """Keep an episode's last observation and info, before a same-step reset replaces them."""
        if self.keeps_endings:
            info = dict(self.infos.get(row, ()))
            self._endings[row] = {ENDING_OBS: snapshot(observation), ENDING_INFO: info}

    def export(self, rows: Rows | None) -> list[Any] | None:
        if not self.exports:
            return None
        chosen = slice(None) if rows is None else rows
        return self.buffers.export(chosen, not self._is_shared, self._is_isolated)

    def reply(self, failures: Failures, rows: list[int] | None, exports: bool = False) -> Reply:
        """All that has been noted since the last reply, for a request to `rows` or to all.

        Without `exports` it holds no part of the result, as for a step within a rollout.
        """
        first, infos = self.first_row, None
        if self._endings or self.restarted:
            self._add_reserved_keys()
        entries, self.infos = self.infos, {}
        if exports:
            infos = self.records.send(rows, entries)
        else:
            self.records.keep(entries)
        exported = self.export(rows) if exports else None
        halted = self.halted if rows is None else self.halted.intersection(rows)
        if not (self.restarted or self.reseeded or halted):
            is_quiet = not (infos or exported or failures)
            return QUIET if is_quiet else Reply(infos, None, exported, failures)
        restarted, waiting = ([first + row for row in each] for each in (self.restarted, halted))
        reply = Reply(infos, None, exported, failures, restarted, waiting, self.reseeded)
        self.forget_news()
        return reply

    def _add_reserved_keys(self) -> None:
        infos, endings, self._endings = self.infos, self._endings, {}
        for row, entry in endings.items():
            entry.update(infos.get(row, ()))
            infos[row] = entry
        for row in self.restarted:
            infos[row] = {**infos.get(row, {}), WAS_RESTARTED: True}
