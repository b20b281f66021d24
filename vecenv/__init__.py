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
from vecenv._checkpoint.api import load_state, save_state
from vecenv._engine import AsyncState
from vecenv._make_vec import make_vec
from vecenv._measure.profile import profile
from vecenv._policy.collect import collect, iter_episodes
from vecenv._policy.episodes import Episode, Transitions, join_episodes
from vecenv._policy.rollout import Rollout, rollout
from vecenv.envs._async import AsyncVectorEnv, SharedMemoryVectorEnv
from vecenv.envs._async_pool import AsyncPool
from vecenv.envs._concat import ConcatVectorEnv
from vecenv.envs._markov import MarkovVectorEnv
from vecenv.envs._ray import RayVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.envs._thread import ThreadVectorEnv
from vecenv.errors import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    WorkerDiedError,
    WorkerError,
)

__version__ = "0.4.0"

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
