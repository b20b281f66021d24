"""All that the rest of vecenv may import from the engine. See docs/architecture.rst."""

import importlib
from typing import TYPE_CHECKING, Any

from vecenv._engine.awaiting import awaited
from vecenv._engine.exceptions import RemoteTraceback, ResetRequired
from vecenv._engine.messages import Description, EnvFn, Keywords, Plan
from vecenv._engine.normalisers import frozen, normalisers
from vecenv._engine.pool.core import Config, Planner, checked_factories
from vecenv._engine.pool.pool import Pool
from vecenv._engine.pool.recovery import DEFAULT_MAX_RESTARTS
from vecenv._engine.pool.results import StepResult
from vecenv._engine.pool.selection import Selection
from vecenv._engine.pool.state import AsyncState
from vecenv._engine.pool.step_options import StepOptions
from vecenv._engine.shard.envs import Dialect
from vecenv._engine.shard.game import Game, GameWithDeaths
from vecenv._engine.shard.inner import InnerVectorEnv
from vecenv._engine.shard.member import is_async
from vecenv._engine.workers.base import DEFAULT_STARTUP_TIMEOUT, Backend
from vecenv._engine.workers.local import LocalBackend
from vecenv._engine.workers.process.backend import ProcessBackend
from vecenv._engine.workers.resources import has_gil, usable_cores, usable_memory

if TYPE_CHECKING:
    from vecenv._engine.workers.ray import RayBackend
    from vecenv._engine.workers.thread import ThreadBackend

_LOADED_ON_USE = {"RayBackend": "ray", "ThreadBackend": "thread"}

__all__ = [
    "DEFAULT_MAX_RESTARTS",
    "DEFAULT_STARTUP_TIMEOUT",
    "AsyncState",
    "Backend",
    "Config",
    "Description",
    "Dialect",
    "EnvFn",
    "Game",
    "GameWithDeaths",
    "InnerVectorEnv",
    "Keywords",
    "LocalBackend",
    "Plan",
    "Planner",
    "Pool",
    "ProcessBackend",
    "RayBackend",
    "RemoteTraceback",
    "ResetRequired",
    "Selection",
    "StepOptions",
    "StepResult",
    "ThreadBackend",
    "awaited",
    "checked_factories",
    "frozen",
    "has_gil",
    "is_async",
    "normalisers",
    "usable_cores",
    "usable_memory",
]


def __getattr__(name: str) -> Any:
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.workers.{_LOADED_ON_USE[name]}"), name)
