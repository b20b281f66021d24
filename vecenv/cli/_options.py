"""Types of option that the commands share."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable
from typing import Any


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


def positive_integers(text: str) -> list[int]:
    try:
        return sorted({positive(int)(part) for part in text.split(",")})
    except argparse.ArgumentTypeError:
        expected = "expected a positive integer, or several as in 1,2,4"
        raise argparse.ArgumentTypeError(f"{expected}, got {text!r}") from None


def json_object(text: str) -> dict[str, Any]:
    try:
        value, problem = json.loads(text), ""
    except (ValueError, RecursionError) as error:
        value, problem = None, f" ({error})"
    if not isinstance(value, dict):
        shown = text if len(text) <= 60 else f"{text[:60]}..."
        raise argparse.ArgumentTypeError(
            f"""expected a JSON object such as '{{"size": 8}}', got {shown!r}{problem}"""
        )
    return value
