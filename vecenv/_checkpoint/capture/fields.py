"""Reading and writing the *fields* of anything: what a dotted path such as `args.env.fee` passes.

A *step* names one field. It is an attribute's name, or a key or an index in a tuple of one. The
fields of a function are the variables of its closure, its defaults and its attributes.
"""

from __future__ import annotations

import array
import collections
import contextlib
import functools
import sys
import types
from typing import Any

import numpy as np

from vecenv._data.values import address, owner_of
from vecenv._generators import is_generator
from vecenv._reach import objects
from vecenv._script import Namespace
from vecenv._sharing import is_tensor

Step = Any

ABSENT: Any = object()
"""The value of a field that is not there."""
_METHOD_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partialmethod: ("func",),
}


class Variables:
    """A namespace, as an object whose fields its variables are."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace


def is_method(value: Any) -> bool:
    """Whether it is one of the wrappers that turn a function into a member of a class."""
    return type(value) in _METHOD_PARTS


def fields_of(value: Any) -> dict[Step, Any]:
    """Do not change the result, which may be the object's own dict."""
    kind = type(value)
    if kind is Variables:
        return value.namespace  # type: ignore[no-any-return]
    if issubclass(kind, type):
        return _of_class(value)
    if kind is types.FunctionType:
        return _of_function(value)
    if kind is functools.partial:
        arguments = dict(zip(_argument_names(value), value.args, strict=True))
        return {"__func__": value.func, **arguments, **value.keywords}
    if kind in _METHOD_PARTS:
        return {name: getattr(value, name) for name in _METHOD_PARTS[kind]}
    if kind is objects.CACHED:
        return {"__wrapped__": value.__wrapped__}
    if issubclass(kind, np.ndarray) or (contents := objects.contents_of(value)) is None:
        return {}
    fields = {} if _is_its_own_dict(value) else contents.attributes | contents.fixed
    if issubclass(kind, dict):
        return fields | {(key,): item for key, item in dict.items(value)}
    return fields | {(at,): item for at, item in enumerate(contents.items)}


def _of_class(cls: type) -> dict[Step, Any]:
    fields = {f"base {base.__name__}": base for base in cls.__bases__}
    for name, value in vars(cls).items():
        is_pythons = name.startswith("__") and name.endswith("__")
        is_slot = type(value) in (types.MemberDescriptorType, types.GetSetDescriptorType)
        is_function = type(value) is types.FunctionType and not name.startswith("__annotate")
        if is_function or not (is_pythons or is_slot or name == "_abc_impl"):
            fields[name] = value
    for name, field in vars(cls).get("__dataclass_fields__", {}).items():
        if callable(field.default_factory):
            fields[f"__default_of_{name}"] = field.default_factory
    return fields


def _of_function(function: types.FunctionType) -> dict[Step, Any]:
    fields = {}
    for name, cell in cells_of(function).items():
        with contextlib.suppress(ValueError):  # The variable is not set.
            fields[name] = cell.cell_contents
    fields |= _defaults_of(function) | (function.__kwdefaults__ or {})
    attributes = vars(function).items()
    return fields | {n: v for n, v in attributes if n == "__wrapped__" or not n.startswith("__")}


def cells_of(function: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def parameters_of(function: types.FunctionType) -> tuple[str, ...]:
    """Those that take an argument by its position."""
    return function.__code__.co_varnames[: function.__code__.co_argcount]


def _defaults_of(function: types.FunctionType) -> dict[str, Any]:
    defaults = function.__defaults__ or ()
    return dict(zip(parameters_of(function)[-len(defaults) :], defaults, strict=False))


def _argument_names(partial: functools.partial[Any]) -> list[str]:
    callee: Any = partial.func
    is_bound = isinstance(callee, (type, types.MethodType))
    if is_bound:
        callee = callee.__init__ if isinstance(callee, type) else callee.__func__  # type: ignore[misc]
    names = parameters_of(callee)[is_bound:] if type(callee) is types.FunctionType else ()
    return [names[at] if at < len(names) else f"argument {at}" for at in range(len(partial.args))]


def _is_its_own_dict(value: Any) -> bool:
    """As after `self.__dict__ = self`, which makes the keys of a dict its attributes."""
    kind = type(value)
    return issubclass(kind, dict) and bool(kind.__dictoffset__) and vars(value) is value


def name_of_step(step: Step) -> str:
    return step if type(step) is str else str(step[0])


def can_set_fields(holder: Any) -> bool:
    kind = type(holder)
    is_fixed = issubclass(kind, (tuple, set, frozenset)) or kind in objects.METHODS_IN_C
    return not (is_fixed or is_method(holder) or kind is objects.CACHED)


def set_field(holder: Any, step: Step, value: Any) -> None:
    """Past any `__setattr__` or `__setitem__` of the user's. `ABSENT` deletes the field."""
    kind = type(holder)
    if kind is Variables:
        _set_item(holder.namespace, step, value)
    elif kind is types.FunctionType:
        _set_in_function(holder, step, value)
    elif kind is functools.partial:
        _set_in_partial(holder, step, value)
    elif objects.is_omegaconf(kind):
        _set_in_omegaconf(holder, step, value)
    elif type(step) is tuple and issubclass(kind, dict):
        _set_item(holder, step[0], value)
    elif type(step) is tuple:
        holder[step[0]] = value
    elif value is ABSENT:
        objects.assign(holder, {}, [step])
    else:
        objects.assign(holder, {step: value})


def _set_item(mapping: dict[Any, Any], key: Any, value: Any) -> None:
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    if value is not ABSENT:
        base.__setitem__(mapping, key, value)
    elif key in mapping:
        base.__delitem__(mapping, key)


def _set_in_function(function: types.FunctionType, name: str, value: Any) -> None:
    cell, defaults = cells_of(function).get(name), _defaults_of(function)
    if cell is not None and value is ABSENT:
        del cell.cell_contents
    elif cell is not None:
        cell.cell_contents = value
    elif name not in defaults and name not in (function.__kwdefaults__ or ()):
        _set_item(vars(function), name, value)
    elif value is ABSENT:
        return  # The code has a parameter that it lacked at the save, and that needs its default.
    elif name in defaults:
        function.__defaults__ = tuple((defaults | {name: value}).values())
    else:
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), name: value}


