"""Which function gets a value that some code passes on, as in `make_env(args, index)`.

It reads only calls of a name whose arguments have no branch or star. Of any other call it says
nothing, and the value then counts as used in every part.
"""

from __future__ import annotations

import dis
import types
from typing import Any, NamedTuple

from vecenv._script import Namespace

_CALLS_WITH_NAMES = ("CALL_FUNCTION_KW", "CALL_KW")
_CALLS = ("CALL_FUNCTION", "CALL_METHOD", "PRECALL", "CALL", *_CALLS_WITH_NAMES)


class Recipient(NamedTuple):
    callee: tuple[str, ...]
    """A global name, and the attributes that follow it."""
    argument: int | str
    """A position or a keyword."""


class Call(NamedTuple):
    callee: tuple[str, ...]
    """A name, and the attributes that follow it."""
    is_global: bool
    arguments: dict[int | str, tuple[int, int]]
    """In order, each position or keyword with the range of the instructions that compute it."""


def arguments_in(
    instructions: list[dis.Instruction], code: types.CodeType
) -> dict[tuple[int, int], Recipient]:
    """By the range of the instructions that compute it, where each argument goes."""
    found = {}
    for call in calls_in(instructions, code):
        if call.is_global:
            for argument, span in call.arguments.items():
                found[span] = Recipient(call.callee, argument)
    return found


def calls_in(instructions: list[dis.Instruction], code: types.CodeType) -> list[Call]:
    calls = []
    for at, instruction in enumerate(instructions):
        # Python 3.11 takes the arguments in `PRECALL`, and the `CALL` after it only finishes.
        is_call = instruction.opname in _CALLS and instructions[at - 1].opname != "PRECALL"
        if is_call and (call := _call_at(instructions, at, code)):
            calls.append(call)
    return calls


def _call_at(instructions: list[dis.Instruction], at: int, code: types.CodeType) -> Call | None:
    call, before = instructions[at], instructions[at - 1]
    end, keywords = at, ()
    if call.opname in _CALLS_WITH_NAMES or before.opname == "KW_NAMES":
        end, keywords = at - 1, code.co_consts[before.arg or 0]
    ranges: dict[int | str, tuple[int, int]] = {}
    for argument in reversed([*range((call.arg or 0) - len(keywords)), *keywords]):
        start, num_values = end, 0
        while num_values < 1 and start > 0:
            start -= 1
            num_values += dis.stack_effect(instructions[start].opcode, instructions[start].arg)
        if num_values != 1:
            return None
        ranges[argument] = start, end
        end = start
    start = end - 2 if instructions[end - 1].opname == "PUSH_NULL" else end - 1
    attributes: list[str] = []
    while instructions[start].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        attributes.insert(0, instructions[start].argval)
        start -= 1
    has_branch = any(each.is_jump_target for each in instructions[start + 1 : at + 1])
    first = instructions[start]
    if has_branch or not first.opname.startswith(("LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF")):
        return None
    is_global = first.opname == "LOAD_GLOBAL"
    return Call((first.argval, *attributes), is_global, dict(reversed(ranges.items())))


def callee_named(names: tuple[str, ...], namespace: Namespace) -> Any:
    """What a global name means, with the attributes of modules after it. None if unknown."""
    callee = namespace.get(names[0])
    for name in names[1:]:
        if type(callee) is not types.ModuleType:
            return None
        callee = vars(callee).get(name)
    return callee


def parameter_of(
    recipient: Recipient, namespace: Namespace
) -> tuple[types.FunctionType, str] | None:
    """The Python function that gets the argument, and its name for it. None if that is unknown."""
    callee, first = callee_named(recipient.callee, namespace), 0
    if issubclass(type(callee), type):
        if type(callee).__call__ is not type.__call__ or callee.__new__ is not object.__new__:
            return None
        callee, first = callee.__init__, 1  # Its first parameter is `self`.
    if type(callee) is not types.FunctionType:
        return None
    code, argument = callee.__code__, recipient.argument
    if isinstance(argument, str):
        end = code.co_argcount + code.co_kwonlyargcount
        is_named = argument in code.co_varnames[code.co_posonlyargcount : end]
        return (callee, argument) if is_named else None
    is_named = first + argument < code.co_argcount
    return (callee, code.co_varnames[first + argument]) if is_named else None
