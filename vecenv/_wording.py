"""Phrases that error messages share."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import ModuleType


def name_envs(env_ids: Iterable[int]) -> str:
    ids = [int(env_id) for env_id in env_ids]
    if len(ids) == 1:
        return f"env {ids[0]}"
    if len(ids) > 4 and ids == list(range(ids[0], ids[-1] + 1)):
        return f"envs {ids[0]} to {ids[-1]}"
    return f"envs {ids}"


OWN_FACTORIES = (
    "pass factories of its single envs to a class such as `vecenv.SyncVectorEnv`. If it is one of "
    "Gymnasium's classes, `vecenv.SyncVectorEnv(envs.unwrapped.env_fns)` does that."
)
TURN_BASED = (
    "A turn-based game has no parallel form, so convert it first with "
    "`pettingzoo.utils.turn_based_aec_to_parallel(game)`."
)


def not_a(envs: object) -> str:
    """Ends a sentence that asks for one of our vector envs."""
    kind, spec, advice = type(envs), getattr(envs, "spec", None), ""
    if getattr(spec, "vector_entry_point", None) is not None:
        has_modes = getattr(spec, "entry_point", None) is not None
        way = " unless you name a mode, such as 'sync'." if has_modes else f". So {OWN_FACTORIES}"
        advice = f" `make_vec` gives an env's own vector class{way}"
    return f"not {kind.__module__}.{kind.__name__}.{advice}"


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {module}, which comes with the extra vecenv[{extra}]. "
            f'In a clone of vecenv, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
