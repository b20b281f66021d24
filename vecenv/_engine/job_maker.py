"""Splitting a call into one job for each worker that it concerns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vecenv._engine.dispatcher import Dispatcher
from vecenv._engine.lanes import Job, Lane


class JobMaker:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._lane_of = [lane for lane in dispatcher.lanes for _ in lane.members]
        self._everyone = range(len(self._lane_of))

    def jobs(
        self, command: str, members: Iterable[int], argument: Callable[[Sequence[int]], Any]
    ) -> list[Job]:
        """`argument` gives a request's argument, from the members that it is for."""
        make_job, lanes = self._dispatcher.job, self._dispatcher.lanes
        if members == self._everyone:
            return [make_job(lane, (command, None, argument(lane.members))) for lane in lanes]
        by_lane: dict[Lane, list[int]] = {}
        for member in sorted(members):
            by_lane.setdefault(self._lane_of[member], []).append(member)
        jobs = []
        for lane, some in by_lane.items():
            subset = some if len(some) < len(lane.members) else None
            jobs.append(make_job(lane, (command, subset, argument(some))))
        return jobs

    def step_jobs(self, actions: Any, members: Sequence[int] | None) -> list[Job]:
        """The actions go into the buffers if they can, and else into the requests."""
        plan, buffers = self._dispatcher.plan, self._dispatcher.buffers
        assert plan
        chosen = self._everyone if members is None else members
        count = plan.row_starts[-1] if members is None else len(members)
        columns = plan.actions.columns(actions, count)
        shared = buffers.actions(columns[0].dtype)
        # Views of different dtypes overlap, which only a step of the whole batch can afford.
        may_share = members is None or shared is buffers.plain_actions
        if may_share and shared is not None and shared.shape[1:] == columns[0].shape[1:]:
            shared[plan.rows_of(chosen)] = columns[0]
            return self.jobs("step", chosen, lambda _: columns[0].dtype.str)
        place = {member: position for position, member in enumerate(members or ())}

        def their_actions(some: Sequence[int]) -> list[Any]:
            rows = plan.rows_of(some) if members is None else [place[member] for member in some]
            return [column[rows] for column in columns]

        return self.jobs("step", chosen, their_actions)
