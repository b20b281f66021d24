"""Whether what the saved envs had for each process can be dealt to the target's processes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

from vecenv._checkpoint.capture import AS_MANY_WORKERS, FORCE, Loading
from vecenv._engine.pool.core import Core
from vecenv._generators import BY_NAME
from vecenv._reach.objects import name_path


def deal(
    core: Core,
    envs: list[Any],
    progress: list[dict[str, Any]],
    sources: dict[int, dict[str, Any]],
    loading: Loading,
) -> list[Callable[[], Any]]:
    """Raises ValueError if it cannot. Returns the changes to make in the caller's own process."""
    is_local = not core.backend.isolates
    lanes = core.scheduler.lanes
    places = [0 if is_local else lane.index for lane in lanes for _ in lane.members]
    is_split_alike = places == [env["process"] for env in envs]
    if not (is_split_alike or loading.force):
        for name in (name for source in sources.values() for name in _changed(source)):
            raise ValueError(
                f"The saved envs have changed `{name}`, of which each process has its own. They "
                f"were in {len(sources)}, and the target has {places[-1] + 1}. {AS_MANY_WORKERS}"
            )

    in_common = next(iter(sources.values())).get("generators", {})
    their_own = [name for each in progress for name in (each.get("streams") or {}).get("moved", ())]
    if len(envs) == 1 and is_local and their_own:
        in_common, their_own = progress[0]["streams"]["moved"], []
    elif len(envs) == 1 and in_common and not is_local:
        progress[0]["streams"] = {"origin": None, "moved": in_common, "watch": None}
        return []
    if (misfit := their_own if is_local else list(in_common)) and not loading.force:
        saved, ours = ("their own streams", "share one") if is_local else ("one stream", "do not")
        raise ValueError(
            f"The saved envs had {saved} in the global generator of {misfit[0]}, and the target's "
            f"{ours}. Envs have their own in worker processes, and share one on the sync and "
            "thread classes. Load into the same kind, or pass `force=True` for other numbers."
        )
    changes: list[Callable[[], Any]] = []
    for name, stored in in_common.items() if is_local else ():
        importlib.import_module(name)
        generator = BY_NAME[name]
        if generator.now() != stored and not (loading.force or loading.is_in_worker):
            raise ValueError(
                f"The load would change the global generator of {name}, which the envs draw from, "
                f"and which your program may be using. {FORCE}"
            )
        changes.append(functools.partial(generator.put, generator.opened(stored)))
        if core.draw_watch:
            changes.append(functools.partial(core.draw_watch.seen.add, name))
    return changes


def _changed(source: dict[str, Any]) -> list[str]:
    """What was only set once it was needed, such as a cache, does not count."""
    changed = (e for e in source["entries"] if e["changed"] and not e.get("is_lazy"))
    return [name_path((*entry["label"], *entry.get("variables", ())[:1])) for entry in changed]
