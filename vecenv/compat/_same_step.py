"""What the fronts with same-step reset and one info dict per env have in common."""

from __future__ import annotations

import functools
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode

from vecenv._data.infos import RESTARTED, Info
from vecenv._data.layout import Layout
from vecenv._engine import Plan, StepResult
from vecenv.compat._any_api import as_gymnasium_space

Turnover = tuple[Any, Info]
"""An episode's last observation, and the first info of the next."""


def same_step_plan(observation_space: Any, actions: Layout) -> Plan:
    observations = Layout(as_gymnasium_space(observation_space))
    return Plan(observations, actions, AutoresetMode.SAME_STEP, broadcasts=True, infos_as_list=True)


def one_action_per_env(space: Space[Any]) -> Layout:
    """The layout for callers whose `actions[i]` is env `i`'s action, however nested the space."""
    layout = Layout(as_gymnasium_space(space))
    return layout if layout.is_one_array else Layout.opaque()


def step_infos(result: StepResult) -> tuple[list[Info], dict[int, Turnover]]:
    """Each env's info from its `step`, whether or not it was reset afterwards; and the endings."""
    infos, endings = result.infos(), {}
    for row, (observation, info) in result.endings.items():
        endings[row] = observation, infos[row]  # The row's own info is that of its reset.
        infos[row] = info
    for row in result.restarted:
        infos[row][RESTARTED] = endings[row][1][RESTARTED] = True
    return infos, endings


@functools.cache
def also(error_class: Any, other: Any) -> type[Exception]:
    """A class that can be caught as ours, and as the one that a peer raises for the same misuse."""

    # The two bases' constructors would call each other with too few arguments, so neither is run.
    def __init__(self: Any, message: str, name: str = "") -> None:
        self.args, self.name = (message,), name

    members = {"__module__": "vecenv", "__init__": __init__}
    return type(error_class.__name__, (error_class, other), members)
