"""Looking inside ordinary objects, one level at a time, and putting their contents back in place.

This runs no `__getstate__`, property or `__setattr__` of the user's.
"""

from __future__ import annotations

import array
import collections
import contextlib
import datetime
import decimal
import enum
import fractions
import functools
import itertools
import pathlib
import re
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from vecenv import _generators as generators
from vecenv._data.values import Array, owner_of
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach.users_code import UsersCode
from vecenv._sharing import is_shared_on_purpose, is_tensor, package_of

Path = tuple[Any, ...]
"""A root's name, and then steps: attribute names, and keys or indices each in a tuple of one."""

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_VALUES = (
    *(*SCALARS, range, slice, np.generic, np.dtype, enum.Enum, pathlib.PurePath, re.Pattern),
    *(datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, fractions.Fraction),
)
CACHED = type(functools.cache(len))
"""Of a function under `functools.cache` or `lru_cache`."""
METHODS_IN_C = (types.BuiltinMethodType, types.MethodWrapperType)
_CODE = (types.ModuleType, types.CodeType, *METHODS_IN_C, np.ufunc)
_CACHES = {
    "networkx": ("__networkx_cache__",),
    "scipy": ("_has_canonical_format", "_has_sorted_indices"),
}
_PLAIN_RECORDS = ("Namespace", "SimpleNamespace", "UserDict", "UserList", "ChainMap")


class Contents(NamedTuple):
    """What one object holds. It is a shallow copy, but for `data`."""

    attributes: dict[str, Any] = {}
    items: list[Any] = []
    """A dict's keys and values alternate."""
    data: Any = None
    """An array that views its numbers, or a generator's state."""
    fixed: dict[str, Any] = {}
    """Parts that cannot be replaced, such as the cells of a function."""


def is_value(value: Any) -> bool:
    """Whether it cannot change, so that any copy is as good."""
    return type(value) not in (dict, list, tuple) and issubclass(type(value), _VALUES)


def is_code(value: Any) -> bool:
    kind = type(value)
    is_cythons = kind.__name__ in ("cython_function_or_method", "fused_cython_function")
    return is_cythons or issubclass(kind, (type, types.FunctionType, *_CODE))


def name_of_code(code: Any) -> str:
    """Not its qualified name, of which a copy in another process may have lost the start."""
    if issubclass(type(code), types.ModuleType):  # Asking a lazy module would import it.
        return str(object.__getattribute__(code, "__dict__").get("__name__"))
    return str(getattr(code, "__name__", type(code).__name__))


def contents_of(value: Any) -> Contents | None:
    """None for a value, a class or a module, and for an object that we cannot see into."""
    kind = type(value)
    if kind is dict:
        return Contents(items=_flat(value))
    if kind in (list, tuple, set, frozenset):
        return Contents(items=list(value))
    if kind in METHODS_IN_C and not is_code(value.__self__) and value.__self__ is not None:
        return Contents(fixed={"__self__": value.__self__})
    if issubclass(kind, (type, *_VALUES, *_CODE)) or is_shared_on_purpose(value):
        return None
    if kind is types.FunctionType:
        return _of_function(value)
    if kind is types.CellType:
        with contextlib.suppress(ValueError):  # It is empty.
            return Contents(items=[value.cell_contents])
        return Contents()
    if kind is functools.partial:
        arguments = {f"argument {at}": each for at, each in enumerate(value.args)}
        return Contents(fixed={"func": value.func, **arguments, **value.keywords})
    if kind in (types.MethodType, staticmethod, classmethod, property):
        names = ("__func__", "__self__", "fget", "fset")
        return Contents(fixed={n: getattr(value, n) for n in names if hasattr(value, n)})
    if generators.is_generator(value):
        is_global = generators.global_source(value)
        return None if is_global else Contents(data=generators.state_of(value))
    if issubclass(kind, np.ndarray):
        return _of_array(value)
    if issubclass(kind, bytearray | array.array):
        return Contents(data=np.frombuffer(value, np.uint8))
    if is_tensor(value):
        return _of_tensor(value)
    return None if is_code(value) else _of_instance(value)


