"""The arguments of `call` and `set_attr`, on their way to envs in other processes.

As in a process of its own, no env may share a mutable argument with another. So the arguments are
pickled apart from their request, and each env unpickles them for itself. What all the envs get
alike is pickled once, and that message suits a worker with any number of envs.

A *handle*, such as a tensor in shared memory or the end of a pipe, is meant to be shared, and its
pickle can be loaded only once. So handles travel beside the arguments, which refer to them by
number, and a message that has any must be made anew for each worker.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from vecenv._engine.call_requests import Call, SetAttribute
from vecenv._engine.exceptions import transfer_error
from vecenv._engine.pickling import pickle_for_workers
from vecenv._pickling import Hook
from vecenv._sharing import is_handle


class ForAnyWorker(bytes):
    """A message with no handle, and with one pickle for all the envs.

    It can also go to other workers whose envs get the same arguments.
    """


def pickle_arguments(
    request: Call | SetAttribute, forked: bool, share: Hook
) -> tuple[dict[str, Any], bool]:
    """The request's fields as a worker is to get them, and whether one pickle serves all its envs.

    `share` says how to reduce a handle, and raises if these workers can take none.
    """
    handles: list[Any] = []

    def refer_to_handle(value: Any) -> Any:
        if not is_handle(value):
            return share(value)
        handles.append(value)
        return _handle, (len(handles) - 1,)

    field = "arguments" if isinstance(request, Call) else "values"
    given = getattr(request, field)
    pickled: dict[int, bytes] = {}
    for value in given:
        if id(value) not in pickled:
            pickled[id(value)] = pickle_for_workers(value, forked, refer_to_handle)
    pickles: list[Any] = [pickled[id(value)] for value in given]
    if len(pickled) == 1:
        del pickles[1:]

    return {**vars(request), field: pickles, "handles": handles}, len(pickles) == 1


def load_copy(pickled: bytes, handles: list[Any]) -> Any:
    """One env's own copy of what `pickle_arguments` has pickled."""
    try:
        if not handles:
            return pickle.loads(pickled)
        return _HandleUnpickler(pickled, handles).load()
    except Exception as error:
        raise transfer_error("A worker cannot unpickle an argument", error) from error


def _handle(number: int) -> Any:
    """A name for pickles to use. `_HandleUnpickler` puts a look-up in its place."""
    raise NotImplementedError


class _HandleUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, handles: list[Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._handles = handles

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._handles.__getitem__ if found is _handle else found
