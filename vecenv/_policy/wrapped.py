"""`rollout` under the vector wrappers that PPO uses.

The workers give the policy its observations as the wrappers would. Afterwards the steps are played
back through the wrappers themselves, so that rewards, infos and statistics are their own work.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from vecenv._engine import frozen
from vecenv.wrappers._torch import Converter, TorchWrapper, converter_of

_KNOWN = (NormalizeObservation, NormalizeReward, RecordEpisodeStatistics)


class WrappedPolicy:
    """Gives the user's `policy` its inputs as the wrappers would, and the caller's `no_grad`."""

    def __init__(
        self, policy: Callable[..., Any], normalisers: list[Any], converter: Converter | None
    ) -> None:
        self.policy, self._normalisers, self._converter = policy, normalisers, converter
        self._is_without_grad = _is_without_grad()

    def __call__(self, observations: Any, **inputs: Any) -> Any:
        for normaliser in self._normalisers:
            observations = normaliser.observations(observations)
        if self._converter:
            observations = self._converter.observations(observations)
            if "infos" in inputs:
                inputs["infos"] = self._converter.infos(inputs["infos"])
        if self._is_without_grad and (torch := sys.modules.get("torch")):
            with torch.no_grad():
                return self.policy(observations, **inputs)
        return self.policy(observations, **inputs)


def _is_without_grad() -> bool:
    """Torch keeps that for each thread."""
    return (torch := sys.modules.get("torch")) is not None and not torch.is_grad_enabled()


class _Playback:
    """Stands in for the vector env beneath the wrappers."""

    def __init__(self, envs: Any, steps: Any, batch_at: Callable[[int], Any]) -> None:
        self._envs, self._steps, self._batch_at, self._step = envs, steps, batch_at, -1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def step(self, actions: Any) -> tuple[Any, ...]:
        steps, at = self._steps, self._step + 1
        self._step = at
        outcomes = (each[at].copy() for each in (steps.rewards, steps.terminated, steps.truncated))
        return self._batch_at(at + 1), *outcomes, steps.infos[at]


class Wrappers:
    """Those around `core`. Any that `rollout` would skip is refused."""

    def __init__(self, envs: Any) -> None:
        self._converter: Converter | None = None
        if isinstance(envs, TorchWrapper) and type(envs).step is TorchWrapper.step:
            self._converter, envs = converter_of(envs), envs.env
        self._layers: list[Any] = []
        """The innermost first."""
        while isinstance(envs, VectorWrapper):
            if type(envs) not in _KNOWN:
                names = ", ".join(kind.__name__ for kind in _KNOWN)
                raise TypeError(
                    f"`rollout` runs inside the workers, so it would skip the vector wrapper "
                    f"{type(envs).__name__}. Wrap each env in its factory instead. It takes only "
                    f"Gymnasium's {names}, and TorchWrapper outermost."
                )
            self._layers.insert(0, envs)
            envs = envs.env
        self.core = envs
        self._normalisers: list[Any] = [
            each for each in self._layers if type(each) is NormalizeObservation
        ]

    def around(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        copies = [copy.copy(normaliser) for normaliser in self._normalisers]
        for each in copies:
            each.env, each.update_running_mean = None, False
        is_needed = copies or self._converter or _is_without_grad()
        return WrappedPolicy(policy, copies, self._converter) if is_needed else policy

    def replay(self, steps: Any, seconds: float) -> dict[str, Any]:
        """The fields of this rollout that the wrappers change. It has taken these `seconds`."""
        fields = self._through_gymnasiums(steps, seconds) if self._layers else {}
        if converter := self._converter:
            fields = vars(steps) | fields
            fields["observations"] = converter.observations(fields["observations"])
            fields["rewards"] = converter.rewards(fields["rewards"])
            fields["infos"] = [converter.infos(infos) for infos in fields["infos"]]
            for name in ("actions", "terminated", "truncated", "extras", "starts"):
                fields[name] = converter.convert(fields[name])
        return fields

    def _through_gymnasiums(self, steps: Any, seconds: float) -> dict[str, Any]:
        innermost, outermost, seen = self._layers[0], self._layers[-1], steps.observations
        batch_at = seen.__getitem__ if self._normalisers else lambda _: None
        lessons, results, count = [], [], len(steps.rewards)
        self._turn_clocks(-seconds)
        with frozen(self._normalisers):
            try:
                innermost.env = _Playback(self.core, steps, batch_at)
                for _ in range(count):
                    self._turn_clocks(seconds / count)
                    results.append(outermost.step(None)[1::3])
            finally:
                innermost.env = self.core
            for normaliser in self._normalisers:
                lessons.append(seen[1:])  # It has learnt from the first batch already.
                seen = normaliser.observations(seen)
        for normaliser, batches in zip(self._normalisers, lessons, strict=True):
            for batch in batches if normaliser.update_running_mean else ():
                normaliser.obs_rms.update(batch)
        rewards, infos = zip(*results, strict=True)
        return {"observations": seen, "rewards": np.array(rewards), "infos": list(infos)}

    def _turn_clocks(self, seconds: float) -> None:
        """So that an episode's recorded time is its share of the rollout's, not the playback's."""
        for layer in self._layers:
            if type(layer) is RecordEpisodeStatistics:
                layer.episode_start_times -= seconds
