"""`spares=` and `recycle_after=`, for simulators whose resets are slow or whose memory leaks.

Both are loaded only when one of those keywords is used.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gymnasium.vector import AutoresetMode

from vecenv._data.values import is_count
from vecenv._engine import (
    Backend,
    Config,
    Description,
    EnvFn,
    Plan,
    Planner,
    Pool,
    checked_factories,
)
from vecenv._engine.pool.env_calls import EnvCalls
from vecenv._engine.workers.process.backend import ProcessBackend
from vecenv._heavy.recycling import Recycler, with_episode_count
from vecenv._heavy.spares import PoolWithSpares

_AUTORESETS = (AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP)


def open_pool(
    owner: str,
    env_fns: Iterable[EnvFn],
    backend: Backend,
    planner: Planner,
    config: Config,
    spares: int,
    recycle_after: int | None,
) -> Pool:
    """Check these two keywords, of which at least one is in use, and build their pool."""
    factories = checked_factories(env_fns)
    _check_counts(spares, recycle_after, len(factories))
    keyword = "spares" if spares else "recycle_after"
    _require_process_for_each(keyword, owner, backend, config, len(factories))
    if recycle_after:
        dialect = with_episode_count(config.dialect, int(recycle_after))
        config = config._replace(dialect=dialect, plans_restarts=True)

    def plan_rows(descriptions: list[Description]) -> Plan:
        num_rows = len(descriptions) - int(spares)
        _require_equal_spaces(descriptions, num_rows)
        plan = planner(descriptions[:num_rows])
        if spares and plan.autoreset_mode not in _AUTORESETS:
            raise ValueError(
                "A spare takes a row in place of an autoreset, so `spares` needs next-step or "
                f"same-step autoreset. This {owner} leaves the resets to you."
            )
        return plan

    if spares:
        pool: Pool = PoolWithSpares(owner, factories, backend, plan_rows, config, int(spares))
    else:
        pool = Pool(owner, factories, backend, plan_rows, config)
    try:
        _require_whole_episodes(pool, keyword)
    except BaseException:
        pool.discard()
        raise
    if recycle_after:
        Recycler.install(pool.core)
    return pool


def _check_counts(spares: Any, recycle_after: Any, num_envs: int) -> None:
    if isinstance(spares, bool) or not (is_count(spares, least=0) and spares < num_envs):
        raise ValueError(
            f"`spares` must be an integer from 0 to {num_envs - 1}, because it counts among the "
            f"{num_envs} factories and at least one env must have a row. Got {spares!r}."
        )
    if isinstance(recycle_after, bool) or not (recycle_after is None or is_count(recycle_after)):
        raise ValueError(
            f"`recycle_after` must be a positive number of episodes or None, got {recycle_after!r}."
        )


def _require_process_for_each(
    keyword: str, owner: str, backend: Backend, config: Config, num_envs: int
) -> None:
    if isinstance(backend, ProcessBackend) and config.dialect.kind.has_one_row:
        is_by_default = config.num_workers is None and not backend.per_core
        if is_by_default or config.num_workers == num_envs:
            return
    raise ValueError(
        f"`{keyword}` needs one env in each worker process, which this {owner} does not have. Use "
        "AsyncVectorEnv or SB3's SubprocVecEnv, without `num_workers`."
    )


def _require_equal_spaces(descriptions: list[Description], first_spare: int) -> None:
    first = descriptions[0]
    for member in range(first_spare, len(descriptions)):
        spare = descriptions[member]
        ours = spare.observation_space, spare.action_space
        if ours != (first.observation_space, first.action_space):
            raise ValueError(
                f"Env {member} is a spare, so it must have the spaces of env 0, which are "
                f"{first.observation_space} and {first.action_space}. It has {ours[0]} and "
                f"{ours[1]}."
            )


def _require_whole_episodes(pool: Pool, keyword: str) -> None:
    for member, has_wrapper in enumerate(EnvCalls(pool.core).call_all(_has_episodic_life)):
        if has_wrapper:
            raise ValueError(
                f"Env {member} has the wrapper EpisodicLifeEnv, which ends an episode at each lost "
                f"life while the game goes on. `{keyword}` would replace the env in the middle of "
                "its game, and so falsify its scores. Leave the wrapper out, as "
                "`AtariWrapper(env, terminal_on_life_loss=False)` does."
            )


def _has_episodic_life(env: Any) -> bool:
    """By name, because SB3, CleanRL and baselines each have their own."""
    while env is not None:
        if any(cls.__name__ == "EpisodicLifeEnv" for cls in type(env).__mro__):
            return True
        env = getattr(env, "__dict__", {}).get("env")
    return False
