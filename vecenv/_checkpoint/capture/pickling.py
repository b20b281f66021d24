"""Pickling attributes so that they fit back into the target, and refusing what would not."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import importlib
import io
import itertools
import operator
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from vecenv._checkpoint.capture import definitions, mujoco, views
from vecenv._checkpoint.capture.definitions import Finder, Namer
from vecenv._checkpoint.capture.exclusions import value_at
from vecenv._checkpoint.capture.fields import ABSENT, Variables
from vecenv._checkpoint.capture.in_place import OURS_IN_PLACE, Loading, Saving
from vecenv._checkpoint.capture.large_arrays import (
    ArrayLoader,
    bytes_of,
    geometry_of,
    view_of,
)
from vecenv._checkpoint.capture.layers import Path, follow, state_attributes
from vecenv._checkpoint.capture.views import Later, Views
from vecenv._checkpoint.refusals import Lacking
from vecenv._data.values import address
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import Pickler, Unpickler, load_code, reduce_code, reduce_count
from vecenv._reach import objects
from vecenv._reach.inventory import Inventory
from vecenv._reach.modules import is_importable
from vecenv._script import Namespace
from vecenv._sharing import is_shared_on_purpose, is_tensor

Anchors = Mapping[int, tuple[Path, Any]]
"""By `id`, the objects that the target has too, such as layers. Each is stored as its path."""
Packed = dict[str, Any]

_LINKS = ("excluded", "outside", "cell", "layer of")
"""The keys that stand for objects which the target has itself, or is to get only once."""
_SMALLEST_BLOB = 1 << 13
_NEVER_KEYED = objects.SCALARS - {bytes}
_PLAIN = frozenset({tuple, list, dict})
_DICT_VIEWS: dict[type, Any] = {types.MappingProxyType: types.MappingProxyType} | {
    type(getattr(kind(), name)()): operator.methodcaller(name)
    for kind in (dict, collections.OrderedDict)
    for name in ("keys", "values", "items")
}
_DROP_ATTRIBUTES: Any = (collections.Counter.__reduce__, collections.defaultdict.__reduce__)
_TRUSTED = (
    "dm_control",
    "gym",
    "gymnasium",
    "numpy",
    "omegaconf",
    "pandas",
    "scipy",
    "torch",
    "vecenv",
)
FUNCTION_FIELDS = ("__module__", "__name__", "__qualname__", "__defaults__", "__kwdefaults__")


def pack(
    value: Any,
    saving: Saving,
    anchors: Anchors | None = None,
    root: Any = None,
    excluded: Anchors | None = None,
) -> Packed:
    """Pickle `value`, and prove that it unpickles. Raises if it would not come back the same.

    The path of an `excluded` object is that of a layer, and then one within its attributes.
    """
    packer = _Packer(root, anchors or {}, excluded or {}, saving, None)
    pickled = packer.dumps(value)
    if packer.views.needs_another_pass:
        packer = _Packer(root, anchors or {}, excluded or {}, saving, packer.views)
        pickled = packer.dumps(value)
        if packer.views.has_unlinked_memory:
            raise TypeError("two objects in there share memory in a way that cannot be rebuilt")
    packed = {"contents": pickled, "blobs": packer.blobs, "arrays": packer.views.entries}
    trial = Unpacker(root, packed, Loading(), packer=packer)
    try:
        trial.load()
        if structs := packer.views.pickled_structs:
            mujoco.require_unchanged(structs, trial.made(mujoco.is_struct))
    except Exception as error:
        raise TypeError(f"it would not load again: {type(error).__name__}: {error}") from error
    finally:
        trial.discard()
    return packed


def can_pack_plainly(inventory: Inventory) -> bool:
    """Whether no rule of ours applies in there, so that pickle need not ask about every part."""
    records = inventory.record_classes
    if not inventory.is_plain or any(map(_has_pickling_hooks, records)):
        return False
    return all(cls in records or is_importable(cls) for cls in inventory.code.values())


def pack_plainly(value: Any, classes: list[type], saving: Saving) -> Packed:
    """As `pack`, but at the speed of pickle itself. `classes` are those of the records in it."""
    # A second pickle follows that of the classes, and finds them in the memo that it takes over.
    memo: dict[int, Any] = {}
    packer = _Packer(None, {}, {}, saving, None)
    file = io.BytesIO(packer.dumps(classes, memo))
    file.seek(0, io.SEEK_END)
    pickler = pickle.Pickler(file, 4)
    pickler.memo = memo
    pickler.dump(value)
    rest = {"blobs": packer.blobs, "arrays": packer.views.entries, "has_sequel": True}
    return {"contents": file.getvalue(), **rest}


def _has_pickling_hooks(cls: type) -> bool:
    hooks = (
        "__reduce__",
        "__reduce_ex__",
        "__getstate__",
        "__setstate__",
        "__getattr__",
        "__new__",
        "__del__",
    )
    return any(name in vars(base) for base in cls.__mro__[:-1] for name in hooks)


def can_pack(value: Any, saving: Saving | None = None) -> bool:
    try:
        pack(value, saving or Saving(exact=True))
    except Exception as error:
        pass_on_interrupt(error)
        return False
    return True


def may_have_effects(function: Any) -> bool:
    """Whether it is Python code that we cannot trust to have no effect outside its object."""
    if type(function) is not types.FunctionType:
        return False
    package = str(function.__module__).partition(".")[0]
    return package not in _TRUSTED and package not in sys.stdlib_module_names


class _Packer:
    """One pass of pickle over the values, with the hooks that apply the rules."""

    def __init__(
        self, root: Any, anchors: Anchors, excluded: Anchors, saving: Saving, earlier: Views | None
    ) -> None:
        structs = [anchor for _, anchor in anchors.values() if mujoco.is_struct(anchor)]
        self.views = Views(root, structs, saving, earlier)
        self.blobs: list[bytes] = []
        self.linked: dict[Any, Any] = {}
        """By key, the objects that are excluded or from outside."""
        self.named: list[Any] = []
        """The objects that are stored by name, in the order of their numbers."""
        self.met: set[int] = set()
        """The `id` of each object that has been pickled."""
        layers = [anchor for _, anchor in anchors.values()]
        self._saving, self._namer = saving, Namer(saving, layers)
        self._keys: dict[int, Any] = {id(h): ("helper", name) for name, h in _HELPERS.items()}
        self._weakly_held: list[Any] = []
        self._ordinary: set[type] = set()
        """Classes whose objects need none of our rules. A data set may have a million of them."""
        self._excluded_arrays = [v for _, v in excluded.values() if isinstance(v, np.ndarray)]
        for path, value in excluded.values():
            self._keys[id(value)] = key = "excluded", *path
            self.linked[key] = value
        for path, anchor in anchors.values():
            self._keys[id(anchor)] = "anchor", path
            for name, cls in _classes_of(anchor).items():
                if not is_importable(cls):
                    self._keys.setdefault(id(cls), ("class of", path, name))
        for name, generator in _global_generators().items():
            self._keys[id(generator)] = "global generator", name

    def dumps(self, value: Any, memo: dict[int, Any] | None = None) -> bytes:
        pickler = Pickler(self._refer, self._reduce)
        self._usual_reduction = pickler.usual_reduction
        try:
            pickled = pickler.dumps(value)
        finally:
            del self._usual_reduction  # A cycle would keep the pickler's copies alive.
        if memo is not None:
            memo.update(pickler.memo.copy())
        weakly_held = set(map(id, self._weakly_held))
        if weakly_held and weakly_held.difference(map(id, definitions.reachable(value))):
            raise TypeError("a weak proxy in there points to an object outside the env")
        return pickled

    def _refer(self, value: Any) -> Any:
        kind = type(value)
        if kind in _NEVER_KEYED:
            return None
        if key := self._keys.get(id(value)):
            return key
        if (outside := self._saving.outside) and (key := outside.key_for(value)):
            self.linked[key] = value
            return key
        if kind in _PLAIN or (kind is np.ndarray and self._array_around(value) is not None):
            return None
        self.met.add(id(value))
        if kind is bytes and len(value) >= _SMALLEST_BLOB:
            self.blobs.append(self._saving.intern(value))
            return "blob", len(self.blobs) - 1
        if kind is np.ndarray:
            return self.views.refer(value)
        if kind is bytearray:
            self.views.note_buffer(value)
        return None

    def _array_around(self, view: Any) -> Any:
        """The array, excluded or from outside, of which the target is to get this view."""
        for array in self._excluded_arrays:
            if views.lies_in(view, array):
                return array
        return self._saving.outside.array_around(view) if self._saving.outside else None

    def _reduce(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in self._ordinary:
            return None
        if kind in weakref.ProxyTypes:  # First, as `isinstance` looks through a proxy.
            referent = value.__reduce_ex__.__self__
            if id(referent) not in self._keys:
                self._weakly_held.append(referent)
            return weakref.proxy, (referent,)
        if kind is object or isinstance(value, type | types.FunctionType):
            return self._reduce_code(value)
        if kind is types.MethodType:
            holder = value.__self__
            self._namer.note_class(holder if isinstance(holder, type) else type(holder))
        elif kind is types.CodeType:
            return reduce_code(value)
        elif kind is types.CellType:
            contents = gc.get_referents(value)
            return types.CellType, (), (None, {"cell_contents": contents[0]}) if contents else None
        elif kind in _DICT_VIEWS:
            return _DICT_VIEWS[kind], (gc.get_referents(value)[0],)
        elif isinstance(value, np.ndarray):
            around = self._array_around(value)
            if kind is np.ndarray and around is not None:
                return _view_in, (around, geometry_of(value, address(around)))
            if kind is np.memmap and is_shared_on_purpose(value) and around is None:
                raise TypeError("what is written to a memory map would no longer reach its file")
            return self.views.reduce_array(value)
        elif isinstance(value, np.void):
            return self.views.reduce_record(value)
        elif is_tensor(value):
            return self.views.reduce_tensor(value)
        elif mujoco.is_settings(value):
            return self.views.reduce_settings(value)
        elif mujoco.is_struct(value):
            mujoco.require_capturable(value)
            if self._saving.outside and self._saving.outside.holds_mujoco_spec:
                raise TypeError(mujoco.NO_BINDING)
            if kind.__name__ == "MjData" and (lost := mujoco.omitted_fields(value)):
                raise TypeError(f"MuJoCo does not save `{lost[0]}` of an MjData in there")
            self.views.pickled_structs.append(value)
        elif mujoco.is_class_of_spec(kind):
            raise TypeError(mujoco.NO_BINDING)
        elif kind is itertools.count:
            return reduce_count(value)
        elif may_have_effects(getattr(kind, "__del__", None)):
            raise TypeError(
                f"a load would drop a {kind.__name__} in there, and so run its `__del__`"
            )
        elif _loses_state(value):
            raise TypeError(f"a {kind.__name__} in there would be pickled without its state")
        elif isinstance(value, dict) and kind.__dictoffset__ and vars(value) is value:
            # Its keys are its attributes, a link that pickle would cut.
            state = None, {"__dict__": value}
            return dict.__new__, (kind,), state, None, iter(dict.items(value))
        elif _is_dot_dict(value):
            return dict.__new__, (kind,), None, None, iter(dict.items(value))
        elif kind.__reduce__ in _DROP_ATTRIBUTES and getattr(value, "__dict__", None):
            reduction = value.__reduce__()
            return *reduction[:2], vars(value), *reduction[3:]
        else:
            self.views.note_buffer(value)
            reduction = _with_users_code_marked(value)
            if kind.__reduce_ex__ is object.__reduce_ex__ and not (reduction or _may_vary(kind)):
                self._ordinary.add(kind)
            return reduction
        return None

    def _reduce_code(self, value: Any) -> Any:
        is_sentinel, is_class = type(value) is object, isinstance(value, type)
        if not is_sentinel and is_importable(value):
            self._namer.note_class(value if is_class else object)
            return None
        if is_class and self._namer.belongs_to_env(value):
            # Without its tracking id, cloudpickle makes a new class in place of finding the old.
            make, (*description, _, extra), *rest = self._usual_reduction(value)
            return make, (*description, None, extra), *rest
        place, variable = self._namer.place_of(value), self._namer.global_name(value)
        self._namer.note_class(value if is_class else object)
        if place and not variable:
            return _part, place
        if is_sentinel and not variable:
            raise TypeError("an `object()` in there is no global or class attribute")
        if not (is_class or variable):
            return self._reduce_closure(value)
        self.named.append(value)
        description = (variable,) if is_sentinel else self._namer.describe(value)
        return _find, (len(self.named) - 1, *description)

    def _reduce_closure(self, function: Any) -> Any:
        """Its code and cells are stored, and it gets the live globals of its module."""
        namespace: Any
        if not (home := definitions.home_of(function.__globals__)):
            # It came by value, with globals of its own. cloudpickle would give it new cells too.
            make, (*arguments, _), *rest = self._usual_reduction(function)
            return make, (*arguments, function.__closure__), *rest
        if home == "__main__":
            used = self._usual_reduction(function)[2][1]["__globals__"]
            kinds = type | types.FunctionType | types.ModuleType
            code = {name: value for name, value in used.items() if isinstance(value, kinds)}
            spares = {n: self._namer.spare_copy(v) for n, v in used.items() if n not in code}
            namespace = Later(_script_globals, code, spares)
        else:
            namespace = Later(vars, Later(importlib.import_module, home))
        fields = {name: getattr(function, name) for name in FUNCTION_FIELDS}
        is_bare = not (definitions.parts_of(function) or vars(function))
        parts = function.__code__, namespace, function.__closure__, is_bare
        return _function, parts, (vars(function), fields)


def _is_dot_dict(value: Any) -> bool:
    """Before Python 3.11, pickle takes what its `__getattr__` answers for `__getstate__`."""
    kind: Any = type(value)
    if not (issubclass(kind, dict) and hasattr(kind, "__getattr__")):
        return False
    hooks = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__")
    has_hooks = any(name in vars(base) for base in kind.__mro__[:-1] for name in hooks)
    return not (has_hooks or vars(value))


def _may_vary(kind: type) -> bool:
    """Whether our rules may treat one object of this class differently from another."""
    is_buffer = issubclass(kind, (memoryview, *views.BUFFERS))
    return is_buffer or issubclass(kind, (dict, io.IOBase)) or hasattr(kind, "__setstate__")


def _with_users_code_marked(value: Any) -> Any:
    """The trial load of a save must not run it: it may, say, open a log file anew."""
    kind = type(value)
    makes = any(may_have_effects(getattr(kind, name)) for name in ("__reduce__", "__reduce_ex__"))
    if not (makes or may_have_effects(getattr(kind, "__setstate__", None))):
        return None
    reduction = value.__reduce_ex__(4)
    if isinstance(reduction, str) or len(reduction) > 5:
        return None
    make, arguments, state, *items = (*reduction, None, None, None)[:5]
    if makes:
        make, arguments = _make, (make, arguments)
    has_setter = state is not None and hasattr(kind, "__setstate__")
    return make, arguments, state, *items, _set_state if has_setter else None


class _StandIn:
    """What a trial makes in place of an object that the user's own code would make."""

    def _ignore(self, *arguments: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = _ignore


def _classes_of(layer: Any) -> dict[str, type]:
    return {cls.__name__: cls for cls in reversed(type(layer).__mro__)}


def _loses_state(value: Any) -> bool:
    is_file = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
    is_linked = isinstance(value, memoryview) and not (
        isinstance(value.obj, bytes) and value.format == "B" and value.ndim == 1
    )
    return (is_file and value not in (sys.stdout, sys.stderr)) or (
        is_linked or isinstance(value, (Connection, EzPickle, weakref.finalize, *OURS_IN_PLACE))
    )


def _global_generators() -> dict[str, Any]:
    numpys: Any = np.random.randint.__self__  # type: ignore[attr-defined]
    found = {"numpy": numpys, "numpy bits": numpys._bit_generator}
    found["random"] = importlib.import_module("random").randint.__self__
    torchs = getattr(sys.modules.get("torch"), "default_generator", None)
    return found | ({"torch": torchs} if torchs else {})


class Unpacker:
    """Unpickles for the target `root`. A trial during a save passes its `packer`.

    `replacements` gives, by `id` or by path, the objects that will take the place of some anchors.
    """

    def __init__(
        self,
        root: Any,
        packed: Packed,
        loading: Loading,
        replacements: Mapping[Any, Any] | None = None,
        packer: _Packer | None = None,
        outside: Callable[[Any], Any] | None = None,
    ) -> None:
        self.targets_own: dict[int, Any] = {}
        """By `id`, the objects in what was loaded that are not new."""
        self._outside = outside
        self._root, self._packed, self._packer = root, packed, packer
        self._replacements = {} if replacements is None else replacements
        self._arrays = ArrayLoader(root, packed.get("arrays", []), loading)
        self._finder = Finder(root)
        self._made: list[Any] = []

    def load(self) -> Any:
        unpickler = Unpickler(self._packed["contents"], self._resolve_and_note)
        try:
            if self._packed.get("has_sequel"):
                unpickler.load()
            return unpickler.load()
        finally:
            self._made = list(unpickler.memo.copy().values())

    def load_or_refuse(self, subject: str = "what they used") -> Any:
        try:
            return self.load()
        except Lacking:
            raise
        except Exception as error:
            pass_on_interrupt(error)
            problem = f"The state is for other envs: {subject} does not unpickle here ({error!r})."
            raise ValueError(problem) from error

    def made(self, test: Any) -> list[Any]:
        return [value for value in self._made if test(value)]

    def discard(self) -> None:
        """For copies that no env will get: their `__del__` would release what live ones hold."""
        live = self._packer.met if self._packer else ()
        kinds = set(map(type, self._made))
        kinds = {cls for cls in kinds if type(getattr(cls, "__del__", None)) is types.FunctionType}
        if not kinds:
            return
        for value in self._made:
            kind: Any = type(value)
            if kind in kinds and id(value) not in live and id(value) not in self.targets_own:
                with contextlib.suppress(TypeError):
                    object.__setattr__(value, "__class__", _without_finalizer(kind))

    def _anchor(self, path: Path) -> Any:
        if path in self._replacements:
            return self._replacements[path]
        anchor = follow(self._root, path)
        return self._replacements.get(id(anchor), anchor)

    def _resolve_and_note(self, key: Any) -> Any:
        found = self._resolve(key)
        if key[0] in ("anchor", *_LINKS) and found is not None:
            self.targets_own[id(found)] = found
        return found

    def _resolve(self, key: Any) -> Any:
        if self._packer and key[0] in (*_LINKS, "data set"):
            return self._packer.linked[key]
        match key:
            case "excluded", layer, path:
                found = value_at(Variables(state_attributes(follow(self._root, layer))), path)
                return None if found is ABSENT else found
            case "blob", index:
                return bytes(memoryview(self._packed["blobs"][index]))  # NumPy may write to it.
            case "anchor", path:
                return self._anchor(path)
            case "class of", path, name:
                return _part_named(_classes_of(self._anchor(path)), name)
            case "large array", index, geometry if self._packer:
                return view_of(self._packer.views.large_memories[index], geometry)
            case "large array", index, geometry:
                return self._arrays.view(index, geometry)
            case "global generator", name:
                importlib.import_module(name.split()[0])
                return _global_generators()[name]
            case "helper", "make" if self._packer:
                return lambda make, arguments: _StandIn()
            case "helper", "set state" if self._packer:
                return _set_attributes
            case "helper", "find":
                return self._find
            case "helper", "script globals":
                return self._finder.script_globals
            case "helper", name:
                return _HELPERS[name]
        if self._outside is None:
            raise pickle.UnpicklingError(f"unknown key {key!r}")
        return self._outside(key)

    def _find(self, number: int, variable: Any, *description: Any) -> Any:
        if self._packer:
            return self._packer.named[number]
        if description:
            return self._finder.definition(variable, *description)
        return self._finder.variable(*variable)


@functools.cache
def _without_finalizer(cls: type) -> type:
    """Under another name, so that a registry of subclasses keeps its entry for `cls`."""
    members = {"__slots__": (), "__del__": lambda self: None}
    return type(cls)(f"_Discarded{cls.__name__}", (cls,), members)


# What the pickle calls when it is loaded. It names these by their keys in `_HELPERS`, which are
# part of the stored format.


def _part(holder: Any, name: str) -> Any:
    return _part_named(definitions.parts_of(holder), name)


def _part_named(parts: Mapping[str, Any], name: str) -> Any:
    if name not in parts:
        raise AttributeError(f"the target's code has no `{name}`")
    return parts[name]


def _function(code: types.CodeType, namespace: Namespace, cells: Any, is_bare: bool) -> Any:
    """A bare function holds no state. If its module has the very same one, that one is meant."""
    if is_bare:
        for value in list(namespace.values()):
            if type(value) is types.FunctionType and value.__code__ == code:
                return value
    return types.FunctionType(code, namespace, None, None, cells)


def _make(make: Any, arguments: tuple[Any, ...]) -> Any:
    return make(*arguments)


def _set_state(value: Any, state: Any) -> None:
    value.__setstate__(state)


def _set_attributes(value: Any, state: Any) -> None:
    """In a trial, which may need them to put the object into a set."""
    if type(state) is dict and type(value).__dictoffset__:
        vars(value).update(state)


def _view_in(owner: Any, geometry: Any) -> Any:
    return view_of(bytes_of(owner), geometry)


def _find() -> None:
    """Stands for the unpacker's method."""


def _script_globals() -> None:
    """Stands for the finder's method."""


_HELPERS = {
    "find": _find,
    "script globals": _script_globals,
    "part": _part,
    "function": _function,
    "code": load_code,
    "make": _make,
    "set state": _set_state,
    "view in": _view_in,
    "view": view_of,
    "view of objects": views.view_of_objects,
    "subclass": views.as_subclass,
    "tensor": views.tensor_in,
}
