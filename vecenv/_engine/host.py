"""What a shard gets from the worker that it runs in."""

from __future__ import annotations

import dataclasses
import threading
from typing import TYPE_CHECKING, Any, TypeAlias

from vecenv._engine.bullet import BulletWorlds
from vecenv._engine.streams import Origin

if TYPE_CHECKING:
    from vecenv._data.buffers import Memory
    from vecenv._data.lending import Spare

Board: TypeAlias = Any
"""A few integers that the caller and a worker can both see, even in the middle of a request."""
BOARD_BYTES = 64

# The indices of the board's integers.
RUNNING = 0
"""One more than the index, within its shard, of the member whose code is running; or 0."""
CANCELLED = 1
"""Set by the caller: nobody waits for the current request any more."""
ENDING = 2
"""Set by the caller before it sends SIGTERM, so that the worker does not ignore that signal."""
PAUSED = 3
"""Set by the worker: it is at a debugger's prompt, or waits for its turn there."""
PARENT = 4
"""Set by a worker process as soon as it is up: the id of its parent."""
CLOSING = 5
"""Set by the worker: it has begun to close its envs."""


def new_board() -> Board:
    return memoryview(bytearray(BOARD_BYTES)).cast("q")


def clear_board(board: Board) -> None:
    board[:] = new_board()


class ProcessState:
    """What the shards of one pool share if they are in one process, as threads are."""

    def __init__(self) -> None:
        self.owners: dict[int, int] = {}
        """Which member each env object is, by its `id`, to catch a factory that repeats one."""
        self.given: dict[int, dict[str, Any]] = {}
        """For each member, by name, the very objects that `set_attr` has handed it.

        With restarts, the arguments of a `call` that it has kept as attributes are here too.
        """
        self.edited: dict[tuple[Any, ...], Any] = {}
        """With restarts on threads, the objects that a `call` has changed in place."""
        self.bullet_worlds = BulletWorlds()
        self.policy_lock = threading.Lock()
        """Held by the thread that is using a rollout's policy and the global generators."""


@dataclasses.dataclass
class Host:
    """The memory and the surroundings that a worker gives its shard."""

    board: Board
    memory: Memory | None = None
    """The caller's buffers, if they can be reached."""
    spare: Spare | None = None
    isolated: bool = True
    """Whether this is another process than the caller's."""
    is_callers_thread: bool = False
    process: ProcessState = dataclasses.field(default_factory=ProcessState)
    origin: Origin | None = None
    """That of the vector env, from which the streams follow. Only a worker process has one."""
    worker_key: tuple[int, ...] = ()
    """The worker's index, and how many were started before it."""
    map_shared: Any = None
    """Maps the memory that the caller has shared for one request: see `map_offered`."""
