"""The front whose envs run in the caller's process."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gymnasium import Env
from gymnasium.core import ActType, ObsType
from gymnasium.vector import AutoresetMode

from vecenv.envs._arguments import checked_autoreset_mode
from vecenv.envs._base import PoolVectorEnv
from vecenv.envs._pools import envs_of, local_pool
from vecenv.envs._spaces import ObservationMode, check_observation_mode


class SyncVectorEnv(PoolVectorEnv[ObsType, ActType]):
    """Steps its envs one after another, in the caller's process. They are in `envs`."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Env[Any, Any]]],
        copy: bool = True,
        observation_mode: ObservationMode = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
    ) -> None:
        check_observation_mode(observation_mode)
        self.env_fns = env_fns
        self.copy = copy
        self.observation_mode = observation_mode
        self.autoreset_mode = checked_autoreset_mode(autoreset_mode)
        self._open_single_envs(local_pool(type(self).__name__, env_fns), observation_mode)

    def close_extras(self, *args: Any, **kwargs: Any) -> None:
        """Takes any keyword, as Gymnasium's class does."""
        super().close_extras()

    @property
    def envs(self) -> list[Any]:
        return envs_of(self._pool)

    @envs.setter
    def envs(self, envs: Sequence[Any]) -> None:
        envs_of(self._pool)[:] = envs
