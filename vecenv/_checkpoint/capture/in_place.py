"""Attributes that are not pickled but save and load themselves, such as a simulator or a pool."""

from __future__ import annotations

import copy
import dataclasses
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from vecenv._checkpoint.capture.exclusions import Exclusions
from vecenv._data.rows import RowTracker
from vecenv._data.values import Array
from vecenv._engine import Pool

OURS_IN_PLACE = Pool, RowTracker
"""The classes of ours whose objects stay where they are, and take their state in place."""


class Saving:
    """What all the envs of one process share during one save."""

    def __init__(
        self,
        exact: bool,
        chunks: dict[bytes, bytes] | None = None,
        exclusions: Exclusions | None = None,
    ) -> None:
        self.exact, self.exclusions = exact, exclusions or Exclusions()
        self.chunks = {} if chunks is None else chunks
        """One object for equal byte strings, so that pickle writes them once."""
        self.large_arrays: dict[int, tuple[Any, dict[str, Any], Any]] = {}
        """By `id`: the array, what is stored for it, and the first env that held it."""
        self.definitions: dict[Any, Any] = {}
        """What has been worked out about classes, functions and globals."""
        self.lock = threading.Lock()
        self.outside: Any = None
        """The `OutsideSaver` of the envs that are being saved, if they are to keep their links."""

    def with_outside(self, outside: Any) -> Saving:
        saving = copy.copy(self)
        saving.outside = outside
        return saving

    def intern(self, chunk: bytes) -> bytes:
        return self.chunks.setdefault(chunk, chunk)

    def split(self, data: Any, size: int) -> list[bytes]:
        view = memoryview(data)
        pieces = (view[start : start + size].tobytes() for start in range(0, len(view), size))
        return [self.intern(piece) for piece in pieces]


@dataclasses.dataclass
class Loading:
    """What all the envs of one process share during one load."""

    force: bool = False
    exclusions: Exclusions = dataclasses.field(default_factory=Exclusions)
    passed_names: tuple[str, ...] = ()
    """Those of the exclusions that the caller has passed. The state has remembered the others."""
    unpacker: Any = None
    """A subclass of `Unpacker`, if the state's format needs one."""
    is_whole: bool = True
    """False beneath a selection, even for an inner vector env that is loaded entirely."""
    is_in_worker: bool = False

    def __post_init__(self) -> None:
        self.large_arrays: dict[Any, Any] = {}
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """It is on its way to a worker."""
        how = self.force, self.exclusions, self.passed_names, self.unpacker, self.is_whole
        return Loading, (*how, True)


class Change(NamedTuple):
    """A load that has been checked, and has changed nothing yet."""

    commit: Callable[[], Any]
    cancel: Callable[[], Any] = tuple
    """Called instead of `commit`, if another part of the state is refused."""
    fail: Callable[[], Any] = tuple
    """Called if the load as a whole breaks off after it has begun to commit."""
    replacements: Mapping[int, Any] = {}
    """By `id`, new objects for those that cannot take the state in place."""


class InPlace:
    """The interface of such an attribute."""

    def save_state(self, saving: Saving) -> Any:
        """Returns builtin containers, numbers, text and bytes. TypeError refuses the save."""
        raise NotImplementedError

    def prepare_load(self, state: Any, loading: Loading) -> Change:
        """Raises ValueError if the state does not fit."""
        raise NotImplementedError


class TrackedRows(InPlace):
    """Saves which rows are in an episode."""

    def __init__(self, tracker: RowTracker) -> None:
        self._tracker = tracker

    def save_state(self, saving: Saving) -> Array:
        return self._tracker.playing.copy()

    def prepare_load(self, state: Array, loading: Loading) -> Change:
        return Change(lambda: setattr(self._tracker, "playing", state.copy()))
