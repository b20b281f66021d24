"""cloudpickle with pickle's two hooks as arguments, so that no user of them needs a subclass."""

from __future__ import annotations

import ast
import functools
import io
import itertools
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

Hook = Callable[[Any], Any]

COPYING_PROTOCOL = 4
"""With 5, an array would hand over its memory in place of a copy, and stay read-only if it was."""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Each hook is given the objects in turn, and returns None to have one pickled as usual.

    `refer` returns a key that is stored in the object's place: see `Unpickler`. `reduce` returns
    what the object's `__reduce__` would, and is not asked about builtin scalars and containers.
    """

    def __init__(
        self, refer: Hook | None = None, reduce: Hook | None = None, file: io.BytesIO | None = None
    ) -> None:
        self._file, self._reduce = file or io.BytesIO(), reduce
        super().__init__(self._file, COPYING_PROTOCOL)
        if refer:
            self.persistent_id = refer

    def reducer_override(self, value: Any) -> Any:
        return (self._reduce and self._reduce(value)) or self.usual_reduction(value)

    def usual_reduction(self, value: Any) -> Any:
        if type(value) is functools.cached_property:  # Before Python 3.12, it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)

    def reduce_class(self, cls: type) -> Any:
        """As usual, but a process that has the class already keeps its attributes as they are."""
        reduction = self.usual_reduction(cls)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        make, arguments, state, *_, fill = reduction
        found = _identity(cls), make, *arguments
        return _find_or_make, found, state, None, None, functools.partial(_fill, fill)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()


_unfilled: set[type] = set()


def _identity(cls: type) -> tuple[Any, ...]:
    """A class that was there at a fork has the same addresses in both processes.

    One address would not do, because a class that is defined anew may get that of the old one.
    """
    return cls.__name__, id(cls), id(cls.__mro__), id(cls.__bases__)


def _find_or_make(identity: tuple[Any, ...], make: Callable[..., type], *arguments: Any) -> type:
    bases = next(argument for argument in arguments if type(argument) is tuple)
    known: list[type] = type.__subclasses__(bases[0] if bases else object)
    for cls in known:
        if _identity(cls) == identity:
            return cls
    cls = make(*arguments)
    if all(cls is not other for other in known):
        _unfilled.add(cls)
    return cls


def _fill(fill: Callable[[type, Any], Any], cls: type, state: Any) -> None:
    if cls in _unfilled:
        _unfilled.discard(cls)
        fill(cls, state)


class ClassKeeper(Pickler):
    """For messages to a process that may have its own, live copy of a class of the script."""

    def reducer_override(self, value: Any) -> Any:
        own = self._reduce and self._reduce(value)
        is_class = issubclass(type(value), type)
        return own or (self.reduce_class(value) if is_class else self.usual_reduction(value))


class Unpickler(pickle.Unpickler):
    """`resolve` gives the object for each key that a pickler's `refer` has stored."""

    def __init__(self, pickled: bytes, resolve: Hook) -> None:
        super().__init__(io.BytesIO(pickled))
        self.persistent_load = resolve  # type: ignore[method-assign,assignment,unused-ignore]


def reduce_count(value: Any) -> Any:
    """From Python 3.14 on, `itertools.count` does not pickle itself."""
    if type(value) is not itertools.count:
        return None
    return itertools.count, ast.literal_eval(f"({repr(value)[len('count(') : -1]},)")


def reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    return load_code, (sys.implementation.cache_tag, marshal.dumps(code))


def load_code(python: str, marshalled: bytes) -> Any:
    """Code that another version of Python has compiled would crash this one when it is run."""
    if python != (own := sys.implementation.cache_tag):
        raise ValueError(f"it holds a function compiled by {python}, and this is {own}")
    return marshal.loads(marshalled)


def dumps_keeping_classes(value: Any, reduce: Hook | None = None) -> bytes:
    """Pickle by value, for `loads_keeping_classes`.

    When cloudpickle loads a class that it has met before, it overwrites that class's attributes.
    Loading these bytes leaves such a class as it is.
    """

    def keep(value: Any) -> Any:
        if type(value) is types.CodeType:
            return reduce_code(value)
        if (own := reduce and reduce(value)) or not isinstance(value, type):
            return own
        reduction = usual(value)
        if reduction is NotImplemented or len(reduction) < 6:
            return None
        return *reduction[:5], functools.partial(_fill_if_new, reduction[5])

    keys = {id(helper): key for key, helper in _HELPERS.items()}
    pickler = Pickler(lambda value: keys.get(id(value)), keep)
    usual = pickler.usual_reduction
    return pickler.dumps(value)


def loads_keeping_classes(pickled: bytes) -> Any:
    return Unpickler(pickled, _HELPERS.__getitem__).load()


def _fill_if_new(fill: Callable[[type, Any], Any], cls: type, state: Any) -> None:
    """cloudpickle first makes an empty class, or finds the one that it knows."""
    attributes = [name for name in state[0] if name not in ("__doc__", "__module__")]
    if not all(name in vars(cls) for name in attributes):
        fill(cls, state)


_HELPERS = {"fill": _fill_if_new, "code": load_code}
"""Named by key, so that a stored state does not depend on where these functions are."""
