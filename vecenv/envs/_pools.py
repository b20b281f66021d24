"""Making the pool that a front's keywords ask for."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from multiprocessing.process import BaseProcess
from typing import Any

from vecenv._engine.block_shard import BlockShard
from vecenv._engine.pool import Pool
from vecenv._engine.recovery import Recovery
from vecenv._engine.workers.base import Backend
from vecenv._engine.workers.local import LocalBackend
from vecenv._engine.workers.process_backend import ProcessBackend
from vecenv._engine.workers.ray import RayBackend

Options = Mapping[str, Any]
"""Keywords from the user. Those of the engine are kept apart, so that no front lets them in."""

_RECOVERY_KEYWORDS = ("on_failure", "step_timeout", "max_restarts")


def local_pool(owner: str, env_fns: Any, **engine: Any) -> Any:
    return _pool(owner, env_fns, LocalBackend(), None, {}, **engine)


def process_pool(
    owner: str,
    env_fns: Any,
    num_workers: int | None,
    options: Options,
    *,
    per_core: bool = False,
    first_ready: bool = False,
    **engine: Any,
) -> Any:
    """`first_ready` says that the front will wait for the first few envs rather than for all."""
    own, others = _split(options, ("shared_memory", "context", "daemon"))
    waits_on_many = bool(first_ready or options.get("max_concurrency"))
    backend = ProcessBackend(**own, first_ready=waits_on_many, per_core=per_core)
    return _pool(owner, env_fns, backend, num_workers, others, **engine)


def ray_pool(
    owner: str,
    env_fns: Any,
    num_workers: int | None,
    options: Options,
    *,
    per_core: bool = True,
    **engine: Any,
) -> Any:
    own, others = _split(options, ("actor_options", "startup_timeout"))
    return _pool(
        owner, env_fns, RayBackend(**own, per_core=per_core), num_workers, others, **engine
    )


def block_pool(
    owner: str, vec_env_fns: Any, num_workers: int | None, options: Options, adapter: Any = None
) -> Any:
    """A pool of vector envs: in the caller's process if `num_workers` is 0."""
    engine = {"shard_class": BlockShard, "adapter": adapter}
    if num_workers != 0:
        options = {"daemon": False, **options}
        return process_pool(owner, vec_env_fns, num_workers, options, per_core=True, **engine)
    if options:
        raise ValueError(f"{sorted(options)} apply only to workers, but `num_workers` is 0.")
    return local_pool(owner, vec_env_fns, **engine)


def _pool(
    owner: str,
    env_fns: Any,
    backend: Backend,
    num_workers: int | None,
    options: Options,
    pool_class: type[Pool] = Pool,
    **engine: Any,
) -> Pool:
    recovery, others = _split(options, _RECOVERY_KEYWORDS)
    concurrency, unknown = _split(others, ("max_concurrency",))
    if unknown:
        raise TypeError(f"{owner}() got an unexpected keyword argument {next(iter(unknown))!r}")
    return pool_class(
        owner, env_fns, backend, num_workers, recovery=Recovery(**recovery), **concurrency, **engine
    )


def _split(options: Options, names: Collection[str]) -> tuple[Options, Options]:
    named = {name: value for name, value in options.items() if name in names}
    return named, {name: value for name, value in options.items() if name not in names}


def processes_of(pool: Pool) -> list[BaseProcess]:
    return pool.backend.processes if isinstance(pool.backend, ProcessBackend) else []


def envs_of(pool: Pool) -> list[Any]:
    if not isinstance(pool.backend, LocalBackend):
        raise AttributeError("The envs live in worker processes, so there is no `envs`.")
    return pool.backend.envs
