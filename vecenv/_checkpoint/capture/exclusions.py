"""The keyword `exclude`: finding what its names match, so that the target keeps its own."""

from __future__ import annotations

import types
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from vecenv._checkpoint.capture import fields
from vecenv._checkpoint.capture.fields import ABSENT, Step, Variables, fields_of, name_of_step
from vecenv._reach import objects

Path = tuple[Any, ...]

_LONGEST_CONSTANT = 16


class Match(NamedTuple):
    path: Path
    holder: Any
    value: Any


def checked_names(exclude: Any) -> tuple[str, ...]:
    is_list = isinstance(exclude, Iterable) and not isinstance(exclude, (str, bytes))
    names = tuple(exclude) if is_list else (exclude,)
    if not all(isinstance(name, str) and name for name in names):
        raise TypeError(f'`exclude` must be a list of names such as "args.seed", got {exclude!r}.')
    return tuple(dict.fromkeys(map(str, names)))


class Exclusions:
    """What the names have matched so far, in one process."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.names = tuple(names)
        self.matched: set[str] = set()
        self.objects: dict[int, Any] = {}
        """By `id`, the excluded objects that can change. Every reference to one is excluded."""
        self._places: dict[tuple[int, Step], Any] = {}
        self.in_envs: dict[int, Any] = {}
        """What `layers.excluded_in` has found, by the `id` of the env."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Exclusions, (self.names,)

    def require_all_matched(self, names: Iterable[str]) -> None:
        if unmatched := [name for name in names if name not in self.matched]:
            raise ValueError(
                f"`exclude` has {', '.join(map(repr, unmatched))}, which is not the end of any "
                "dotted path in the envs, their wrappers, their specs or the variables that they "
                "use. Nothing has changed."
            )

    def covers(self, holder: Any, step: Step, value: Any = None) -> bool:
        return (id(holder), step) in self._places or id(value) in self.objects

    def covers_label(self, label: str) -> bool:
        """For what has no object here, such as a field that only the state has."""
        names = [name for name in self.names if f".{label}".endswith(f".{name}")]
        self.matched.update(names)
        return bool(names)

    def note(self, holder: Any, step: Step, value: Any) -> list[Match]:
        """The matches of the names that begin at this field. Their paths begin there too."""
        matches = []
        for name in self.names:
            # A step may have dots of its own, as a module's name does.
            pieces = name_of_step(step).split(".")
            for start in range(len(pieces)):
                first = ".".join(pieces[start:])
                for match in _follow(name, first, Match((step,), holder, value)):
                    self.matched.add(name)
                    matches.append(match)
        for path, owner, found in matches:
            self._places[id(owner), path[-1]] = owner
            # Python makes one object of equal constants, even where they mean different things.
            is_constant = type(found) is tuple and len(found) <= _LONGEST_CONSTANT
            is_fixed = is_constant or objects.is_value(found) or objects.is_code(found)
            if not is_fixed and found is not ABSENT:
                self.objects[id(found)] = found
        return matches

    def note_all(self, root: Variables, name: str, stops: Container[int]) -> list[Match]:
        """The matches among a layer's attributes, to any depth. `name` is that of its class."""
        if not self.names:
            return []
        found = self.note(None, name, root)
        matches = [match._replace(path=match.path[1:]) for match in found if match.path[1:]]
        if len(matches) < len(found):  # The name of the class alone means all its attributes.
            for step, value in root.namespace.items():
                self._places[id(root), step] = root
                matches.append(Match((step,), root, value))
        for path, holder, value in _edges(root, stops, self.objects):
            for match in self.note(holder, path[-1], value):
                matches.append(match._replace(path=path[:-1] + match.path))
        return [match for match in matches if id(match.value) not in stops or match.path[1:]]


def _follow(text: str, first: str, start: Match) -> Iterator[Match]:
    if text == first:
        yield start
    elif text.startswith(f"{first}."):
        for step, value in list(fields_of(start.value).items()):
            further = Match((*start.path, step), start.value, value)
            yield from _follow(text[len(first) + 1 :], name_of_step(step), further)


def _edges(root: Any, stops: Container[int], excluded: Container[int] = ()) -> Iterator[Match]:
    """Every field of every object in there, but for those of classes and declared functions."""
    pending: list[tuple[Path, Any]] = [((), root)]
    seen = {id(root)}
    for path, holder in pending:
        if id(holder) in excluded:
            continue
        for step, value in list(fields_of(holder).items()):
            if id(value) in stops:
                continue
            yield Match((*path, step), holder, value)
            is_declared = type(value) is types.FunctionType and "<" not in value.__qualname__
            is_end = objects.is_value(value) or issubclass(type(value), type) or is_declared
            if not (is_end or id(value) in seen):
                seen.add(id(value))
                pending.append(((*path, step), value))


def value_at(root: Any, path: Path, stops: Container[int] = ()) -> Any:
    """`ABSENT` if the path leads nowhere, or through one of the `stops`."""
    for step in path:
        root = ABSENT if root is ABSENT else fields_of(root).get(step, ABSENT)
        if id(root) in stops:
            return ABSENT
    return root


def keep_targets_own(
    pairs: Iterable[tuple[Variables, Variables, list[Path]]], stops: Mapping[int, Any]
) -> None:
    """Put the target's values into unpickled attributes, in place of the excluded ones.

    For each layer, `pairs` has the saved attributes, the target's, and the paths that are excluded.
    `stops` are the target's own objects in the saved ones, which are not to be changed.
    """
    replacements: dict[int, Any] = {}
    roots, kept = [], dict(stops)
    for saved, own, paths in pairs:
        roots.append(saved)
        for path in paths:
            holder, ours = value_at(saved, path[:-1], kept), value_at(own, path)
            if holder is ABSENT or objects.is_value(holder) or not fields.can_set_fields(holder):
                continue
            theirs = fields_of(holder).get(path[-1], ABSENT)
            if theirs is ours:
                continue
            fields.set_field(holder, path[-1], ours)
            if ours is not ABSENT and not objects.is_value(ours):
                kept[id(ours)] = ours
                if not (objects.is_value(theirs) or theirs is ABSENT or id(theirs) in kept):
                    replacements[id(theirs)], kept[id(ours)] = ours, (ours, theirs)
    _replace_references(roots, replacements, kept)


def _replace_references(
    roots: list[Variables], replacements: dict[int, Any], stops: Container[int]
) -> None:
    edges = [edge for root in roots for edge in _edges(root, stops)] if replacements else []
    while replacements:
        rebuilt: dict[int, Any] = {}
        for path, holder, value in edges:
            if id(value) not in replacements:
                continue
            new = replacements[id(value)]
            if fields.can_set_fields(holder):
                fields.set_field(holder, path[-1], new)
            elif type(holder) is tuple:
                items = rebuilt.get(id(holder), holder)
                rebuilt[id(holder)] = tuple(new if item is value else item for item in items)
            elif path[-1] == "__self__":
                rebuilt[id(holder)] = getattr(new, holder.__name__, holder)
        replacements = rebuilt
