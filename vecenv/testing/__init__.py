"""Checking that two vector envs behave alike, and that an env resumes from a checkpoint."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from vecenv._checkpoint.api import load_state, save_state
from vecenv._data.differences import Comparison
from vecenv._data.values import is_count, snapshot
from vecenv.envs._async import AsyncVectorEnv
from vecenv.testing._drivers import Driver, driver_for

__all__ = ["assert_resumes", "assert_venvs_equal"]

_FIELDS = ("observation", "reward", "terminated", "truncated", "info")
_SHARES_OF_THE_RUN = (0.1, 0.35, 0.7)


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
    SuperSuit's. baselines' has no seeding, so there the factories must seed the envs. In
    `ignore_info_keys`, "a.b" is the key `b` within `a`.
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


def assert_resumes(
    env_fn: Callable[[], Any],
    num_steps: int = 200,
    *,
    seed: int = 0,
    ignore_info_keys: Collection[str] = (),
    exclude: Collection[str] = (),
) -> None:
    """Check that an env goes on exactly after `save_state` and `load_state`.

    The env takes `num_steps` random actions. It is saved after its reset, at three later steps, and
    at the end of its first episode. Each state is loaded into a new spawned process, which must
    then give the same results up to the last step. Call this under `if __name__ == "__main__":`.

    Args:
        env_fn: A function that builds one env.
        seed: For the env and for the actions.
        ignore_info_keys: Info keys that may differ, such as a timing. "a.b" is `b` within `a`.
        exclude: For `save_state`. The check then shows whether results depend on those.

    Raises:
        AssertionError: It names the first step and key that differ. Or it says that the env is not
            deterministic even without a checkpoint.
        ValueError: `save_state` refuses the env.
    """
    if not is_count(num_steps):
        raise ValueError(f"`num_steps` must be a positive integer, got {num_steps!r}.")
    keys = [ignore_info_keys] if isinstance(ignore_info_keys, str) else ignore_info_keys
    comparison = Comparison(ignore_info_keys=keys)

    def spawn() -> Any:
        return AsyncVectorEnv([env_fn], context="spawn", daemon=False)

    def first_difference(envs: Any, start: int) -> str | None:
        for step in range(start, num_steps):
            if where := comparison.first_difference(results[step], _step(envs, actions[step])):
                return f"step {step} differs in {where}"
        return None

    def without_checkpoints() -> str | None:
        with spawn() as envs:
            envs.reset(seed=seed)
            return first_difference(envs, 0)

    moments = {0, *(int(share * num_steps) for share in _SHARES_OF_THE_RUN)}
    states, results, has_ended = {}, [], False
    with spawn() as source:
        source.action_space.seed(int(seed))
        actions = [source.action_space.sample() for _ in range(num_steps)]
        source.reset(seed=seed)
        for step in range(num_steps):
            if step in moments:
                states[step] = save_state(source, exclude=exclude)
            results.append(result := _step(source, actions[step]))
            if not has_ended and (result["terminated"] | result["truncated"]).any():
                has_ended = True
                moments.add(step + 1)

    for moment, state in states.items():
        with spawn() as target:
            load_state(target, state)
            try:
                problem = first_difference(target, moment)
            except Exception as error:
                problem = f"it raises {error!r}"
        if problem and (anyway := without_checkpoints()):
            raise AssertionError(
                f"The env is not deterministic even without a checkpoint: in a second run, {anyway}"
            )
        if problem:
            raise AssertionError(f"After loading the state from before step {moment}, {problem}")


def _step(envs: Any, actions: Any) -> dict[str, Any]:
    return dict(zip(_FIELDS, envs.step(actions), strict=True))
