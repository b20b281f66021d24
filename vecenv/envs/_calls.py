"""`call`, `get_attr` and `set_attr` as Gymnasium and gym both have them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from vecenv._engine.pool import Pool
from vecenv._engine.state import AsyncState
from vecenv.envs._arguments import values_per_env
from vecenv.envs._attributes import call_attribute, call_rows, write_attribute, write_rows


class PoolCalls:
    """Comes before the library's base class, whose methods of these names it replaces."""

    _pool: Pool
    _call_member = staticmethod(call_attribute)

    @property
    def _state(self) -> AsyncState:
        # The name that Gymnasium's class has, and that its users read.
        return self._pool.machine.state

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each env's result for this method, or its value if the attribute is not callable."""
        with self._pool.machine.one_call():
            self.call_async(name, *args, **kwargs)
            return self.call_wait()

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Start a `call`."""
        if self._pool.backend.isolates and name in ("reset", "step", "close"):
            raise ValueError(
                f"Trying to call function `{name}` with `call`, use `{name}` directly instead."
            )
        arguments = dict.fromkeys(range(self._pool.num_members), (name, args, kwargs))
        self._pool.call_async(self._call_member, arguments)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish a `call`."""
        return self._per_row(list(self._pool.call_wait(timeout).values()))

    def _per_row(self, results: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(results)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """The same as `call(name)`."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute: to one value per env if `values` is a list or tuple, or else to it."""
        self._pool.settle()
        per_env = values_per_env(values, self._pool.num_members)
        arguments = {index: (name, value) for index, value in enumerate(per_env)}
        self._pool.call_each(write_attribute, arguments, setting=name)


class BlockCalls(PoolCalls):
    """The same for members that are vector envs, with one result and one value per row."""

    _call_member = staticmethod(call_rows)

    def _per_row(self, results: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(itertools.chain.from_iterable(results))

    def set_attr(self, name: str, values: Any) -> None:
        per_row = values_per_env(values, self._pool.num_rows)
        blocks = enumerate(itertools.pairwise(self._pool.plan.row_starts))
        arguments = {member: (name, list(per_row[start:stop])) for member, (start, stop) in blocks}
        self._pool.call_each(write_rows, arguments, setting=name)
