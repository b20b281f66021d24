"""The kind of member that is a vector env, and fills several rows.

It autoresets itself, so to the shard its episode never ends, unless it is lost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._data import infos as info_columns
from vecenv._data.rows import ALIVE, RowTracker
from vecenv._data.values import Array, fit, snapshot_info
from vecenv._engine.messages import Description, Keywords
from vecenv._engine.shard.member import Adapter, Member, find_reward_space
from vecenv._engine.shard.output import Output
from vecenv._layers import wrapped_layers


class InnerVectorEnv(Member):
    """Copies the inner env's batches into its rows of the outer one's."""

    has_one_row = False
    noun = "inner env"
    _last_info: dict[Any, Any] = {}

    def __init__(self, env: Any, adapter: Adapter | None, number: int) -> None:
        super().__init__(env, adapter, number)
        if not hasattr(self.api, "single_observation_space"):
            raise TypeError(
                f"The factory of {self.name} returned {env!r}, which is not a vector env. For "
                "single envs, use SharedMemoryVectorEnv."
            )
        self._core = getattr(env, "unwrapped", env)
        self._has_deaths = bool(self.api.metadata.get("black_death"))

    def describe(self) -> Description:
        inner = self.api
        spaces = (inner.single_observation_space, inner.single_action_space)
        rewards = find_reward_space(wrapped_layers(self.env))
        return Description(
            *spaces, dict(inner.metadata), inner.render_mode, inner.num_envs, rewards
        )

    def take_rows(self, output: Output, rows: range) -> None:
        super().take_rows(output, rows)
        mode = output.plan.autoreset_mode or AutoresetMode.DISABLED
        self._tracker = RowTracker(len(rows), mode, self._has_deaths)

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

    def rows_to_reset(self, keywords: Keywords) -> Sequence[int]:
        return self.rows if (mask := _mask(keywords)) is None else self._rows_in(mask)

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
        self._last_info = self.output.infos.get(self.rows[0], self._last_info)
        self._tracker.after_reset(mask, infos)
        self._mark_starts()
        self.output.halted.difference_update(self.rows_to_reset(keywords))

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
        self._tracker.after_step(buffers.terminated[span] | buffers.truncated[span], infos)
        self._mark_starts()
        lost = [self.rows[row] for row in self.restarted_rows()]
        output.restarted += lost
        # A lost row has no info, but a policy must still find its keys.
        self.hidden_reset_info = self._last_info if lost else {}
        if not lost:
            self._last_info = output.infos.get(self.rows[0], self._last_info)
        if output.plan.autoreset_mode is AutoresetMode.DISABLED and not (
            self._has_deaths and any(output.infos.get(row, {}).get(ALIVE) for row in self.rows)
        ):
            output.halted.update(self._rows_in(buffers.terminated[span] | buffers.truncated[span]))
        return False

    def _mark_starts(self) -> None:
        np.asarray(self.output.starts)[self._span] = self._tracker.starts
        self.output.flags_are_clear = False

    def own_state(self) -> dict[str, Any]:
        return {"playing": self._tracker.playing.tolist(), "starts": self._tracker.starts.tolist()}

    def load_own_state(self, state: dict[str, Any]) -> None:
        buffers, span = self.output.buffers, self._span
        goes_on = ~(buffers.terminated[span] | buffers.truncated[span]) | self.output.keeps_endings
        self._tracker.playing = np.array(state.get("playing", goes_on))  # Format 1 lacks it.
        self._tracker.starts[:] = state.get("starts", False)

    def _info_of_one_row(self, info: Any) -> Any:
        return info_columns.split(info, len(self.rows))[0]

    def write_loss(self) -> None:
        super().write_loss()
        self._tracker.stop(slice(None))

    def restarted_rows(self) -> Sequence[int]:
        """Those whose envs the inner vector env has lost in its last step. A front may know."""
        return ()

    def _write(self, observations: Any, infos: Any) -> None:
        self.output.buffers.store_batch(self._span, observations, self.name)
        if isinstance(infos, dict):
            if not infos:  # Splitting it would make a dict for each of perhaps thousands of rows.
                return
            by_row = info_columns.split(snapshot_info(infos, self.name), len(self.rows))
        else:
            by_row = [snapshot_info(info, self.name) for info in infos]
        pairs = zip(self.rows, by_row, strict=False)
        self.output.infos.update((row, info) for row, info in pairs if info)


def _mask(keywords: Keywords) -> Array | None:
    return (keywords.get("options") or {}).get("reset_mask")
