"""Whole episodes, and the flat batch of transitions that they join into."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._data.infos import Info
from vecenv._data.layout import Layout
from vecenv._data.values import Array


@dataclasses.dataclass(frozen=True, eq=False)
class Episode:
    """One whole episode, as `collect` returns it. `len(episode)` is its number of steps.

    It can be stored with `pickle`.

    Attributes:
        observations: A NumPy batch of `len(episode) + 1`, from the reset's to the last.
        actions: A batch of `len(episode)`.
        rewards: An array of `len(episode)`.
        terminated: Whether the env ended the episode.
        truncated: Whether it was cut short.
        restarted: Whether it was cut short because its env was lost. It then ends at its last
            finished step. With `retries` it may have none, and no observation if its reset failed.
        env_id: The row of the vector env that ran it.
        observation_space: That of one env.
        action_space: That of one env.
        seed: Its entry of `episode_seeds`, or None.
        infos: With `infos=True`, a dict for each observation; else None.
        extras: With `extras=True`, for each key of the policy's extras an array with an entry per
            step. It is an object array if the entries differ in shape. Else `{}`.
    """

    observations: Any
    actions: Any
    rewards: Array
    terminated: bool
    truncated: bool
    restarted: bool
    env_id: int
    observation_space: Space[Any] = dataclasses.field(repr=False)
    action_space: Space[Any] = dataclasses.field(repr=False)
    # Earlier releases stored episodes without these fields, which then have their defaults.
    seed: int | None = None
    infos: list[Info] | None = dataclasses.field(default=None, repr=False)
    extras: dict[Any, Array] = dataclasses.field(default_factory=dict, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"extras": {}, **state})

    def __len__(self) -> int:
        return len(self.rewards)

    def __repr__(self) -> str:
        end = "restarted" if self.restarted else "terminated" if self.terminated else "truncated"
        seed = "" if self.seed is None else f", seed {self.seed}"
        total = " ".join(f"{part:g}" for part in np.ravel(self.rewards.sum(0)))
        return f"<Episode of env {self.env_id}{seed}: {len(self)} steps, return {total}, {end}>"


@dataclasses.dataclass(frozen=True, eq=False)
class Transitions:
    """The steps of some episodes, one to a row. `len(transitions)` is their number.

    Attributes:
        observations: What each step began with.
        actions: What was done in it.
        rewards: What that gave.
        next_observations: What each step ended with, which is never another episode's.
        terminated: True only on the last step of an episode that the env ended.
        truncated: True only on the last step of an episode that was cut short.
        env_ids: The row of the vector env that took the step.
    """

    observations: Any
    actions: Any
    rewards: Array
    next_observations: Any
    terminated: Array
    truncated: Array
    env_ids: Array

    def __len__(self) -> int:
        return len(self.rewards)


# Users pickle these as data sets, which must not name a private module.
Episode.__module__ = Transitions.__module__ = "vecenv"


def join_episodes(episodes: Sequence[Episode]) -> Transitions:
    """The steps of these episodes, in order, as one flat batch. Extras are left out."""
    episodes = [episode for episode in episodes if len(episode)]
    if not episodes:
        raise ValueError("There are no episodes to join.")
    observation_layout = Layout(episodes[0].observation_space)
    action_layout = Layout(episodes[0].action_space)
    seen = [
        observation_layout.columns(e.observations, len(e) + 1, "observations", copy=False)
        for e in episodes
    ]
    taken = [
        action_layout.columns(episode.actions, len(episode), copy=False) for episode in episodes
    ]
    lengths = [len(episode) for episode in episodes]
    terminated, truncated = np.zeros((2, sum(lengths)), np.bool_)
    last_steps = np.cumsum(lengths) - 1
    terminated[last_steps] = [episode.terminated for episode in episodes]
    truncated[last_steps] = [episode.truncated for episode in episodes]
    return Transitions(
        _join(observation_layout, seen, slice(None, -1)),
        _join(action_layout, taken, slice(None)),
        np.concatenate([episode.rewards for episode in episodes]),
        _join(observation_layout, seen, slice(1, None)),
        terminated,
        truncated,
        np.repeat([episode.env_id for episode in episodes], lengths),
    )


def _join(layout: Layout, episodes: list[list[Array]], steps: slice) -> Any:
    by_leaf = zip(*episodes, strict=True)
    return layout.batch([np.concatenate([column[steps] for column in leaf]) for leaf in by_leaf])
