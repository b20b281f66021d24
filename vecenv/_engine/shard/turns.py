"""What must happen whenever another env's code is about to run. Mostly, nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from vecenv._engine.host import Host
from vecenv._surroundings.bullet import Visit
from vecenv._surroundings.streams import STEPS_TO_WATCH, Streams, derived_origin
from vecenv._wording import name_envs

STEPPING, RESETTING, OTHER = range(3)
"""What an env does in its turn."""


class Turns:
    """Gives an env its random streams, watches PyBullet's world, and times it for a profile."""

    def __init__(self, host: Host, members: range) -> None:
        self._origin, self._first = host.origin, members.start
        self.streams = host.streams
        self.stopwatch: Any = None
        world = host.commons.bullet_world
        self._world = world if len(members) > 1 or not host.isolated else None
        self._visit: Visit | None = None
        self.begin: Callable[[int, int], None] | None = self._begin
        """To be called with an env's index and what it will do, unless it is None."""

    def _begin(self, index: int, activity: int) -> None:
        if self.streams:
            self.streams.turn_to(index, activity == STEPPING)
        if self._world:
            self._leave_world()
            if self._world.is_watched and activity != OTHER:
                self._visit = self._world.enter(self._first + index)
        if self.stopwatch:
            self.stopwatch.begin(index, activity)

    def _leave_world(self) -> None:
        if self._world and self._visit:
            visit, self._visit = self._visit, None
            self._world.leave(visit)

    def end(self) -> None:
        """The last env of a request has had its turn. Also decides what the next ones need."""
        if self.stopwatch:
            self.stopwatch.end()
        if self.streams:
            self.streams.rest()
        self._leave_world()
        if self._world and not (self._world.is_watched or self._world.is_shared):
            self._world = None
        if self._world or (self.streams and self.streams.is_needed):
            self.begin = self._begin
        else:
            self.begin = self.stopwatch and self.stopwatch.begin

    def refusal(self) -> ValueError | None:
        if not (self._world and self._world.is_shared):
            return None
        return ValueError(
            f"In one process, {name_envs(sorted(self._world.users))} share the world of PyBullet's "
            "default client, and would move each other's bodies. Use AsyncVectorEnv, which gives "
            "each env a process, or give each env a `BulletClient` of its own."
        )

    def lend(self, owner: int | None) -> None:
        """The generators that no env uses go to this owner, or with None come back."""
        if self.streams:
            self.streams.leave_unused_to(owner)
            self.end()

    def look(self) -> None:
        """Now and then, for an env that has begun to draw late."""
        if self.streams:
            self.streams.look()
            self.end()

    # Streams

    def start_life(self, index: int, rebuilds: int) -> None:
        if self.streams and self._origin:
            self.streams.start(index, derived_origin(self._origin, self._first + index, rebuilds))
            self.watch(index, STEPS_TO_WATCH)

    def follow_seed(self, index: int, seed: int) -> None:
        if self.streams:
            self.streams.start(index, derived_origin(seed))
            self.watch(index)

    def load(self, index: int, saved: dict[str, Any] | None) -> None:
        if self.streams and saved:
            self.streams.load(index, saved)
            self.end()

    def watch(self, index: int, num_steps: int = 0) -> None:
        """From now on, which may be in the middle of its turn."""
        if self.streams:
            self.streams.watch(index, num_steps)
            self.streams.turn_to(index)
            self.begin = self._begin

    def watch_next_step(self, indices: Iterable[int]) -> None:
        """A task's first draw may come in its last step, and must follow from its seed too."""
        if self.streams:
            for index in indices:
                self.streams.watch(index, 1)
            self.begin = self._begin

    def borrow(self, streams: Streams | None) -> None:
        """In the caller's own process, envs have streams only while they run tasks."""
        self.end()
        self.streams = streams
        self.begin = self._begin
