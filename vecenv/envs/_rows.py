"""Following which rows of a Gymnasium-style vector env are in an episode."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._checkpoint.capture import Change, InPlace, Loading, Saving
from vecenv._data.values import Array, as_numpy
from vecenv._engine import ALIVE, InnerVectorEnv

_Self = TypeVar("_Self", bound="RowTracker")


def autoreset_mode_of(metadata: dict[str, Any]) -> AutoresetMode:
    return AutoresetMode(metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


class RowTracker(InPlace):
    """`playing` marks the rows whose next action will reach an env.

    The others are about to autoreset, wait for a reset, or are a dead agent's.
    """

    def __init__(self, num_rows: int, mode: AutoresetMode, black_death: bool = False) -> None:
        self.playing = np.ones(num_rows, np.bool_)  # The envs may have been reset already.
        self.mode = mode
        self._black_death = black_death

    @classmethod
    def of(cls: type[_Self], envs: Any) -> _Self:
        metadata = envs.metadata
        return cls(envs.num_envs, autoreset_mode_of(metadata), bool(metadata.get("black_death")))

    def save_state(self, saving: Saving) -> Array:
        return self.playing.copy()

    def prepare_load(self, state: Array, loading: Loading) -> Change:
        return Change(lambda: setattr(self, "playing", state.copy()))

    def after_reset(self, mask: Array | None, infos: Any) -> Array:
        """Returns the rows that began an episode."""
        before = self.playing
        asked = np.ones_like(before) if mask is None else np.asarray(as_numpy(mask))
        self.playing = self._living(before | asked, infos)
        return self.playing & (asked | ~before)

    def after_step(self, done: Array, infos: Any) -> Array:
        """Returns the rows whose action reached an env."""
        acted = self.playing
        if self.mode is AutoresetMode.SAME_STEP:
            going_on = np.ones_like(acted)
        else:
            going_on = ~done & (acted | (self.mode is AutoresetMode.NEXT_STEP))
        self.playing = self._living(going_on, infos)
        return acted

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


def lost_rows(envs: Any) -> Sequence[int]:
    """The rows that the last step reported as restarted, if these are vector envs of ours."""
    return getattr(getattr(envs, "unwrapped", envs), "_lost_rows", ())


class JoinedEnv(InnerVectorEnv):
    """An inner vector env whose own restarts are passed on to the outer one's caller."""

    def restarted_rows(self) -> Sequence[int]:
        return lost_rows(self.env)
