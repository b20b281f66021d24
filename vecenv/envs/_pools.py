"""Making the pool that a front's keywords ask for, and what several fronts show of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from vecenv import _engine
from vecenv._engine import Backend, Config, LocalBackend, Planner, Pool, ProcessBackend

Options = Mapping[str, Any]
"""The user's keywords. They are kept apart from the engine's, which no user may set."""

_Self = TypeVar("_Self")
_POOL_KEYWORDS = ("on_failure", "step_timeout", "max_restarts", "max_concurrency")
_PROCESS_KEYWORDS = ("shared_memory", "context", "daemon", "worker_environ")


class WorkerConfig(NamedTuple):
    """Where a front's envs are to run, on how many workers, and with which options."""

    backend: Backend
    number: int | None = None
    options: Options = {}

    def open(self, front: Any, env_fns: Any, planner: Planner, **engine: Any) -> Pool:
        """`front` is the object, or the name, that errors are to speak of."""
        owner = front if isinstance(front, str) else type(front).__name__
        options = dict(self.options)
        spares, recycle_after = options.pop("spares", 0), options.pop("recycle_after", None)
        known, unknown = _split(options, _POOL_KEYWORDS if self.backend.has_workers else ())
        if unknown:
            raise TypeError(f"{owner}() got an unexpected keyword argument {next(iter(unknown))!r}")
        config = Config(num_workers=self.number, **known, **engine)
        if _replaces_envs(self.options):
            from vecenv._heavy import open_pool

            return open_pool(owner, env_fns, self.backend, planner, config, spares, recycle_after)
        return Pool(owner, env_fns, self.backend, planner, config)


def _replaces_envs(options: Options) -> bool:
    return bool(options.get("spares", 0) != 0 or options.get("recycle_after") is not None)


def local(options: Options | None = None) -> WorkerConfig:
    """No option applies here. They are taken so that `open` can say why one is refused."""
    return WorkerConfig(LocalBackend(), None, options or {})


def threads(count: int | None, options: Options) -> WorkerConfig:
    return WorkerConfig(_engine.ThreadBackend(), count, options)


def processes(
    count: int | None, options: Options, *, per_core: bool = False, first_ready: bool = False
) -> WorkerConfig:
    """`first_ready` says that the front will wait for the first few envs rather than for all."""
    own, others = _split(options, _PROCESS_KEYWORDS)
    waits_on_many = bool(first_ready or options.get("max_concurrency") or _replaces_envs(options))
    return WorkerConfig(
        ProcessBackend(**own, first_ready=waits_on_many, per_core=per_core), count, others
    )


def actors(count: int | None, options: Options, **defaults: Any) -> WorkerConfig:
    own, others = _split(options, ("actor_options", "startup_timeout"))
    return WorkerConfig(_engine.RayBackend(**own, **defaults), count, others)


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
    return list(front._pool.backend.processes)


PROCESSES: Any = property(_processes)


def _replace_envs(front: Any, envs: Any) -> None:
    front._pool.envs[:] = envs


LIVE_ENVS: Any = property(
    lambda front: front._pool.envs,
    _replace_envs,
    doc="The envs themselves. One that is put in here takes the place of the old.",
)
