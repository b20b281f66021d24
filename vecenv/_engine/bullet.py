"""Refusing envs that share a PyBullet world.

PyBullet keeps its worlds in the process, and a call that names no client goes to the first.
Counting clients would not show that, because an env may connect and then leave its client's id out.
So we look at which clients got bodies while the envs were built and first reset.
"""

from __future__ import annotations

import sys
from typing import Any

from vecenv._engine.hooks import RESETTING, EnvHook, EnvHooks
from vecenv._wording import name_envs

_MOST_CLIENTS = 1024
_DEFAULT_CLIENT = 0


def _clients() -> list[int]:
    pybullet: Any = sys.modules.get("pybullet")
    if not hasattr(pybullet, "isConnected"):
        return []
    return [client for client in range(_MOST_CLIENTS) if pybullet.isConnected(client)]


def has_client() -> bool:
    return bool(_clients())


def _bodies() -> dict[int, str]:
    """For each client that has bodies, how many, and where the last one is.

    The place tells a world that was cleared and filled again from the one that was there before.
    """
    pybullet: Any = sys.modules.get("pybullet")
    found = {}
    for client in _clients():
        try:
            if count := pybullet.getNumBodies(client):
                last = pybullet.getBodyUniqueId(count - 1, client)
                found[client] = repr((count, pybullet.getBasePositionAndOrientation(last, client)))
        except pybullet.error:  # An env on another thread is changing this world.
            found[client] = "changing"
    return found


class BulletWorlds:
    """Which clients the envs of one process have filled, and which of the envs have been reset."""

    def __init__(self) -> None:
        self.filled_clients: set[int] = set()
        self.reset_members: set[int] = set()

    def refusal(self) -> ValueError | None:
        has_too_few = len(self.filled_clients) < len(self.reset_members)
        if not (has_too_few and _DEFAULT_CLIENT in self.filled_clients):
            return None
        return ValueError(
            f"In one process, {name_envs(sorted(self.reset_members))} share the world of "
            "PyBullet's default client, and would move each other's bodies. Use AsyncVectorEnv, "
            "which gives each env a process, or give each env a `BulletClient` of its own."
        )


class BulletCheck(EnvHook):
    """Removes itself once each env of its worker has been reset, unless it has a refusal."""

    def __init__(self, hooks: EnvHooks, members: range, worlds: BulletWorlds) -> None:
        self._hooks, self._members, self._worlds = hooks, members, worlds
        self._built: set[int] = set()
        self._in_this_request: set[int] = set()
        self._bodies_before: dict[int, str] = {}

    def before_env(self, index: int, activity: int) -> None:
        member = self._members[index]
        if activity == RESETTING and member not in self._worlds.reset_members:
            if not self._in_this_request:
                self._bodies_before = _bodies()
            self._in_this_request.add(member)

    def after_envs(self) -> Exception | None:
        worlds, members = self._worlds, self._in_this_request
        if members:
            for client, bodies in _bodies().items():
                if bodies != self._bodies_before.get(client):
                    worlds.filled_clients.add(client)
            worlds.reset_members |= members & self._built
            self._built |= members
            self._in_this_request = set()
        refusal = worlds.refusal()
        if members and not refusal and worlds.reset_members.issuperset(self._members):
            self._hooks.remove(self)
        return refusal