def keys_of(mapping: dict[Any, Any]) -> list[Any]:
    """A subclass's `__iter__` may give something else, as that of SciPy's `dok_matrix` does."""
    return _flat(mapping)[::2]


def _flat(mapping: Any) -> list[Any]:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    return list(itertools.chain.from_iterable(list(base.items(mapping))))


def _of_function(function: types.FunctionType) -> Contents:
    fixed: dict[str, Any] = dict(
        zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    )
    fixed |= {f"default {at}": each for at, each in enumerate(function.__defaults__ or ())}
    return Contents(dict(vars(function)), fixed=fixed | (function.__kwdefaults__ or {}))


def _of_array(value: Array) -> Contents:
    if (owner := owner_of(value)) is not value:
        return Contents(fixed={"base": owner})
    plain = np.ndarray.view(value, np.ndarray)
    return Contents(items=list(plain.flat)) if value.dtype == object else Contents(data=plain)


def _of_tensor(tensor: Any) -> Contents | None:
    """A tensor on a GPU is left alone: in a forked worker, even reading it would fail."""
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_quantized:
        return None
    with contextlib.suppress(RuntimeError, ValueError, BufferError):  # It is lazy, or conjugated.
        plain = tensor.detach()
        plain = plain.view(torch.int16) if plain.dtype is torch.bfloat16 else plain
        # After `numpy()` a tensor can never be resized. An old NumPy has no other writable view.
        view = np.from_dlpack(plain)
        return Contents(data=view if view.flags.writeable else plain.numpy())
    return None


def _of_instance(value: Any) -> Contents | None:
    kind: Any = type(value)
    if is_omegaconf(kind):
        return _of_omegaconf(value)
    if issubclass(kind, dict):
        items = _flat(value)
    elif base := _sequence_base(kind):
        items = list(base.__iter__(value))
    elif _is_opaque(kind):
        return None
    else:
        items = []
    attributes = attributes_of(value)
    for name in _caches_of(kind):
        attributes.pop(name, None)
    return Contents(attributes, items)


@functools.lru_cache(maxsize=1024)
def _caches_of(kind: type) -> list[str]:
    """The attributes that a library sets when such an object is merely read."""
    names = list(_CACHES.get(package_of(kind), ()))
    for cls in kind.__mro__:
        own = [name for name, part in vars(cls).items() if type(part) is functools.cached_property]
        if own and not UsersCode().defines(cls):
            names += own
    return names


def is_omegaconf(kind: type) -> bool:
    return kind.__name__ in ("DictConfig", "ListConfig") and package_of(kind) == "omegaconf"


def _of_omegaconf(config: Any) -> Contents:
    """Hydra's configs hold their values deep inside, and a value may be a reference to another."""
    content, values = vars(config)["_content"], {}
    if not isinstance(content, (dict, list)):
        return Contents(fixed={"content": content})
    for key in content if isinstance(content, dict) else range(len(content)):
        try:
            values[key] = config[key]
        except Exception as error:  # It is missing, or its resolver is.
            pass_on_interrupt(error)
            values[key] = str(content[key])
    if isinstance(content, list):
        return Contents(items=list(values.values()))
    return Contents({str(key): value for key, value in values.items()})


@functools.lru_cache(maxsize=1024)
def has_only_a_dict(kind: Any) -> bool:
    """Whether the `__dict__` of such an object is all its contents, as for most dataclasses."""
    is_special = issubclass(kind, (dict, functools.partial, types.FunctionType, staticmethod))
    is_special = is_special or issubclass(kind, (classmethod, type)) or is_omegaconf(kind)
    is_container = _sequence_base(kind) or hasattr(kind, "__array__")
    has_hooks = kind.__getattribute__ is not object.__getattribute__ or _caches_of(kind)
    return bool(kind.__dictoffset__) and not (
        is_special or is_container or has_hooks or _slots(kind)
    )


