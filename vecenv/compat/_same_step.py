"""What the fronts with same-step reset and one info dict per env have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv._engine.infos import Info
from vecenv._engine.layout import Layout
from vecenv._engine.pool import Pool
from vecenv._engine.protocol import Description
from vecenv._engine.state import AsyncState
from vecenv._engine.values import Array
from vecenv.compat._any_api import as_gymnasium_space
from vecenv.envs._spaces import common_spaces


class Ending(NamedTuple):
    observation: Any
    reset_info: Info


class Step(NamedTuple):
    observations: Any
    rewards: Array
    terminated: Array
    truncated: Array
    infos: list[Info]
    """Each env's info from its `step`, whether or not it was reset afterwards."""
    endings: dict[int, Ending]


def open_same_step(pool: Pool, actions: Callable[[Space[Any]], Layout]) -> Description:
    """Check that the envs agree, and open the pool. Returns the first env's description."""
    with pool.closing_on_error():
        first = pool.descriptions[0]
        observation_space, action_space = map(as_gymnasium_space, common_spaces(pool.descriptions))
        mode = AutoresetMode.SAME_STEP
        pool.open(Layout(observation_space), actions(action_space), mode, infos_by_row=True)
    return first


def one_action_per_env(space: Space[Any]) -> Layout:
    """The layout for callers whose `actions[i]` is env `i`'s action, however nested the space."""
    layout = Layout(space)
    return layout if layout.is_one_array else Layout.opaque()


def finish_reset(
    pool: Pool, timeout: float | None = None, copy: bool = True
) -> tuple[Any, list[Info]]:
    infos = pool.wait_for_infos(AsyncState.WAITING_RESET, timeout)
    return pool.buffers.batch(copy=copy), [infos.get(row, {}) for row in range(pool.num_rows)]


def finish_step(pool: Pool, timeout: float | None = None, copy: bool = True) -> Step:
    by_row = pool.wait_for_infos(AsyncState.WAITING_STEP, timeout)
    infos = [by_row.get(row) or {} for row in range(pool.num_rows)]
    buffers = pool.buffers
    terminated, truncated = buffers.terminated.copy(), buffers.truncated.copy()
    endings = {}
    for row in np.flatnonzero(terminated | truncated).tolist():
        reset_info = infos[row]
        infos[row] = dict(reset_info.pop("final_info") or {})
        endings[row] = Ending(reset_info.pop("final_obs"), reset_info)
    return Step(
        buffers.batch(copy=copy), buffers.rewards.copy(), terminated, truncated, infos, endings
    )


@functools.cache
def also(error_class: Any, other: Any) -> type[Exception]:
    """A class that can be caught as ours, and as the one that a peer raises for the same misuse."""

    # Not the bases' own, which would call each other with too few arguments.
    def __init__(self: Any, message: str, name: str = "") -> None:
        self.args, self.name = (message,), name

    members = {"__module__": "vecenv", "__init__": __init__}
    return type(error_class.__name__, (error_class, other), members)
