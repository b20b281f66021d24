"""`rollout` under the vector wrappers that PPO uses.

The workers give the policy its observations as the wrappers would. Afterwards the steps are played
back through the wrappers themselves, so that rewards, infos and statistics are their own work.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper
from gymnasium.wrappers.vector import NormalizeObservation, NormalizeReward, RecordEpisodeStatistics

from vecenv._engine import frozen
from vecenv.wrappers._torch import Converter, TorchWrapper, converter_of

_KNOWN = (NormalizeObservation, NormalizeReward, RecordEpisodeStatistics)


class WrappedPolicy:
    """Gives the user's `policy` its inputs as the wrappers would."""

    def __init__(
        self, policy: Callable[..., Any], normalisers: list[Any], converter: Converter | None
    ) -> None:
        self.policy, self._normalisers, self._converter = policy, normalisers, converter

    def __call__(self, observations: Any, **inputs: Any) -> Any:
        for normaliser in self._normalisers:
            observations = normaliser.observations(observations)
        if self._converter:
            observations = self._converter.observations(observations)
            if "infos" in inputs:
                inputs["infos"] = self._converter.infos(inputs["infos"])
        return self.policy(observations, **inputs)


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
        converter = self._converter
        return WrappedPolicy(policy, copies, converter) if copies or converter else policy

    def replay(self, steps: Any) -> dict[str, Any]:
        """The fields of this rollout that the wrappers change."""
        fields = self._through_gymnasiums(steps) if self._layers else {}
        if converter := self._converter:
            fields = vars(steps) | fields
            fields["observations"] = converter.observations(fields["observations"])
            fields["rewards"] = converter.rewards(fields["rewards"])
            fields["infos"] = [converter.infos(infos) for infos in fields["infos"]]
            for name in ("actions", "terminated", "truncated", "extras", "starts"):
                fields[name] = converter.convert(fields[name])
        return fields

    def _through_gymnasiums(self, steps: Any) -> dict[str, Any]:
        innermost, outermost, seen = self._layers[0], self._layers[-1], steps.observations
        batch_at = seen.__getitem__ if self._normalisers else lambda _: None
        lessons = []
        with frozen(self._normalisers):
            try:
                innermost.env = _Playback(self.core, steps, batch_at)
                results = [outermost.step(None)[1::3] for _ in range(len(steps.rewards))]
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
