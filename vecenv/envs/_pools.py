"""Making the pool that a front's keywords ask for."""

from __future__ import annotations

from collections.abc import Mapping
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._engine.members import Adapter
from vecenv._engine.pool import Pool
from vecenv._engine.recovery import DEFAULT_MAX_RESTARTS, Recovery
from vecenv._engine.shard import Shard
from vecenv._engine.workers.base import Backend
from vecenv._engine.workers.local import LocalBackend
from vecenv._engine.workers.process_backend import ProcessBackend
from vecenv._engine.workers.ray import DEFAULT_STARTUP_TIMEOUT, RayBackend


def local_pool(owner: str, env_fns: Any, **engine: Any) -> Any:
    return _pool(owner, env_fns, LocalBackend(), None, **engine)


def process_pool(
    owner: str,
    env_fns: Any,
    num_workers: int | None,
    *,
    per_core: bool = False,
    shared_memory: bool = True,
    context: str | None = None,
    daemon: bool = True,
    first_ready: bool = False,
    **engine: Any,
) -> Any:
    """`first_ready` says that the front will wait for the first few envs rather than for all."""
    waits_on_many = bool(first_ready or engine.get("max_concurrency"))
    backend = ProcessBackend(shared_memory, context, daemon, waits_on_many, per_core)
    return _pool(owner, env_fns, backend, num_workers, **engine)


def ray_pool(
    owner: str,
    env_fns: Any,
    num_workers: int | None,
    *,
    per_core: bool = True,
    actor_options: Mapping[str, Any] | None = None,
    startup_timeout: float = DEFAULT_STARTUP_TIMEOUT,
    **engine: Any,
) -> Any:
    backend = RayBackend(actor_options, startup_timeout, per_core)
    return _pool(owner, env_fns, backend, num_workers, **engine)


def _pool(
    owner: str,
    env_fns: Any,
    backend: Backend,
    num_workers: int | None,
    *,
    pool_class: type[Pool] = Pool,
    adapter: Adapter | None = None,
    shard_class: type[Shard] = Shard,
    max_concurrency: int | None = None,
    on_failure: str = "raise",
    step_timeout: float | None = None,
    max_restarts: int | None = DEFAULT_MAX_RESTARTS,
    **unknown: Any,
) -> Pool:
    if unknown:
        raise TypeError(f"{owner}() got an unexpected keyword argument {next(iter(unknown))!r}")
    return pool_class(
        owner,
        env_fns,
        backend,
        num_workers,
        recovery=Recovery(on_failure, step_timeout, max_restarts),
        max_concurrency=max_concurrency,
        adapter=adapter,
        shard_class=shard_class,
    )


def processes_of(pool: Pool) -> list[BaseProcess]:
    return pool.backend.processes if isinstance(pool.backend, ProcessBackend) else []


def envs_of(pool: Pool) -> list[Any]:
    if not isinstance(pool.backend, LocalBackend):
        raise AttributeError("The envs live in worker processes, so there is no `envs`.")
    return pool.backend.envs
