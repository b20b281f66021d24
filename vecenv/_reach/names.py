"""What a function's code names. It is read from the instructions, so none of it is run."""

from __future__ import annotations

import dis
import functools
import importlib.util
import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from vecenv._reach.calls import Call, Recipient, arguments_in, calls_in, parameter_of
from vecenv._reach.modules import namespace_of
from vecenv._reach.users_code import UsersCode, module_of
from vecenv._script import Namespace, with_nested_code

Steps = tuple[str, ...]
"""The attributes or keys that follow a name: `("a", "b")` for `args.a.b` and `args["a"].b`."""
COMPUTED = object()
"""Stands for an argument that only running the code would give."""

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_IN_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_SUBSCRIPTS = ("BINARY_SUBSCR", "STORE_SUBSCR", "DELETE_SUBSCR")
_MOST_CALLS_DEEP = 4
"""A value that is passed on further than this counts as used in every part."""
_Callers = tuple[types.FunctionType, ...]


class Variable(NamedTuple):
    """A variable of a module. It need not be set."""

    namespace: Namespace
    name: str
    steps: Steps
    """The only part of its value that this use needs. None of them means all of it."""


class _Use(NamedTuple):
    steps: Steps
    recipient: Recipient | None = None
    """If that part is only passed on to a function."""


class _Uses(NamedTuple):
    globals: list[tuple[str, _Use]]
    locals: dict[str, list[_Use]]
    imports: list[tuple[str, Steps]]
    """A relative import keeps its leading dots."""


def variables_named_by(function: types.FunctionType, users_code: UsersCode) -> Iterator[Variable]:
    """The variables that a function can read or write, in its module and in the user's others.

    `helpers.greedy` gives `helpers`, with that step, and then the variable `greedy` of `helpers`.
    Only a module that is used as a whole, as by `getattr(helpers, name)`, gives all its variables.
    """
    uses, namespace = _uses_in(function.__code__), function.__globals__
    pending = []
    for name, use in uses.globals:
        pending += [Variable(namespace, name, steps) for steps in _parts_needed(function, use, ())]
    for module, steps in uses.imports:
        if not module.startswith(".") or namespace.get("__package__"):
            module = importlib.util.resolve_name(module, namespace.get("__package__"))
            pending += variables_in(module, steps, users_code)
    seen = set()
    for variable in pending:
        key = id(variable.namespace), variable.name, variable.steps
        is_builtin = variable.name not in variable.namespace and variable.name in _builtins()
        if key in seen or is_builtin:
            continue
        seen.add(key)
        yield variable
        value = variable.namespace.get(variable.name)
        if issubclass(type(value), types.ModuleType):
            pending += variables_in(module_of(value), variable.steps, users_code)


def variables_in(module: str, steps: Steps, users_code: UsersCode) -> list[Variable]:
    """Those that such a use of a module needs. There are none in a library."""
    if not users_code.has_module(module):
        return []
    namespace = namespace_of(module)
    if steps and steps[0] != "__dict__":
        return [Variable(namespace, steps[0], steps[1:])]
    return [Variable(namespace, name, ()) for name in list(namespace) if not name.startswith("__")]


@functools.lru_cache(maxsize=1024)
def calls_written_in(outermost: types.CodeType) -> list[tuple[Call, list[Any]]]:
    """Each with the value of each argument, which is `COMPUTED` unless that is a literal."""
    found = []
    for code in with_nested_code(outermost):
        instructions = _instructions_of(code)
        for call in calls_in(instructions, code):
            spans = call.arguments.values()
            found.append((call, [_literal(instructions[start:end]) for start, end in spans]))
    return found


def _literal(instructions: list[dis.Instruction]) -> Any:
    """The value that these compute, if they only put constants into lists, tuples and dicts."""
    stack: list[Any] = []

    def take(count: int) -> list[Any]:
        return [stack.pop() for _ in range(count)][::-1]

    for instruction in instructions:
        match instruction.opname, instruction.argval:
            case "LOAD_CONST" | "LOAD_SMALL_INT", value:
                stack.append(value)
            case "BUILD_LIST", count:
                stack.append(take(count))
            case "BUILD_TUPLE", count:
                stack.append(tuple(take(count)))
            case "LIST_EXTEND", _ if type(stack[-1]) is tuple:
                stack[-2].extend(stack.pop())
            case "LIST_APPEND", _:  # Python builds a long list or dict piece by piece.
                stack[-2].append(stack.pop())
            case "MAP_ADD", _:
                stack[-3].update([take(2)])
            case "DICT_UPDATE", _ if type(stack[-1]) is dict:
                stack[-2].update(stack.pop())
            case "BUILD_MAP", count:
                items = take(2 * count)
                stack.append(dict(zip(items[::2], items[1::2], strict=True)))
            case "BUILD_CONST_KEY_MAP", count:
                keys = stack.pop()
                stack.append(dict(zip(keys, take(count), strict=True)))
            case _:
                return COMPUTED
    return stack[0]


def uses_of_local(function: types.FunctionType, name: str) -> list[Steps]:
    """The parts of a parameter, or of a variable of its closure, that a function needs."""
    return _uses_of_local(function, name, ())


