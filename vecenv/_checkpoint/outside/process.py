"""The live side of a comparison: one process's envs, factories and modules."""

from __future__ import annotations

import collections
import functools
import gc
import importlib
import io
import logging
import pickle
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Env, Space
from gymnasium.vector import VectorEnv

from vecenv._checkpoint.capture import definitions, fields, layers, mujoco
from vecenv._checkpoint.capture.fields import ABSENT, Step, Variables
from vecenv._engine import Pool
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach import objects
from vecenv._reach.inventory import Inventory, digest, is_connection
from vecenv._reach.modules import namespace_of
from vecenv._reach.sharing import shared_parts
from vecenv._reach.users_code import UsersCode
from vecenv._reach.walker import walk
from vecenv._script import Namespace, with_nested_code
from vecenv._sharing import is_tensor, package_of

Node = dict[str, Any]
Root = tuple[Any, ...]

_LONGEST_TEXT_TO_SHOW = 60


class Process:
    """All three are by the env's number. The caller of workers has factories, and no envs."""

    def __init__(
        self,
        envs: Mapping[int, Any],
        factories: Any,
        given: Mapping[int, dict[str, Any]],
        is_worker: bool,
    ) -> None:
        self.envs, self.factories, self.is_worker = envs, factories, is_worker
        self.layers = {member: layers.find_layers(env) for member, env in envs.items()}
        self.places = {
            id(layer): (member, path)
            for member, own in self.layers.items()
            for path, layer in own.items()
        }
        """By its `id`, each layer's env and path."""
        self.own_objects: dict[int, Any] = {}
        """By `id`, the layers and their MuJoCo structs, which are never outside."""
        self.inner_envs: list[Any] = []
        """Those of inner vector envs in this process, whose code uses its variables too."""
        every_layer = [layer for own in self.layers.values() for layer in own.values()]
        for layer in every_layer:  # It grows meanwhile.
            self.own_objects[id(layer)] = layer
            for value in getattr(layer, "__dict__", {}).values():
                if mujoco.is_struct(value):
                    self.own_objects[id(value)] = value
                elif issubclass(type(value), Pool) and not value.backend.isolates:
                    self.inner_envs += value.envs
                    for env in value.envs:
                        every_layer += layers.find_layers(env).values()
        self.classes = list(dict.fromkeys(map(type, every_layer)))
        self.users_code = UsersCode(self.classes)
        self._given = given
        self._variables: dict[Any, Variables] = {}
        self._inventories: dict[int, tuple[Inventory, Any]] = {}
        self._pickles: dict[int, tuple[bytes | None, Any]] = {}
        self._without_connections: dict[int, Any] = {}

    def variables(self, namespace: Namespace) -> Variables:
        return self._variables.setdefault(id(namespace), Variables(namespace))

    def given_to(self, member: int) -> Variables:
        """What `set_attr` gave, if the env still holds it. A worker's mere copies are its own."""
        if ("given", member) not in self._variables:
            given = {}
            for name, value in self._given.get(member, {}).items():
                if not objects.is_value(value) and (not self.is_worker or shared_parts(value)):
                    given[name] = value
            if given and member in self.layers:
                attributes = [*map(layers.state_attributes, self.layers[member].values())]
                held = Inventory(attributes, self.own_objects, with_digest=False).numbers
                given = {name: value for name, value in given.items() if id(value) in held}
            self._variables["given", member] = Variables(given)
        return self._variables["given", member]

    def find(self, root: Root, member: int | None) -> Any:
        """The object at a root, or `ABSENT`. `member` is the env here that the root belongs to."""
        match root:
            case "module", name:
                namespace = _imported(name)
                return self.variables(namespace) if namespace else ABSENT
            case "definition", module, name:
                found = definitions.look_up(_imported(module), name)
                return ABSENT if found is None else found
            case "factory", _ if member is not None:
                return self.factories[member]
            case "given", _ if member is not None:
                return self.given_to(member)
            case "class", _, path if member in self.layers and path in self.layers[member]:
                return type(self.layers[member][path])
        return ABSENT

    def field_at(self, holder: Any, live_fields: dict[Step, Any], step: Step) -> Any:
        """Some steps that only lead to code are none of an object's fields."""
        if step == "__class__" and step not in live_fields:
            return type(holder)
        if step == "__globals__" and type(holder) is types.FunctionType:
            return self.variables(holder.__globals__)
        return live_fields.get(step, ABSENT)

    def inventory(self, value: Any) -> Inventory:
        if id(value) not in self._inventories:
            self._inventories[id(value)] = Inventory(value, self.own_objects), value
        return self._inventories[id(value)][0]

    def plain_pickle(self, value: Any) -> bytes | None:
        """What a save would store for it, if it is made of builtin containers and scalars alone."""
        if id(value) not in self._pickles:
            file = io.BytesIO()
            pickler = _BuiltinsPickler(file, 4)
            try:
                pickler.dump([])  # This is the list of the classes in it.
                pickler.dump((fields.payload_of(value, has_blank=True), {}))
                self._pickles[id(value)] = file.getvalue(), value
            except (TypeError, RecursionError):
                self._pickles[id(value)] = None, value
        return self._pickles[id(value)][0]

    def stays(self, value: Any) -> bool:
        """Whether it is no data: an env here, a vector env, a connection, or a library's handle."""
        kind = type(value)
        if objects.is_value(value) or objects.is_code(value) or kind in (dict, list, tuple):
            return False
        is_ours = package_of(kind) == "vecenv" and kind is not Variables
        if is_ours or id(value) in self.own_objects or issubclass(kind, VectorEnv):
            return True
        is_registry = package_of(kind) in ("weakref", "_weakrefset")  # It keeps nothing alive.
        return is_registry or is_connection(value) or self._is_handle(value)

    def _is_handle(self, value: Any) -> bool:
        """A library's object with a file or a thread inside, and no array: a writer, for one."""
        kind = type(value)
        is_records = kind is Variables or package_of(kind) in sys.stdlib_module_names
        if is_records or issubclass(kind, dict) or self.users_code.defines(kind):
            return False
        if id(value) in self._without_connections:
            return False
        parts = Inventory(value, self.own_objects, with_digest=False).objects
        if any(is_connection(part) and not isinstance(part, logging.Logger) for part in parts):
            return not any(isinstance(part, np.ndarray) or is_tensor(part) for part in parts)
        self._without_connections.update(zip(map(id, parts), parts, strict=True))
        return False

    def cannot_be_pickled(self, value: Any) -> bool:
        return any(part is value for part in self.inventory(value).unpicklable)


