"""Awaiting from the caller's blocking code, without importing asyncio unless that is needed."""

from __future__ import annotations

import inspect
from typing import Any


def awaited(value: Any) -> Any:
    """`value`, or its result if it is awaitable."""
    if not inspect.isawaitable(value):
        return value
    from vecenv._engine.event_loop import wait_for

    return wait_for(value)
