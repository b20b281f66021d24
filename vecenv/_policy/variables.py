"""Finding the variables that a policy's code can read, and that pickle would not send.

Pickle sends the functions and classes of a module by name. A worker would then use its own, older
values of their variables.
"""

from __future__ import annotations

import enum
import functools
import os
import types
from collections.abc import Iterable
from typing import Any

from vecenv._reach import objects
from vecenv._reach.inventory import is_connection
from vecenv._reach.modules import is_importable
from vecenv._reach.names import Variable, variables_in, variables_named_by
from vecenv._reach.objects import Contents
from vecenv._reach.users_code import UsersCode, module_of
from vecenv._reach.walker import walk
from vecenv._script import SCRIPT, with_nested_code
from vecenv._sharing import is_tensor

Place = tuple[Any, str]
"""A variable's owner and its name. The owner is a class, a function, or a module's name.

A function also owns the variables in the closures of its decorators, as `cells_of` names them.
"""

_READERS_OF_ENVIRON = {"environ", "environb", "getenv", "getenvb", "expandvars", "expanduser"}


class PolicyVariables:
    """It is shown each piece of code that pickle meets, and gathers what that code can read."""

    def __init__(self, users_code: UsersCode) -> None:
        self.users_code = users_code
        self.values: dict[Place, Any] = {}
        self.code: dict[int, Any] = {}
        """By `id`, all the functions, classes and modules that it has met."""
        self.reads_environ = False
        self._read_by_name: set[int] = set()

    def meet(self, code: Any) -> None:
        if code is os.getenv:
            self.reads_environ = True
        if id(code) in self.code:
            return
        self.code[id(code)] = code
        if isinstance(code, types.ModuleType):  # An object holds it, and may use any part of it.
            self._add_variables(variables_in(module_of(code), (), self.users_code))
        elif isinstance(code, type):
            self._meet_class(code)
        elif type(code) is types.FunctionType and is_importable(code):
            self.look_inside(code)
        elif type(code) is types.FunctionType and self.users_code.defines(code):
            # It goes by value, and takes its own globals along. Other modules' are left to us.
            named = self._variables_named_by(code)
            self._add_variables(each for each in named if each.namespace is not code.__globals__)

    def _meet_class(self, cls: type) -> None:
        if not self.users_code.defines(cls):
            return
        if issubclass(cls, enum.Enum):  # Its members cannot change, but its methods read variables.
            for value in vars(cls).values():
                if type(value) in (types.FunctionType, property, staticmethod, classmethod):
                    self.look_inside(value)
            return
        for base in cls.__bases__:
            self.meet(base)
        goes_by_name = is_importable(cls)
        for name, value in vars(cls).items():
            if name == "_abc_impl" or (name.startswith("__") and not callable(value)):
                continue
            if goes_by_name and _is_method(value) and not self._was_assigned(name, value):
                if self.look_inside(value):
                    self._add((cls, name), value)
            else:
                # A worker may have its own copy of a class of the script. We replace even its
                # methods, because they would read the worker's copy of the script's variables.
                self._add((cls, name), value)

    def _was_assigned(self, name: str, method: Any) -> bool:
        """Whether it is a function of the user's that no `def` has put into its class."""
        function = method.__func__ if type(method) in (staticmethod, classmethod) else method
        if type(function) is not types.FunctionType or not self.users_code.defines(function):
            return False
        if module_of(function) in SCRIPT or function.__name__ == "<lambda>":
            return True
        # Any other function with no importable name may be a decorator's.
        return is_importable(function) and function.__qualname__.rpartition(".")[1:] != (".", name)

    def look_inside(self, code: Any) -> bool:
        """For a function or a method that goes by name, so that pickle never sees its parts.

        Returns whether one of its decorators is a cache, which must not stay the worker's own.
        """
        has_cache = False
        for _, part, _ in walk({"": code}, _parts_of_code):
            if type(part) is types.FunctionType and part.__closure__ and is_importable(part):
                self._add_closures(part)
            if type(part) is objects.CACHED:
                has_cache = True
            elif isinstance(part, type):
                self.meet(part)
            elif type(part) is types.FunctionType and self.users_code.defines(part):
                self._add_function(part)
            elif type(part) is types.FunctionType and module_of(part) == "functools":
                self._add_implementations(part)
        return has_cache

    def _add_implementations(self, function: types.FunctionType) -> None:
        """For a function under `functools.singledispatch`."""
        if id(function) not in self._read_by_name:
            self._read_by_name.add(id(function))
            for implementation in getattr(function, "registry", {}).values():
                self.look_inside(implementation)

    def _add_closures(self, function: types.FunctionType) -> None:
        """Under `functools.wraps` a decorator's function goes by name, and leaves its data here."""
        for name, (decorator, cell) in cells_of(function).items():
            if self.users_code.defines(decorator):
                for value in (objects.contents_of(cell) or Contents()).items:
                    if not objects.is_code(value):
                        self._add((function, name), value)

    def _add_function(self, function: types.FunctionType) -> None:
        if id(function) in self._read_by_name:
            return
        self._read_by_name.add(id(function))
        self.code.setdefault(id(function.__code__), function.__code__)
        self._add_variables(self._variables_named_by(function))
        if not is_importable(function):
            return
        for name, value in vars(function).items():
            if not name.startswith("__"):
                self._add((function, name), value)
        # A default may be an array of weights, or a sentinel that must stay the variable it is.
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not all(map(objects.is_value, defaults)):
            self._add((function, "__defaults__"), function.__defaults__)
            self._add((function, "__kwdefaults__"), function.__kwdefaults__)

    def _variables_named_by(self, function: types.FunctionType) -> Iterable[Variable]:
        if _names_environ(function.__code__):
            self.reads_environ = True
        return variables_named_by(function, self.users_code)

    def _add_variables(self, variables: Iterable[Variable]) -> None:
        for namespace, name, _ in variables:
            if name in namespace and not name.startswith("__"):
                self._add((namespace["__name__"], name), namespace[name])

    def _add(self, place: Place, value: Any) -> None:
        if place in self.values:
            return
        is_array = is_tensor(value) or hasattr(type(value), "__array__")
        if is_connection(value) and not is_array:
            return  # Each worker uses its own locks, loggers and files.
        if type(value) is not types.MemberDescriptorType:  # That stands for one of `__slots__`.
            self.values[place] = value


@functools.lru_cache(maxsize=4096)
def _names_environ(code: types.CodeType) -> bool:
    return any(_READERS_OF_ENVIRON.intersection(each.co_names) for each in with_nested_code(code))


def _is_method(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _parts_of_code(value: Any) -> Contents | None:
    """Leads through decorators to the function beneath them, and into no data."""
    if not (_is_method(value) or type(value) is types.CellType):
        return None
    # The decorators of `functools` keep their function in an attribute.
    return objects.contents_of(value) or Contents(dict(getattr(value, "__dict__", {})))


def cells_of(function: Any) -> dict[str, tuple[types.FunctionType, types.CellType]]:
    """Each cell of a decorated function with its layer, under a name that no attribute has."""
    layers, cells, prefix = [], {}, ""
    while type(function) is types.FunctionType and function not in layers:
        layers.append(function)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            cells[f"{prefix}<closure>.{name}"] = function, cell
        function, prefix = vars(function).get("__wrapped__"), f"{prefix}__wrapped__."
    return cells


def name_of(place: Place) -> str:
    owner, name = place
    return f"{owner if isinstance(owner, str) else owner.__name__}.{name}"
