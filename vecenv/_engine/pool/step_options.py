"""How `collect` wants steps and resets made, though they may come by way of vector wrappers."""

from __future__ import annotations

import dataclasses

import numpy as np

from vecenv._data.values import Array
from vecenv._engine.pool.results import StepResult
from vecenv._engine.pool.selection import Selection


@dataclasses.dataclass
class StepOptions:
    """They hold only while `collect` is inside one of its own calls."""

    runs_tasks: bool = False
    retries: bool = False
    """Whether an env that is lost in a reset is reported, and not reset again."""
    holds: tuple[int, ...] = ()
    """The envs that must not be reset in the step that ends their episode."""
    awake: Selection | None = None
    """If some envs rest, the others. A resting env's row keeps its observation, and no more."""
    resting: Array | None = None
    """The mask of the rows that are not `awake`."""
    shown: Array | None = None
    """For each row, the one whose observation it shows, if some envs were never reset."""
    result: StepResult | None = None
    """Set by the pool: that of the last call, before any wrapper changed it."""

    def let_rest(self, awake: Selection, num_rows: int, have_played: bool) -> None:
        self.awake, self.resting = awake, np.ones(num_rows, np.bool_)
        self.resting[awake.index] = False
        if not have_played:
            self.shown = np.where(self.resting, awake.rows[0], np.arange(num_rows))
