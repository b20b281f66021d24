"""The pool's records: a lane for each worker, and a job for each request to one."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

from vecenv._engine.protocol import Request
from vecenv._engine.workers.base import Worker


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


class Job:
    # Defaults, so that the common job is cheap to make.
    done = False
    abandoned = False
    is_repair = False
    is_retry = False
    values: tuple[Any, ...] = ()
    failures: Mapping[int | None, BaseException] = {}

    def __init__(self, lane: Lane, request: Request, message: Any) -> None:
        self.lane = lane
        self.request = request
        self.message = message
        self.members: Sequence[int] = request[1] or lane.members
        """The members of the original request, even after a retry has narrowed it."""

    @property
    def advances_envs(self) -> bool:
        return self.request[0] in ("step", "reset")


def split_evenly(num_members: int, num_workers: int) -> list[Lane]:
    size, extra = divmod(num_members, num_workers)
    bounds = [index * size + min(index, extra) for index in range(num_workers + 1)]
    return [Lane(index, range(bounds[index], bounds[index + 1])) for index in range(num_workers)]
