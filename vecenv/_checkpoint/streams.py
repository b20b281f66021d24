"""Whether the saved states of the global generators can be dealt to the target's processes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from vecenv._checkpoint.capture import Loading
from vecenv._checkpoint.refusals import Difference, Reason
from vecenv._engine.pool.core import Core
from vecenv._generators import BY_NAME

NAMES = {"numpy": "np.random", "random": "random", "torch": "torch.default_generator"}
"""What messages and `exclude` call each generator."""
_IN_THE_PROGRAM = (
    "On the sync and thread classes, the envs draw from your program's own generators. Save those "
    "with the state, and restore them before the load."
)
_OTHER_KIND = (
    "Envs have their own streams in worker processes, and share one on the sync and thread "
    "classes. To go on exactly, load into the same kind."
)


def callers_generators(core: Core) -> dict[str, Any]:
    """The states of those that envs in the caller's process drew from in their first steps."""
    seen = core.draw_watch.seen if core.draw_watch else ()
    return {name: BY_NAME[name].now() for name in sorted(seen)}


def without_excluded(streams: dict[str, Any], loading: Loading) -> dict[str, Any]:
    return {n: s for n, s in streams.items() if not loading.exclusions.covers_label(NAMES[n])}


def deal_streams(
    core: Core,
    progress: list[dict[str, Any]],
    sources: list[dict[str, Any]],
    loading: Loading,
) -> tuple[list[Difference], list[Callable[[], Any]]]:
    """What refuses the load unless it is forced, and the changes to the caller's own process."""
    in_common = without_excluded(sources[0].get("generators", {}), loading)
    their_own: dict[str, Any] = {}
    for each in progress:
        their_own |= without_excluded((each.get("streams") or {}).get("moved", {}), loading)
    differences = []
    for source in sources:
        moved = without_excluded(source.get("worker_streams", {}).get("moved", {}), loading)
        if not (source["is_split_alike"] and core.backend.isolates):
            for name in moved:
                saved = "a stream that each worker's envs shared"
                differences.append(Difference(NAMES[name], saved, "another", Reason.SPLIT))
    if core.backend.isolates:
        if len(progress) == 1 and in_common:  # For a lone env, the two kinds are the same.
            progress[0]["streams"] = {"origin": None, "moved": in_common, "watch": None}
            return differences, []
        return differences + _of_other_kind(in_common, "one stream", "one for each env"), []
    if len(progress) == 1 and their_own:
        in_common = their_own
    else:
        differences += _of_other_kind(their_own, "a stream for each env", "one for all")
    changes: list[Callable[[], Any]] = []
    for name, stored in in_common.items():
        importlib.import_module(name)
        generator = BY_NAME[name]
        if generator.now() != stored:
            changes.append(functools.partial(generator.put, generator.opened(stored)))
            if not loading.is_in_worker:
                how = "one state", "another", Reason.STREAM, True
                differences.append(Difference(NAMES[name], *how, advice=_IN_THE_PROGRAM))
        if core.draw_watch:
            changes.append(functools.partial(core.draw_watch.seen.add, name))
    return differences, changes


def _of_other_kind(streams: dict[str, Any], saved: str, now: str) -> list[Difference]:
    return [Difference(NAMES[n], saved, now, Reason.STREAM, advice=_OTHER_KIND) for n in streams]
