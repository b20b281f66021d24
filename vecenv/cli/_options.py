"""Types of option that the commands share."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium

from vecenv._engine import is_async
from vecenv._make_vec import find_spec

NO_ASYNC = "This command drives an env in a plain loop, so it takes no `async def` env."


def positive(kind: type[int] | type[float]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if 0 < kind(text) < math.inf:
                return kind(text)
        except ValueError:
            pass
        noun = "integer" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"expected a positive {noun}, got {text!r}")

    return parse


def env_factory(env_id: str) -> Callable[..., Any]:
    return functools.partial(_make, find_spec(env_id))


def _make(spec: Any, **keywords: Any) -> Any:
    env = gymnasium.make(spec, **keywords)
    if is_async(env.unwrapped):
        raise TypeError(NO_ASYNC)
    return env
