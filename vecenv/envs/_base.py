"""Gymnasium's vector API over a pool."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium import Space
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode, VectorEnv

from vecenv._engine.infos import Info, Joiner
from vecenv._engine.layout import Layout
from vecenv._engine.pool import Pool
from vecenv._engine.state import AsyncState, ResetRequired
from vecenv._engine.values import Array, snapshot
from vecenv._wording import name_envs
from vecenv.envs import _spaces
from vecenv.envs._arguments import (
    Seeds,
    expand_seeds,
    reset_keywords,
    split_reset_mask,
)
from vecenv.envs._calls import PoolCalls
from vecenv.utils import batch_space

_Self = TypeVar("_Self", bound="PoolVectorEnv[Any, Any]")
_WAITING_STEP = AsyncState.WAITING_STEP


class PoolVectorEnv(PoolCalls, VectorEnv[ObsType, ActType, Array], Generic[ObsType, ActType]):
    """What every Gymnasium-style front has in common. Subclasses choose the pool."""

    autoreset_mode: AutoresetMode
    copy: bool = True

    def _open_single_envs(self, pool: Pool, observation_mode: _spaces.ObservationMode) -> None:
        with pool.closing_on_error():
            descriptions = pool.descriptions
            self.num_envs = len(descriptions)
            self.observation_space, self.single_observation_space = _spaces.observation_spaces(
                observation_mode, [description.observation_space for description in descriptions]
            )
            self._set_action_space(
                _spaces.require_equal("action space", [d.action_space for d in descriptions])
            )
            self._open(
                pool, Layout(self.single_observation_space), Layout(self.single_action_space)
            )

    def _set_action_space(self, single: Space[Any]) -> None:
        self.single_action_space = single
        self.action_space = batch_space(single, self.num_envs)

    def _open(
        self, pool: Pool, observations: Layout, actions: Layout, by_row: bool = False
    ) -> None:
        first = pool.descriptions[0]
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode
        pool.open(observations, actions, self.autoreset_mode, by_row)
        self._pool = pool
        self._joiner = Joiner(self.num_envs)
        self._tracks_ends = self.autoreset_mode is AutoresetMode.DISABLED
        self._ended: Array | None = None

    # Episodes

    def reset(
        self, *, seed: Seeds = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsType, Info]:
        """Reset every env, or those in `options["reset_mask"]`. Env `i` gets `seed + i`."""
        with self._pool.machine.one_call():
            self.reset_async(seed=seed, options=options)
            return self.reset_wait()

    def reset_async(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset. It abandons a call that has timed out."""
        pool = self._pool
        pool.settle()
        seeds = expand_seeds(seed, self.num_envs)
        options, mask = split_reset_mask(options, self.num_envs)
        if mask is not None and not mask.all() and (pool.needs_reset or pool.machine.timed_out):
            raise ResetRequired(
                "The last call failed or was abandoned, so the envs outside `reset_mask` have no "
                "observation to report. Reset all of them."
            )
        pool.reset_async(self._reset_keywords(seeds, options, mask))
        if self._ended is not None:
            self._note_ends(None if mask is None else self._ended & ~self._rows_reset_by(mask))

    def _rows_reset_by(self, mask: Array) -> Array:
        return mask

    def _reset_keywords(
        self, seeds: list[int | None], options: Any, mask: Array | None
    ) -> dict[int, dict[str, Any]]:
        return reset_keywords(seeds, options, mask)

    def reset_wait(self, timeout: float | None = None) -> tuple[ObsType, Info]:
        """Finish a reset. After `multiprocessing.TimeoutError` it can be waited for again."""
        parts = self._pool.wait(AsyncState.WAITING_RESET, timeout)
        return self._pool.buffers.batch(copy=self.copy), self._joiner.join(parts)

    def step(self, actions: ActType) -> tuple[ObsType, Array, Array, Array, Info]:
        """Give each env its action. Returns observations, rewards, two flags and infos."""
        try:  # `machine.one_call()`, without the microsecond that it costs.
            self.step_async(actions)
            return self.step_wait()
        except KeyboardInterrupt:
            self._pool.machine.interrupted = True
            raise

    def step_async(self, actions: ActType) -> None:
        """Start a step. The actions are copied, so the caller may reuse them at once."""
        if self._ended is not None:
            self._pool.require_idle("step_async")
            raise ResetRequired(
                f"The episode of {name_envs(np.flatnonzero(self._ended))} has ended, and autoreset "
                "is disabled. Call `reset(options={'reset_mask': terminated | truncated})` first."
            )
        self._pool.step_async(actions)

    def step_wait(self, timeout: float | None = None) -> tuple[ObsType, Array, Array, Array, Info]:
        """Finish a step. After `multiprocessing.TimeoutError` it can be waited for again."""
        parts = self._pool.wait(_WAITING_STEP, timeout)
        buffers = self._pool.buffers
        observations = buffers.batch(None, self.copy)
        terminated, truncated = buffers.terminated.copy(), buffers.truncated.copy()
        infos = self._joiner.join(parts) if parts else {}
        if self._tracks_ends:
            self._note_ends(self._rows_to_reset(terminated | truncated, infos))
        return observations, buffers.rewards.copy(), terminated, truncated, infos

    def _rows_to_reset(self, done: Array, infos: Info) -> Array:
        return done

    def _note_ends(self, ended: Array | None) -> None:
        self._ended = ended if ended is not None and ended.any() else None

    # Attributes

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        frames = self.call("render")
        return (
            frames if self._pool.backend.isolates or not self.copy else tuple(map(snapshot, frames))
        )

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    # The end

    def close(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        """Close the envs and end the workers. Closing twice is harmless.

        Workers get `timeout` seconds (20 by default, none with `terminate`). Then they are
        terminated, and a second later killed.
        """
        if not self.closed:
            try:
                self.close_extras(timeout=timeout, terminate=terminate, **kwargs)
            finally:
                self.closed = self._pool.closed

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        self._pool.close(timeout, terminate)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        """The pool has a finalizer. Gymnasium 1.1 would call `close` here, and wait in full."""
