"""Noticing that `Maze(size=7)` in a factory has become `Maze(size=9)`: a load would undo that.

Most edits of code change no setting, so code that differs is no reason to refuse. We refuse for an
attribute that differs, if its saved value has gone from a factory or its new value has come into
one. An attribute that any method but a constructor assigns never counts. It may be the progress of
the run, such as a level that has risen from 0 to 1, and then equals a constant only by chance.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gymnasium import Wrapper

from vecenv._checkpoint.capture import Exclusions, definitions, layers
from vecenv._checkpoint.outside.comparison import Comparison
from vecenv._checkpoint.outside.process import Process, shown
from vecenv._checkpoint.refusals import Difference
from vecenv._reach.names import attributes_assigned_by, constants_in
from vecenv._sharing import package_of

Constant = tuple[str, Any]
"""The name of its type, so that 1 is not 1.0, and its value."""
Written = collections.Counter[tuple[Constant, int | str | None]]
"""A function's constants, each with the position or keyword under which it is passed on, if any."""
Attributes = dict[tuple[int, layers.Path], dict[str, Any]]
"""For an env's number and the path of one of its layers, the attributes of that layer."""

_KINDS = (type(None), bool, int, float, str)


def stored_constants(
    builders: Mapping[int, types.FunctionType], process: Process, exclusions: Exclusions
) -> dict[str, Any]:
    """`builders` are the factories and the functions that only they use, by their nodes."""
    attributes = _plain_attributes(process, exclusions) if builders else {}
    texts = {value for own in attributes.values() for value in own.values() if type(value) is str}
    by_node: dict[int, dict[Any, int]] = {}
    for number, function in builders.items():
        by_node[number] = {}
        for ((kind, value), argument), count in _written_in(function).items():
            if kind != "str" or value in texts:  # A text that no env holds might be a secret.
                by_node[number][(kind, value), argument] = count
    return {"by_node": by_node, "attributes": attributes}


def edited_attributes(
    stored: dict[str, Any],
    comparison: Comparison,
    process: Process,
    members: Mapping[int, int],
    exclusions: Exclusions,
) -> Iterator[Difference]:
    """`members` gives the target's env for each saved one."""
    gone, come = set[Constant](), set[Constant]()
    for pair in comparison.pairs:
        if pair.number in stored["by_node"] and type(pair.value) is types.FunctionType:
            old, new = Written(stored["by_node"][pair.number]), _written_in(pair.value)
            gone.update(constant for constant, _ in old - new)
            come.update(constant for constant, _ in new - old)
    if not (gone or come):
        return
    present = _plain_attributes(process, exclusions)
    for (member, path), saved_attributes in stored["attributes"].items():
        if member not in members:
            continue
        own = present.get((members[member], path), {})
        for name, saved in saved_attributes.items():
            now = own.get(name, saved)
            is_edited = saved != now and (_constant(saved) in gone or _constant(now) in come)
            if is_edited and not _is_assigned_later(name, process.classes):
                label = _label(process.layers[members[member]][path], name)
                yield Difference(label, shown(saved), shown(now))


def _constant(value: Any) -> Constant:
    return type(value).__name__, value


def _written_in(function: types.FunctionType) -> Written:
    written = Written()
    for value, argument in constants_in(function.__code__):
        if type(value) in _KINDS:
            written[_constant(value), argument] += 1
    return written


def _label(layer: Any, name: str) -> str:
    return f"{type(layer).__name__}.{name}"


def _plain_attributes(process: Process, exclusions: Exclusions) -> Attributes:
    """The numbers, texts and flags that a load restores, but for those that `set_attr` gave."""
    found: Attributes = {}
    for member, own in process.layers.items():
        for path, layer in own.items():
            # Gymnasium's wrappers record their keywords, which `specs` compares.
            is_gymnasiums = isinstance(layer, Wrapper) and package_of(type(layer)) == "gymnasium"
            if is_gymnasiums or layers.has_state_dict(layer):
                continue
            found[member, path] = {}
            for name, value in layers.state_attributes(layer).items():
                is_plain = type(value) in _KINDS and not process.was_given(member, name)
                if is_plain and not exclusions.covers_label(_label(layer, name)):
                    found[member, path][name] = value
    return found


def _is_assigned_later(name: str, classes: Iterable[type]) -> bool:
    """Whether a method of these classes, other than a constructor, assigns such an attribute."""
    for base in {base for cls in classes for base in cls.__mro__}:
        for method_name, method in definitions.parts_of(base).items():
            if method_name == "__init__":
                continue
            # A decorator holds the method itself in its closure.
            for function in (method, *definitions.parts_of(method).values()):
                is_function = type(function) is types.FunctionType
                if is_function and name in attributes_assigned_by(function.__code__):
                    return True
    return False
