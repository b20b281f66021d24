"""Telling whether the target was built with other settings than the saved envs.

A *setting* is a value that an env's factory gave, and that one of its saved attributes holds. It is
stored as the paths of both, and as digests.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Env

from vecenv import _generators as generators
from vecenv._checkpoint.capture import layers
from vecenv._data.values import owner_of
from vecenv._interrupts import pass_on_interrupt
from vecenv._reach import objects
from vecenv._reach.digests import digest
from vecenv._reach.objects import Path, name_path
from vecenv._reach.snapshot import Snapshot

FORCE = "Pass `force=True` to let the saved values win."
AS_MANY_WORKERS = (
    "Load into as many workers as were saved, or pass `force=True` to go on inexactly."
)
_SEQUENCES = (np.ndarray, list, tuple)
_SMALL_ONES = {"True", "False", *map(str, range(1000))}
"""A factory's seed or index often equals one of the env's counters or flags by chance."""


def _from_factory(snapshot: Snapshot, member: int) -> dict[Path, Any]:
    found = snapshot.given_to(member)
    return {p: v for p, v in found.items() if _is_setting(v) and id(v) not in snapshot.layers}


def _is_setting(value: Any) -> bool:
    is_plumbing = generators.is_generator(value) or objects.is_shared_on_purpose(value)
    is_wrapping = type(value).__name__ in ("partial", "method", "cell", "module")
    return not (is_plumbing or is_wrapping)


def _text(value: Any) -> str | None:
    return os.fspath(value) if isinstance(value, str | os.PathLike) else None


def _holds(held: Any, given: Any) -> bool:
    if held is given:
        return True
    if (text := _text(given)) and (path := _text(held)):
        is_path = len(text) > 1 and path.startswith((text, os.path.abspath(text)))
        return text == path or is_path or (os.sep in path and len(text) > 2 and text in path)
    if isinstance(held, _SEQUENCES) and isinstance(given, _SEQUENCES):
        are_arrays = isinstance(held, np.ndarray) and isinstance(given, np.ndarray)
        if are_arrays and owner_of(held) is owner_of(given):  # type: ignore[arg-type,unused-ignore]
            return True
        if not (getattr(held, "ndim", 1) and getattr(given, "ndim", 1)):
            return False
        is_several = getattr(held, "size", len(held)) > 1
        return is_several and len(held) == len(given) and _is_close(held, given)
    if isinstance(given, int | float | np.number) and isinstance(held, int | float | np.number):
        return bool(held == given) and isinstance(held, bool) == isinstance(given, bool)
    return objects.is_value(given) and type(held) is type(given) and bool(held == given)


def _is_close(held: Any, given: Any) -> bool:
    """Whether it begins with the same numbers, in any dtype."""
    try:
        ours, theirs = np.asarray(held[:64]), np.asarray(given[:64])
    except (TypeError, ValueError, RuntimeError) as error:  # They are ragged, or no numbers.
        pass_on_interrupt(error)
        return False
    is_alike = ours.shape == theirs.shape and {ours.dtype.kind, theirs.dtype.kind} <= set("biuf")
    return is_alike and bool(np.allclose(ours, theirs, equal_nan=True))


def held_by(
    snapshot: Snapshot, member: int, env: Any, held: list[tuple[Path, Any]]
) -> list[tuple[Any, ...]]:
    """The settings among these values of an env's attributes."""
    # A seed only starts state.
    held = [pair for pair in held if pair[0][0][1] != "_np_random_seed"]
    at_first = snapshot.first_counts(member, layers.wrapped_layers(env))
    held = [pair for pair in held if not _has_moved(at_first, *pair)]
    by_id = {id(value): path for path, value in held}
    plain = [pair for pair in held if objects.is_value(pair[1]) or isinstance(pair[1], _SEQUENCES)]
    found = []
    for origin, given in _from_factory(snapshot, member).items():
        is_plain = objects.is_value(given) or isinstance(given, _SEQUENCES)
        if is_plain and (own := [pair for pair in plain if _holds(pair[1], given)]):
            attributes = own[:32]
        elif id(given) in by_id and not objects.is_value(given):
            attributes = [(by_id[id(given)], given)]
        else:
            continue
        then, now = snapshot.digests_of(given)
        seen = [
            (path, now if value is given else _short(value, snapshot)) for path, value in attributes
        ]
        found.append((origin, (then, now), seen, _shown(given)))
    return found


