"""Making the pool that a front's keywords ask for, and what several fronts show of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from vecenv._engine import (
    Backend,
    Config,
    LocalBackend,
    Planner,
    Pool,
    ProcessBackend,
    RayBackend,
    ThreadBackend,
)

Options = Mapping[str, Any]
"""The user's keywords. They are kept apart from the engine's, which no user may set."""

_Self = TypeVar("_Self")
_POOL_KEYWORDS = ("on_failure", "step_timeout", "max_restarts", "max_concurrency")


class WorkerConfig(NamedTuple):
    """Where a front's envs are to run, on how many workers, and with which options."""

    backend: Backend
    number: int | None = None
    options: Options = {}

    def open(self, front: Any, env_fns: Any, planner: Planner, **engine: Any) -> Pool:
        """`front` is the object, or the name, that errors are to speak of."""
        owner = front if isinstance(front, str) else type(front).__name__
        known, unknown = _split(self.options, _POOL_KEYWORDS)
        if unknown:
            raise TypeError(f"{owner}() got an unexpected keyword argument {next(iter(unknown))!r}")
        config = Config(num_workers=self.number, **known, **engine)
        return Pool(owner, env_fns, self.backend, planner, config)


def local() -> WorkerConfig:
    return WorkerConfig(LocalBackend())


def threads(count: int | None, options: Options) -> WorkerConfig:
    return WorkerConfig(ThreadBackend(), count, options)


def processes(
    count: int | None, options: Options, *, per_core: bool = False, first_ready: bool = False
) -> WorkerConfig:
    """`first_ready` says that the front will wait for the first few envs rather than for all."""
    own, others = _split(options, ("shared_memory", "context", "daemon"))
    waits_on_many = bool(first_ready or options.get("max_concurrency"))
    return WorkerConfig(
        ProcessBackend(**own, first_ready=waits_on_many, per_core=per_core), count, others
    )


def actors(count: int | None, options: Options, **defaults: Any) -> WorkerConfig:
    own, others = _split(options, ("actor_options", "startup_timeout"))
    return WorkerConfig(RayBackend(**own, **defaults), count, others)


def for_inner_envs(count: int | None, options: Options) -> WorkerConfig:
    """For vector envs: in the caller's process if `count` is 0."""
    if count != 0:
        return processes(count, {"daemon": False, **options}, per_core=True)
    if options:
        raise ValueError(f"{sorted(options)} apply only to workers, but `num_workers` is 0.")
    return local()


def _split(options: Options, names: Collection[str]) -> tuple[Options, Options]:
    named = {name: value for name, value in options.items() if name in names}
    return named, {name: value for name, value in options.items() if name not in names}


class Closing:
    """Lets `with` close it."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self: Any, *exception: object) -> None:
        self.close()


def _processes(front: Any) -> list[BaseProcess]:
    """One per worker; none for threads or on Ray."""
    backend = front._pool.backend
    return backend.processes if isinstance(backend, ProcessBackend) else []


PROCESSES: Any = property(_processes)


def _replace_envs(front: Any, envs: Any) -> None:
    front._pool.envs[:] = envs


LIVE_ENVS: Any = property(
    lambda front: front._pool.envs,
    _replace_envs,
    doc="The envs themselves. One that is put in here takes the place of the old.",
)
