"""What wrappers and outer vector envs need to know of the rows of our vector envs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from vecenv._data.values import Array
from vecenv._engine import InnerVectorEnv, Pool


def pool_of(envs: Any) -> Pool | None:
    """The pool of a vector env of ours, which may be under Gymnasium's wrappers; or else None."""
    pool = getattr(getattr(envs, "unwrapped", envs), "_pool", None)
    return pool if isinstance(pool, Pool) else None


def resting_rows(envs: Any) -> Array | None:
    """The mask of the rows that `collect` leaves out of the present step or reset, if any."""
    pool = pool_of(envs)
    if pool is None or pool.lockstep.step_options is None:
        return None
    return pool.lockstep.step_options.resting


class JoinedEnv(InnerVectorEnv):
    """An inner vector env whose own restarts are passed on to the outer one's caller."""

    def restarted_rows(self) -> Sequence[int]:
        pool = pool_of(self.env)
        return pool.lockstep.lost_rows if pool else ()
