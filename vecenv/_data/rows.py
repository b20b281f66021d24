"""Following which rows of a Gymnasium-style vector env are in an episode, from its results."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data.values import Array, as_numpy

ALIVE = "alive"
"""The info key that says, under black death, which rows will act in the next step."""

_Self = TypeVar("_Self", bound="RowTracker")


def autoreset_mode_of(metadata: dict[str, Any]) -> AutoresetMode:
    return AutoresetMode(metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


class RowTracker:
    """`playing` marks the rows whose next action will reach an env.

    The others are about to autoreset, wait for a reset, or are a dead agent's. `starts` marks those
    that hold the first observation of an episode. Only a shard, which does the resetting, knows
    that without this class.
    """

    def __init__(self, num_rows: int, mode: AutoresetMode, black_death: bool = False) -> None:
        self.playing = np.ones(num_rows, np.bool_)  # The envs may have been reset already.
        self.starts = np.zeros(num_rows, np.bool_)
        self.mode = mode
        self._black_death = black_death

    @classmethod
    def of(cls: type[_Self], envs: Any) -> _Self:
        metadata = envs.metadata
        return cls(envs.num_envs, autoreset_mode_of(metadata), bool(metadata.get("black_death")))

    def after_reset(self, mask: Array | None, infos: Any) -> Array:
        """Returns the rows that began an episode."""
        before = self.playing
        asked = np.ones_like(before) if mask is None else np.asarray(as_numpy(mask))
        self.playing = self._living(before | asked, infos)
        begun = self.playing & (asked | ~before)
        self.starts = begun | (self.starts & self.playing)
        return begun

    def after_step(self, done: Array, infos: Any, rows: Any = None) -> Array:
        """Returns the rows whose action reached an env. With `rows`, only those have stepped."""
        acted = self.playing if rows is None else self.playing[rows]
        if self.mode is AutoresetMode.SAME_STEP:
            going_on = np.ones_like(acted)
        else:
            going_on = ~done if self.mode is AutoresetMode.NEXT_STEP else ~done & acted
        playing = self._living(going_on, infos)
        starts = playing & (done | ~acted)
        if rows is None:
            self.playing, self.starts = playing, starts
        else:
            self.playing[rows], self.starts[rows] = playing, starts
        return acted

    def stop(self, rows: Any) -> None:
        """These rows are in no episode, whatever their flags have suggested."""
        self.playing[rows] = self.starts[rows] = False

    def _living(self, assumed: Array, infos: Any) -> Array:
        if not self._black_death:
            return assumed
        if not isinstance(infos, dict):  # Behind Gymnasium's DictInfoToList.
            return np.array(
                [bool(i.get(ALIVE, row)) for i, row in zip(infos, assumed, strict=True)]
            )
        if ALIVE not in infos:
            return assumed
        return np.where(as_numpy(infos[f"_{ALIVE}"]), as_numpy(infos[ALIVE]), assumed).astype(bool)
