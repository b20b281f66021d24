"""Noticing that `Maze(size=7)` in a factory has become `Maze(size=9)`: a load would undo that.

Most edits of code change no setting, so code that differs is no reason to refuse. We compare only
the literals that a factory passes to an env, a wrapper, or a function or class of the user's.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from gymnasium import Wrapper

from vecenv._checkpoint.capture import Exclusions
from vecenv._checkpoint.capture.fields import ABSENT, fields_of
from vecenv._checkpoint.outside.comparison import Comparison
from vecenv._checkpoint.outside.process import Process, shown
from vecenv._reach import objects
from vecenv._reach.calls import Call, callee_named
from vecenv._reach.inventory import digest
from vecenv._reach.names import COMPUTED, calls_written_in
from vecenv._sharing import package_of


class _Argument(NamedTuple):
    value: Any
    is_written: bool
    """False for a default."""


_NOT_GIVEN = _Argument(ABSENT, is_written=False)


class Edit(NamedTuple):
    label: str
    saved: str
    """As a message shows it."""
    value: Any


def stored_literals(
    builders: Mapping[int, types.FunctionType],
    process: Process,
    exclusions: Exclusions,
    is_held: Callable[[str], bool],
) -> dict[int, Any]:
    """`builders` are the factories and the functions that only they use, by their nodes.

    For each, it gives the calls of each callee in their order. A call has an entry for each
    parameter, which is None if that one is not to be compared.
    """

    def stored(label: str, argument: _Argument) -> tuple[str, str, bool] | None:
        value = argument.value
        # A text that no env holds, such as the name of a run, is ignored. It might be a secret too.
        is_ignored = value is COMPUTED or not all(map(is_held, _texts_in(value)))
        if _is_excluded(label, exclusions) or is_ignored:
            return None
        return digest(value), shown(value), argument.is_written

    by_node: dict[int, Any] = {}
    for number, function in builders.items():
        for callee, calls in _calls_by_callee(function, process).items():
            by_node.setdefault(number, {})[callee] = [
                {name: stored(f"{callee}.{name}", each) for name, each in call.items()}
                for call in calls
            ]
    return by_node


def edited_literals(
    stored: Mapping[int, Any], comparison: Comparison, process: Process, exclusions: Exclusions
) -> Iterator[Edit]:
    for pair in comparison.pairs:
        if pair.number in stored and type(pair.value) is types.FunctionType:
            for callee, calls in _calls_by_callee(pair.value, process).items():
                saved_calls = stored[pair.number].get(callee, [])
                if len(saved_calls) == len(calls):  # Otherwise we cannot tell which is which.
                    for saved, call in zip(saved_calls, calls, strict=True):
                        yield from _edits(callee, saved, call, exclusions)


def _edits(
    callee: str, saved: dict[str, Any], call: dict[str, _Argument], exclusions: Exclusions
) -> Iterator[Edit]:
    for name in saved | call:
        entry = saved.get(name, ("", shown(ABSENT), False))
        label, (value, is_written) = f"{callee}.{name}", call.get(name, _NOT_GIVEN)
        if _is_excluded(label, exclusions) or entry is None or value is COMPUTED:
            continue
        saved_digest, saved_text, was_written = entry
        # If neither run passes it, only its default can differ, which is compared as a variable.
        if (was_written or is_written) and (value is ABSENT or digest(value) != saved_digest):
            yield Edit(label, saved_text, value)


def _texts_in(literal: Any) -> Iterator[str]:
    """The keys of a dict are only names, and do not count."""
    if type(literal) is str:
        yield literal
    elif type(literal) in (list, tuple, dict):
        parts = literal.values() if type(literal) is dict else literal
        for part in parts:
            yield from _texts_in(part)


def _is_excluded(label: str, exclusions: Exclusions) -> bool:
    return exclusions.covers_label(label) or exclusions.covers_label(label.partition(".")[0])


def _calls_by_callee(
    function: types.FunctionType, process: Process
) -> dict[str, list[dict[str, _Argument]]]:
    # A factory may import its env's class itself, and then no variable has it yet.
    local_names = {cls.__name__: cls for cls in process.classes} | fields_of(function)
    found: dict[str, list[dict[str, _Argument]]] = {}
    for call, values in calls_written_in(function.__code__):
        callee = _callee(call, function.__globals__ if call.is_global else local_names)
        if _is_compared(callee, process):
            found.setdefault(objects.name_of_code(callee), []).append(_bound(callee, call, values))
    return found


def _callee(call: Call, namespace: dict[str, Any]) -> Any:
    *holder_names, name = call.callee
    holder = callee_named(tuple(holder_names), namespace) if holder_names else None
    if issubclass(type(holder), type):
        is_method = type(inspect.getattr_static(holder, name, None)) in (classmethod, staticmethod)
        return getattr(holder, name) if is_method else None
    if holder is None and not call.is_global:  # Its module may be imported by the factory too.
        return namespace.get(name)
    return callee_named(call.callee, namespace)


def _is_compared(callee: Any, process: Process) -> bool:
    if type(callee) is types.MethodType:
        callee = callee.__func__
    if type(callee) is types.FunctionType:
        return process.users_code.defines(callee)
    if not issubclass(type(callee), type):
        return False
    if issubclass(callee, Wrapper) and package_of(callee) == "gymnasium":
        return False  # It records its keywords, which `specs` compares.
    return callee in process.classes or process.users_code.defines(callee)


def _bound(callee: Any, call: Call, values: list[Any]) -> dict[str, _Argument]:
    """The arguments by their parameters' names, so that `Maze(7)` equals `Maze(size=7)`."""
    positional, keywords = [], {}
    for place, value in zip(call.arguments, values, strict=True):
        if isinstance(place, str):
            keywords[place] = value
        else:
            positional.append(value)
    try:
        bound = inspect.signature(callee).bind(*positional, **keywords)
    except (TypeError, ValueError):  # It has no signature, or a decorator has changed that.
        return {}
    arguments = {}
    for name, parameter in bound.signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            for keyword, value in bound.arguments.get(name, {}).items():
                arguments[keyword] = _Argument(value, is_written=True)
        elif parameter.kind is parameter.VAR_POSITIONAL:
            for at, value in enumerate(bound.arguments.get(name, ())):
                arguments[f"{name}[{at}]"] = _Argument(value, is_written=True)
        elif name in bound.arguments:
            arguments[name] = _Argument(bound.arguments[name], is_written=True)
        else:
            default = parameter.default if objects.is_value(parameter.default) else COMPUTED
            arguments[name] = _Argument(default, is_written=False)
    return arguments
