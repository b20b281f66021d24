"""Many reinforcement-learning environments as one. A drop-in for `gymnasium.vector`."""

from gymnasium.vector import (
    AutoresetMode,
    VectorActionWrapper,
    VectorEnv,
    VectorObservationWrapper,
    VectorRewardWrapper,
    VectorWrapper,
)

from vecenv import utils, wrappers
from vecenv._collect import collect
from vecenv._engine.state import AsyncState
from vecenv._episodes import Episode, Transitions, join_episodes
from vecenv.envs._async import AsyncVectorEnv, SharedMemoryVectorEnv
from vecenv.envs._async_pool import AsyncPool
from vecenv.envs._concat import ConcatVectorEnv
from vecenv.envs._make_vec import make_vec
from vecenv.envs._markov import MarkovVectorEnv
from vecenv.envs._ray import RayVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.errors import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    WorkerDiedError,
    WorkerError,
)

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
    "SharedMemoryVectorEnv",
    "SyncVectorEnv",
    "Transitions",
    "VectorActionWrapper",
    "VectorEnv",
    "VectorObservationWrapper",
    "VectorRewardWrapper",
    "VectorWrapper",
    "WorkerDiedError",
    "WorkerError",
    "collect",
    "join_episodes",
    "make_vec",
    "utils",
    "wrappers",
]
