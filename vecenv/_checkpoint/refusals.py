"""The one message that refuses a load for all that differs between a state and a target."""

from __future__ import annotations

import enum
import json
from collections.abc import Iterable
from typing import Any, NamedTuple


class Lacking(ValueError):
    """The saved envs held something from outside that the target cannot be given."""


class Reason(enum.Enum):
    """Each value ends that difference's line."""

    SETTING = ""
    SPLIT = " (the envs' own, and they are now split among the workers another way)"
    NO_COPY = " (the state has no copy to put back)"
    STREAM = " (a global generator)"


class Difference(NamedTuple):
    name: str
    saved: str
    now: str
    reason: Reason = Reason.SETTING
    overwrites: bool = False
    """Whether `force=True` would write to it in the caller's own process."""
    place: Any = None
    """The numbers of its process and its node in the state, if it has a node."""
    advice: str = ""


def refusal(differences: Iterable[Difference], excluded: Iterable[str]) -> ValueError:
    """`excluded` are the names that the caller has passed already."""
    by_name: dict[str, Difference] = {}
    for each in differences:
        if each.name not in by_name or each.overwrites:
            by_name[each.name] = each
    lines = ["The target differs from the saved run. Nothing has changed."]
    for name, saved, now, reason, *_ in by_name.values():
        change = f"{saved}, now with other contents" if saved == now else f"{saved}, now {now}"
        lines.append(f"- `{name}`: {change}{reason.value}")
    lines += dict.fromkeys(each.advice for each in by_name.values() if each.advice)
    reasons = {each.reason for each in by_name.values()}
    if Reason.SPLIT in reasons:
        lines.append("To go on exactly, load into as many workers as were saved.")
    names = json.dumps([*excluded, *by_name], ensure_ascii=False)
    lines.append(f"To keep the target's own: load_state(envs, state, exclude={names})")
    lines.append(
        "What the envs have copied or computed from those still comes back as it was saved."
    )
    if Reason.NO_COPY in reasons:
        lines.append("Or load into envs that were just built, in a program that is set up alike.")
    else:
        lines.append("To let the saved values win: load_state(envs, state, force=True)")
        overwritten = ", ".join(f"`{each.name}`" for each in by_name.values() if each.overwrites)
        lines.append(f"In your own process, that would overwrite {overwritten or 'nothing'}.")
    return ValueError("\n".join(lines))