def _uses_of_local(function: types.FunctionType, name: str, callers: _Callers) -> list[Steps]:
    uses = _uses_in(function.__code__)
    global_names = {each for each, _ in uses.globals}
    # `super()` hands on the first parameter, and before Python 3.12 no instruction shows that.
    is_self = function.__code__.co_varnames[:1] == (name,)
    if "locals" in global_names or (is_self and "super" in global_names):
        return [()]
    parts = []
    for use in uses.locals.get(name, []):
        parts += _parts_needed(function, use, callers)
    return list(dict.fromkeys(parts))


def _parts_needed(function: types.FunctionType, use: _Use, callers: _Callers) -> list[Steps]:
    """`make_env(args)` needs those parts of `args` that `make_env` needs."""
    parameter = parameter_of(use.recipient, function.__globals__) if use.recipient else None
    if parameter is None or parameter[0] in callers or len(callers) >= _MOST_CALLS_DEEP:
        return [use.steps]
    inner = _uses_of_local(*parameter, (*callers, parameter[0]))
    return [use.steps + steps for steps in inner] or [use.steps]


def _builtins() -> Namespace:
    return namespace_of("builtins")


@functools.lru_cache(maxsize=8192)
def _uses_in(outermost: types.CodeType) -> _Uses:
    uses, imported = _Uses([], {}, []), {}
    for code in with_nested_code(outermost):
        instructions = _instructions_of(code)
        arguments = arguments_in(instructions, code)
        for at, instruction in enumerate(instructions):
            if instruction.opname == "IMPORT_NAME":
                imported.update(_names_bound_by_import(instructions, at))
            elif instruction.opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
                uses.globals.append((instruction.argval, _Use(())))
            elif instruction.opname in _GLOBAL:
                uses.globals.append((instruction.argval, _use_at(instructions, at, arguments)))
            elif _loads_local(instruction, code):
                use = _use_at(instructions, at, arguments)
                uses.locals.setdefault(instruction.argval, []).append(use)
    for name, (module, first_steps) in imported.items():
        for use in uses.locals.get(name, ()):
            uses.imports.append((module, first_steps + use.steps))
    distinct = {name: list(dict.fromkeys(steps)) for name, steps in uses.locals.items()}
    return _Uses(list(dict.fromkeys(uses.globals)), distinct, list(dict.fromkeys(uses.imports)))


def _loads_local(instruction: dis.Instruction, code: types.CodeType) -> bool:
    if "LOAD_FAST" not in instruction.opname:
        return instruction.opname in _IN_CELL
    # Loading a cell only hands it to a nested function, whose instructions show what is used.
    return instruction.argval not in code.co_cellvars + code.co_freevars


def _instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    """From Python 3.13 on, one instruction may load or store two variables. We split those."""
    instructions = []
    for each in dis.get_instructions(code):
        if each.opname.count("_FAST") == 2:
            opnames = re.findall("(?:LOAD|STORE)_FAST", each.opname)
            for opname, name in zip(opnames, each.argval, strict=True):
                opcode = dis.opmap[opname]
                instructions.append(each._replace(opname=opname, opcode=opcode, argval=name))
        elif each.opname != "EXTENDED_ARG":
            instructions.append(each)
        elif each.is_jump_target:  # Where a branch ends must stay visible.
            instructions.append(each._replace(opname="NOP", opcode=dis.opmap["NOP"], arg=None))
    return instructions


def _use_at(
    instructions: list[dis.Instruction], at: int, arguments: dict[tuple[int, int], Recipient]
) -> _Use:
    steps, end = _steps_from(instructions, at + 1)
    return _Use(steps, arguments.get((at, end)))


def _steps_from(instructions: list[dis.Instruction], at: int) -> tuple[Steps, int]:
    """The attributes and constant keys taken from the value just loaded, and where they end."""
    steps = []
    while at + 1 < len(instructions):
        this, following = instructions[at], instructions[at + 1]
        is_subscript = following.opname in _SUBSCRIPTS or (
            following.opname == "BINARY_OP" and following.argrepr == "[]"
        )
        is_duplicated = this.opname == "DUP_TOP" or (this.opname, this.arg) == ("COPY", 1)
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            steps.append(this.argval)
            at += 1
        elif this.opname in ("STORE_ATTR", "DELETE_ATTR"):
            return (*steps, this.argval), at
        elif is_duplicated and following.opname == "LOAD_ATTR":  # This is `value.name += 1`.
            return (*steps, following.argval), at
        elif this.opname == "LOAD_CONST" and type(this.argval) is str and is_subscript:
            steps.append(this.argval)
            if following.opname in _SUBSCRIPTS[1:]:
                break
            at += 2
        else:
            break
    return tuple(steps), at


def _names_bound_by_import(instructions: list[dis.Instruction], at: int) -> dict[str, Any]:
    """For each name that this `import` statement binds, the module and the steps that it means."""
    level, from_names, module = (each.argval for each in instructions[at - 2 : at + 1])
    first, *submodules = module.split(".")
    bound, taken = {}, None
    for instruction in instructions[at + 1 :]:
        if instruction.opname == "IMPORT_FROM":
            taken = instruction.argval
        elif instruction.opname.startswith("STORE"):
            name = instruction.argval
            if not from_names:  # `import a.b` binds the package, and `import a.b as c` the module.
                return {name: (first, tuple(submodules) if taken else ())}
            bound[name] = "." * level + module, (taken,)
        elif from_names:
            break
    return bound
