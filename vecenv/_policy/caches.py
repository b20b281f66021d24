"""Sending a function under `functools.cache` or `lru_cache` to the workers.

A worker's own cache may be out of date, so the policy gets a new one in every rollout. That is not
enough if the caller's cache holds an object that can be edited, such as a config. Python offers no
way to list a cache, but we can look up a call if we know its arguments. So the worker raises
`ResultNeeded` with the arguments, and from then on the caller sends the result of that call.
"""

from __future__ import annotations

import functools
import inspect
import operator
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv._reach import objects
from vecenv._reach.modules import is_importable

Call = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]
"""The positional arguments, and the keywords as pairs."""

_MOST_CALLS = 16
"""For one function. Each costs one more attempt at the first rollout that needs it."""

_calls_to_send: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()


class ResultNeeded(ValueError):
    """It reaches the user only if that result cannot be sent."""

    function_id: int
    call: Call | None
    """None if an argument is an object, because the caller's cache would not know its copy."""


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
    results = None
    if function.cache_info().currsize:
        calls = _calls_to_send.setdefault(function, [])
        if not calls and not inspect.signature(function).parameters:
            calls.append(((), ()))
        results = {call: function(*call[0], **dict(call[1])) for call in calls}
    uncached = _Uncached(function) if is_importable(function) else function.__wrapped__
    parameters = function.cache_parameters()
    return _with_new_cache, (uncached, parameters, results, id(function), may_refuse)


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
    results: dict[Call, Any] | None,
    function_id: int,
    may_refuse: bool,
) -> Any:
    """`results` is None if the caller's cache is empty, so that all results are ours to make."""

    def look_up(*arguments: Any, **keywords: Any) -> Any:
        call = arguments, tuple(keywords.items())
        if results is None:
            return function(*arguments, **keywords)
        if call in results:
            return results[call]
        result = function(*arguments, **keywords)
        can_be_looked_up = _is_immutable(call)
        if _is_immutable(result) or not (can_be_looked_up or may_refuse):
            return result
        error = ResultNeeded(
            f"The policy calls the cached function `{function.__name__}`, and cannot be sent the "
            "object that your cache may hold for these arguments. Keep that object in a variable, "
            f"and let the policy read that. If you never edit it, call `{function.__name__}"
            ".cache_clear()` before `rollout`, so that each worker makes its own."
        )
        error.function_id = function_id
        error.call = call if can_be_looked_up else None
        raise error

    cached: Any = functools.lru_cache(**cache_parameters)(look_up)
    cached.__wrapped__, cached.__name__ = function, function.__name__
    cached.results = list((results or {}).values())  # The trial checks that these do not change.
    return cached


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    if isinstance(value, np.ndarray):
        return not value.flags.writeable
    return objects.is_value(value) or objects.is_code(value)
