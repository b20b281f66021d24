"""Noticing that `Maze(size=7)` in a factory has become `Maze(size=9)`: a load would undo that.

Most edits of code change no setting, so code that differs is no reason to refuse. We refuse for an
attribute that held a constant which has gone from a factory, and now holds one that has come.
"""

from __future__ import annotations

import collections
import types
from collections.abc import Iterator, Mapping
from typing import Any

from vecenv._checkpoint.capture import Exclusions, layers
from vecenv._checkpoint.outside.comparison import Comparison
from vecenv._checkpoint.outside.process import Process, shown
from vecenv._checkpoint.refusals import Difference
from vecenv._reach.names import constants_in

Constant = tuple[str, Any]
"""The name of its type, so that 1 is not 1.0, and its value."""
Place = tuple[int, layers.Path, str]
"""An env's number, the path of one of its layers, and the name of an attribute."""

_KINDS = (int, float, str)
"""A flag or None is left out, because too many attributes would equal it by chance."""


def stored_constants(
    builders: Mapping[int, types.FunctionType], process: Process, exclusions: Exclusions
) -> dict[str, Any]:
    """`builders` are the factories and the functions that only they use, by their nodes."""
    attributes = dict(_attributes(process, exclusions))
    held, written = set(attributes.values()), set[Constant]()
    by_node = {}
    for number, function in builders.items():
        counts = _counted(function)
        # A text that no env holds cannot matter, and might be a secret.
        by_node[number] = {c: n for c, n in counts.items() if c[0] != "str" or c in held}
        written.update(counts)
    attributes = {place: each for place, each in attributes.items() if each in written}
    return {"by_node": by_node, "attributes": attributes}


def edited_attributes(
    stored: dict[str, Any],
    comparison: Comparison,
    process: Process,
    members: Mapping[int, int],
    exclusions: Exclusions,
) -> Iterator[Difference]:
    """`members` gives the target's env for each saved one."""
    edits = []
    for pair in comparison.pairs:
        if pair.number in stored["by_node"] and type(pair.value) is types.FunctionType:
            old, new = collections.Counter(stored["by_node"][pair.number]), _counted(pair.value)
            if gone := old - new:
                edits.append((gone, new - old))
    if not edits:
        return
    present = dict(_attributes(process, exclusions))
    for (member, path, name), saved in stored["attributes"].items():
        if member not in members or not (now := present.get((members[member], path, name))):
            continue
        if any(saved in gone and now in come for gone, come in edits):
            label = _label(process.layers[members[member]][path], name)
            yield Difference(label, shown(saved[1]), shown(now[1]))


def _counted(function: types.FunctionType) -> collections.Counter[Constant]:
    values = (value for value in constants_in(function) if type(value) in _KINDS)
    return collections.Counter((type(value).__name__, value) for value in values)


def _label(layer: Any, name: str) -> str:
    return f"{type(layer).__name__}.{name}"


def _attributes(process: Process, exclusions: Exclusions) -> Iterator[tuple[Place, Constant]]:
    """Those of the user's own envs and wrappers. Gymnasium's are compared by their keywords."""
    for member, own in process.layers.items():
        for path, layer in own.items():
            if process.users_code.defines(type(layer)) and not layers.has_state_dict(layer):
                for name, value in layers.state_attributes(layer).items():
                    if type(value) in _KINDS and not exclusions.covers_label(_label(layer, name)):
                        yield (member, path, name), (type(value).__name__, value)
