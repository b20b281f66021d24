"""Finding what some envs use from outside, as a graph of nodes. Nothing is pickled here.

`__init__.py` explains nodes, records, leaves and roots. A *step* is an attribute or a key, and a
*use* is the steps that code takes from an object: `("a", "b")` for `args.a.b`. A record gets only
the fields that are used, so that a setting which no env reads cannot refuse a load.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import inspect
import os
import types
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from vecenv._checkpoint.capture import definitions, fields
from vecenv._checkpoint.capture.exclusions import Exclusions
from vecenv._checkpoint.capture.fields import ABSENT, Step, Variables, fields_of, name_of_step
from vecenv._checkpoint.outside import process as live
from vecenv._checkpoint.outside.held import Held, step_named
from vecenv._checkpoint.outside.process import Node, Process, Root
from vecenv._generators import is_generator
from vecenv._reach import objects
from vecenv._reach.modules import namespace_of
from vecenv._reach.names import Steps, Variable, uses_of_local, variables_in, variables_named_by
from vecenv._reach.users_code import module_of
from vecenv._script import SCRIPT

_MOST_FIELDS_IN_A_DICT, _DEEPEST_RECORD = 1000, 12
"""Beyond these, an object is compared as a whole. That changes only how a difference is named."""
_SET_BY_IMPORT = ("__file__", "__name__", "__package__", "__path__", "__spec__", "__doc__")
_CACHES_OF_PICTURES = {("minigrid.core.grid", "tile_cache")}


class Survey:
    """Builds the graph. It follows the envs' code first, and then their factories."""

    def __init__(self, process: Process, exclusions: Exclusions) -> None:
        self.nodes: list[Node] = []
        self.objects: list[Any] = []
        """The live object of each node."""
        self.roots: list[tuple[Root, str, int]] = []
        """Each with its name in a dotted path, and its node."""
        self.numbers: dict[int, int] = {}
        self.used_by_envs: set[int] = set()
        """The nodes that do more than help a factory to build its env."""
        self.builders: dict[int, types.FunctionType] = {}
        """By node, the user's functions that do no more than that."""
        self.held = Held(process, exclusions)
        self._process, self._exclusions = process, exclusions
        self._users_code = process.users_code
        self._uses = collections.deque[tuple[int, Steps]]()
        self._leaves = collections.deque[int]()
        self._done: dict[Any, Any] = {}
        self._depths: list[int] = []
        self._fields: dict[int, dict[Step, Any]] = {}
        self._is_in_factories = False

        for member, own in process.layers.items():
            for path, layer in own.items():
                if self._is_users_class(type(layer)):
                    self._add_root(("class", member, path), type(layer).__name__, type(layer))
            if process.given_to(member).namespace:
                self._add_root(("given", member), "", process.given_to(member))
        for code in (*process.classes, *self.held.code.values()):
            self._meet_code(code)
        self._finish()
        self._is_in_factories = True
        for member in process.envs:
            factory = process.factories[member]
            is_instance = not (objects.is_code(factory) or type(factory) is functools.partial)
            steps = ("__call__",) if is_instance and not fields.is_method(factory) else ()
            name = factory.__name__ if isinstance(factory, type) else ""
            node = self.nodes[self._add_root(("factory", member), name, factory, steps)]
            if type(factory) in (types.FunctionType, functools.partial):
                values = fields_of(factory).items()
                node["positions"] = [
                    step for step, v in values if not live.is_definition(factory, step, v)
                ]
                node["callee"] = live.type_of(live.callee_of(factory))
        self._finish()
        self._mark_excluded()

    def _finish(self) -> None:
        """Leaves come last, so that the time is not spent on one that turns out to be excluded."""
        while self._uses or self._leaves:
            if self._uses:
                self._use(*self._uses.popleft())
            else:
                self._open_leaf(self._leaves.popleft())

    def _is_first(self, *key: Any, keep: Any = None) -> bool:
        if key in self._done:
            return False
        self._done[key] = keep  # Kept alive, so that no other object gets the `id` in the key.
        return True

    # Nodes

    def _add_root(self, root: Root, name: str, value: Any, steps: Steps = ()) -> int:
        number = self._add(value, name, depth=0)
        if self._is_first("root", root):
            self.roots.append((root, name, number))
            self._exclusions.note(None, name, value)
        self._uses.append((number, steps))
        return number

    def _add(self, value: Any, label: str, depth: int) -> int:
        if id(value) in self.numbers:
            return self.numbers[id(value)]
        number = len(self.nodes)
        node: Node = {"type": live.type_of(value), "label": label, "shown": live.shown(value)}
        self.nodes.append(node)
        self.objects.append(value)
        self._depths.append(depth)
        if not objects.is_value(value):
            self.numbers[id(value)] = number
        uses = self.held.uses_of(value)
        if uses or not self._is_in_factories:
            self.used_by_envs.add(number)
        is_used = number in self.used_by_envs or id(value) in self.held.code
        if is_used and (code := live.code_of_lambda(value)):
            node["lambda"] = code
        if self._process.stays(value):
            node["stays"] = True
            if id(value) in self._process.places:
                node["layer"] = self._process.places[id(value)]
        elif self._is_record(value, depth):
            node |= {"fields": {}, "code": {}, "ignored": set(), "is_whole": False}
            self._fields[number] = fields_of(value)
            self._uses += [(number, steps) for steps in uses]
        else:
            self._leaves.append(number)
        return number

    def _is_record(self, value: Any, depth: int) -> bool:
        kind = type(value)
        if issubclass(kind, type):
            return self._is_users_class(value)
        if kind is types.FunctionType:
            is_closure = bool(value.__closure__) or "<" in value.__qualname__
            return is_closure or self._users_code.defines(value)
        if kind in (Variables, functools.partial) or fields.is_method(value):
            return True
        if live.wrapped_by(value) is not None:
            return True
        if objects.is_value(value) or depth > _DEEPEST_RECORD or kind in (list, tuple):
            return False
        if issubclass(kind, dict):
            return _is_small(value) and set(map(type, dict.keys(value))) <= {str}
        if issubclass(kind, (list, tuple, set, frozenset, collections.deque)):
            return False
        contents = None if hasattr(kind, "__array__") else objects.contents_of(value)
        if contents is None or contents.data is not None or contents.fixed:
            return False
        return kind.__name__ != "ListConfig" and kind is not types.CellType

    def _is_users_class(self, cls: type) -> bool:
        return any(map(self._users_code.defines, cls.__mro__))

    def _open_leaf(self, number: int) -> None:
        node, value = self.nodes[number], self.objects[number]
        if id(value) in self._exclusions.objects:
            return
        if self._process.cannot_be_pickled(value):
            node["stays"] = True
            return
        inventory = self._process.inventory(value)
        node["digest"] = inventory.digest
        if _is_undrawn(value):
            node["is_undrawn"] = True
        # For a module, `_add_field` has already added the variables that are used.
        if not issubclass(type(value), types.ModuleType):
            for code in inventory.code.values():
                self._meet_code(code)

    def _mark_excluded(self) -> None:
        for node, value in zip(self.nodes, self.objects, strict=True):
            if id(value) in self._exclusions.objects:
                for key in node.keys() - {"type", "label", "shown"}:
                    del node[key]
                node |= {"stays": True, "is_excluded": True}
            for step, part in list(node.get("fields", {}).items()):
                if self._exclusions.covers(value, step):
                    node["ignored"].add(step)
                    if part is None or id(self.objects[part]) not in self._exclusions.objects:
                        del node["fields"][step]  # No pickle refers to it, so it needs no copy.

    # Fields

    def _use(self, number: int, steps: Steps) -> None:
        """The code needs this part of a node. With no steps, that is all of it."""
        node, value = self.nodes[number], self.objects[number]
        if "fields" not in node or id(value) in self._exclusions.objects:
            return
        if not self._is_first("use", number, steps):
            return
        if type(value) is Variables and steps:
            self._add_field(number, steps[0], [steps[1:]])
        elif self._is_librarys_decorator(value):
            self._add_field(number, "__wrapped__")
            if type(value) is objects.CACHED and any(map(is_generator, live.held_by_cache(value))):
                node["problem"] = "its cache holds a random generator"
        elif not (steps and self._use_part(number, steps)):
            self._use_all(number)

    def _is_librarys_decorator(self, value: Any) -> bool:
        code = value if type(value) is types.FunctionType else type(value)
        return live.wrapped_by(value) is not None and not self._users_code.defines(code)

    def _use_part(self, number: int, steps: Steps) -> bool:
        """Returns False if the first step is no plain field or method, so all may be needed."""
        value, name = self.objects[number], steps[0]
        if type(value) in (types.FunctionType, functools.partial) or fields.is_method(value):
            return False
        if isinstance(value, type):
            if type(inspect.getattr_static(value, name, None)) is classmethod:
                return False
            if name not in self._fields[number]:
                bases = [base for base in value.__bases__ if _has_member(base, name)]
                for base in bases[:1]:
                    self._add_field(number, f"base {base.__name__}", [steps])
                    self._add_field(number, name)  # A subclass may get a value of its own.
                return bool(bases)
        if (step := step_named(value, name)) is not ABSENT:
            self._add_field(number, step, [steps[1:]])
            return True
        kind: Any = type(value)
        member = inspect.getattr_static(kind, name, ABSENT)
        method = member.fget if type(member) is property else member
        if type(method) is types.FunctionType and self._users_code.defines(method):
            self._uses += [(number, own) for own in _uses_of_self(method)]
        elif member is ABSENT or hasattr(type(member), "__get__"):
            return False
        else:
            self._add_field(number, name)  # The class has this field, and the object may get it.
        self._add_field(number, "__class__", [steps])
        return True

    def _use_all(self, number: int) -> None:
        node, value = self.nodes[number], self.objects[number]
        if not self._is_first("all", number):
            return
        # Python fills an enum's class with tables of its own, which differ between its versions.
        node["is_whole"] = not (isinstance(value, type) and issubclass(value, enum.Enum))
        for step, part in list(self._fields[number].items()):
            if _is_written_by_dataclass(value, part):
                continue  # Its closure is Python's own, and differs between versions too.
            if node["is_whole"] or live.is_definition(value, step, part):
                self._add_field(number, step, _uses_by_holder(value, step))
        if type(value) is types.FunctionType:
            self._follow_variables(value, number)
            if self._is_in_factories and self._users_code.defines(value):
                self.builders[number] = value
        elif not isinstance(value, type):
            self._add_field(number, "__class__")
        if isinstance(value, dict):
            node["order"] = objects.keys_of(value)
        if isinstance(value, collections.defaultdict) and objects.is_code(value.default_factory):
            self._meet_code(value.default_factory)

    def _add_field(self, number: int, step: Step, uses: list[Steps] | None = None) -> None:
        node, holder = self.nodes[number], self.objects[number]
        value = self._process.field_at(holder, self._fields[number], step)
        uses = [()] if uses is None else uses
        self._exclusions.note(holder, step, value)
        if issubclass(type(value), types.ModuleType) and type(holder) is not Variables:
            for steps in uses:
                self._add_variables(variables_in(module_of(value), steps, self._users_code))
        is_code = step == "__globals__" or live.is_definition(holder, step, value)
        if is_code and not (step == "__globals__" or self._is_record(value, 0)):
            return
        if not is_code and (not uses or self._does_not_count(holder, step, value)):
            if step not in node["fields"]:
                node["ignored"].add(step)
            return
        known = node["code" if is_code else "fields"]
        if step not in known:
            label = label_of(node["label"], step, value)
            depth = 0 if is_code else self._depths[number] + 1
            known[step] = None if value is ABSENT else self._add(value, label, depth)
        if known[step] is not None and step != "__globals__":
            self._uses += [(known[step], steps) for steps in uses]

    def _does_not_count(self, holder: Any, step: Step, value: Any) -> bool:
        if type(holder) is Variables and step in _SET_BY_IMPORT:
            return True
        if isinstance(holder, type):
            return (holder.__module__, step) in _CACHES_OF_PICTURES
        if not self._is_in_factories:
            return False
        if issubclass(type(value), (gymnasium.Env, EzPickle)):  # The factory returns or copies it.
            return not (id(value) in self._process.places and self.held.has(holder))
        is_text = issubclass(type(value), (str, bytes, os.PathLike))
        return is_text and not isinstance(value, enum.Enum) and not self.held.contains_text(value)

    # Code

    def _meet_code(self, code: Any) -> None:
        """For code that was found inside an object, and so has no field that leads to it."""
        if not self._is_first("code", id(code), keep=code):
            return
        kind = type(code)
        if issubclass(kind, types.ModuleType):
            self._add_variables(variables_in(module_of(code), (), self._users_code))
        elif self._is_record(code, 0):
            module, name = code.__module__, getattr(code, "__qualname__", "")
            module = "__main__" if module in SCRIPT else module
            if definitions.look_up(namespace_of(module), name) is code:
                self._add_root(("definition", module, name), name, code)
            elif id(code) not in self.numbers:
                self._meet_nameless(code)

    def _meet_nameless(self, code: Any) -> None:
        """Code that an env has made is saved with the env, but the globals it names are outside."""
        if type(code) is types.FunctionType:
            self._follow_variables(code, None)
        for part in fields_of(code).values():
            if live.is_code_or_wraps_it(part):
                self._meet_code(part)

    def _follow_variables(self, function: types.FunctionType, number: int | None) -> None:
        if not self._users_code.defines(function):
            return
        for variable in variables_named_by(function, self._users_code):
            if definitions.home_of(variable.namespace):
                self._add_variables([variable])
            elif number is not None:  # Its globals are no module's, as under `exec` or a profiler.
                self._add_field(number, "__globals__")
                own = self.nodes[number]["code"]["__globals__"]
                self._uses.append((own, (variable.name, *variable.steps)))

    def _add_variables(self, variables: list[Variable]) -> None:
        for namespace, name, steps in variables:
            if module := definitions.home_of(namespace):
                label = "" if module == "__main__" else module
                holder = self._process.variables(namespace)
                self._add_root(("module", module), label, holder, (name, *steps))


