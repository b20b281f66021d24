"""Finding an env's layers, and telling which of their attributes are state."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from gymnasium import Env, Wrapper
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorWrapper

from vecenv._checkpoint.capture.exclusions import Exclusions, Match
from vecenv._checkpoint.capture.fields import Variables
from vecenv._checkpoint.capture.in_place import OURS_IN_PLACE
from vecenv._layers import records_video
from vecenv._reach import objects
from vecenv._sharing import package_of

Path = tuple[Any, ...]
"""Attribute names, and keys or indices each in a tuple of one, from the outermost layer."""

_LINKS = ("env", "venv", "aec_env", "par_env")
_CONSTRUCTION = frozenset(
    {"spec", "_cached_spec", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs"}
)
_OUTPUT_DEVICES = ("EnvViewer", "MujocoRenderer", "ResultsWriter")
"""highway-env's viewer, Gymnasium's MuJoCo renderer, and the log file of SB3's `Monitor`."""
_ONLY_DRAW_TO_SHOW = (
    "gymnasium.envs.classic_control",
    "gymnasium.envs.toy_text",
    "minigrid",
    "mpe2",
)


def find_layers(root: Any) -> dict[Path, Any]:
    found, seen = {(): root}, {id(root)}
    pending: list[Path] = [()]
    for path in pending:
        for step, inner in _inner_layers(found[path]):
            if id(inner) not in seen:
                seen.add(id(inner))
                found[path + step] = inner
                pending.append(path + step)
    return found


def _inner_layers(layer: Any) -> Iterator[tuple[Path, Any]]:
    """What a wrapper wraps. Other envs that a layer holds count only if pickle would lose them."""
    attributes = state_attributes(layer)
    link = "env" if isinstance(layer, Wrapper | VectorWrapper) else "venv"
    held = {} if has_state_dict(layer) else attributes
    # Collections first: an attribute may point to one of their envs now, and to another later.
    for name, value in held.items():
        is_list = type(value) in (list, tuple)
        items = enumerate(value) if is_list else value.items() if type(value) is dict else ()
        for key, item in itertools.takewhile(lambda pair: _is_env(pair[1]), items):
            if _needs_care(item):
                yield (name, (key,)), item
    yield from (((n,), value) for n, value in held.items() if n != link and _needs_care(value))
    if link in attributes:
        yield (link,), attributes[link]


def _is_env(value: Any) -> bool:
    return isinstance(value, Env | EzPickle) or all(
        hasattr(type(value), method) for method in ("step", "reset")
    )


def _needs_care(value: Any) -> bool:
    """Whether it is an env that plain pickling would not save rightly."""
    if isinstance(value, OURS_IN_PLACE) or not _is_env(value):
        return False
    attributes = state_attributes(value)
    return (
        isinstance(value, EzPickle)
        or has_state_dict(value)
        or any(isinstance(item, OURS_IN_PLACE) for item in attributes.values())
        or any(_needs_care(attributes.get(link)) for link in _LINKS)
        or any(_needs_care(env) for env in attributes.get("envs") or () if env is not value)
    )


def follow(root: Any, path: Path) -> Any:
    """None if the path leads nowhere."""
    for step in path:
        if isinstance(step, str):
            root = state_attributes(root).get(step)
        else:
            items = dict(enumerate(root)) if isinstance(root, list | tuple) else root
            root = items.get(step[0]) if isinstance(items, dict) else None
    return root


def has_state_dict(layer: Any) -> bool:
    # On the class, as some wrappers forward attributes. Torch's methods know only of weights.
    methods = [getattr(type(layer), name, None) for name in ("state_dict", "load_state_dict")]
    return all(method and not str(method.__module__).startswith("torch.") for method in methods)


def saves_itself(env: Any) -> bool:
    return any(map(has_state_dict, find_layers(env).values()))


