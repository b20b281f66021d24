"""The kind of member that is a vector env, and fills several rows.

It autoresets itself, so to the shard its episode never ends, unless it is lost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._checkpoint.capture import wrapped_layers
from vecenv._data import infos as info_columns
from vecenv._data.values import Array, fit, snapshot_info
from vecenv._engine.messages import Description, Keywords
from vecenv._engine.shard.game import ALIVE
from vecenv._engine.shard.member import Adapter, Member, find_reward_space


class InnerVectorEnv(Member):
    """Copies the inner env's batches into its rows of the outer one's."""

    has_one_row = False
    noun = "inner env"

    def __init__(self, env: Any, adapter: Adapter | None, number: int) -> None:
        super().__init__(env, adapter, number)
        if not hasattr(self.api, "single_observation_space"):
            raise TypeError(
                f"The factory of {self.name} returned {env!r}, which is not a vector env. For "
                "single envs, use SharedMemoryVectorEnv."
            )
        self._core = getattr(env, "unwrapped", env)
        self._playing = np.ones(self.api.num_envs, np.bool_)
        self._has_deaths = bool(self.api.metadata.get("black_death"))

    def describe(self) -> Description:
        inner = self.api
        spaces = (inner.single_observation_space, inner.single_action_space)
        rewards = find_reward_space(wrapped_layers(self.env))
        return Description(
            *spaces, dict(inner.metadata), inner.render_mode, inner.num_envs, rewards
        )

    @property
    def _span(self) -> slice:
        return slice(self.rows.start, self.rows.stop)

    def own_actions(self, columns: list[Array]) -> Any:
        return self.output.plan.actions.batch(columns)

    def reset(self, keywords: Keywords) -> Any:
        if self._last_good and _mask(keywords) is not None:
            raise ValueError(
                f"A restart has rebuilt all of {self.name}, so the rows outside `reset_mask` have "
                "lost their episodes too. Reset all of its rows."
            )
        self.forget_loss()
        return super().reset(keywords)

    def set_autoreset(self, keywords: Keywords, options: Any) -> None:
        if not hasattr(self._core, "set_autoreset"):
            raise TypeError(f"{self.name} resets its rows itself, and has no `set_autoreset`.")
        self._core.set_autoreset(seed=keywords.get("seed"), options=options)
        self.output.reseeded.append(self.number)
        super().set_autoreset({}, options)

    def write_reset(self, result: Any, keywords: Keywords) -> None:
        observations, infos = result
        mask = _mask(keywords)
        if mask is not None and not self._has_deaths:
            self._require_untouched(observations, ~mask)
        self._write(observations, infos)
        self._mark_starts(np.ones(len(self.rows), np.bool_) if mask is None else mask, None)
        self.output.halted.difference_update(self.rows if mask is None else self._rows_in(mask))

    def _rows_in(self, mask: Array) -> list[int]:
        return (np.flatnonzero(mask) + self.rows.start).tolist()

    def _require_untouched(self, observations: Any, kept: Array) -> None:
        """Natively batched envs tend to ignore `reset_mask` and reset every row."""
        buffers = self.output.buffers
        for leaf, column in zip(buffers.layout.leaves, buffers.observations, strict=True):
            if leaf.is_array:
                new = np.asarray(leaf.pick(observations, "observation", self.name), column.dtype)
                if new[kept].tobytes() != column[self._span][kept].tobytes():
                    raise ValueError(
                        f"{self.name} ignored `reset_mask` and reset other rows too. It can only "
                        "be reset as a whole."
                    )

    def write_step(self, result: Any) -> bool:
        observations, rewards, terminated, truncated, infos = result
        output, buffers, span = self.output, self.output.buffers, self._span
        targets = [buffers.rewards, buffers.terminated, buffers.truncated]
        if output.plan.reward_shape and np.ndim(rewards) > 1:
            targets[0], buffers.gives_vectors[span] = buffers.reward_vectors, True
        given = {"rewards": rewards, "terminations": terminated, "truncations": truncated}
        for (what, values), target in zip(given.items(), targets, strict=True):
            rows = target[span]
            rows[...] = fit(values, rows.shape, rows.dtype, f"The {what} of {self.name}")
        output.flags_are_clear = False
        self._write(observations, infos)
        self._mark_starts(None, buffers.terminated[span] | buffers.truncated[span])
        output.restarted += [self.rows[row] for row in self.restarted_rows()]
        if output.plan.autoreset_mode is AutoresetMode.DISABLED and not (
            self._has_deaths and any(output.infos.get(row, {}).get(ALIVE) for row in self.rows)
        ):
            output.halted.update(self._rows_in(buffers.terminated[span] | buffers.truncated[span]))
        return False

    def _mark_starts(self, was_reset: Array | None, ended: Array | None) -> None:
        """The inner env resets its own rows, so we follow which of them are in an episode."""
        output, before = self.output, self._playing
        if was_reset is not None:
            playing, is_new = before | was_reset, was_reset
        else:
            assert ended is not None
            playing, is_new = ~ended | output.keeps_endings, ended
        if self._has_deaths:
            pairs = zip(self.rows, playing, strict=True)
            playing = np.array(
                [output.infos.get(row, {}).get(ALIVE, was) for row, was in pairs], bool
            )
        self._playing = playing
        np.asarray(output.starts)[self._span] = playing & (is_new | ~before)
        output.flags_are_clear = False

    def own_state(self) -> dict[str, Any]:
        return {"playing": self._playing.tolist()}

    def load_own_state(self, state: dict[str, Any]) -> None:
        buffers, span = self.output.buffers, self._span
        goes_on = ~(buffers.terminated[span] | buffers.truncated[span]) | self.output.keeps_endings
        self._playing = np.array(state.get("playing", goes_on))  # Format 1 lacks it.

    def _info_of_one_row(self, info: Any) -> Any:
        return info_columns.split(info, len(self.rows))[0]

    def write_loss(self) -> None:
        super().write_loss()
        self._playing = np.zeros_like(self._playing)

    def restarted_rows(self) -> Sequence[int]:
        """Those whose envs the inner vector env has lost in its last step. A front may know."""
        return ()

    def _write(self, observations: Any, infos: Any) -> None:
        self.output.buffers.store_batch(self._span, observations, self.name)
        if isinstance(infos, dict):
            by_row = (
                info_columns.split(snapshot_info(infos, self.name), len(self.rows)) if infos else []
            )
        else:
            by_row = [snapshot_info(info, self.name) for info in infos]
        pairs = zip(self.rows, by_row, strict=False)
        self.output.infos.update((row, info) for row, info in pairs if info)


def _mask(keywords: Keywords) -> Array | None:
    return (keywords.get("options") or {}).get("reset_mask")
