"""A shard owns some envs and their rows. Nothing else resets, steps or autoresets an env."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from vecenv._engine import infos as info_columns
from vecenv._engine.buffers import Buffers, Memory, Rows
from vecenv._engine.infos import Info
from vecenv._engine.protocol import NO_ACTIONS, PLAIN_STEP, QUIET, Description, Plan, Reply, Request
from vecenv._engine.row_writer import RowWriter
from vecenv._engine.tables import TableWriter
from vecenv._engine.values import as_reward, snapshot, snapshot_info

EnvFn = Callable[[], Any]
Adapter = Callable[[Any], Any]
"""Gives Gymnasium's API to an env that has another."""
Failures = dict[int | None, BaseException]

# What a member's next step will do.
_STEP, _AUTORESET, _REPORT_RESTART = range(3)
_NEXT_STEP, _SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP


class Shard:
    """Runs the members `first` onwards, one per factory. Each member fills one row.

    Requests and replies name members by their index in the whole pool. An env that raises does not
    stop the others: its exception goes into the reply.
    """

    def __init__(self, env_fns: Sequence[EnvFn], first: int, adapter: Adapter | None) -> None:
        self._env_fns = env_fns
        self._first = first
        self._adapter = adapter
        self._all = range(len(env_fns))
        self._next = [_STEP] * len(env_fns)
        self.envs: list[Any] = [None] * len(env_fns)
        self._adapted = list(self.envs) if adapter else self.envs
        self._adapted_from = list(self.envs)
        self.closed = False
        # Set by the worker that hosts the shard.
        self.shared_memory: Memory | None = None
        self.in_callers_process = False

    @property
    def _env_errors(self) -> type[BaseException]:
        """In the caller's process, KeyboardInterrupt and its like are the caller's own."""
        return Exception if self.in_callers_process else BaseException

    def follow_replaced_envs(self) -> None:
        """In its own process, the caller may assign to an item of `envs`."""
        if self._adapter and self.envs != self._adapted_from:
            for index, env in enumerate(self.envs):
                if env is not self._adapted_from[index]:
                    self._adopt(index, env)

    def handle(self, request: Request) -> Reply:
        if request is PLAIN_STEP:
            return self.step(self._all, None)
        command, members, argument = request
        indices = self._all if members is None else [member - self._first for member in members]
        reply: Reply = getattr(self, command)(indices, argument)
        return reply

    # Set-up and calls

    def build(self, indices: Sequence[int], _: None) -> Reply:
        descriptions = []
        owners: dict[int, int] = {}
        for index in indices:
            try:
                env = self._build(index)
                owner = owners.setdefault(id(getattr(env, "unwrapped", env)), index)
                if owner != index:
                    self.envs[index] = None
                    raise ValueError(
                        f"The factories of envs {self._first + owner} and {self._first + index} "
                        "returned the same object. Each must build an env of its own, as "
                        '`lambda: gymnasium.make("CartPole-v1")` does.'
                    )
                descriptions.append(self._describe(self._adapted[index]))
            except self._env_errors as error:
                return Reply(failures={self._first + index: error})
        return Reply(descriptions)

    def _build(self, index: int) -> Any:
        env = self._env_fns[index]()
        if not hasattr(env, "step") or not hasattr(env, "reset"):
            raise TypeError(
                f"The factory of env {self._first + index} returned {env!r}, not an env."
            )
        self._adopt(index, env)
        return env

    def _adopt(self, index: int, env: Any) -> None:
        self.envs[index] = self._adapted_from[index] = env
        if self._adapter:
            self._adapted[index] = self._adapter(env)

    def _describe(self, env: Any) -> Description:
        metadata, render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        return Description(env.observation_space, env.action_space, dict(metadata), render_mode)

    def open(self, _: Sequence[int], plan: Plan) -> Reply:
        """Take up the shard's rows."""
        self._plan = plan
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

    def call(self, indices: Sequence[int], argument: tuple[Callable[..., Any], list[Any]]) -> Reply:
        """Run `function(env, *arguments)` on each of these members."""
        function, argument_lists = argument
        results: list[Any] = []
        failures: Failures = {}
        for index, arguments in zip(indices, argument_lists, strict=True):
            if not self.in_callers_process and len(indices) > 1:
                # As in a process of its own, no env shares a mutable argument with another.
                arguments = snapshot(arguments)
            try:
                results.append(function(self.envs[index], *arguments))
            except self._env_errors as error:
                results.append(None)
                failures[self._first + index] = error
        return Reply(results, None, failures)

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

    def close(self, indices: Sequence[int], _: None) -> Reply:
        self.closed = True
        failures: Failures = {}
        for index in indices:
            try:
                self._close(index)
            except self._env_errors as error:
                failures[self._first + index] = error
        return Reply(failures=failures)

    def _close(self, index: int) -> None:
        if close := getattr(self.envs[index], "close", None):
            close()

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
        envs, upcoming, rewards, vectors = (
            self._adapted,
            self._next,
            self._rewards,
            self._vector_rows,
        )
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
