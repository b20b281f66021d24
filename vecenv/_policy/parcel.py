"""Sending a policy to worker processes, with the caller's present values of all that it reads.

Pickle sends a module's functions and classes by name, so a worker would use its own, older values
of their variables. Those are sent too, and take the place of the worker's only while the policy
runs. So classes keep their identity there, and the envs notice nothing.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import importlib.util
import inspect
import io
import itertools
import pickle
import sys
import types
from typing import Any, NoReturn

from vecenv import _generators as generators
from vecenv._data.values import itself
from vecenv._engine import Pool
from vecenv._engine.exceptions import transfer_error
from vecenv._interrupts import pass_on_interrupt
from vecenv._pickling import ClassKeeper, reduce_count
from vecenv._policy.wrapped import WrappedPolicy
from vecenv._reach import objects
from vecenv._reach.digests import fingerprint
from vecenv._reach.modules import Variables, globals_used, is_importable, is_own, namespace_of
from vecenv._script import SCRIPT

Place = tuple[Any, str]
"""A class, a function or a module's name, and a variable's name."""

_MISSING = object()
_SWITCHES = (bool, int, float, str, type(None))
_calls = itertools.count()


class _Unsent:
    """Stands for a variable that cannot be pickled, so that no policy uses a stale one instead."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return _Unsent, (self._problem,)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(self._problem)

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name[0] == "_" else self._refuse()

    __call__ = __getitem__ = __iter__ = __next__ = __len__ = __enter__ = __exit__ = _refuse


