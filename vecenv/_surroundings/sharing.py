"""What must stay shared when data goes to a worker, and what must not."""

from __future__ import annotations

import copy
import copyreg
import io
import sys
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

from vecenv._data.values import is_plain, snapshot
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import Pickler
from vecenv._surroundings import generators, objects
from vecenv._surroundings.modules import is_own, namespace_of, own_modules
from vecenv._surroundings.reach import MOST_OBJECTS


def shared_parts(value: Any) -> dict[int, Any]:
    """By `id`, all in it that connects threads or processes."""
    found = (part for _, part, _ in objects.survey({"": value}, MOST_OBJECTS))
    return {id(part): part for part in found if objects.is_shared_on_purpose(part)}


def copy_of(value: Any) -> Any:
    """As `snapshot`, but such things as a network's shared weights stay shared."""
    if not is_plain(value) and (shared := shared_parts(value)):
        try:
            return copy.deepcopy(value, shared)
        except Exception as error:
            pass_on_interrupt(error)
            return value
    return snapshot(value)


def reduce_shared(value: Any) -> Any:
    """How `multiprocessing` would pass it on, if it is a pipe, a socket or shared memory."""
    kind = type(value)
    if objects.package_of(kind) == "torch":
        is_storage = kind is sys.modules["torch"].UntypedStorage
        if not (objects.is_tensor(value) or is_storage or kind.__name__ == "TypedStorage"):
            return None
        is_shared = (
            objects.is_shared_on_purpose(value)
            if objects.is_tensor(value)
            else ((value if is_storage else value._untyped_storage).is_shared())
        )
        if not is_shared:
            return None
    elif not objects.is_shared_on_purpose(value) or kind in copyreg.dispatch_table:
        return None
    reducer = ForkingPickler(io.BytesIO()).dispatch_table.get(kind)
    return reducer and reducer(value)


def keep_classes_across_fork(env_fns: Sequence[Any]) -> None:
    """Before a fork: have cloudpickle number the classes that it would send by value.

    A worker then takes such a class, when a policy names it, for the one that its envs use.
    """
    script = {name: v for name, v in namespace_of("__main__").items() if objects.is_code(v)}
    pickler = Pickler()
    for _, value, _ in objects.survey(
        dict(enumerate(env_fns)) | script, 2000, follows_globals=True
    ):
        if issubclass(type(value), type) and is_own(getattr(value, "__module__", None)):
            pickler.usual_reduction(value)


def separate_generators(
    env_fns: Sequence[Any], layers: list[Any], reached: dict[int, Any], *stream: Any
) -> None:
    """A generator with no seed was meant to be random, yet every worker has the same copy of it."""
    modules = dict.fromkeys([*(type(layer).__module__ for layer in layers), *own_modules()])
    named = (value for module in modules for value in list(namespace_of(module).values()))
    kept = (value for value in named if id(value) in reached)
    roots = dict(enumerate([*env_fns, *kept]))
    for _, value, contents in objects.survey(roots, MOST_OBJECTS):
        if contents and generators.is_generator(value) and generators.is_unseeded(value):
            generators.branch(value, *stream)
