"""The caller's side of the engine. A `Pool` is `PoolCore` with one base class for each feature."""

from vecenv._engine.pool.copying import Copying
from vecenv._engine.pool.env_calls import EnvCalls
from vecenv._engine.pool.first_ready import FirstReady
from vecenv._engine.pool.lockstep import LockStep
from vecenv._engine.pool.rollout import Rollouts


class Pool(LockStep, FirstReady, EnvCalls, Rollouts, Copying):
    """Resets, steps and calls envs that are split among workers. Every front holds one."""
