"""Checking that two vector envs behave alike."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np

from vecenv._data.values import snapshot
from vecenv._differences import Comparison
from vecenv.compat._drivers import Driver, driver_for

__all__ = ["assert_venvs_equal"]


def assert_venvs_equal(
    venv1: Any,
    venv2: Any,
    num_steps: int,
    *,
    seed: int = 0,
    atol: float = 0.0,
    rtol: float = 0.0,
    check_dtypes: bool = True,
    ignore_info_keys: Collection[str] = (),
) -> None:
    """Drive two vector envs of one dialect with the same seeds and actions, and close both.

    Raises AssertionError at the first difference in spaces, observations, rewards, flags or infos,
    naming the step, the env and the key. Values must be identical unless a tolerance is given;
    NaN equals NaN. The dialect may be Gymnasium's, gym's, baselines', SB3's, Tianshou's or
    SuperSuit's. baselines' has no seeding, so there the factories must seed the envs.
    """
    with contextlib.closing(venv1), contextlib.closing(venv2):
        first, second = driver_for(venv1), driver_for(venv2)
        if type(first) is not type(second):
            raise TypeError(f"The dialects differ: {first.dialect} and {second.dialect}.")
        for (name, one), other in zip(
            first.traits().items(), second.traits().values(), strict=True
        ):
            if one != other:
                raise AssertionError(f"The {name} differs: {one!r} != {other!r}")

        comparison = Comparison(atol, rtol, check_dtypes, ignore_info_keys)
        _compare(comparison, first, "the first reset", first.reset(seed), second.reset(seed))
        for step, actions in zip(range(num_steps), first.actions(seed), strict=False):
            results = first.step(snapshot(actions)), second.step(snapshot(actions))
            _compare(comparison, first, f"step {step}", *results)
            if (done := first.rows_to_reset(results[0])) is not None and np.any(done):
                resets = first.reset_rows(done), second.reset_rows(done)
                _compare(comparison, first, f"the reset after step {step}", *resets, rows=done)


def _compare(
    comparison: Comparison,
    driver: Driver,
    when: str,
    one: dict[str, Any],
    other: dict[str, Any],
    rows: Any = None,
) -> None:
    by_env = driver.by_env(one, rows), driver.by_env(other, rows)
    for env_id in by_env[0]:
        if difference := comparison.first_difference(by_env[0][env_id], by_env[1].get(env_id)):
            raise AssertionError(f"At {when}, env {env_id} differs in {difference}")
    # What belongs to no one env: masks, padding, and the dtype of a whole column.
    if difference := comparison.first_difference(one, other):
        raise AssertionError(f"At {when}, the batches differ in {difference}")
