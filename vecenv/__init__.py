"""Many reinforcement-learning environments as one. A drop-in for `gymnasium.vector`."""

import importlib
from typing import TYPE_CHECKING, Any

from gymnasium.vector import (
    AutoresetMode,
    VectorActionWrapper,
    VectorEnv,
    VectorObservationWrapper,
    VectorRewardWrapper,
    VectorWrapper,
)

from vecenv import utils
from vecenv._engine import AsyncState
from vecenv.envs._async import AsyncVectorEnv, SharedMemoryVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.errors import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    WorkerDiedError,
    WorkerError,
)

if TYPE_CHECKING:
    from vecenv import wrappers
    from vecenv._checkpoint.api import load_state, save_state
    from vecenv._make_vec import make_vec
    from vecenv._measure.profile import profile
    from vecenv._policy.collect import collect, iter_episodes
    from vecenv._policy.episodes import Episode, Transitions, join_episodes
    from vecenv._policy.rollout import Rollout, rollout
    from vecenv.envs._async_pool import AsyncPool
    from vecenv.envs._concat import ConcatVectorEnv
    from vecenv.envs._markov import MarkovVectorEnv
    from vecenv.envs._ray import RayVectorEnv
    from vecenv.envs._thread import ThreadVectorEnv

__version__ = "0.5.0"

__all__ = [
    "AlreadyPendingCallError",
    "AsyncPool",
    "AsyncState",
    "AsyncVectorEnv",
    "AutoresetMode",
    "ClosedEnvironmentError",
    "ConcatVectorEnv",
    "Episode",
    "MarkovVectorEnv",
    "NoAsyncCallError",
    "RayVectorEnv",
    "Rollout",
    "SharedMemoryVectorEnv",
    "SyncVectorEnv",
    "ThreadVectorEnv",
    "Transitions",
    "VectorActionWrapper",
    "VectorEnv",
    "VectorObservationWrapper",
    "VectorRewardWrapper",
    "VectorWrapper",
    "WorkerDiedError",
    "WorkerError",
    "collect",
    "iter_episodes",
    "join_episodes",
    "load_state",
    "make_vec",
    "profile",
    "rollout",
    "save_state",
    "utils",
    "wrappers",
]

_LOADED_ON_USE = {
    "load_state": "vecenv._checkpoint.api",
    "save_state": "vecenv._checkpoint.api",
    "make_vec": "vecenv._make_vec",
    "profile": "vecenv._measure.profile",
    "collect": "vecenv._policy.collect",
    "iter_episodes": "vecenv._policy.collect",
    "Episode": "vecenv._policy.episodes",
    "Transitions": "vecenv._policy.episodes",
    "join_episodes": "vecenv._policy.episodes",
    "Rollout": "vecenv._policy.rollout",
    "rollout": "vecenv._policy.rollout",
    "AsyncPool": "vecenv.envs._async_pool",
    "ConcatVectorEnv": "vecenv.envs._concat",
    "MarkovVectorEnv": "vecenv.envs._markov",
    "RayVectorEnv": "vecenv.envs._ray",
    "ThreadVectorEnv": "vecenv.envs._thread",
}


def __getattr__(name: str) -> Any:
    """Import a feature when it is first used, so that a program that only steps never does."""
    if name == "wrappers":
        return importlib.import_module("vecenv.wrappers")
    if name not in _LOADED_ON_USE:
        raise AttributeError(f"module 'vecenv' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LOADED_ON_USE[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
