"""A shard owns some envs and their rows. Nothing else resets, steps or autoresets an env."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._engine import infos as info_columns
from vecenv._engine.buffers import Buffers, Rows
from vecenv._engine.infos import Info
from vecenv._engine.members import Failures, Members
from vecenv._engine.protocol import NO_ACTIONS, PLAIN_STEP, QUIET, Plan, Reply, Request
from vecenv._engine.row_writer import RowWriter
from vecenv._engine.tables import TableWriter
from vecenv._engine.values import as_reward, snapshot, snapshot_info

# What a member's next step will do.
_STEP, _AUTORESET, _REPORT_RESTART = range(3)
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class Shard(Members):
    """Runs its members' episodes, and writes the results to their rows: one row each."""

    def handle(self, request: Request) -> Reply:
        if request is PLAIN_STEP:
            return self.step(self._all, None)
        command, members, argument = request
        indices = self._all if members is None else [member - self._first for member in members]
        reply: Reply = getattr(self, command)(indices, argument)
        return reply

    def open(self, _: Sequence[int], plan: Plan) -> Reply:
        """Take up the shard's rows."""
        self._plan = plan
        self._next = [_STEP] * len(self._all)
        starts = plan.row_starts[self._first : self._first + len(self._all) + 1]
        self._first_row = starts[0]
        if self.shared_memory:
            num_rows, self._origin = plan.row_starts[-1], 0
            self._buffers = Buffers(
                plan.observations, num_rows, self.shared_memory, plan.shared_action_space
            )
        else:
            self._origin = starts[0]
            self._buffers = Buffers(plan.observations, starts[-1] - starts[0])
        self._starts = [start - self._origin for start in starts]
        self._span = slice(self._starts[0], self._starts[-1])
        self._exports = not self.shared_memory or any(
            not leaf.is_array for leaf in plan.observations.leaves
        )
        self._names = [f"env {self._first + index}" for index in self._all]
        self._tables = None if plan.infos_by_row else TableWriter(self._first_row)
        self._make_views()
        return QUIET

    def _make_views(self) -> None:
        """Find the shard's part of the buffers once, for the hot loop."""
        self._terminated: Any = self._buffers.terminated[self._span].data
        self._truncated: Any = self._buffers.truncated[self._span].data
        self._no_flags = np.zeros(len(self._terminated), np.bool_).data
        self._flags_are_clear = False
        self._rewards: Any = self._buffers.rewards[self._span].data
        self._writer = RowWriter(self._buffers, self._span)
        self._vector_rows = self._writer.vectors
        plain = self._buffers.plain_actions
        self._plain_actions: Any = None if plain is None else plain[self._span]

    def __getstate__(self) -> dict[str, Any]:
        views = ("_rewards", "_terminated", "_truncated", "_no_flags", "_writer", "_vector_rows")
        return {name: value for name, value in vars(self).items() if name not in views}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_plan" in state:
            self._make_views()

    def rebuild(self, indices: Sequence[int], argument: tuple[Any, ...]) -> Reply:
        """Replace these members with new ones, whose next step reports the lost episode."""
        seeds, settings, last_good = argument
        for index, seed, calls in zip(indices, seeds, settings, strict=True):
            with contextlib.suppress(Exception):  # It has failed already; its close may too.
                self._close(index)
            try:
                env = self._build(index)
                for function, arguments in calls:
                    function(env, *arguments)
                self._adapted[index].reset(seed=seed)
            except self._env_errors as error:
                return Reply(failures={self._first + index: error})
            self._next[index] = _REPORT_RESTART
        if last_good is not None:
            rows = self._rows(indices)
            for column, saved in zip(self._buffers.observations, last_good, strict=True):
                column[rows] = saved
        return QUIET

    def name_results(self, request: Request, value: Any) -> Iterator[tuple[str, Any]]:
        """The parts of a reply's value, each with a name for error messages."""
        command, members, _ = request
        if isinstance(value, list):
            what = "spaces or metadata" if command == "build" else "result"
            for member, result in zip(members or itertools.count(self._first), value, strict=False):
                yield f"The {what} of env {member}", result
        elif isinstance(value, dict):
            by_row = value if self._plan.infos_by_row else info_columns.unpack(value)
            for row, info in by_row.items():
                yield from ((f"info[{key!r}] of env {row}", item) for key, item in info.items())

    # Episodes

    def reset(self, indices: Sequence[int], keyword_dicts: list[dict[str, Any]]) -> Reply:
        infos: dict[int, Info] = {}
        failures: Failures = {}
        self._clear_flags(indices)
        self._buffers.rewards[self._rows(indices)] = 0.0
        for index, keywords in zip(indices, keyword_dicts, strict=True):
            try:
                observation, infos[index] = self._reset(index, keywords)
                self._store(index, observation)
            except self._env_errors as error:
                failures[self._first + index] = error
        return self._reply(indices, infos, failures)

    def step(self, indices: Sequence[int], actions: Any) -> Reply:
        """The hot loop. What is rare lives in other methods; what is common is written out."""
        if actions is None and indices is self._all:
            actions = self._plain_actions.copy()
        elif actions == NO_ACTIONS:
            actions = [None] * len(indices)
        else:
            actions = self._unpack_actions(indices, actions)
        if not self._flags_are_clear:
            self._clear_flags(indices)
        infos: dict[int, Info] = {}
        failures: Failures = {}
        envs, upcoming = self._adapted, self._next
        rewards, vectors = self._rewards, self._vector_rows
        for index, action in zip(indices, actions):  # noqa: B905 - ending an array's iterator is slow
            try:
                if upcoming[index]:
                    observation, reward, terminated, truncated, info = self._interlude(index)
                else:
                    observation, reward, terminated, truncated, info = envs[index].step(action)
                if isinstance(reward, float):
                    rewards[index] = reward
                else:
                    rewards[index] = as_reward(reward, self._names[index])
                if terminated or truncated:
                    observation, info = self._end(index, observation, terminated, truncated, info)
                if vectors:
                    try:
                        vectors[index][:] = observation
                    except Exception:
                        vectors = []  # This env's neighbours are likely to need a cast too.
                if not vectors:
                    self._store(index, observation)
                if info:  # Copied now: the next env may reuse what is in it.
                    infos[index] = snapshot_info(info)
            except self._env_errors as error:
                failures[self._first + index] = error
        if infos or failures or self._exports:
            return self._reply(indices, infos, failures)
        return QUIET

    def _reset(self, index: int, keywords: dict[str, Any]) -> tuple[Any, Info]:
        self._next[index] = _STEP
        result = self._adapted[index].reset(**keywords)
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(
                f"The reset of {self._names[index]} must return (observation, info). "
                "Envs with gym's old API run under vecenv.compat.gym21."
            )
        return result[0], snapshot_info(result[1] or {})

    def _interlude(self, index: int) -> tuple[Any, float, bool, bool, Info]:
        """A step that does not reach the env."""
        if self._next[index] == _REPORT_RESTART:
            return self._stored(index), 0.0, False, True, {"restarted": True}
        observation, info = self._reset(index, {})
        return observation, 0.0, False, False, info

    def _end(
        self, index: int, observation: Any, terminated: Any, truncated: Any, info: Info
    ) -> tuple[Any, Info]:
        """Flag the end of an episode and apply the autoreset mode."""
        self._flags_are_clear = False
        self._flag(index, bool(terminated), bool(truncated))
        restarted = self._next[index] == _REPORT_RESTART
        mode = self._plan.autoreset_mode
        self._next[index] = _AUTORESET if mode is _NEXT_STEP else _STEP
        if mode is not _SAME_STEP:
            return observation, info
        self._store(index, observation)  # For its checks.
        final = {
            "final_obs": self._final(index, observation),
            "final_info": snapshot_info(info or {}),
        }
        observation, reset_info = self._reset(index, {})
        return observation, {**final, **reset_info, **(info if restarted else {})}

    def _clear_flags(self, indices: Sequence[int]) -> None:
        if indices is self._all:
            self._terminated[:] = self._truncated[:] = self._no_flags
            self._flags_are_clear = True
        else:
            self._buffers.flags[:, self._rows(indices)] = False

    def _reply(self, indices: Sequence[int], infos: dict[int, Info], failures: Failures) -> Reply:
        value: Any = None
        if self._tables and len(infos) == len(self._all):
            value = self._tables.write(infos.values())
        if not value:
            value = self._pack_infos(infos)
        if not self._exports:
            return Reply(value, None, failures)
        exported = self._buffers.export(self._rows(indices), arrays=not self.shared_memory)
        return Reply(value, exported, failures)

    def _pack_infos(self, infos: dict[int, Info]) -> Any:
        rows, row_infos = self._row_infos(infos)
        if self._plan.infos_by_row:
            return dict(zip(rows, row_infos, strict=True)) or None
        return (info_columns.pack(rows, row_infos) or None) if rows else None

    def _shared_actions(self, dtype: Any) -> Any:
        view = self._buffers.actions(np.dtype(dtype))
        return None if view is None else view[self._span]

    def _action_columns(self, indices: Sequence[int], actions: Any) -> list[Any]:
        """Actions come as columns, or as the dtype in which they wait in the buffers."""
        if isinstance(actions, list):
            return [np.require(column, requirements="W") for column in actions]
        shared = self._plain_actions if actions is None else self._shared_actions(actions)
        if indices is self._all:
            return [shared.copy()]
        return [shared[np.subtract(self._rows(indices), self._span.start)]]  # type: ignore[arg-type]

    def _rows(self, indices: Sequence[int]) -> Rows:
        """These members' rows in the shard's buffers."""
        if indices is self._all:
            return self._span
        starts = self._starts
        return [row for index in indices for row in range(starts[index], starts[index + 1])]

    # What differs for members that fill several rows

    def _unpack_actions(self, indices: Sequence[int], actions: Any) -> Iterable[Any]:
        columns = self._action_columns(indices, actions)
        return self._plan.actions.samples(columns, len(indices))  # type: ignore[no-any-return]

    def _store(self, index: int, observation: Any) -> None:
        if not self._writer.write(index, observation):
            self._buffers.store(self._starts[index], observation, self._names[index])

    def _stored(self, index: int) -> Any:
        return self._buffers.sample(self._starts[index])

    def _final(self, index: int, observation: Any) -> Any:
        return snapshot(observation)

    def _flag(self, index: int, terminated: bool, truncated: bool) -> None:
        self._terminated[index], self._truncated[index] = terminated, truncated

    def _row_infos(self, infos: dict[int, Info]) -> tuple[list[int], list[Info]]:
        first = self._first_row
        return [first + index for index in infos], list(infos.values())
