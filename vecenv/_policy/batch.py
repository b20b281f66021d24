"""Reading each env's observation and info out of the result of one reset or step."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from vecenv._data import infos as info_columns
from vecenv._data.infos import FINAL_KEYS, RESTARTED, Info
from vecenv._data.layout import Layout
from vecenv._data.values import as_numpy, snapshot
from vecenv._engine import StepResult
from vecenv._policy.actions import as_arrays


class Batch:
    """What a reset or a step gave for the envs `ids`, as NumPy. A `place` is an index into `ids`.

    Args:
        infos: As the outermost wrapper returned them, or None if there is no wrapper.
        result: The engine's own result, or None for another library's envs.
        reset_keys: The info keys that resets have given so far, those of wrappers included.
    """

    def __init__(
        self,
        layout: Layout,
        ids: Sequence[int],
        observations: Any,
        infos: Any,
        result: StepResult | None,
        reset_keys: Collection[Any] = (),
    ) -> None:
        self.ids, self._layout, self._infos = ids, layout, infos
        self._result, self._reset_keys = result, reset_keys
        self.lost = set(result.restarted if result else ())
        """The envs that were restarted, so that their truncation only reports the loss."""
        self.columns = layout.columns(as_arrays(observations), len(ids), "observations", copy=False)

    @functools.cached_property
    def _unwrapped_infos(self) -> list[Info]:
        """Each env's info before any vector wrapper. Empty for another library's envs."""
        return self._result.shown_infos() if self._result else []

    @functools.cached_property
    def _wrapped_infos(self) -> list[Info]:
        return info_columns.split(as_numpy(self._infos), len(self.ids))

    def info(self, place: int) -> Info:
        if self._infos is None:
            return self._unwrapped_infos[place]
        if not self._unwrapped_infos:
            return self._wrapped_infos[place]
        return _in_order_of(self._unwrapped_infos[place], self._wrapped_infos[place])

    # When an episode ends under same-step autoreset, its row holds parts of two episodes. The
    # `final_` methods give the part of the one that ended, and `first_info` that of the new one.

    def final_observation(self, place: int) -> list[Any]:
        """A copy, with one value for each leaf of the space."""
        final, owner = as_arrays(self._final_observation(place)), f"env {self.ids[place]}"
        parts = []
        for leaf, column in zip(self._layout.leaves, self.columns, strict=True):
            part = leaf.pick(final, "final_obs", owner)
            parts.append(np.array(part, column.dtype) if leaf.is_array else snapshot(part))
        return parts

    def _final_observation(self, place: int) -> Any:
        if isinstance(self._infos, dict):
            return self._infos["final_obs"][place]
        if self._infos is None and self._result and self.ids[place] in self._result.endings:
            return self._result.endings[self.ids[place]].observation
        return self.info(place)["final_obs"]  # Gymnasium's DictInfoToList has made a list.

    def final_info(self, place: int) -> Info:
        return {**self.info(place).get("final_info", {}), **self._added_by_wrappers(place)}

    def first_info(self, place: int) -> Info:
        info = self.info(place)
        of_last_episode: list[Any] = []
        if "final_obs" in info:
            of_last_episode += [*FINAL_KEYS, *self._added_by_wrappers(place)]
        if self.ids[place] in self.lost:
            of_last_episode.append(RESTARTED)
        return {key: value for key, value in info.items() if key not in of_last_episode}

    def _added_by_wrappers(self, place: int) -> Info:
        """What vector wrappers say about the step, and therefore about the episode that ended."""
        added = {}
        for key, value in self.info(place).items():
            if key in FINAL_KEYS:
                continue
            if _is_episode_statistics(value) or self._is_wrappers_key(key, place):
                added[key] = value
        return added

    def _is_wrappers_key(self, key: Any, place: int) -> bool:
        if not self._unwrapped_infos:
            return False
        return key not in self._unwrapped_infos[place] and key not in self._reset_keys


def _in_order_of(own: Info, wrapped: Info) -> Info:
    """`wrapped` with its keys in the env's own order. In a batch, other envs affect the order."""
    ordered = {key: wrapped[key] for key in own if key in wrapped} | wrapped
    for key, value in ordered.items():
        if type(value) is dict and type(own.get(key)) is dict:
            ordered[key] = _in_order_of(own[key], value)
    return ordered


def _is_episode_statistics(value: Any) -> bool:
    """Whether RecordEpisodeStatistics wrote it. That wrapper's key can be chosen freely."""
    return isinstance(value, dict) and value.keys() >= {"r", "l", "t"}