class _Packer:
    """One attempt. `unsent` are the variables that earlier ones could not pickle."""

    def __init__(self, unsent: dict[Place, _Unsent]) -> None:
        self.outline: list[Any] = []
        """The policy's code, classes and switches, which decide whether it changes itself."""
        self.place: Place | None = None
        """The variable that is being pickled."""
        self._unsent = unsent
        self._generators: list[Any] = []
        self._variables: dict[Place, Any] = {}
        self._met: dict[int, Any] = {}

    def dumps(self, policy: Any) -> bytes:
        file = io.BytesIO()
        pickler = ClassKeeper(self._note, self.reduce, file)
        pickler.dump(policy)
        done = 0
        while fresh := list(self._variables.items())[done:]:
            done += len(fresh)
            for self.place, value in fresh:
                pickler.dump((self.place, self._unsent.get(self.place, value)))
        self.place, outline = None, self.outline[:]
        pickler.dump((None, (self._generators, next(_calls))))
        self.outline = outline  # Without the numbers of that last entry, which differ in each call.
        return file.getvalue()

    def _note(self, value: Any) -> None:
        if type(value) in _SWITCHES:  # Such as a network's `training`, or a count of steps.
            self.outline.append(value)
        elif issubclass(type(value), enum.Enum):
            self.outline.append(value.name)

    def reduce(self, value: Any) -> Any:
        if objects.is_code(value):
            self._meet(value)
        elif type(value) is objects.CACHED and is_own(value.__module__):
            self._meet(value.__wrapped__)
            if value.cache_info().currsize and not inspect.signature(value).parameters:
                return functools.partial, (itself, value())  # A singleton, such as a config.
        elif issubclass(type(value), Pool):
            raise TypeError("a vector env cannot be sent to a worker")
        elif generators.is_generator(value) and not generators.global_source(value):
            self._generators.append(value)
        return generators.reduce_global(value) or reduce_count(value)

    def _meet(self, code: Any) -> None:
        """Note the variables that this function, class or module can read."""
        if id(code) in self._met:
            return
        self._met[id(code)] = code
        if isinstance(code, types.ModuleType):
            if is_own(name := code.__name__) and name not in SCRIPT:
                self._add(
                    name, (objects.contents_of(Variables(name)) or objects.Contents()).attributes
                )
        elif isinstance(code, type):
            self.outline.append(code.__qualname__)
            self._meet_class(code)
        elif isinstance(code, types.FunctionType):
            self.outline.append(hash(code.__code__))
            if is_importable(code):  # Any other goes by value, and takes its variables along.
                self._meet_parts(code)
            elif is_own(code.__globals__.get("__name__")):
                self._meet_imports(code)

    def _meet_class(self, cls: type) -> None:
        if not (contents := objects.contents_of(cls)):
            return
        if is_importable(cls):
            self._add(cls, {n: v for n, v in contents.attributes.items() if not _is_method(v)})
            self._meet_parts(cls)
        else:  # The worker's own methods would read its own copy of the script's variables.
            special = {n: v for n, v in contents.fixed.items() if n.startswith("__")}
            self._add(cls, contents.attributes | special)

    def _meet_parts(self, code: Any) -> None:
        """For code that goes by name, so that pickle never sees what is inside it."""
        for _, part, _ in objects.walk({"": code}, objects.LONGEST, _code_only(code)):
            if isinstance(part, type) and part is not code:
                self._meet(part)
            elif type(part) is types.FunctionType and is_own(part.__globals__.get("__name__")):
                self._add(part.__globals__["__name__"], globals_used(part))
                self._meet_imports(part)
                self._meet_defaults(part)
                if is_importable(part):
                    self._add(part, {n: v for n, v in vars(part).items() if n[:2] != "__"})

    def _meet_defaults(self, function: types.FunctionType) -> None:
        """They too may be weights, or sentinels that must stay the variables which they are."""
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if not all(map(objects.is_value, defaults)) and is_importable(function):
            for name in ("__defaults__", "__kwdefaults__"):
                if (function, name) not in self._unsent:
                    self._variables.setdefault((function, name), getattr(function, name))

    def _meet_imports(self, function: types.FunctionType) -> None:
        """An `import` inside a function reads a module that none of its variables names."""
        for module, names in _imports(function.__code__, function.__globals__.get("__package__")):
            if not (module in sys.modules and is_own(module)):
                continue
            if names:
                self._add(module, {n: v for n, v in namespace_of(module).items() if n in names})
            else:
                self._meet(sys.modules[module])

    def _add(self, owner: Any, variables: dict[str, Any]) -> None:
        for name, value in variables.items():
            is_library = isinstance(value, types.ModuleType) and not is_own(value.__name__)
            is_plumbing = objects.is_shared_on_purpose(value) or isinstance(value, io.IOBase)
            is_data = objects.is_tensor(value) or hasattr(type(value), "__array__")
            is_slot = type(value) is types.MemberDescriptorType
            if is_data or not (is_library or is_plumbing or is_slot):
                self._variables.setdefault((owner, name), value)


@functools.lru_cache(maxsize=4096)
def _imports(code: types.CodeType, package: str | None) -> list[tuple[str, list[str]]]:
    """Each module that its source imports, with the names that it takes from it, if any."""
    found: list[tuple[str, list[str]]] = []
    with contextlib.suppress(Exception):  # It has no source, or is a lambda in mid-expression.
        source = inspect.getsource(code)
        for node in ast.walk(ast.parse("if 1:\n" * source[0].isspace() + source)):
            if isinstance(node, ast.Import):
                found += [(alias.name, []) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), package
                )
                found.append((module, [alias.name for alias in node.names]))
    return found