class _BuiltinsPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        raise TypeError("pickling this could run the user's code")


def callee_of(factory: Any) -> Any:
    while type(factory) in (functools.partial, types.MethodType):
        factory = fields.fields_of(factory)["__func__"]
    return factory if objects.is_code(factory) else type(factory)


def _imported(module: str) -> Namespace:
    """The envs may have imported a module that this process has had no need of yet."""
    if not namespace_of(module):
        try:
            importlib.import_module(module)
        except Exception as error:
            pass_on_interrupt(error)
    return namespace_of(module)


def is_running_iterator(value: Any) -> bool:
    """Of an object that cannot be pickled: whether it has a position that would be lost."""
    if issubclass(type(value), io.IOBase):
        return not (value.closed or value.writable() or value is sys.stdin)
    return hasattr(type(value), "__next__")


def held_by_cache(function: Any) -> list[Any]:
    """Its results, and what they hold. Not its arguments, such as the `self` of a method."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    tables = [part for part in parts if type(part) is dict]
    skipped = {id(key) for table in tables for key in table}.union(map(id, tables))
    results = [part for part in parts if id(part) not in skipped]
    results += [result for table in tables for result in table.values()]
    return [part for _, part, _ in walk({"": results}, _contents_of_result)]


def _contents_of_result(value: Any) -> objects.Contents | None:
    """An env saves its own generator. A space has one too, and PettingZoo caches its spaces."""
    if objects.is_code(value) or issubclass(type(value), (Env, Space)):
        return None
    return objects.contents_of(value)


def type_of(value: Any) -> str:
    """What two objects must have in common to be compared by their fields, or filled in place."""
    kind = type(value)
    if issubclass(kind, (type, types.FunctionType)):
        return f"{'class' if isinstance(value, type) else kind.__name__} {value.__name__}"
    if kind in (functools.partial, types.MethodType):
        return f"{kind.__name__} {objects.name_of_code(callee_of(value))}"
    if issubclass(kind, collections.deque):
        return f"{kind.__name__} of at most {value.maxlen}"
    if issubclass(kind, collections.defaultdict):
        return f"{kind.__name__} of {objects.name_of_code(value.default_factory)}"
    return kind.__name__


def code_of_lambda(value: Any) -> str | None:
    """A digest that tells one lambda from another, wherever in its file it stands."""
    if type(value) is not types.FunctionType or value.__name__ != "<lambda>":
        return None
    codes = with_nested_code(value.__code__)
    return digest([(code.co_code, code.co_names, code.co_consts) for code in codes])


def shown(value: Any) -> str:
    """For a message."""
    if value is ABSENT:
        return "not set"
    if objects.is_code(value):
        return objects.name_of_code(value)
    kind = type(value)
    is_short = kind in (list, tuple, dict) and len(value) <= 8
    items = [*value, *value.values()] if is_short and kind is dict else value
    if objects.is_value(value) or (is_short and all(map(objects.is_value, items))):
        text = repr(value[: 2 * _LONGEST_TEXT_TO_SHOW] if kind in (str, bytes) else value)
        return text if len(text) <= _LONGEST_TEXT_TO_SHOW else f"{text[:_LONGEST_TEXT_TO_SHOW]}..."
    if kind in (list, tuple, dict, set):
        return f"a {kind.__name__} of {len(value)}"
    if kind is np.ndarray:
        return f"an array of shape {value.shape}"
    return f"{'an' if kind.__name__[0] in 'aeiouAEIO' else 'a'} {kind.__name__}"


def is_definition(holder: Any, step: Step, value: Any) -> bool:
    """Whether a field is only where `def`, `class` or `import` has put some code."""
    name = fields.name_of_step(step)
    is_namespace = type(holder) in (Variables, functools.partial) or is_code_or_wraps_it(holder)
    if not is_namespace:
        return bool(step == "__class__")
    if issubclass(type(value), types.ModuleType):
        module = objects.name_of_code(value)
        return name == module.rpartition(".")[2] or not UsersCode().has_module(module)
    if type(value) is types.MethodType or not is_code_or_wraps_it(value):
        return False
    if name.startswith(("__", "base ")) or name in ("fget", "fset", "fdel"):
        return True
    if type(value) in (staticmethod, classmethod):
        value = value.__func__
    return fields.is_method(value) or objects.name_of_code(value) == name


def is_code_or_wraps_it(value: Any) -> bool:
    if objects.is_value(value):
        return False
    if type(value) in objects.METHODS_IN_C:
        return objects.contents_of(value) is None
    return objects.is_code(value) or fields.is_method(value) or wrapped_by(value) is not None


def wrapped_by(value: Any) -> Any:
    """The function inside a decorator's object, such as that of `functools.cache`. Else None."""
    kind = type(value)
    if issubclass(kind, type) or not kind.__dictoffset__ or not callable(value):
        return None
    return object.__getattribute__(value, "__dict__").get("__wrapped__")