def _sequence_base(kind: type) -> Any:
    bases = (list, tuple, set, frozenset, collections.deque)
    return next((base for base in bases if issubclass(kind, base)), None)


@functools.lru_cache(maxsize=1024)
def _is_opaque(kind: type) -> bool:
    """Whether its attributes are not all of its state, or are none of our business."""
    if not (package := package_of(kind)):
        return True
    if native_base(kind) not in (object, types.SimpleNamespace):
        return True  # That base keeps state of its own, as SciPy's `cKDTree` does for `KDTree`.
    if UsersCode().defines(kind) or kind.__name__ in _PLAIN_RECORDS:
        return False
    is_pythons = package in sys.stdlib_module_names and package != "abc"
    is_ours = package == "vecenv" and kind.__module__ != "vecenv.wrappers"
    is_native = not kind.__dictoffset__ or type(kind).__name__.startswith(("pybind", "nb_"))
    return is_pythons or is_ours or is_native or hasattr(kind, "__array__")


def native_base(kind: type) -> Any:
    """The class, written in C, that allocates such an object."""
    return next(cls for cls in kind.__mro__ if type(vars(cls).get("__new__")) is type(len))


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    kind: type = type(value)
    attributes = dict(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(value)
    return attributes


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, Any]:
    members = (vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls))
    slot = types.MemberDescriptorType
    return {name: part for each in members for name, part in each.items() if type(part) is slot}


def parts(value: Any, contents: Contents) -> Iterator[tuple[Any, Any]]:
    """Each step that leads on from an object, with what it leads to."""
    yield from contents.attributes.items()
    yield from contents.fixed.items()
    if not issubclass(type(value), dict):
        yield from (((at,), item) for at, item in enumerate(contents.items))
        return
    for at, (key, item) in enumerate(zip(contents.items[::2], contents.items[1::2], strict=True)):
        if type(key) in SCALARS:
            yield (key,), item
        else:
            yield ("key", at), key
            yield ("value", at), item


def name_path(path: Path) -> str:
    """As the user would write it."""
    steps = (f".{step}" if type(step) is str else f"[{step[-1]!r}]" for step in path)
    return "".join(steps).lstrip(".").removeprefix("__main__.")


def put_back(value: Any, contents: Contents) -> None:
    """Give an object these contents, in place."""
    kind, items = type(value), contents.items
    if generators.is_generator(value):
        return generators.set_state(value, contents.data)
    if issubclass(kind, bytearray | array.array) and memoryview(value).nbytes != contents.data.size:
        del value[:]
        (value.extend if isinstance(value, bytearray) else value.frombytes)(contents.data.tobytes())
    elif contents.data is not None:
        (contents_of(value) or Contents()).data[...] = contents.data
    elif issubclass(kind, np.ndarray):
        for at, item in enumerate(items):
            value[np.unravel_index(at, value.shape)] = item
    elif kind is types.CellType:
        for item in items:
            value.cell_contents = item
    elif issubclass(kind, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        base.clear(value)
        for key, item in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(value, key, item)
    elif hasattr(base := _sequence_base(kind), "clear"):
        base.clear(value)
        (base.update if base is set else base.extend)(value, items)
    if present := contents_of(value):
        assign(value, contents.attributes, present.attributes.keys() - contents.attributes.keys())


def assign(owner: Any, attributes: Mapping[str, Any], deleted: Any = ()) -> None:
    """Set and delete attributes, past any `__setattr__` or property."""
    kind: Any = type(owner)
    for name in (*attributes, *deleted):
        is_set = name in attributes
        if issubclass(kind, type):
            if is_set:
                type.__setattr__(owner, name, attributes[name])
            elif name in vars(owner):
                type.__delattr__(owner, name)
        elif slot := _slots(kind).get(name):
            if is_set:
                slot.__set__(owner, attributes[name])
            else:
                slot.__delete__(owner)
        else:
            namespace = vars(owner)
            if is_set:
                namespace[name] = attributes[name]
            else:
                namespace.pop(name, None)
