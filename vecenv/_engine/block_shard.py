"""A shard whose members are vector envs, each filling a block of rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._engine import infos as info_columns
from vecenv._engine.buffers import Buffers
from vecenv._engine.infos import Info
from vecenv._engine.members import Adapter, EnvFn
from vecenv._engine.protocol import Description, Plan, Reply
from vecenv._engine.shard import Shard
from vecenv._engine.values import fit, object_array


class _Block:
    """Shows a vector env to the shard's loop as one env that never ends.

    A vector env autoresets itself, so the shard need only see its observations and infos. Its
    rewards and flags go straight to its rows.
    """

    place: tuple[Buffers, slice]

    def __init__(self, env: Any, name: str) -> None:
        self.env = env
        self._shape = (env.num_envs,)
        dtypes = {"rewards": float, "terminations": bool, "truncations": bool}
        self._forms = [(f"The {what} of {name}", np.dtype(dtype)) for what, dtype in dtypes.items()]

    def reset(self, **keywords: Any) -> tuple[Any, Info]:
        observations, infos = self.env.reset(**keywords)
        return observations, self._as_dict(infos)

    def _as_dict(self, infos: Any) -> Info:
        return (
            infos if isinstance(infos, dict) else info_columns.Joiner(len(infos)).from_rows(infos)
        )

    def step(self, actions: Any) -> tuple[Any, float, bool, bool, Info]:
        observations, *outcome, infos = self.env.step(actions)
        forms = zip(outcome, self._forms, strict=True)
        self.store_outcome(
            *[fit(values, self._shape, dtype, what) for values, (what, dtype) in forms]
        )
        return observations, 0.0, False, False, self._as_dict(infos)

    def store_outcome(self, rewards: Any, terminated: Any, truncated: Any) -> None:
        buffers, rows = self.place
        buffers.rewards[rows] = rewards
        buffers.terminated[rows], buffers.truncated[rows] = terminated, truncated


class BlockShard(Shard):
    def __init__(self, env_fns: Sequence[EnvFn], first: int, adapter: Adapter | None) -> None:
        super().__init__(env_fns, first, adapter)
        self._adapted = list(self.envs)
        self._blocks: list[slice] = []

    def _adopt(self, index: int, env: Any) -> None:
        super()._adopt(index, env)
        inner = self._adapted[index] if self._adapter else env
        name = f"inner env {self._first + index}"
        if not hasattr(inner, "single_observation_space"):
            raise TypeError(f"The factory of {name} returned {env!r}, which is not a vector env.")
        self._adapted[index] = _Block(inner, name)
        if self._blocks:
            self._adapted[index].place = self._buffers, self._blocks[index]

    def _describe(self, env: Any) -> Description:
        inner = env.env
        spaces = (inner.single_observation_space, inner.single_action_space)
        return Description(*spaces, dict(inner.metadata), inner.render_mode, inner.num_envs)

    def open(self, indices: Sequence[int], plan: Plan) -> Reply:
        reply = super().open(indices, plan)
        self._names = [f"inner {name}" for name in self._names]
        self._blocks = [slice(*bounds) for bounds in itertools.pairwise(self._starts)]
        for block, rows in zip(self._adapted, self._blocks, strict=True):
            if block:  # A worker that replaces another is opened first, and then built.
                block.place = self._buffers, rows
        return reply

    def _make_views(self) -> None:
        super()._make_views()
        # Steer the shard's loop off its one-row shortcuts.
        self._rewards = np.zeros(len(self._all)).data
        self._vector_rows, self._tables = [], None

    def step(self, indices: Sequence[int], actions: Any) -> Reply:
        return super().step(indices, self._plain_actions.dtype.str if actions is None else actions)

    def _reset(self, index: int, keywords: dict[str, Any]) -> tuple[Any, Info]:
        observations, infos = super()._reset(index, keywords)
        mask = (keywords.get("options") or {}).get("reset_mask")
        if mask is not None and not self._adapted[index].env.metadata.get("black_death"):
            self._require_untouched(index, observations, ~mask)
        return observations, infos

    def _require_untouched(self, index: int, observations: Any, kept: Any) -> None:
        """Natively batched envs tend to ignore `reset_mask` and reset every row."""
        name, rows = self._names[index], self._blocks[index]
        for leaf, column in zip(
            self._plan.observations.leaves, self._buffers.observations, strict=True
        ):
            if leaf.is_array:
                new = np.asarray(leaf.pick(observations, "observation", name), column.dtype)
                if new[kept].tobytes() != column[rows][kept].tobytes():
                    raise ValueError(
                        f"{name} ignored `reset_mask` and reset other rows too, or it has just "
                        "been restarted. Either way, it can only be reset as a whole."
                    )

    def _unpack_actions(self, indices: Sequence[int], actions: Any) -> Iterable[Any]:
        columns = self._action_columns(indices, actions)
        bounds = itertools.accumulate(map(self._size, indices), initial=0)
        return [
            self._plan.actions.batch([column[start:stop] for column in columns])
            for start, stop in itertools.pairwise(bounds)
        ]

    def _size(self, index: int) -> int:
        return self._starts[index + 1] - self._starts[index]

    def _store(self, index: int, observation: Any) -> None:
        self._buffers.store_batch(self._blocks[index], observation, self._names[index])

    def _stored(self, index: int) -> Any:
        return self._buffers.batch(self._blocks[index])

    def _final(self, index: int, observation: Any) -> Any:
        columns = [column[self._blocks[index]].copy() for column in self._buffers.observations]
        return object_array(self._plan.observations.samples(columns, self._size(index)))

    def _flag(self, index: int, terminated: bool, truncated: bool) -> None:
        # Only a restart ends a block, and that earns no reward.
        self._adapted[index].store_outcome(0.0, terminated, truncated)

    def _row_infos(self, infos: dict[int, Info]) -> tuple[list[int], list[Info]]:
        by_row = {
            row: info
            for index, block_infos in infos.items()
            for row, info in enumerate(
                info_columns.split(block_infos, self._size(index)),
                self._starts[index] + self._origin,
            )
            if info
        }
        return list(by_row), list(by_row.values())