def _set_in_partial(partial: Any, name: str, value: Any) -> None:
    arguments = dict(zip(_argument_names(partial), partial.args, strict=True))
    keywords = dict(partial.keywords)
    _set_item(arguments if name in arguments else keywords, name, value)
    partial.__setstate__((partial.func, tuple(arguments.values()), keywords, vars(partial)))


def _key_in_omegaconf(config: Any, step: Step) -> Any:
    return step[0] if type(step) is tuple else {str(key): key for key in config}.get(step, step)


def is_interpolation(holder: Any, step: Step) -> bool:
    """Whether it is a field of a Hydra config that refers to another, as `${level}` does."""
    if not objects.is_omegaconf(type(holder)) or step not in fields_of(holder):
        return False
    library = sys.modules["omegaconf"]
    return bool(library.OmegaConf.is_interpolation(holder, _key_in_omegaconf(holder, step)))


def _set_in_omegaconf(config: Any, step: Step, value: Any) -> None:
    if is_interpolation(config, step) and fields_of(config)[step] == value:
        return
    key = _key_in_omegaconf(config, step)
    with sys.modules["omegaconf"].flag_override(config, ["readonly", "struct"], False):
        if value is ABSENT:
            del config[key]
        else:
            config[key] = value


def form_of_blank(value: Any) -> tuple[Any, ...] | None:
    """What `blank` needs to make an empty object that can take this one's contents, if any can."""
    kind = type(value)
    contents = None if is_method(value) or objects.is_code(value) else objects.contents_of(value)
    if contents is None or contents.data is not None or contents.fixed:
        return None
    if issubclass(kind, (tuple, frozenset, np.ndarray)) or objects.is_omegaconf(kind):
        return None
    if isinstance(value, collections.defaultdict):
        return kind, value.default_factory
    return kind, value.maxlen if isinstance(value, collections.deque) else _is_its_own_dict(value)


def payload_of(value: Any, has_blank: bool) -> Any:
    """What is pickled for an object: its contents if a blank is to take them, and else itself."""
    contents = objects.contents_of(value) if has_blank else None
    return value if contents is None else (contents.attributes, contents.items)


def blank(kind: Any, detail: Any) -> Any:
    """It is made without any code of the user's."""
    made = objects.native_base(kind).__new__(kind)
    if isinstance(made, collections.defaultdict):
        made.default_factory = detail
    elif isinstance(made, collections.deque):
        collections.deque.__init__(made, (), detail)
    elif detail:
        object.__setattr__(made, "__dict__", made)
    return made


def layout_of(value: Any) -> Any:
    """What an object must have in common with another to take its numbers in place, if it can."""
    if isinstance(value, np.ndarray):
        is_plain = value.flags.writeable and not isinstance(value, np.ma.MaskedArray)
        return (value.shape, str(value.dtype)) if is_plain else None
    if isinstance(value, (bytearray, array.array)):
        return getattr(value, "typecode", "bytes")
    if (data := (objects.contents_of(value) or objects.Contents()).data) is None:
        return None
    if is_generator(value):
        return data["bit_generator"] if type(data) is dict else type(value).__name__
    return data.shape, str(value.dtype)


def place_of_view(value: Any) -> Any:
    """For a view of part of an array or a tensor, its offset and strides. Otherwise None."""
    if isinstance(value, np.ndarray) and value.nbytes < (owner := owner_of(value)).nbytes:
        return address(value) - address(owner), value.strides
    is_readable_tensor = is_tensor(value) and objects.contents_of(value) is not None
    if is_readable_tensor and value.nbytes < value.untyped_storage().nbytes():
        return value.storage_offset(), value.stride()
    return None


def copy_numbers(target: Any, source: Any) -> None:
    """For two objects of one layout."""
    if isinstance(target, np.ndarray):
        target[...] = source
    else:
        objects.put_back(target, objects.contents_of(source) or objects.Contents())
