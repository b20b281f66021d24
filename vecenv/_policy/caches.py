"""Sending a function under `functools.cache` or `lru_cache` to the workers.

While the caller's cache is empty, a worker makes its own results, and keeps them until the caller
calls `cache_clear`. So a cached model is loaded once.

Otherwise the policy gets a new cache in every rollout. That is not enough if the caller's cache
holds a config that was edited, or a number that was drawn. Python offers no way to list a cache,
but we can look up a call if we know its arguments. So the worker raises `ResultNeeded` with the
arguments, and from then on the caller sends the result of that call.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv._reach import objects
from vecenv._reach.modules import is_importable
from vecenv._sharing import package_of

Call = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
"""The positional arguments, and the keywords as pairs."""

_MOST_CALLS = 16
"""For one function. Each costs one more attempt at the first rollout that needs it."""

_calls_to_send: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()
_generations: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
"""In the caller, a text for each empty cache that changes when the user clears that cache."""
_kept: dict[tuple[str, str], _KeptCache] = {}
"""In a worker, by the function's module and name, so that a new one takes an old one's place."""
_missed: list[ResultNeeded] = []
"""In a worker. They are raised after the policy's call, whose own `except` might swallow them."""


class ResultNeeded(ValueError):
    """It reaches the user only if that result cannot be sent."""

    function_id: int
    call: Call | None
    """None if an argument is an object, because the caller's cache would not know its copy."""
    is_optional: bool
    """Whether the result is a plain value, for which the worker's own will do if need be."""


def raise_if_missed(can_start_again: bool) -> None:
    """After each call of a policy. The rollout `can_start_again` until an env has stepped."""
    if _missed:
        errors = [error for error in _missed if can_start_again or not error.is_optional]
        _missed.clear()
        if errors:
            raise errors[0]


def send_from_now_on(error: ResultNeeded) -> bool:
    """Returns whether the next attempt will send the result that the worker has missed."""
    for function, calls in list(_calls_to_send.items()):
        if id(function) == error.function_id:
            if error.call is None or error.call in calls or len(calls) >= _MOST_CALLS:
                return False
            calls.append(error.call)
            return True
    return False


def reduce_cached(function: Any, may_refuse: bool) -> tuple[Any, ...]:
    """Without `may_refuse`, a worker makes its own result for a call that we cannot look up."""
    uncached = _Uncached(function) if is_importable(function) else function.__wrapped__
    parameters = function.cache_parameters()
    if not function.cache_info().currsize:
        name = function.__module__, getattr(function, "__qualname__", "")
        return _with_kept_cache, (uncached, parameters, name, _generation_of(function))
    calls = _calls_to_send.setdefault(function, [])
    if not calls and not inspect.signature(function).parameters:
        calls.append(((), ()))
    results = {call: function(*call[0], **dict(call[1])) for call in calls}
    return _with_new_cache, (uncached, parameters, results, id(function), may_refuse)


def _generation_of(function: Any) -> str:
    """Clearing an empty cache shows only in its count of misses, so we keep that above zero."""
    if function not in _generations or not function.cache_info().misses:
        _generations[function] = uuid.uuid4().hex
        inner = function.__wrapped__
        if (
            type(inner) is types.FunctionType
            and not inner.__code__.co_flags & inspect.CO_VARKEYWORDS
        ):
            with contextlib.suppress(TypeError):  # Python refuses this before the function runs.
                function(**{"no such parameter": None})
    return _generations[function]


class _KeptCache:
    """A worker's own results, which outlast the copy of the function that made them."""

    def __init__(self, cache_parameters: dict[str, Any], generation: str) -> None:
        self.generation = generation
        self.cached: Any = functools.lru_cache(**cache_parameters)(self._call)
        self.holds_copies = False
        """Whether a key is an object of one rollout's policy, such as the `self` of a method."""

    def _call(self, /, *arguments: Any, **keywords: Any) -> Any:
        for argument in (*arguments, *keywords.values()):
            kind: Any = type(argument)
            if kind.__hash__ is object.__hash__ and not _is_immutable(argument):
                self.holds_copies = True
        return self.cached.__wrapped__(*arguments, **keywords)


def _with_kept_cache(
    function: Callable[..., Any],
    cache_parameters: dict[str, Any],
    name: tuple[str, str],
    generation: str,
) -> Any:
    # No later call could match the copy of an object, which the cache would keep alive for ever.
    if name not in _kept or _kept[name].generation != generation or _kept[name].holds_copies:
        _kept[name] = _KeptCache(cache_parameters, generation)
    cached = _kept[name].cached
    cached.__wrapped__, cached.__name__ = function, name[1].rpartition(".")[2]
    return cached


class _Uncached:
    """Pickles the function beneath the cache by name, though its name leads to the cache."""

    def __init__(self, function: Any) -> None:
        self._names = function.__module__, function.__qualname__

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_uncached, self._names


def _import_uncached(module: str, name: str) -> Any:
    return operator.attrgetter(f"{name}.__wrapped__")(__import__(module, fromlist=["__name__"]))


def _with_new_cache(
    function: Callable[..., Any],
    cache_parameters: dict[str, Any],
    results: dict[Call, Any],
    function_id: int,
    may_refuse: bool,
) -> Any:
    def look_up(*arguments: Any, **keywords: Any) -> Any:
        call = arguments, tuple(keywords.items())
        if call in results:
            return results[call]
        result = function(*arguments, **keywords)
        can_be_looked_up = _is_immutable(call)
        is_optional = _is_immutable(result)
        if is_optional:
            can_be_sent = len(results) < _MOST_CALLS and _is_plain_value(result)
            is_wanted = can_be_sent and can_be_looked_up and may_refuse
        else:
            is_wanted = can_be_looked_up or may_refuse
        if not is_wanted:
            return result
        error = ResultNeeded(
            f"The policy calls the cached function `{function.__name__}`, and cannot be sent the "
            "object that your cache may hold for these arguments. Keep that object in a variable, "
            f"and let the policy read that. If you never edit it, call `{function.__name__}"
            ".cache_clear()` before `rollout`, so that each worker makes its own."
        )
        error.function_id, error.is_optional = function_id, is_optional
        error.call = call if can_be_looked_up else None
        _missed.append(error)
        return result

    cached: Any = functools.lru_cache(**cache_parameters)(look_up)
    cached.__wrapped__, cached.__name__ = function, function.__name__
    cached.results = list(results.values())  # The trial checks that these do not change.
    return cached


def _is_plain_value(value: Any) -> bool:
    """Not a read-only array, which may be a whole data set, nor a function, which may hold one."""
    if isinstance(value, tuple | frozenset):
        return all(map(_is_plain_value, value))
    return objects.is_value(value)


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    if package_of(type(value)) == "torch" and type(value).__name__ in ("device", "dtype"):
        return True
    return objects.is_value(value) or objects.is_code(value)
