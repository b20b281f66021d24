"""A reward for each agent, which baselines' process classes stack into `(envs, agents)`.

The engine has room for one number for each env. So such a reward travels in the env's info, under a
key of ours, and the front takes it out again.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from vecenv._data.infos import Info
from vecenv._data.values import Array, as_numpy
from vecenv._engine import StepResult
from vecenv._interrupts import pass_on_interrupt
from vecenv.compat._any_api import AnyApi

_REWARDS = "vecenv.rewards"
_NUMBERS = (float, int, np.generic)


class TakesAgentRewards(AnyApi):
    """Moves a reward that is a list or an array into the info."""

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Info]:
        observation, reward, terminated, truncated, info = super().step(action)
        if not isinstance(reward, _NUMBERS) and (rewards := _as_rewards(reward)) is not None:
            reward, info = 0.0, {**(info or {}), _REWARDS: rewards}
        return observation, reward, terminated, truncated, info


def _as_rewards(reward: Any) -> Array | None:
    """None for what is no list or array. The engine takes that for one number, or refuses it."""
    reward = as_numpy(reward)
    if not isinstance(reward, (list, tuple, np.ndarray)):
        return None
    try:
        rewards = np.asarray(reward).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError) as error:
        pass_on_interrupt(error)
        problem = f"A reward must be a number, or a list of one for each agent, got {reward!r}."
        raise ValueError(problem) from None
    return rewards if rewards.ndim else None


def stacked_rewards(result: StepResult, infos: list[Info], last_shape: tuple[int, ...]) -> Array:
    """The rewards of a step, which are taken out of `infos`.

    An env that was restarted gave no reward, and gets zeros. If all were, `last_shape` is theirs.
    """
    given = {row: info.pop(_REWARDS) for row, info in enumerate(infos) if _REWARDS in info}
    if not given:
        if len(result.restarted) == len(infos):
            return np.zeros((len(infos), *last_shape), np.float32)
        return result.rewards.astype(np.float32)
    first = min(given)
    rewards = np.zeros((len(infos), *given[first].shape), np.float32)
    for row in range(len(infos)):
        if row in result.restarted:
            continue
        own = given.get(row, result.rewards[row])
        # An env whose reward is now a number and now an array of one has still one agent.
        if own.shape != given[first].shape and not own.size == given[first].size == 1:
            raise ValueError(
                f"The reward of env {row} has shape {own.shape}, but that of env {first} has "
                f"{given[first].shape}. Every env must give a reward for the same number of agents."
            )
        rewards[row] = own.reshape(given[first].shape)
    return rewards
