"""The pool's records, a lane for each worker and a job for each request, and the making of jobs."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.buffers import Buffers
from vecenv._data.values import as_numpy
from vecenv._engine.messages import Plan, Reply, Request, Step
from vecenv._engine.workers.base import Backend, Worker
from vecenv._wording import name_envs


class Lane:
    """A worker's place in the pool. It outlasts the worker, which may be replaced."""

    worker: Worker

    def __init__(self, index: int, members: range) -> None:
        self.index = index
        self.members = members
        self.job: Job | None = None
        self.queue: collections.deque[Job] = collections.deque()
        self.deadline = math.inf
        self.needs_repair = False
        """Whether a member is missing, from its failure until its successor is built."""
        self.losses = 0
        """Restarts since a job last got anywhere."""


class Job:
    # Defaults, so that the common job is cheap to make.
    done = False
    abandoned = False
    is_repair = False
    is_retry = False
    is_first_ready = False
    replies: tuple[Reply, ...] = ()
    failures: Mapping[int | None, BaseException] = {}

    def __init__(self, lane: Lane, request: Request, message: Any = None) -> None:
        self.lane = lane
        self.request = request
        self.message = message
        self.members: Sequence[int] = request.members or lane.members
        """The members of the original request, even after a retry has narrowed it."""

    @property
    def failed_members(self) -> list[int]:
        failures = self.failures
        return [m for m in self.members if m in failures or None in failures] if failures else []


def split_evenly(num_members: int, num_workers: int) -> list[Lane]:
    size, extra = divmod(num_members, num_workers)
    bounds = [index * size + min(index, extra) for index in range(num_workers + 1)]
    return [Lane(index, range(bounds[index], bounds[index + 1])) for index in range(num_workers)]


class Selection(NamedTuple):
    rows: list[int]
    """In the caller's order."""
    members: list[int]
    """Whose rows those are, in the order of their first."""


def select(env_ids: Any, row_starts: Sequence[int]) -> Selection:
    given = as_numpy(env_ids)
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | np.ndarray)
    rows, num_rows = np.atleast_1d(list(given) if is_collection else given).tolist(), row_starts[-1]
    if type(env_ids) is tuple and len(rows) == 1 and type(rows[0]) is list:
        rows = rows[0]  # From `numpy.where`.
    for env_id in rows:
        if type(env_id) is not int:
            advice = " For a mask, pass `numpy.flatnonzero(mask)`." * (type(env_id) is bool)
            raise TypeError(f"Env ids must be integers, got {env_id!r}.{advice}")
        if not 0 <= env_id < num_rows:
            raise ValueError(f"There is no env {env_id}: ids go from 0 to {num_rows - 1}.")
    chosen = set(rows)
    if len(chosen) < len(rows):
        repeated = [env_id for env_id, count in collections.Counter(rows).items() if count > 1]
        raise ValueError(f"The ids name {name_envs(repeated)} more than once.")
    if num_rows == len(row_starts) - 1:
        return Selection(rows, rows)
    members = list(dict.fromkeys((np.searchsorted(row_starts, rows, "right") - 1).tolist()))
    for member in members:
        if not chosen.issuperset(own := range(row_starts[member], row_starts[member + 1])):
            raise ValueError(
                f"The rows {own.start} to {own.stop - 1} share one game or inner vector env, which "
                "steps and resets as a whole. Choose all of them, or none."
            )
    return Selection(rows, members)


class JobMaker:
    """Splits a call into one job for each worker that it concerns, with its message encoded."""

    def __init__(self, backend: Backend, lanes: list[Lane]) -> None:
        self._encode, self._lanes = backend.encode, lanes
        self._lane_of = [lane for lane in lanes for _ in lane.members]

    def jobs(
        self, members: Iterable[int] | None, make_request: Callable[[Sequence[int]], Request]
    ) -> list[Job]:
        by_lane: dict[Lane, Any] = {}
        if members is None:
            by_lane = {lane: lane.members for lane in self._lanes}
        for member in sorted(members or ()):
            by_lane.setdefault(self._lane_of[member], []).append(member)
        jobs = []
        for lane, some in by_lane.items():
            request = make_request(some)
            request.members = some if len(some) < len(lane.members) else None
            jobs.append(Job(lane, request, self._encode(request)))
        return jobs

    def step_jobs(
        self, plan: Plan, buffers: Buffers, actions: Any, chosen: Selection | None
    ) -> list[Job]:
        """The actions go into the buffers if they can, and else into the requests."""
        members = chosen.members if chosen else None
        columns = plan.actions.columns(actions, len(chosen.rows) if chosen else plan.row_starts[-1])
        dtype = columns[0].dtype
        shared = buffers.actions(dtype)
        # Views of different dtypes overlap, which only a step of the whole batch can afford.
        may_share = not chosen or shared is buffers.plain_actions
        if may_share and shared is not None and shared.shape[1:] == columns[0].shape[1:]:
            shared[chosen.rows if chosen else slice(None)] = columns[0]
            return self.jobs(members, lambda _: Step(dtype=dtype.str))
        place = {row: position for position, row in enumerate(chosen.rows if chosen else ())}

        def with_actions(some: Sequence[int]) -> Step:
            rows = [place[row] for row in plan.row_list(some)] if chosen else plan.rows_of(some)
            return Step(columns=[column[rows] for column in columns])

        return self.jobs(members, with_actions)
