"""What must stay shared when data goes to a worker, and what must not."""

from __future__ import annotations

import copy
from typing import Any

from vecenv._data.values import is_plain, snapshot
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach.inventory import held_by
from vecenv._sharing import is_shared_on_purpose


def shared_parts(value: Any) -> dict[int, Any]:
    """By `id`, all in it that connects threads or processes."""
    others = (part for part in held_by(value) if type(part) not in (dict, list, tuple))
    return {id(part): part for part in others if is_shared_on_purpose(part)}


def copy_of(value: Any) -> Any:
    """As `snapshot`, but such things as a network's shared weights stay shared."""
    if not is_plain(value) and (shared := shared_parts(value)):
        try:
            return copy.deepcopy(value, shared)
        except Exception as error:
            pass_on_interrupt(error)
            return value
    return snapshot(value)
