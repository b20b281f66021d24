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


def not_a(envs: object) -> str:
    """Ends a sentence that asks for one of our vector envs."""
    kind = type(envs)
    advice = " `make_vec` gives an env's own vector class unless you name a mode, such as 'sync'."
    is_native = getattr(getattr(envs, "spec", None), "vector_entry_point", None) is not None
    return f"not {kind.__module__}.{kind.__name__}.{advice * is_native}"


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
