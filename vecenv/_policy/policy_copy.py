"""A worker's copy of a policy, made from the bytes that `sending` writes.

The caller's values of variables take the place of the worker's only while the policy runs. So the
policy and the envs share their classes and modules, and yet the envs notice nothing.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import types
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from vecenv import _generators as generators
from vecenv._engine.exceptions import transfer_error
from vecenv._policy import caches, torch_networks
from vecenv._policy.variables import Place, cells_of, name_of
from vecenv._policy.wrapped import users_policy
from vecenv._reach import objects
from vecenv._reach.modules import is_importable, namespace_of
from vecenv._reach.names import variables_named_by
from vecenv._reach.objects import Contents
from vecenv._reach.users_code import UsersCode
from vecenv._script import SCRIPT

_UNSET = object()
_MOST_UNCOLLECTED_BYTES = 1 << 25

_uncollected_bytes = 0


class Trailer(NamedTuple):
    """The last pickle in the bytes of a policy."""

    generators: list[Any]
    """The random generators that the policy holds."""
    serial_number: int
    """It differs in every rollout, so that the copies of those generators do too."""
    classes: list[type]
    """The user's classes that the policy uses."""
    environ: dict[str, str | None]
    """The environment variables to set while the policy runs, with None for those to unset."""


class Unsent:
    """Stands for a variable that cannot be pickled, so that no policy uses a stale one instead."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return Unsent, (self._problem,)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(self._problem)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Python and pickle look for optional hooks under such names.
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __iter__ = __next__ = __len__ = __enter__ = __exit__ = _refuse


class _Entry:
    """A module's variable or an environment variable, with the value that it does not have now."""

    def __init__(self, owner: Any, name: str, other_value: Any) -> None:
        self.owner, self.name, self.other_value = owner, name, other_value

    def read(self) -> Any:
        return self.owner.get(self.name, _UNSET)

    def write(self, value: Any) -> None:
        if value is _UNSET:
            self.owner.pop(self.name, None)
        else:
            self.owner[self.name] = value


class _Attribute(_Entry):
    """The same for an attribute of a class, a function or a closure's cell."""

    def read(self) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, _UNSET)
        try:
            return getattr(self.owner, self.name)
        except (AttributeError, ValueError):  # An empty cell raises the latter.
            return _UNSET

    def write(self, value: Any) -> None:
        if value is _UNSET:
            delattr(self.owner, self.name)
        elif isinstance(self.owner, type):
            type.__setattr__(self.owner, self.name, value)  # A metaclass might refuse it.
        else:
            setattr(self.owner, self.name, value)


class PolicyCopy:
    """Each generator that it holds starts a stream of its own, or all workers would draw alike."""

    def __init__(
        self, pickled: bytes, stream_key: tuple[int, ...], seed: int | None, is_at_start: bool
    ) -> None:
        """`is_at_start` says that no env has stepped yet in this rollout."""
        self._is_at_start = is_at_start
        _free_earlier_copies(len(pickled))
        unpickler = pickle.Unpickler(io.BytesIO(pickled))
        self._variables: dict[Place, _Entry] = {}
        try:
            self._policy = unpickler.load()
            while not isinstance(loaded := unpickler.load(), Trailer):
                self._add_variable(*loaded)
        except Exception as error:
            raise transfer_error("A worker cannot unpickle the policy", error) from error
        self.generators, self._classes = loaded.generators, loaded.classes
        for generator in self.generators:
            # The negative number cannot be mistaken for a seed.
            origin = -1 - loaded.serial_number if seed is None else seed
            generators.branch(generator, stream_key, origin)
        self._entries = list(self._variables.values())
        for name, value in loaded.environ.items():
            self._entries.append(_Entry(os.environ, name, _UNSET if value is None else value))

    def _add_variable(self, place: Place, value: Any) -> None:
        owner, name = place
        if isinstance(owner, str):
            if owner not in SCRIPT:
                __import__(owner)
            entry = _Entry(namespace_of(owner), name, value)
        elif name in (cells := cells_of(owner)):
            entry = _Attribute(cells[name][1], "cell_contents", value)
        else:
            entry = _Attribute(owner, name, value)
        if not (objects.is_code(value) and value is entry.read()):  # That would need no swap.
            self._variables[place] = entry

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self._swap()
        try:
            return self._policy(*arguments, **keywords)
        finally:
            self._swap()
            can_start_again, self._is_at_start = self._is_at_start, False
            caches.raise_if_missed(can_start_again)

    def _swap(self) -> None:
        for entry in self._entries:
            present = entry.read()
            entry.write(entry.other_value)
            entry.other_value = present

    @contextlib.contextmanager
    def state(self) -> Iterator[dict[str, Any]]:
        """All that it holds or reads, by name. Its variables are in place inside the `with`."""
        self._swap()
        try:
            roots = {"policy": users_policy(self._policy)}
            for place, entry in self._variables.items():
                roots[name_of(place)] = entry.read()
            for cls in self._classes:  # The policy may have given a class a new attribute.
                for name, value in vars(cls).items():
                    if not name.startswith("__") and name != "_abc_impl":
                        roots.setdefault(name_of((cls, name)), value)
            yield roots
        finally:
            self._swap()


def _free_earlier_copies(num_bytes: int) -> None:
    """A copied function and its globals form a cycle, and the collector counts no array's size."""
    global _uncollected_bytes
    if _uncollected_bytes > _MOST_UNCOLLECTED_BYTES:
        gc.collect()
        _uncollected_bytes = 0
    _uncollected_bytes += num_bytes


def parts_of(value: Any) -> Contents | None:
    """What goes to a worker together with this part of a policy."""
    if isinstance(value, type):
        return None
    if type(value) is objects.CACHED:
        return Contents(items=getattr(value, "results", []))
    if torch_networks.is_torchscript(value):
        return Contents(torch_networks.state_of_torchscript(value))
    if type(value) is not types.FunctionType:
        return objects.contents_of(value)
    if is_importable(value):
        return None
    contents, own_globals = objects.contents_of(value) or Contents(), {}
    for namespace, name, _ in variables_named_by(value, UsersCode()):
        if namespace is value.__globals__ and name in namespace:
            own_globals[name] = namespace[name]
    return contents._replace(fixed=contents.fixed | own_globals)
