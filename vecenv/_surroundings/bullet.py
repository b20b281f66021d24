"""PyBullet keeps its worlds in the process, and a call that names no client goes to the first."""

from __future__ import annotations

import sys
import threading
from typing import Any, NamedTuple

_MOST_CLIENTS = 1024
_MOST_BODIES = 64
_CALLS_TO_WATCH = 8


def has_client() -> bool:
    pybullet: Any = sys.modules.get("pybullet")
    return hasattr(pybullet, "isConnected") and any(map(pybullet.isConnected, range(_MOST_CLIENTS)))


def _default_world() -> str | None:
    """Where everything is in it, if there is one. As text, in which NaN equals NaN."""
    pybullet: Any = sys.modules.get("pybullet")
    if not (hasattr(pybullet, "isConnected") and pybullet.isConnected()):
        return None
    world: list[Any] = [count := pybullet.getNumBodies()]
    for body in map(pybullet.getBodyUniqueId, range(max(0, count - _MOST_BODIES), count)):
        world += [pybullet.getBasePositionAndOrientation(body), pybullet.getBaseVelocity(body)]
        world += [pybullet.getJointStates(body, range(pybullet.getNumJoints(body)))]
    return repr(world)


class Visit(NamedTuple):
    """One call of one env."""

    member: int
    number: int
    world_before: str | None
    has_turn: bool


class DefaultWorld:
    """Finds out, during their first calls, whether several envs of one process change that world.

    Counting clients would not tell: an env may connect, and then leave its client's id out.
    """

    def __init__(self) -> None:
        self.users: set[int] = set()
        self.is_watched = True
        self._calls: dict[int, int] = {}
        self._open: list[Visit] = []
        self._entries = 0
        self._turn = threading.Lock()

    @property
    def is_shared(self) -> bool:
        return len(self.users) > 1

    def enter(self, member: int) -> Visit:
        self._calls[member] = self._calls.get(member, 0) + 1
        if self._calls[member] > _CALLS_TO_WATCH:
            self.is_watched = False  # For all: this env's changes would be put down to others.
        pybullet: Any = sys.modules.get("pybullet")
        is_connected = hasattr(pybullet, "isConnected") and pybullet.isConnected()
        # Threads take turns meanwhile, unless one of them hangs.
        has_turn = bool(is_connected and self._turn.acquire(timeout=1))
        self._entries += 1
        before = _default_world() if has_turn and not self._open else None
        self._open.append(visit := Visit(member, self._entries, before, has_turn))
        return visit

    def leave(self, visit: Visit) -> None:
        was_alone = visit.number == self._entries and self.is_watched
        if visit.world_before and was_alone and visit.world_before != _default_world():
            self.users.add(visit.member)
        self._open.remove(visit)
        if visit.has_turn:
            self._turn.release()
