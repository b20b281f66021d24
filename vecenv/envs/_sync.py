"""The front whose envs run in the caller's process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import Env
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode

from vecenv.envs import _pools
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._spaces import ObservationMode


class SyncVectorEnv(PoolVectorEnv[ObsType, ActType]):
    """Steps its envs one after another, in the caller's thread. `async def` envs wait together.

    The arguments are those of `AsyncVectorEnv`. It can be copied, and pickled for another process,
    and warns if the copy's envs would start afresh. To store one, use `save_state`: a pickle holds
    private state, and may not open in a later release.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        copy: bool = True,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        **options: Any,
    ) -> None:
        workers = _pools.local(options)
        self._open_single_envs(workers, env_fns, copy, observation_mode, autoreset_mode)

    def close_extras(self, *args: Any, **kwargs: Any) -> None:
        """Takes any keyword, as Gymnasium's class does."""
        super().close_extras()

    envs = _pools.LIVE_ENVS
