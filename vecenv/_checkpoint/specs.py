"""The keywords of `gymnasium.make` and of Gymnasium's wrappers, which a target must share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from vecenv._checkpoint.capture.exclusions import Exclusions
from vecenv._checkpoint.capture.fields import ABSENT
from vecenv._checkpoint.outside.process import shown
from vecenv._checkpoint.refusals import Difference
from vecenv._layers import records_video, wrapped_layers
from vecenv._reach import objects
from vecenv._reach.inventory import digest

TIME_LIMIT = "max_episode_steps"


def keywords_of(env: Any, with_wrappers: bool = True) -> dict[str, Any]:
    """Empty for an env without a spec and without Gymnasium's wrappers."""
    *wrappers, innermost = wrapped_layers(env)
    spec = getattr(innermost, "__dict__", {}).get("spec")
    keywords = dict(getattr(spec, "kwargs", None) or {})
    if keywords.get("render_mode", ABSENT) is None:
        del keywords["render_mode"]
    limits = []
    for wrapper in wrappers:
        recorded = {} if records_video(wrapper) else vars(wrapper).get("_saved_kwargs") or {}
        for name, value in recorded.items():
            if name == TIME_LIMIT:
                limits.append(value)
            elif with_wrappers and objects.is_value(value):
                keywords[f"{type(wrapper).__name__}.{name}"] = value
    if limits or hasattr(spec, "kwargs"):
        keywords[TIME_LIMIT] = limits[0] if len(limits) == 1 else limits or None
    return keywords


def stored_keywords(
    env: Any, exclusions: Exclusions, node_of: Callable[[Any], int | None]
) -> dict[str, tuple[str | None, str, int | None]]:
    """For each keyword its digest, how to show it, and its node if it came from outside."""
    stored = {}
    for name, value in keywords_of(env).items():
        summary = None if is_excluded(name, value, exclusions) else _digest(value)
        stored[name] = summary, shown(value), node_of(value)
    return stored


def differences_in(
    env: Any, stored: dict[str, Any], exclusions: Exclusions, has_compared: Callable[[Any], bool]
) -> list[Difference]:
    """An object from outside has been compared already, and by its fields."""
    keywords, differences = keywords_of(env), []
    for name in stored | keywords:
        summary, saved, node = stored.get(name, ("", shown(ABSENT), None))
        value = keywords.get(name, ABSENT)
        if is_excluded(name, value, exclusions) or summary is None:
            continue
        if node is not None and has_compared(node):
            continue
        if value is ABSENT or _digest(value) != summary:
            differences.append(Difference(name, saved, shown(value)))
    return differences


def is_excluded(name: str, value: Any, exclusions: Exclusions) -> bool:
    exclusions.note(None, name, value)
    return exclusions.covers_label(f"spec.{name}") or id(value) in exclusions.objects


def _digest(value: Any) -> str:
    return digest(value, with_generators=False)
