"""Calls into the envs, as every Gymnasium-style class has them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from vecenv._data.values import length_of
from vecenv._engine import AsyncState, Pool
from vecenv.envs._addressing import Addressing
from vecenv.envs._arguments import Options, Seeds, check_values_per_env
from vecenv.envs._attributes import call_attribute, call_method

_EPISODE_METHODS = ("reset", "step", "close")


class Calls:
    """`call`, `get_attr` and `set_attr`. List it before a library's base, to replace those."""

    _pool: Pool

    @functools.cached_property
    def _addressing(self) -> Addressing:
        return Addressing(self._pool)

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result for this method, or its value if the attribute is not callable."""
        return self._call(self._addressing.chosen_members, name, args, kwargs)

    def _call(self, members: Any, name: str, args: Any, kwargs: Any) -> tuple[Any, ...]:
        if name in _EPISODE_METHODS:
            self._require_harmless(name)
        rows, calls = self._addressing, self._pool.calls
        results = calls.call_all(rows.call_function, name, args, kwargs, members=members)
        return tuple(results) if rows.has_one_row else rows.by_row(results)

    def _require_harmless(self, name: str) -> None:
        if name in _EPISODE_METHODS and self._pool.backend.has_workers:
            raise ValueError(
                f"Trying to call function `{name}` with `call`, use `{name}` directly instead."
            )

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call(name)`."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each env. An env that is restarted gets the value again.

        A list or tuple holds one value per env. Anything else, an array included, goes whole to
        every env, as in Gymnasium. A name with a dot raises ValueError: to change a nested setting,
        give the env a property that does so.
        """
        rows, calls = self._addressing, self._pool.calls
        if isinstance(values, (list, tuple)):
            check_values_per_env(values, rows.count)
            calls.set_attr_each(name, rows.by_member(values))
        elif rows.has_one_row:
            calls.set_attr(name, values, rows.chosen_members)
        else:
            calls.set_attr_each(name, rows.by_member([values] * rows.count))


class EachEnv(Calls):
    """Adds the calls with an argument for each env, which Gymnasium's classes lack."""

    def call_each(self, name: str, *iterables: Iterable[Any]) -> tuple[Any, ...]:
        """Call this method of each env with that env's item of each iterable, as `map` would.

        An iterable with a length must have one item per env.
        """
        self._require_harmless(name)
        rows, count = self._addressing, self._addressing.count
        columns = [list(itertools.islice(iterable, count)) for iterable in iterables]
        for given, column in zip(iterables, columns, strict=True):
            if (length := length_of(given if isinstance(given, Sized) else column)) != count:
                raise ValueError(f"`call_each` got {length} arguments for {count} envs.")
        per_row = list(zip(*columns, strict=True)) if columns else [()] * count
        given_to = rows.one_each(f"`{name}`", per_row)
        calls: dict[int, Any] = {member: (name, args, {}) for member, args in given_to.items()}
        # `call` reads an attribute that is no method, and so would drop the arguments.
        function = call_method if rows.call_function is call_attribute else rows.call_function
        results = self._pool.calls.call_each(function, calls)
        return rows.by_row([results[member] for member in rows.members])

    def set_autoreset(self, *, seed: Seeds = None, options: Options = None) -> None:
        """Give each env's autoresets a seed and options, written as for `reset`.

        A seed serves that env's next autoreset alone. Options serve all its later ones, until they
        are replaced. None leaves either as it is. An env that is restarted gets them too, and with
        autoreset disabled nothing else uses them.
        """
        seeds = self._addressing.seeds(seed)
        if any(one is not None and one < 0 for own in seeds.values() for one in np.ravel(own)):
            raise ValueError(f"Seeds must not be negative, got {seed!r}.")
        if not isinstance(options, Mapping | list | tuple | np.ndarray | None):
            raise TypeError(f"`options` must be a dict, or a list of one per env, got {options!r}.")
        if isinstance(options, Mapping) and "reset_mask" in options:
            raise ValueError("`set_autoreset` takes no `reset_mask`. Choose envs with `select`.")
        once = {member: {} if own is None else {"seed": own} for member, own in seeds.items()}
        self._pool.calls.set_autoreset(once, self._addressing.options(options))


class CallsInHalves(Calls):
    """`call` as Gymnasium and gym both have it."""

    @property
    def _state(self) -> AsyncState:
        # The name that Gymnasium's class has, and that its users read.
        return self._pool.state

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result for this method, or its value if the attribute is not callable."""
        if replaces_any(self, _CALL_HALVES):
            start = functools.partial(self.call_async, name, *args, **kwargs)
            return self._pool.in_halves(start, self.call_wait)
        return self._call(None, name, args, kwargs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call(name)`."""
        return self._read(name)

    def _read(self, name: str) -> tuple[Any, ...]:
        """As `call(name)`, but only for the envs that are in the batch's rows."""
        if replaces_any(self, _CALL_METHODS):
            return self.call(name)
        return self._call(self._addressing.members, name, (), {})

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Start a `call`."""
        self._require_harmless(name)
        self._pool.calls.call_async(self._addressing.call_function, name, args, kwargs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish a `call`. After `multiprocessing.TimeoutError` it can be waited for again."""
        return self._addressing.by_row(self._pool.calls.call_wait(timeout))


Methods = Mapping[str, Callable[..., Any]]


def methods_of(cls: type, *names: str) -> Methods:
    """These methods as they are now, for `replaces_any`."""
    return {name: getattr(cls, name) for name in names}


def replaces_any(front: Any, methods: Methods) -> bool:
    """Whether a subclass or an assignment has replaced one of these methods of ours.

    In the original classes, a call such as `reset` runs its two halves, and so runs whatever has
    replaced them. One whole call to the pool is faster, and we make that if nothing would notice.
    """
    for name in methods:
        if getattr(getattr(front, name), "__func__", None) is not methods[name]:
            return True
    return False


_CALL_HALVES = methods_of(CallsInHalves, "call_async", "call_wait")
_CALL_METHODS = methods_of(CallsInHalves, "call", "call_async", "call_wait")


def step_in_halves(front: Any, actions: Any) -> Any:
    """`step_async`, then `step_wait`."""
    return front._pool.in_halves(lambda: front.step_async(actions), front.step_wait)


def show_base(cls: type, base: type) -> None:
    """Make `base` a direct base of `cls`: skrl, for one, looks at those to recognise an env."""
    # If a user's class has several bases, one more could change which of their methods wins.
    is_safe = len(cls.__bases__) == 1 or cls.__module__.startswith("vecenv.")
    if is_safe and base not in cls.__bases__:
        cls.__bases__ += (base,)
