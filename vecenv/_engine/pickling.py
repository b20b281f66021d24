"""Pickling a value for another process: by name where that works, and else by value."""

from __future__ import annotations

import io
import pickle
from typing import Any

from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import COPYING_PROTOCOL, ClassKeeper, Hook


class _ByName(pickle.Pickler):
    """The standard pickler with a hook. It has no constructor, which would double its cost."""

    reduce: Hook

    def reducer_override(self, value: Any) -> Any:
        return self.reduce(value) or NotImplemented


def dumps(value: Any, protocol: int = pickle.HIGHEST_PROTOCOL) -> bytes:
    """For a process that has this one's main script, as the caller has a worker's."""
    try:
        return pickle.dumps(value, protocol)
    except Exception as error:
        pass_on_interrupt(error)
        return ClassKeeper().dumps(value)


def pickle_for_workers(value: Any, forked: bool, reduce: Hook) -> bytes:
    """`reduce` is asked about all but builtin values, and returns None to pickle one as usual.

    A forked worker gets the script's classes and functions by name, which keeps them its own. Any
    other lacks what the script defines under its `__main__` guard, and so gets them by value.
    """
    if forked:
        file = io.BytesIO()
        pickler = _ByName(file, COPYING_PROTOCOL)
        pickler.reduce = reduce
        try:
            pickler.dump(value)
            return file.getvalue()
        except Exception as error:
            pass_on_interrupt(error)
    return ClassKeeper(reduce=reduce).dumps(value)
