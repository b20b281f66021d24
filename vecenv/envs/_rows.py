"""What wrappers and outer vector envs need to know of the rows of our vector envs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv._data.values import Array
from vecenv._engine import InnerVectorEnv, Pool


def pool_of(envs: Any) -> Pool | None:
    """That of a vector env of ours, under any of Gymnasium's wrappers."""
    pool = getattr(getattr(envs, "unwrapped", envs), "_pool", None)
    return pool if isinstance(pool, Pool) else None


def resting_rows(envs: Any) -> Array | None:
    """The mask of the rows that `collect` leaves out of the present step or reset, if any."""
    step_options = (pool := pool_of(envs)) and pool.lockstep.step_options
    return step_options.resting if step_options else None


class JoinedEnv(InnerVectorEnv):
    """An inner vector env whose own restarts are passed on to the outer one's caller."""

    def restarted_rows(self) -> Sequence[int]:
        return pool.lockstep.lost_rows if (pool := pool_of(self.env)) else ()
