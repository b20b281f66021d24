"""cloudpickle with pickle's two hooks as arguments, so that no user of them needs a subclass."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle

Hook = Callable[[Any], Any]

_PROTOCOL = 4
"""With 5, an array would hand over its memory in place of a copy."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Each hook is given the objects in turn, and returns None to have one pickled as usual.

    `refer` returns a key that is stored in the object's place: see `Unpickler`. `reduce` returns
    what the object's `__reduce__` would, and is not asked about builtin scalars and containers.
    """

    def __init__(
        self, refer: Hook | None = None, reduce: Hook | None = None, file: io.BytesIO | None = None
    ) -> None:
        self._file, self._reduce = file or io.BytesIO(), reduce
        super().__init__(self._file, _PROTOCOL)
        if refer:
            self.persistent_id = refer

    def reducer_override(self, value: Any) -> Any:
        return (self._reduce and self._reduce(value)) or self.usual_reduction(value)

    def usual_reduction(self, value: Any) -> Any:
        return super().reducer_override(value)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()


class Unpickler(pickle.Unpickler):
    """`resolve` gives the object for each key that a pickler's `refer` has stored."""

    def __init__(self, pickled: bytes, resolve: Hook) -> None:
        super().__init__(io.BytesIO(pickled))
        self.persistent_load = resolve  # type: ignore[method-assign,assignment,unused-ignore]
