"""What the pool and its shards say to each other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv._engine.buffers import Rows
from vecenv._engine.layout import Layout

Request = tuple[str, list[int] | None, Any]
"""The name of a Shard method, the members that it is for (None: all), and its argument."""

PLAIN_STEP: Request = ("step", None, None)
"""Step every env. The actions are in the buffers, in their space's dtype."""

NO_ACTIONS = ()
"""A step's argument for members that have just been rebuilt, and will only report that."""


class Reply(NamedTuple):
    value: Any = None
    """Infos after a reset or a step; one result per member after any other request."""
    rows: list[Any] | None = None
    """What the shard wrote to buffers that the caller cannot see."""
    failures: Mapping[int | None, BaseException] = {}
    """By member. None is the key of a failure that is no one member's."""


QUIET = Reply()
"""All that there is to say is in the buffers."""


class Description(NamedTuple):
    """What the caller needs to know of a member that it never sees."""

    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    num_rows: int = 1


class Plan(NamedTuple):
    """How shards fill the batch. Decided by the caller, once it has every Description."""

    observations: Layout
    actions: Layout
    autoreset_mode: AutoresetMode
    infos_by_row: bool
    """Keep one info dict per env instead of building columns."""
    row_starts: list[int]
    """Each member's first row, then the number of rows."""

    def rows_of(self, members: Sequence[int]) -> Rows:
        starts = self.row_starts
        if isinstance(members, range):
            return slice(starts[members.start], starts[members.stop])
        return [row for member in members for row in range(starts[member], starts[member + 1])]

    @property
    def shared_action_space(self) -> Space[Any] | None:
        """Only actions that are one array get room in the buffers."""
        return self.actions.leaves[0].space if self.actions.is_one_array else None