def label_of(holder: str, step: Step, value: Any) -> str:
    """The dotted path of a field, as the user would write it."""
    name = name_of_step(step)
    if name == "__globals__":
        return ""
    if name == "__class__" or (type(step) is str and name.startswith("base ")):
        return str(getattr(value, "__name__", name))
    if name in ("__func__", "__wrapped__", "fget", "fset", "fdel"):
        return holder
    name = "self" if name == "__self__" else name.removeprefix("__default_of_")
    return f"{holder}.{name}" if holder else name


def _is_small(mapping: dict[Any, Any]) -> bool:
    """Whether it has few fields, nested dicts included. Other objects in it count as five each."""
    count, pending = 0, [mapping]
    for each in pending:
        count += len(each)
        if count > _MOST_FIELDS_IN_A_DICT:
            return False
        for value in dict.values(each):
            if type(value) is dict:
                pending.append(value)
            elif not objects.is_value(value):
                count += 4
    return count <= _MOST_FIELDS_IN_A_DICT


def _is_written_by_dataclass(holder: Any, part: Any) -> bool:
    if not (isinstance(holder, type) and dataclasses.is_dataclass(holder)):
        return False
    if type(part) is not types.FunctionType or part.__code__.co_filename != "<string>":
        return False
    return part.__name__ in ("__init__", "__setattr__", "__delattr__")


def _is_undrawn(value: Any) -> bool:
    """Whether it is a NumPy generator that is still in the state which its seed gave."""
    if type(value) is not np.random.Generator or type(value.bit_generator) is not np.random.PCG64:
        return False
    seed: Any = value.bit_generator.seed_seq
    return seed is not None and value.bit_generator.state == np.random.PCG64(seed).state


def _has_member(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__)


def _uses_of_self(method: types.FunctionType) -> list[Steps]:
    parameters = fields.parameters_of(method)
    return uses_of_local(method, parameters[0]) if parameters else [()]


def _uses_by_holder(holder: Any, step: Step) -> list[Steps]:
    """Where code holds a value for its own use, it may need only some of that value's fields."""
    function = holder
    if type(holder) in (functools.partial, types.MethodType):
        function = fields_of(holder)["__func__"]
    if type(function) is not types.FunctionType:
        return [()]
    if step == "__self__":
        return _uses_of_self(function)
    code = function.__code__
    named = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] + code.co_freevars
    return uses_of_local(function, step) if step in named else [()]
