"""The requests behind `call`, `get_attr` and `set_attr`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vecenv._engine.messages import Request


@dataclass
class _WithArguments(Request):
    """Has a list with an entry for each member."""

    handles: list[Any] | None = None
    """Only in another process, where the entries are still pickled: see `arguments.py`.

    A single entry then serves all the members.
    """


@dataclass(kw_only=True)
class Call(_WithArguments):
    """Run a function on each of these members' envs."""

    function: Callable[..., Any]
    arguments: list[tuple[Any, ...]]
    """Each member runs `function(env, *arguments)`."""
    notes_assignments: bool = False
    """Whether the first argument names a method, whose assignments a rebuilt env must get too."""


def arguments_in(call: tuple[Any, ...]) -> list[Any]:
    """Those that the user passed, from one member's `arguments` of a call by name."""
    return [*call[1], *call[2].values()]


@dataclass(frozen=True)
class Argument:
    """In a reply, it stands for one of those that an env has kept. The caller has the original."""

    place: int


@dataclass(kw_only=True)
class SetAttribute(_WithArguments):
    """Give each of these members its value of one attribute."""

    attribute: str
    values: list[Any]
    is_remembered = True
