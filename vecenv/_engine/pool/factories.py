"""The factories as they were at construction, whatever the caller does to their data later."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import io
import opcode
import pickle
import types
from collections.abc import Iterable
from typing import Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from vecenv._data.values import owner_of
from vecenv._engine.messages import EnvFn
from vecenv._engine.randomness import global_source
from vecenv._interrupts import pass_on_interrupt

_PROTOCOL = 4
"""With 5, an array would hand over its memory in place of a copy."""
_SMALL, _MOST_TO_COPY = 1 << 12, 1 << 24
"""Bytes. Past the second, arrays and containers that are not small are a data set, and shared."""
_IMPORT = opcode.opmap["IMPORT_NAME"]
_SHARED_ON_PURPOSE = frozenset(
    "asyncio concurrent logging multiprocessing queue socket subprocess threading".split()  # noqa: SIM905
)
_BYTES_PER_ITEM, _LONGEST_ID = 64, 200
_MODULE_NAMES = ("__name__", "__package__", "__path__", "__file__")
_PLAIN = frozenset({type(None), bool, int, float, types.CodeType})
_CONTAINERS = frozenset({tuple, list, dict, set})
_FAMILIAR = frozenset(
    "builtins cloudpickle copyreg functools gymnasium numpy types vecenv ale_py".split()  # noqa: SIM905
)
_SAFE_TO_IMPORT = ("gymnasium.envs.", "ale_py.")
"""Their modules hold no generator or device that forked workers would then have in common."""


class Factories:
    def __init__(self, env_fns: Iterable[EnvFn]) -> None:
        if isinstance(env_fns, str) or not isinstance(env_fns, Iterable):
            raise TypeError(
                f"Expected a list of functions that each build an env, got {env_fns!r}."
            )
        self.given = list(env_fns)
        if not self.given:
            raise ValueError(
                "A vector env needs at least one env, but the list of factories is empty."
            )
        for index, factory in enumerate(self.given):
            if not callable(factory):
                raise TypeError(
                    f"The factory of env {index} must be a function that builds it, got "
                    f'{factory!r}. Pass one such as `lambda: gymnasium.make("CartPole-v1")`.'
                )
        self._freezer: _Freezer | None = None

    def freeze(self) -> None:
        freezer = _Freezer(io.BytesIO())
        try:
            freezer.dump(self.given)
            freezer.clear_memo()
            self._freezer = freezer
        except Exception as error:  # Then all of it stays shared.
            pass_on_interrupt(error)

    def pristine(self) -> list[EnvFn]:
        """Copies, whose functions have private globals."""
        return self._thawed(in_place=False)

    def pristine_in_fork(self) -> list[EnvFn]:
        """These thaw in the child, into its real globals, which the factories may set for envs."""
        thawed = functools.cache(self._thawed)
        return [lambda at=at: thawed(True)[at]() for at in range(len(self.given))]  # type: ignore[misc]

    def _thawed(self, in_place: bool) -> list[EnvFn]:
        if self._freezer:
            try:
                return _Thawer(self._freezer, in_place).load()  # type: ignore[no-any-return]
            except Exception as error:
                pass_on_interrupt(error)
        return self.given

    def import_their_envs(self) -> None:
        """Before a fork, so that the workers need not each import the simulator.

        Only if the factories are seen to do nothing first, such as choosing MuJoCo's renderer.
        """
        if not self._freezer or self._freezer.is_opaque:
            return
        for text in self._freezer.texts:
            module, _, env_id = text.rpartition(":")
            with contextlib.suppress(ImportError, gymnasium.error.Error):
                if f"{module}.".startswith(_SAFE_TO_IMPORT):
                    importlib.import_module(module)
                entry_point = getattr(gymnasium.registry.get(env_id), "entry_point", None)
                if isinstance(entry_point, str) and entry_point.startswith(_SAFE_TO_IMPORT):
                    importlib.import_module(entry_point.partition(":")[0])


class _Freezer(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles what can be copied, and keeps a reference to everything else."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, _PROTOCOL)
        self.file = file
        self.shared: dict[int, Any] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}
        """Functions' globals, by the `id` of the dict that cloudpickle puts in their place."""
        self._copied: dict[int, int] = {}
        self.texts: dict[str, None] = {}
        self.is_opaque = False
        """Whether the factories reach code that is neither theirs nor Gymnasium's."""

    def persistent_id(self, value: Any) -> int | None:
        kind = type(value)
        if kind is str and len(value) <= _LONGEST_ID:
            self.texts[value] = None
        if kind is types.CodeType:
            self.is_opaque |= _IMPORT in value.co_code[::2]
        if kind is dict and id(value) in self.namespaces:
            return id(value)
        if kind in _PLAIN:
            return None
        if isinstance(value, types.ModuleType | type | types.FunctionType):
            name = value.__name__ if kind is types.ModuleType else value.__module__
            is_inline = kind is types.FunctionType and (
                name == "__main__" or "<" in value.__qualname__
            )
            self.is_opaque |= not is_inline and str(name).partition(".")[0] not in _FAMILIAR
            if is_inline and isinstance(value, types.FunctionType):
                stand_in = self.globals_ref.setdefault(id(value.__globals__), {})
                self.namespaces[id(stand_in)] = value.__globals__
                return None
        elif kind in (str, bytes):
            if len(value) <= _LONGEST_ID:
                return None  # Any longer one is shared, as it cannot change.
        elif not (_stays_shared(value) or self._is_over_budget(value)):
            return None
        self.shared[id(value)] = value
        return id(value)

    def _is_over_budget(self, value: Any) -> bool:
        size = value.nbytes if hasattr(type(value), "nbytes") else 0
        if type(value) in _CONTAINERS and len(value) > _SMALL:
            size = _BYTES_PER_ITEM * len(value)
        if not isinstance(size, int) or size <= _SMALL or id(value) in self._copied:
            return False
        if sum(self._copied.values()) + size > _MOST_TO_COPY:
            return True
        self._copied[id(value)] = size
        return False


def _stays_shared(value: Any) -> bool:
    kind = type(value)
    if kind in _CONTAINERS or (
        kind in cloudpickle.Pickler.dispatch_table and not isinstance(value, io.IOBase)
    ):
        return False
    if isinstance(value, np.ndarray):
        return not isinstance(owner_of(value).base, bytes | None)
    if (
        kind is object  # A sentinel.
        or global_source(value)
        or str(kind.__module__).partition(".")[0] in _SHARED_ON_PURPOSE
        or hasattr(kind, "__del__")  # A copy would release what the original holds.
        or isinstance(value, (ctypes.Array, ctypes.Structure, ctypes._SimpleCData, EzPickle))
    ):
        return True
    try:
        if hasattr(kind, "untyped_storage") and value.is_shared():
            return True  # A tensor.
        value.__reduce_ex__(_PROTOCOL)
    except Exception as error:
        pass_on_interrupt(error)
        return True
    return False


class _Thawer(pickle.Unpickler):
    def __init__(self, freezer: _Freezer, in_place: bool) -> None:
        super().__init__(io.BytesIO(freezer.file.getvalue()))
        self._shared = freezer.shared | {
            key: real if in_place else {n: real[n] for n in _MODULE_NAMES if n in real}
            for key, real in freezer.namespaces.items()
        }

    def persistent_load(self, key: int) -> Any:
        return self._shared[key]
