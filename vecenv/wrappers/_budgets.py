"""Wrappers that close an env when its budget of episodes, observations or actions is spent."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data import infos as info_columns
from vecenv._data.layout import Layout
from vecenv._data.rows import RowTracker
from vecenv._data.values import Array, as_numpy, is_count
from vecenv._layers import wrapped_layers
from vecenv.envs._rows import resting_rows
from vecenv.errors import ClosedEnvironmentError
from vecenv.wrappers._either import EitherWrapper
from vecenv.wrappers._torch import converter_of


class _Usage(NamedTuple):
    """What one call used up."""

    episodes: int
    observations: int
    actions: int


class _Budget(EitherWrapper):
    """The call that reaches the limit returns its result, truncates what runs, and closes the env.

    A batch counts once per env, so the count can pass the limit by less than one batch.
    """

    _saved = ("_rows", "_used", "_closed", "_begun", "_forced")
    _resource: str
    _limit_name: str
    _limit: int
    _rows: RowTracker
    _used: int
    _closed: bool
    _begun: Array
    _forced: Array

    def __init__(self, env: Any, **limit: int) -> None:
        ((self._limit_name, self._limit),) = limit.items()
        if not is_count(self._limit):
            raise ValueError(
                f"`{self._limit_name}` must be a positive integer, got {self._limit!r}."
            )
        super().__init__(env, **limit)
        if self._is_vector:
            self._rows = RowTracker.of(env)
        else:
            self._rows = RowTracker(1, AutoresetMode.DISABLED)
        self._used = 0
        self._closed = False
        # The episodes that a reset would abandon. After an autoreset, a step must come first.
        self._begun = np.zeros_like(self._rows.playing)
        # The episodes that this budget truncated as it closed the env.
        self._forced = np.zeros_like(self._rows.playing)

    def is_closed(self) -> bool:
        """Whether this limit, one beneath it, or a call to `close` has closed the env."""
        return any(budget._closed for budget in self._budgets())

    def _budgets(self) -> Iterator[_Budget]:
        return (layer for layer in wrapped_layers(self) if isinstance(layer, _Budget))

    def _require_open(self) -> None:
        if not self._closed:
            return
        spent = [budget for budget in self._budgets() if budget._used >= budget._limit]
        limits = [f"{type(b).__name__}({b._limit_name}={b._limit})" for b in spent]
        reason = f"{' and '.join(limits)} was reached" if limits else "`close()` was called"
        raise ClosedEnvironmentError(f"The env is closed, because {reason}.")

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Reset the env, and close it if that spends the budget."""
        self._require_open()
        mask = None
        if self._is_vector and isinstance(options, Mapping):
            mask = options.get("reset_mask")
        observations, infos = self.env.reset(seed=seed, options=options)
        started = self._rows.after_reset(mask, infos) & self._awake()
        abandoned = self._begun & (started | ~self._rows.playing)
        self._begun = started | (self._begun & self._rows.playing)
        if self._spend(_Usage(abandoned.sum(), started.sum(), 0)):
            self.close()
        return observations, infos

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Any]:
        """Step the env. If that spends the budget, truncate what runs and close it."""
        self._require_open()
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        done = np.atleast_1d(np.logical_or(as_numpy(terminated), as_numpy(truncated)))
        awake = self._awake()
        acted = self._rows.after_step(done, infos) & awake
        if not self._is_vector:
            acted = np.ones(1, np.bool_)  # Even past the end of its episode, a single env acts.
        # Truncations by an inner budget are not counted, so the order of budgets does not matter.
        forced_beneath = np.any([budget._forced for budget in self._budgets()], axis=0)
        ended = acted & done & ~forced_beneath
        self._begun = acted & ~done
        observed = acted | (self._rows.playing & awake)
        if self._spend(_Usage(ended.sum(), observed.sum(), acted.sum())):
            self._forced = self._begun
            truncated = self._truncate(truncated)
            if self._rows.mode is AutoresetMode.SAME_STEP and self._forced.any():
                infos = self._with_finals(observations, infos)
            self.close()
        return observations, rewards, terminated, truncated, infos

    def _awake(self) -> Any:
        resting = resting_rows(self) if self._is_vector else None
        return True if resting is None else ~resting

    def _spend(self, usage: _Usage) -> bool:
        self._used += int(getattr(usage, self._resource))
        return self._used >= self._limit

    def _truncate(self, truncated: Any) -> Any:
        if not self._is_vector:
            return truncated | bool(self._forced[0])
        truncated = copy.deepcopy(truncated)
        truncated[np.flatnonzero(self._forced).tolist()] = True
        return truncated

    def _with_finals(self, observations: Any, infos: Any) -> Any:
        """Under same-step autoreset, whoever sees an ending looks for its final observation."""
        layout, count = Layout(self.env.single_observation_space), self.env.num_envs
        samples = layout.samples(
            layout.columns(as_numpy(observations), count, "observations"), count
        )
        rows = info_columns.split(as_numpy(infos), count)
        for row in np.flatnonzero(self._forced):
            rows[row] = {**rows[row], "final_obs": samples[row], "final_info": rows[row]}
        is_dict, torch = isinstance(infos, dict), converter_of(self)
        updated: Any = info_columns.join_rows(rows) if is_dict else rows
        updated = torch.infos(updated) if torch else updated
        keys = ("final_obs", "_final_obs", "final_info", "_final_info")
        return {**infos, **{key: updated[key] for key in keys}} if is_dict else updated

    def render(self) -> Any:
        """The env's frame. Raises ClosedEnvironmentError once the budget is spent."""
        self._require_open()
        return self.env.render()

    def close(self, **kwargs: Any) -> None:
        """Close the env, unless a limit has done so."""
        was_closed, self._closed = self.is_closed(), True
        if not was_closed:
            self.env.close(**kwargs)


class EpisodeLimit(_Budget):
    """Closes the env after `max_episodes` episodes, counting those that a reset abandons."""

    _resource = "episodes"

    def __init__(self, env: Any, max_episodes: int) -> None:
        super().__init__(env, max_episodes=max_episodes)

    @property
    def max_episodes(self) -> int:
        """The limit on episodes."""
        return self._limit

    @property
    def episode_count(self) -> int:
        """The episodes that have ended, or been abandoned by a reset, so far."""
        return self._used


class ObservationLimit(_Budget):
    """Closes the env after `max_steps` observations, counting those of resets."""

    _resource = "observations"

    def __init__(self, env: Any, max_steps: int) -> None:
        super().__init__(env, max_steps=max_steps)

    @property
    def max_steps(self) -> int:
        """The limit on observations."""
        return self._limit

    @property
    def observation_count(self) -> int:
        """The observations so far, those of resets included."""
        return self._used


class ActionLimit(_Budget):
    """Closes the env after `max_steps` actions. One that an autoreset ignores is free."""

    _resource = "actions"

    def __init__(self, env: Any, max_steps: int) -> None:
        super().__init__(env, max_steps=max_steps)

    @property
    def max_steps(self) -> int:
        """The limit on actions."""
        return self._limit

    @property
    def action_count(self) -> int:
        """The actions that have reached an env so far."""
        return self._used