def _is_method(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _code_only(root: Any) -> Any:
    def look(value: Any) -> objects.Contents | None:
        is_inside = value is root or _is_method(value) or type(value) is types.CellType
        return objects.contents_of(value) if is_inside else None

    return look


def pack_policy(policy: Any) -> tuple[bytes, int]:
    """The parcel, and a number that stays the same while only the policy's arrays change."""
    unsent: dict[Place, _Unsent] = {}
    while True:
        packer = _Packer(unsent)
        try:
            return packer.dumps(policy), hash(tuple(packer.outline))
        except Exception as error:
            pass_on_interrupt(error)
            if not packer.place or packer.place in unsent:
                raise transfer_error(_why_not_sent(policy), error) from error
            unsent[packer.place] = _Unsent(
                f"The policy uses `{_name(packer.place)}`, which cannot be pickled for the workers "
                f"({error}). Keep what cannot be pickled in a variable of its own."
            )


def _why_not_sent(policy: Any) -> str:
    """Follows the first part that cannot be pickled down to the one that is at fault."""
    path: objects.Path = ("policy",)
    value, seen = policy.policy if type(policy) is WrappedPolicy else policy, set()
    while id(value) not in seen and (contents := objects.contents_of(value)):
        seen.add(id(value))
        parts = [*objects.parts(value, contents)]
        if type(value) is types.FunctionType:
            parts += globals_used(value).items()
        if not (found := next((p for p in parts if id(p[1]) not in seen and _fails(p[1])), None)):
            break
        path, value = (*path, found[0]), found[1]
    problem = "The policy cannot be pickled for the workers"
    if len(path) == 1:
        return problem
    name = objects.name_path(tuple(step for step in path if step != "__self__"))
    return f"{problem}, because of `{name}`. Keep that outside it, or use `collect`. The cause"


def _fails(value: Any) -> bool:
    try:
        ClassKeeper(reduce=_Packer({}).reduce).dumps(value)
    except Exception as error:
        pass_on_interrupt(error)
        return True
    return False


def _name(place: Place) -> str:
    return f"{getattr(place[0], '__name__', place[0])}.{place[1]}"


class SentPolicy:
    """The worker's copy. Its generators get a stream each, as mere copies would all draw alike."""

    def __init__(self, parcel: bytes, stream: tuple[int, ...], seed: int | None) -> None:
        unpickler = pickle.Unpickler(io.BytesIO(parcel))
        self._variables: dict[Place, Any] = {}
        try:
            self._policy = unpickler.load()
            while (entry := unpickler.load())[0]:
                if isinstance(entry[0][0], str):
                    __import__(entry[0][0])
                self._variables[entry[0]] = entry[1]
        except Exception as error:
            raise transfer_error("A worker cannot unpickle the policy", error) from error
        self.generators, serial = entry[1]
        for generator in self.generators:
            generators.branch(generator, stream, -1 - serial if seed is None else seed)
        self._slots: list[list[Any]] = [
            [owner, namespace_of(owner) if isinstance(owner, str) else None, name, value]
            for (owner, name), value in self._variables.items()
            if value is not _own_value(owner, name) or not objects.is_code(value)
        ]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._swap()
        try:
            return self._policy(*arguments, **keywords)
        finally:
            self._swap()

    def _swap(self) -> None:
        for slot in self._slots:
            owner, namespace, name, value = slot
            slot[3] = (
                _own_value(owner, name) if namespace is None else namespace.get(name, _MISSING)
            )
            if value is _MISSING:
                delattr(owner, name) if namespace is None else namespace.pop(name)
            elif namespace is None:
                (type.__setattr__ if isinstance(owner, type) else setattr)(owner, name, value)
            else:
                namespace[name] = value

    def fingerprints(self) -> dict[objects.Path, Any]:
        """Of all that it holds or reads, but for its generators."""
        policy = self._policy
        roots = {"policy": policy.policy if type(policy) is WrappedPolicy else policy}
        self._swap()
        try:
            for owner, _, name, _ in self._slots:
                roots[_name((owner, name))] = _own_value(owner, name)
            found = objects.walk(roots, 200_000, follows_globals=True)
            return {path: fingerprint(value, contents) for path, value, contents in found}
        finally:
            self._swap()


def _own_value(owner: Any, name: str) -> Any:
    if type(owner) is types.FunctionType:
        return getattr(owner, name, _MISSING)
    return (namespace_of(owner) if isinstance(owner, str) else vars(owner)).get(name, _MISSING)
