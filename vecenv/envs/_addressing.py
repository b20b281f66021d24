"""Turning arguments with one entry per row into arguments for members, and results back."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vecenv._data.values import Array
from vecenv._engine import Game, Keywords, Pool, Selection
from vecenv.envs._arguments import Options, Seeds, expand_options, expand_seeds, split_reset_mask
from vecenv.envs._attributes import call_attribute, call_game, call_rows, only_value

_PLAIN_RESET: Keywords = {"seed": None, "options": None}
"""Every env can be given this one dict, because the engine never changes a reset's keywords."""


class Addressing:
    """The rows that a call is for: `chosen`, or all."""

    def __init__(self, pool: Pool, chosen: Selection | None = None) -> None:
        self._pool, self.chosen = pool, chosen
        self._rows: Sequence[int] = chosen.rows if chosen else range(pool.num_rows)
        self.members: Sequence[int] = chosen.members if chosen else range(pool.num_members)
        self.chosen_members = chosen.members if chosen else None
        """None if the user has chosen no rows, so that a call is for every env of the pool."""
        self.count = len(self._rows)
        kind = pool.config.dialect.kind
        self.has_one_row, self._is_game = kind.has_one_row, issubclass(kind, Game)
        self.call_function: Callable[..., Any]
        if self.has_one_row:
            self.call_function = call_attribute
        else:
            self.call_function = call_game if self._is_game else call_rows

    def by_member(self, values: Sequence[Any]) -> dict[int, Any]:
        """Each member's value; or its list of values, for a kind that has several rows."""
        if self.has_one_row:
            return dict(zip(self.members, values, strict=True))
        by_row, plan = dict(zip(self._rows, values, strict=True)), self._pool.plan
        return {m: [by_row[row] for row in plan.row_list([m])] for m in self.members}

    def one_each(self, what: str, values: Sequence[Any]) -> dict[int, Any]:
        """Each member's value, which its rows must agree on."""
        given = self.by_member(values)
        return given if self.has_one_row else {m: only_value(what, v) for m, v in given.items()}

    def by_row(self, results: Sequence[Any]) -> tuple[Any, ...]:
        """From a result for each of `members`, which is a list for a kind that has several rows."""
        if self.has_one_row:
            return tuple(results)
        rows = self._pool.plan.row_list(self.members)
        found = dict(zip(rows, itertools.chain.from_iterable(results), strict=True))
        return tuple(found[row] for row in self._rows)

    def seeds(self, seed: Seeds) -> dict[int, Any]:
        seeds = self.by_member(expand_seeds(seed, self.count))
        if self.has_one_row:
            return seeds
        reduce = _game_seed if self._is_game else _inner_seed
        return {member: reduce(own) for member, own in seeds.items()}

    def options(self, options: Options) -> dict[int, Any]:
        return self.one_each("`options`", expand_options(options, self.count))

    def reset(self, seed: Seeds, options: Options) -> tuple[dict[int, Keywords], dict[str, Any]]:
        """The keywords of each member that is to be reset, and those of the pool's `reset`."""
        members, count = self.members, self.count
        if seed is None and options is None:
            return dict.fromkeys(members, _PLAIN_RESET), {"chosen": self.chosen}
        options, mask = split_reset_mask(options, count)
        places = range(count) if mask is None else mask.nonzero()[0].tolist()
        if self.has_one_row:
            seeds, given = expand_seeds(seed, count), expand_options(options, count)
            keywords = {members[at]: {"seed": seeds[at], "options": given[at]} for at in places}
        else:
            keywords = self._keywords_of_groups(seed, options, mask)
        if mask is None:
            return keywords, {"chosen": self.chosen}
        return keywords, {"chosen": self.chosen, "masked": True, "keeps_rows": len(places) < count}

    def _keywords_of_groups(
        self, seed: Seeds, options: Options, mask: Array | None
    ) -> dict[int, Keywords]:
        """For games and inner vector envs, each of which has several rows and one `reset`."""
        seeds, given = self.seeds(seed), self.options(options)
        keywords = {member: {"seed": seeds[member], "options": given[member]} for member in seeds}
        if mask is None:
            return keywords
        for member, own in self.by_member(mask.tolist()).items():
            if self._is_game:
                if not (all(own) or _mask_resets_game(self._pool.members[member], np.array(own))):
                    del keywords[member]
            elif any(own):
                inner_mask = {} if all(own) else {"reset_mask": np.array(own)}
                keywords[member]["options"] = {**given[member], **inner_mask} or None
            else:
                del keywords[member]
        return keywords


def _game_seed(seeds: list[int | None]) -> int | None:
    return next((seed for seed in seeds if seed is not None), None)


def _inner_seed(seeds: list[int | None]) -> Any:
    """The first seed, if the others count up from it: natively batched envs take no list."""
    first = seeds[0]
    implied = [None] * len(seeds) if first is None else list(range(first, first + len(seeds)))
    return first if seeds == implied else seeds


def _mask_resets_game(game: Game, mask: Array) -> bool:
    """Whether a mask that covers only some of a game's rows resets that game.

    The usual `reset_mask=terminated | truncated` also covers an agent that has died early. The game
    then goes on, and is reset once the mask covers all the agents that played to the end.
    """
    is_running = any(game.alive)
    playing = game.alive if is_running else game.just_ended
    if any(playing) and mask[playing].all():
        return True
    if is_running and not mask[playing].any():
        return False
    raise ValueError("A game resets as a whole, but `reset_mask` covers only some of its agents.")
