"""The envs that a call is for: checking the caller's ids, and finding their workers and rows."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._data.values import Array, as_numpy, listed
from vecenv._wording import name_envs

_MOST_REMEMBERED = 256


class UsualStep(NamedTuple):
    """How a step was made whose actions were one array. The next is most likely the same."""

    dtype: Any
    shape: tuple[int, ...]
    shared_actions: Array
    orders: list[Any]


class Selection:
    """Some rows in the caller's order, and the members that fill them."""

    def __init__(self, rows: Sequence[int], members: Sequence[int]) -> None:
        self.rows, self.members = rows, members
        self.is_everyone = isinstance(rows, range)
        is_ascending = self.is_everyone or rows == sorted(rows)
        is_span = is_ascending and rows and rows[-1] - rows[0] == len(rows) - 1
        self.index: Any = slice(rows[0], rows[-1] + 1) if is_span else np.array(rows, np.intp)
        """Picks the rows from an array."""
        self.step_orders: dict[Any, Any] = {}
        """By the form of the actions: where those go, and the orders of such a step."""
        self.usual_step: UsualStep | None = None


class Selector:
    """Makes selections. It remembers recent ones, as a training loop chooses the same few."""

    def __init__(self, row_starts: Sequence[int]) -> None:
        self._row_starts = row_starts
        self.everyone = Selection(range(row_starts[-1]), range(len(row_starts) - 1))
        self._recent: dict[tuple[int, ...], Selection] = {}

    def select(self, env_ids: Any) -> Selection:
        is_short_list = type(env_ids) is list and len(env_ids) <= self._row_starts[-1]
        if is_short_list and {int}.issuperset(map(type, env_ids)):
            return self.of_rows(env_ids[:])
        if type(env_ids) is np.ndarray and env_ids.ndim == 1 and env_ids.dtype.kind in "iu":
            return self.of_rows(env_ids.tolist())
        if isinstance(env_ids, Iterable) and not hasattr(env_ids, "shape"):
            # With room to spare, so that a repeated or unknown id gets its own message.
            given = listed(env_ids, "env ids", 2 * self._row_starts[-1] + 1000)
            env_ids = env_ids if isinstance(env_ids, str | tuple) else given
        if type(env_ids) in (list, range) and {int}.issuperset(map(type, env_ids)):
            return self.of_rows(list(env_ids))
        return self.of_rows(_as_ints(env_ids))

    def of_rows(self, rows: list[int]) -> Selection:
        key = tuple(rows)
        if not (selection := self._recent.get(key)):
            if len(self._recent) >= _MOST_REMEMBERED:
                self._recent.clear()
            selection = self._recent[key] = self._checked(rows)
        return selection

    def _checked(self, rows: list[int]) -> Selection:
        starts, num_rows = self._row_starts, self._row_starts[-1]
        for env_id in (min(rows, default=0), max(rows, default=0)):
            if not 0 <= env_id < num_rows:
                raise ValueError(f"There is no env {env_id}: ids go from 0 to {num_rows - 1}.")
        chosen = set(rows)
        if len(chosen) < len(rows):
            repeated = [env_id for env_id, count in collections.Counter(rows).items() if count > 1]
            raise ValueError(f"The ids name {name_envs(repeated)} more than once.")
        if len(rows) == num_rows and rows == sorted(rows):
            return self.everyone
        if num_rows == len(starts) - 1:
            return Selection(rows, rows)
        members = list(dict.fromkeys(bisect.bisect(starts, row) - 1 for row in rows))
        for member in members:
            if not chosen.issuperset(own := range(starts[member], starts[member + 1])):
                raise ValueError(
                    f"The rows {own.start} to {own.stop - 1} share one game or inner vector env, "
                    "which steps and resets as a whole. Choose all of them, or none."
                )
        return Selection(rows, members)


def _as_ints(env_ids: Any) -> list[int]:
    given = as_numpy(env_ids)
    is_collection = isinstance(given, Iterable) and not isinstance(given, str | np.ndarray)
    rows: list[Any] = np.atleast_1d(list(given) if is_collection else given).tolist()
    if type(env_ids) is tuple and len(rows) == 1 and type(rows[0]) is list:
        rows = rows[0]  # From `numpy.where`.
    for env_id in rows:
        if type(env_id) is not int:
            advice = " For a mask, pass `numpy.flatnonzero(mask)`." if type(env_id) is bool else ""
            raise TypeError(f"Env ids must be integers, got {env_id!r}.{advice}")
    return rows
