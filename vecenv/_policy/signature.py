"""What a policy takes beside the observations, and what it returns beside the actions."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from vecenv._data.values import listed
from vecenv._policy.extras import Extras, checked_extras
from vecenv._policy.memory import checked_new_memory

INPUTS = ("starts", "infos", "env_ids")
_MOST_INPUTS = 100


class Signature(NamedTuple):
    """The keywords `inputs`, `memory` and `extras` of one call of `rollout` or `collect`."""

    inputs: Collection[str] = ()
    has_memory: bool = False
    has_extras: bool = False

    def split(self, result: Any, count: int, memory: Any) -> tuple[Any, Any, Extras]:
        """Take apart what the policy returned for `count` rows, when it was given `memory`.

        Returns the actions, a copy of the new memory, and a copy of the extras.
        """
        if not (self.has_memory or self.has_extras):
            return result, None, {}
        length = 3 if self.has_memory and self.has_extras else 2
        if not isinstance(result, tuple | list) or len(result) != length:
            raise self._wrong_result()
        if self.has_extras and not isinstance(result[-1], Mapping):
            raise self._wrong_result()
        new_memory = checked_new_memory(memory, result[1]) if self.has_memory else None
        extras = checked_extras(result[-1], count) if self.has_extras else {}
        return result[0], new_memory, extras

    def _wrong_result(self) -> TypeError:
        if self.has_memory and self.has_extras:
            keywords = "`memory=` and `extras=True`"
            expected = "three values: (actions, memory, extras)"
        elif self.has_memory:
            keywords, expected = "`memory=`", "a pair: (actions, memory)"
        else:
            keywords, expected = "`extras=True`", "a pair: (actions, extras)"
        return TypeError(
            f"With {keywords} the policy must return {expected}. Extras are a dict, and need "
            "`extras=True`."
        )


def signature_of(policy: Any, inputs: Iterable[str] | None, memory: Any, extras: Any) -> Signature:
    if not callable(policy):
        raise TypeError(f"`policy` must be a function of the observations, got {policy!r}.")
    names = _checked_inputs(inputs)
    if memory is not None:
        names.add("starts")
    return Signature(frozenset(names), memory is not None, bool(extras))


def _checked_inputs(inputs: Any) -> set[str]:
    if inputs is None:
        return set()
    if isinstance(inputs, str):
        inputs = [inputs]
    if not isinstance(inputs, Iterable):
        raise TypeError(f"`inputs` must be a list with any of {list(INPUTS)}, got {inputs!r}.")
    names = listed(inputs, "`inputs`", _MOST_INPUTS)
    for name in names:
        if isinstance(name, str) and name in INPUTS:
            continue
        problem = f"`inputs` may name {list(INPUTS)}, but not {name!r}."
        if isinstance(name, str) and name == "memory":
            problem += " For memory, pass `memory=`."
        raise ValueError(problem)
    return set(map(str, names))


def is_async_policy(policy: Any) -> bool:
    if inspect.iscoroutinefunction(policy) or inspect.iscoroutinefunction(type(policy).__call__):
        return True
    if isinstance(policy, functools.partial):
        return is_async_policy(policy.func)
    decorated = getattr(policy, "__wrapped__", None)
    return callable(decorated) and is_async_policy(decorated)
