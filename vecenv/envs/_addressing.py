"""Turning arguments with one entry per row into arguments for members, and results back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array
from vecenv._engine import Game, Keywords, Pool, Selection
from vecenv.envs._arguments import Options, Seeds, expand_options, expand_seeds, split_reset_mask
from vecenv.envs._attributes import call_attribute, call_game, call_rows, only_value


class Addressing:
    """The rows that a call is for: `chosen`, or all."""

    def __init__(self, pool: Pool, chosen: Selection | None = None) -> None:
        self._pool, self.chosen = pool, chosen
        self._rows: Sequence[int] = chosen.rows if chosen else range(pool.num_rows)
        self._members: Sequence[int] = chosen.members if chosen else range(pool.num_members)
        self.count = len(self._rows)
        kind = pool.config.dialect.kind
        self._has_one_row, self._is_game = kind.has_one_row, issubclass(kind, Game)
        self.call_function: Callable[..., Any] = (
            call_attribute if kind.has_one_row else call_game if self._is_game else call_rows
        )

    def by_member(self, values: Sequence[Any]) -> dict[int, Any]:
        """Each member's value; or its list of values, for a kind that has several rows."""
        if self._has_one_row:
            return dict(zip(self._members, values, strict=True))
        by_row, plan = dict(zip(self._rows, values, strict=True)), self._pool.plan
        return {m: [by_row[row] for row in plan.row_list([m])] for m in self._members}

    def one_each(self, what: str, values: Sequence[Any]) -> dict[int, Any]:
        """Each member's value, which its rows must agree on."""
        given = self.by_member(values)
        return given if self._has_one_row else {m: only_value(what, v) for m, v in given.items()}

    def to_all(self, value: Any) -> dict[int, Any]:
        return dict.fromkeys(self._members, value)

    def by_row(self, results: Mapping[int, Any]) -> tuple[Any, ...]:
        if self._has_one_row:
            return tuple(results[member] for member in self._members)
        rows: Iterable[int] = self._pool.plan.row_list(self._members)
        values = (value for member in self._members for value in results[member])
        found = dict(zip(rows, values, strict=True))
        return tuple(found[row] for row in self._rows)

    def seeds(self, seed: Seeds) -> dict[int, Any]:
        seeds = self.by_member(expand_seeds(seed, self.count))
        if self._has_one_row:
            return seeds
        reduce = _game_seed if self._is_game else _inner_seed
        return {member: reduce(own) for member, own in seeds.items()}

    def options(self, options: Options) -> dict[int, Any]:
        return self.one_each("`options`", expand_options(options, self.count))

    def reset(self, seed: Seeds, options: Options) -> tuple[dict[int, Keywords], dict[str, Any]]:
        """The keywords of each member that is to be reset, and the pool's own."""
        seeds = self.seeds(seed)
        options, mask = split_reset_mask(options, self.count)
        given = self.options(options)
        keywords = {member: {"seed": seeds[member], "options": given[member]} for member in seeds}
        if mask is None:
            return keywords, {"chosen": self.chosen}
        for member, own in self.by_member(mask.tolist()).items():
            if self._has_one_row:
                is_reset = own
            elif self._is_game:
                is_reset = all(own) or _mask_resets_game(self._pool.members[member], np.array(own))
            elif is_reset := any(own):
                inner_mask = {} if all(own) else {"reset_mask": np.array(own)}
                keywords[member]["options"] = {**given[member], **inner_mask} or None
            if not is_reset:
                del keywords[member]
        return keywords, {"chosen": self.chosen, "masked": True, "keeps_rows": not mask.all()}


def _game_seed(seeds: list[int | None]) -> int | None:
    return next((seed for seed in seeds if seed is not None), None)


def _inner_seed(seeds: list[int | None]) -> Any:
    """One seed where that says the same as the list, since natively batched envs take no list."""
    first = seeds[0]
    implied = [None] * len(seeds) if first is None else list(range(first, first + len(seeds)))
    return first if seeds == implied else seeds


def _mask_resets_game(game: Game, mask: Array) -> bool:
    """The usual `reset_mask=terminated | truncated` lets an early death wait for the end."""
    is_running = any(game.alive)
    playing = game.alive if is_running else game.just_ended
    if any(playing) and mask[playing].all():
        return True
    if is_running and not mask[playing].any():
        return False
    raise ValueError("A game resets as a whole, but `reset_mask` covers only some of its agents.")