def excluded_in(root: Any, exclusions: Exclusions) -> dict[Path, list[Match]]:
    """What the names match among the attributes of each layer, by that layer's path."""
    if not exclusions.names:
        return {}
    if id(root) not in exclusions.in_envs:
        layers = find_layers(root)
        own = {path: state_attributes(layer) for path, layer in layers.items()}
        values = (value for attributes in own.values() for value in attributes.values())
        stops = {id(each) for each in values if isinstance(each, OURS_IN_PLACE)}
        stops.update(map(id, layers.values()))
        found = exclusions.in_envs[id(root)] = {}
        for path, layer in layers.items():
            kind: type = type(layer)
            attributes, name = Variables(own[path]), kind.__name__
            found[path] = exclusions.note_all(attributes, name, stops)
            for keyword in _keywords_of_gymnasiums(kind):
                # Gymnasium keeps many under such a name, as in `TimeLimit._max_episode_steps`.
                private = f"_{keyword}"
                if private in own[path] and exclusions.covers_label(f"{name}.{keyword}"):
                    found[path].append(Match((private,), attributes, own[path][private]))
    return exclusions.in_envs[id(root)]  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def _keywords_of_gymnasiums(cls: type) -> set[str]:
    """The parameters of its constructors, as far as those are Gymnasium's own."""
    bases = [base for base in cls.__mro__ if package_of(base) == "gymnasium"]
    return {name for base in bases for name in inspect.signature(base).parameters}


def kept_by_target(layer: Any, matches: Iterable[Match]) -> list[str]:
    """The names of the attributes that are excluded, or for display."""
    shown = [
        name for name, value in state_attributes(layer).items() if is_for_display(layer, value)
    ]
    return shown + [match.path[0] for match in matches if len(match.path) == 1]


def saved_values(env: Any, exclusions: Exclusions) -> list[Any]:
    """Those of the attributes that a capture pickles, but for the names of a recorder's films."""
    values, matches = [], excluded_in(env, exclusions)
    for path, layer in find_layers(env).items():
        if has_state_dict(layer):
            continue
        kept, is_recorder = kept_by_target(layer, matches.get(path, ())), records_video(layer)
        for name, value in state_attributes(layer).items():
            if name not in kept and not (is_recorder and type(value) is str):
                values.append(value)
    return values


def name_of(layer: Any) -> str:
    """What must match in the layer that is to take its state. A pickled env has lost the id."""
    name = getattr(type(layer), "_state_name", None) or type(layer).__name__
    spec = getattr(layer, "__dict__", {}).get("spec") if isinstance(layer, Env) else None
    return f"{name}<{spec.id}>" if hasattr(spec, "id") else name  # type: ignore[union-attr]


def state_attributes(layer: Any) -> dict[str, Any]:
    """Those that are state, or a window or log."""
    # A layer may be a proxy, which shows the attributes of its object only when it is asked.
    attributes = {**getattr(layer, "__dict__", {}), **objects.attributes_of(layer)}
    settings = settings_of(layer)
    return {name: value for name, value in attributes.items() if name not in settings}


def settings_of(layer: Any) -> frozenset[str]:
    """The attributes that the target keeps."""
    settings = _CONSTRUCTION | _declared_settings(type(layer))
    if records_video(layer):
        settings |= {"video_folder", "name_prefix"}
    if "venv" in getattr(layer, "__dict__", ()):  # It is one of SB3's vector wrappers.
        settings |= {"class_attributes"}
    return settings


def _declared_settings(cls: type) -> frozenset[str]:
    """A class of ours names its state in `_saved`. Those names are part of the stored format.

    All else that our classes declare is a setting, while what a user's subclass adds is state.
    """
    if not hasattr(cls, "_saved"):
        return frozenset()
    ours = [base for base in cls.__mro__ if base.__module__.startswith("vecenv.")]
    declared = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return frozenset(declared.difference(*(vars(base).get("_saved", ()) for base in ours)))


def is_for_display(layer: Any, value: Any) -> bool:
    """A window, a renderer or a log: no result depends on it, so the target keeps its own."""
    if type(value) in (list, tuple) and value:
        return all(_is_device(layer, item) for item in value)
    return _is_device(layer, value)


def _is_device(layer: Any, value: Any) -> bool:
    kind = type(value)
    if kind.__name__ in _OUTPUT_DEVICES:
        return True
    if not str(kind.__module__).startswith("pygame"):
        return False
    if kind.__name__ != "Surface":
        return kind.__name__ in ("Clock", "Font")
    # Any other env might observe what it has drawn there.
    import pygame

    return value is pygame.display.get_surface() or any(
        cls.__module__.startswith(_ONLY_DRAW_TO_SHOW) for cls in type(layer).__mro__
    )
