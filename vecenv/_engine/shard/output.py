"""Where a shard's members put their results: its rows of the buffers, and its next reply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data import infos as info_columns
from vecenv._data.buffers import Rows
from vecenv._data.infos import Info
from vecenv._data.lending import Blocks
from vecenv._data.row_writer import RowWriter
from vecenv._data.tables import TableWriter
from vecenv._data.values import Array, snapshot, snapshot_info
from vecenv._engine.host import Host
from vecenv._engine.messages import QUIET, Ending, Failures, Plan, Reply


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
        self.exports = not self._is_shared or not all(
            leaf.is_array for leaf in plan.observations.leaves
        )
        self.plain_actions = None if self._whole.plain_actions is None else self.actions(None)

        self.rewards: Any = self.buffers.rewards.data
        self._terminated: Any = self.buffers.terminated.data
        self._truncated: Any = self.buffers.truncated.data
        self._no_flags = np.zeros(self.num_rows, np.bool_).data
        self.starts: Any = np.zeros(self.num_rows, np.bool_).data
        """Whether each row holds the first observation of an episode."""
        self.flags_are_clear = False
        self.latest_infos: dict[int, Info] = {}
        """Those that came with the rows' observations, for a rollout's policy."""
        self.writer = RowWriter(self.buffers)
        self.blocks = Blocks(self._whole, host.spare) if plan.lends and host.spare else None
        self._views = {0: (self.buffers.observations, self.writer)}

        self.keeps_endings = plan.autoreset_mode is AutoresetMode.SAME_STEP
        self.halted: set[int] = set()
        # Dicts by row are the fastest form for a caller who wants those, unless they are pickled.
        wants_tables = host.isolated or not plan.infos_by_row
        self._tables = TableWriter(self.first_row, plan.whole_keys) if wants_tables else None
        self.forget_news()

    def forget_news(self) -> None:
        """Clear all that was noted for the next reply."""
        self.infos: dict[int, Info] = {}
        self._endings: dict[int, Ending] = {}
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

    def actions(self, dtype: str | None) -> Array:
        view = self._whole.actions(np.dtype(dtype)) if dtype else self._whole.plain_actions
        assert view is not None
        return view[self._span]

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

    def mark_start(self, row: int) -> None:
        self.starts[row], self.flags_are_clear = True, False

    def forget_infos(self, rows: Sequence[int] | None) -> None:
        """These rows, or all, are about to get new observations."""
        if rows is None:
            self.latest_infos = {}
        for row in rows or ():
            self.latest_infos.pop(row, None)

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
            self._endings[self.first_row + row] = Ending(snapshot(observation), info)

    def export(self, rows: Rows | None) -> list[Any] | None:
        if not self.exports:
            return None
        chosen = slice(None) if rows is None else rows
        return self.buffers.export(chosen, not self._is_shared, self._is_isolated)

    def reply(
        self, failures: Failures, rows: list[int] | None, exported: list[Any] | None
    ) -> Reply:
        """All that has been noted since the last reply, for a request to `rows` or to all."""
        infos = self.packed_infos() if self.infos else None
        halted = self.halted if rows is None else self.halted.intersection(rows)
        if not (self._endings or self.restarted or self.reseeded or halted):
            is_quiet = not (infos or exported or failures)
            return QUIET if is_quiet else Reply(infos, None, exported, failures)
        first = self.first_row
        reply = Reply(
            infos,
            None,
            exported,
            failures,
            self._endings,
            [first + row for row in self.restarted],
            [first + row for row in halted],
            self.reseeded,
        )
        self.forget_news()
        return reply

    def packed_infos(self) -> Any:
        # Sorted, because async envs and the agents of a game give their infos in any order.
        rows = sorted(self.infos)
        infos = [*map(self.infos.__getitem__, rows)]
        self.latest_infos.update(self.infos if self._is_isolated else snapshot(self.infos))
        self.infos = {}
        if self._tables and len(rows) == self.num_rows and (table := self._tables.write(infos)):
            return table
        rows = [self.first_row + row for row in rows]
        if self.plan.infos_by_row:
            return dict(zip(rows, infos, strict=True))
        return info_columns.pack(rows, infos, self.plan.whole_keys)
