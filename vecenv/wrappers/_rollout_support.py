"""Which vector envs and wrappers `rollout` can run. A profile asks too, before it advises that."""

from __future__ import annotations

from typing import Any

from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from vecenv._wording import not_a
from vecenv.envs._base import PoolVectorEnv, overridden_methods
from vecenv.wrappers._torch import TorchWrapper

_REPLAYED = (NormalizeObservation, NormalizeReward, RecordEpisodeStatistics)


def why_rollout_refuses(envs: Any) -> Exception | None:
    """The error that `rollout` raises for these envs, or None if it takes them."""
    if isinstance(envs, TorchWrapper) and type(envs).step is TorchWrapper.step:
        envs = envs.env
    while type(envs) in _REPLAYED:
        envs = envs.env
    if isinstance(envs, VectorWrapper):
        names = ", ".join(kind.__name__ for kind in _REPLAYED)
        return TypeError(
            f"`rollout` runs inside the workers, so it would skip the vector wrapper "
            f"{type(envs).__name__}. Wrap each env in its factory instead. It takes only "
            f"Gymnasium's {names}, and TorchWrapper outermost."
        )
    if not isinstance(envs, PoolVectorEnv):
        return TypeError(
            f"`rollout` needs one of vecenv's Gymnasium-style vector envs, {not_a(envs)}"
        )
    if methods := overridden_methods(envs, "step"):
        return TypeError(
            f"`rollout` runs inside the workers, so it would skip `{type(envs).__name__}."
            f"{methods[0]}`. Move that code into a wrapper of each env, or loop over `step`."
        )
    if envs.autoreset_mode is AutoresetMode.DISABLED:
        return ValueError(
            "`rollout` cannot run with autoreset disabled, as nobody could reset an env that ends. "
            'Use autoreset_mode="NextStep" or "SameStep".'
        )
    return None
