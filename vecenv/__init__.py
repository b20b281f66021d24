"""Many reinforcement-learning environments as one. A drop-in for `gymnasium.vector`."""

from gymnasium.vector import (
    AutoresetMode,
    VectorActionWrapper,
    VectorEnv,
    VectorObservationWrapper,
    VectorRewardWrapper,
    VectorWrapper,
)

from vecenv import utils
from vecenv._engine.state import AsyncState
from vecenv.envs._async import AsyncVectorEnv, SharedMemoryVectorEnv
from vecenv.envs._ray import RayVectorEnv
from vecenv.envs._sync import SyncVectorEnv
from vecenv.errors import (
    AlreadyPendingCallError,
    ClosedEnvironmentError,
    NoAsyncCallError,
    WorkerDiedError,
    WorkerError,
)