def _has_moved(at_first: list[dict[str, Any]], path: Path, value: Any) -> bool:
    """Whether it is a flag or a count that has changed since the factory ran, and so is state."""
    if len(path) > 1 or type(value) not in (int, bool):
        return False
    firsts = [attributes[path[0][1]] for attributes in at_first if path[0][1] in attributes]
    return bool(firsts) and not any(_holds(value, first) for first in firsts)


def _short(value: Any, snapshot: Snapshot) -> str:
    return snapshot.digests_of(value)[1]


def _shown(value: Any) -> str:
    if objects.is_code(value):
        return str(getattr(value, "__name__", "a function"))
    return repr(value)[:60] if objects.is_value(value) else f"a {type(value).__name__}"


def spec_of(env: Any) -> dict[str, str] | None:
    """What `gymnasium.make` was told."""
    layer_list = layers.wrapped_layers(env)
    spec = getattr(layer_list[-1], "__dict__", {}).get("spec")
    if not (isinstance(layer_list[-1], Env) and hasattr(spec, "kwargs")):
        return None
    limits = [getattr(layer, "__dict__", {}).get("_saved_kwargs") or {} for layer in layer_list]
    found = {f"keyword `{name}`": _summary(value) for name, value in spec.kwargs.items()}  # type: ignore[union-attr]
    if found.get("keyword `render_mode`") == "None":
        del found["keyword `render_mode`"]
    steps = [own["max_episode_steps"] for own in limits if "max_episode_steps" in own]
    return found | {"time limit": repr(steps[0] if len(steps) == 1 else steps or None)}


def _summary(value: Any) -> str:
    return (
        digest(value)
        if objects.is_value(value)
        else f"a {type(value).__name__} {digest(value)[:8]}"
    )


def require_same(snapshot: Snapshot, member: int, env: Any, state: dict[str, Any]) -> None:
    for problem in _differences(snapshot, member, env, state):
        raise ValueError(
            f"The target's env {member} was built with other settings: {problem}. {FORCE}"
        )


def _differences(snapshot: Snapshot, member: int, env: Any, state: dict[str, Any]) -> Iterator[str]:
    saved_spec, spec = state.get("spec") or {}, spec_of(env) or {}
    for name in saved_spec | spec if saved_spec and spec else ():
        saved, ours = (each.get(name, "not given") for each in (saved_spec, spec))
        if saved != ours:
            yield f"its {name} is {ours}, but was {saved} when saved"
    if not state["settings"]:
        return
    given, roots = _from_factory(snapshot, member), layers.saved_attributes(env)
    for origin, digests, attributes, shown in state["settings"]:
        candidates = [given[origin]] if origin in given else list(given.values())
        if any(not set(snapshot.digests_of(each)).isdisjoint(digests) for each in candidates):
            continue
        for path, saved_digest in attributes:
            held = snapshot.resolve(roots, path, is_live=True)
            is_unset = held is None and given.get(origin, ...) is not None
            if is_unset or _short(held, snapshot) == saved_digest:
                continue
            is_small = type(held) in (int, bool) and shown.lstrip("-") in _SMALL_ONES
            is_chance = is_small or shown == "None"
            if not is_chance or (origin in given and _holds(held, given[origin])):
                name = name_path((path[0][1], *path[1:]))
                ours = _shown(held)
                then = "another" if ours == shown else shown
                yield f"its factory gives `{name}` {ours}, but the saved one gave {then}"
