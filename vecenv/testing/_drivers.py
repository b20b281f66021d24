"""Driving a vector env of any dialect, ours or a peer's, through one interface."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._data import infos as info_columns
from vecenv._data.layout import Layout
from vecenv._data.rows import autoreset_mode_of
from vecenv._data.values import Array, as_numpy, object_array, snapshot
from vecenv.compat._any_api import as_gymnasium_space
from vecenv.utils import concatenate, create_empty_array

Results = dict[str, Any]
"""A call's batches, by the name that one env's part of each has."""

_FOUR = ("observation", "reward", "done", "info")
_FIVE = ("observation", "reward", "terminated", "truncated", "info")


class Driver:
    """Speaks Gymnasium's dialect, which gym 0.26 shares. Subclasses say where theirs differs."""

    dialect = "Gymnasium"
    _fields: tuple[str, ...] = _FIVE
    _has_batched_spaces = True

    def __init__(self, venv: Any) -> None:
        self._venv = venv
        self._count, self._observation_space, self._action_space = self._describe()

    def _describe(self) -> tuple[int, Any, Any]:
        prefix = "single_" if self._has_batched_spaces else ""
        spaces = (
            getattr(self._venv, f"{prefix}{kind}_space") for kind in ("observation", "action")
        )
        return self._venv.num_envs, next(spaces), next(spaces)

    def traits(self) -> dict[str, Any]:
        return {
            "number of envs": self._count,
            "observation space": self._observation_space,
            "action space": self._action_space,
            "vector's observation space": self._venv.observation_space,
            "vector's action space": self._venv.action_space,
        }

    def actions(self, seed: int) -> Iterator[Any]:
        space = copy.deepcopy(as_gymnasium_space(self._action_space))
        space.seed(seed)
        takes_list = self.dialect in ("baselines", "SB3", "Tianshou") and Layout(space).is_nested
        while True:
            samples = [space.sample() for _ in range(self._count)]
            yield (
                samples
                if takes_list
                else concatenate(space, samples, create_empty_array(space, self._count))
            )

    def reset(self, seed: int) -> Results:
        return _reset_results(*self._venv.reset(seed=seed))

    def step(self, actions: Any) -> Results:
        return dict(zip(self._fields, map(_kept, self._venv.step(actions)), strict=True))

    def rows_to_reset(self, results: Results) -> Array | None:
        has_modes = isinstance(self._venv, VectorEnv) and self._has_batched_spaces
        if has_modes and autoreset_mode_of(self._venv.metadata) is AutoresetMode.DISABLED:
            return results["terminated"] | results["truncated"]  # type: ignore[no-any-return]
        return None

    def reset_rows(self, done: Array) -> Results:
        return _reset_results(*self._venv.reset(options={"reset_mask": done.copy()}))

    def by_env(self, results: Results, reset_rows: Array | None) -> dict[int, Results]:
        ids = self._env_ids(reset_rows)
        columns = {**results, "observation": self._samples(results["observation"], len(ids))}
        if "info" in results:
            columns["info"] = info_columns.split(results["info"], len(ids))
        return {
            env_id: {name: rows[at] for name, rows in columns.items()}
            for at, env_id in enumerate(ids)
        }

    def _env_ids(self, reset_rows: Array | None) -> list[int]:
        return list(range(self._count))

    def _samples(self, observations: Any, count: int) -> Any:
        layout = Layout(as_gymnasium_space(self._observation_space))
        return layout.samples(layout.columns(observations, count, "observations"), count)


def _kept(value: Any) -> Any:
    """As NumPy, and as a copy, in case the vector env reuses what it hands out."""
    return snapshot(as_numpy(value))


def _reset_results(observations: Any, infos: Any) -> Results:
    return {"observation": _kept(observations), "info": _kept(infos)}


class _SuperSuit(Driver):
    """SuperSuit's dialect."""

    dialect = "SuperSuit"
    _has_batched_spaces = False


class _Gym21(Driver):
    """The dialect of gym up to 0.23."""

    dialect = "gym 0.21"
    _fields = _FOUR

    def reset(self, seed: int) -> Results:
        self._venv.seed(seed)
        return {"observation": snapshot(self._venv.reset())}


class _Baselines(Driver):
    """baselines' dialect."""

    dialect = "baselines"
    _fields = _FOUR
    _has_batched_spaces = False

    def reset(self, seed: int) -> Results:
        return {"observation": snapshot(self._venv.reset())}


class _Sb3(_Baselines):
    """Stable-Baselines3's dialect."""

    dialect = "SB3"

    def reset(self, seed: int) -> Results:
        self._venv.seed(seed)
        return _reset_results(self._venv.reset(), self._venv.reset_infos)

    def step(self, actions: Any) -> Results:
        return {**super().step(actions), "reset info": snapshot(list(self._venv.reset_infos))}


class _Tianshou(Driver):
    """Tianshou's dialect."""

    dialect = "Tianshou"

    def _describe(self) -> tuple[int, Any, Any]:
        if self._venv.is_async:
            raise TypeError("Asynchronous simulation returns envs in no fixed order to compare in.")
        return len(self._venv), self._venv.observation_space[0], self._venv.action_space[0]

    def reset(self, seed: int) -> Results:
        # One at a time, because Tianshou gives every env of a call the same keywords.
        pairs = [self._venv.reset([env_id], seed=seed + env_id) for env_id in range(self._count)]
        return _reset_results(*(object_array([pair[part][0] for pair in pairs]) for part in (0, 1)))

    def rows_to_reset(self, results: Results) -> Array:
        return np.logical_or(results["terminated"], results["truncated"])  # type: ignore[no-any-return]

    def reset_rows(self, done: Array) -> Results:
        return _reset_results(*self._venv.reset(np.flatnonzero(done)))

    def _env_ids(self, reset_rows: Array | None) -> list[int]:
        return super()._env_ids(None) if reset_rows is None else np.flatnonzero(reset_rows).tolist()  # type: ignore[return-value,unused-ignore]

    def _samples(self, observations: Any, count: int) -> Any:
        return observations


def driver_for(venv: Any) -> Driver:
    if hasattr(venv, "get_env_attr"):
        return _Tianshou(venv)
    if hasattr(venv, "reset_infos"):
        return _Sb3(venv)
    if not hasattr(venv, "num_envs"):
        raise TypeError(f"{venv!r} is not a vector env.")
    parameters = inspect.signature(getattr(venv, "unwrapped", venv).reset).parameters
    if hasattr(getattr(venv, "unwrapped", venv), "single_action_space"):
        return (
            Driver(venv)
            if "seed" in parameters and "return_info" not in parameters
            else _Gym21(venv)
        )
    return _SuperSuit(venv) if "seed" in parameters else _Baselines(venv)
