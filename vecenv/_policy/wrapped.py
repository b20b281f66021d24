"""`rollout` under the vector wrappers that PPO uses.

The workers give the policy its observations as the wrappers would. Afterwards the steps are played
back through the wrappers themselves, so that rewards, infos and statistics are their own work.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.wrappers.vector import NormalizeObservation, RecordEpisodeStatistics

from vecenv._engine import frozen
from vecenv._layers import wrapped_layers
from vecenv.wrappers._torch import Converter, converter_of

if TYPE_CHECKING:
    from vecenv._policy.rollout import Rollout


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


def users_policy(policy: Any) -> Any:
    return policy.policy if type(policy) is WrappedPolicy else policy


def _is_without_grad() -> bool:
    """Torch keeps this setting for each thread, so no worker would have the caller's."""
    torch = sys.modules.get("torch")
    return torch is not None and not torch.is_grad_enabled()


class _Playback:
    """Stands in for the vector env beneath the wrappers, and gives a rollout's steps in turn."""

    def __init__(self, envs: Any, steps: Rollout, gives_observations: bool) -> None:
        self._envs, self._steps, self._gives_observations = envs, steps, gives_observations
        self._step = 0
        self._absences = envs._absences  # They find their counters by this attribute.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def step(self, actions: Any) -> tuple[Any, ...]:
        steps, at = self._steps, self._step
        self._step += 1
        observations = steps.observations[at + 1] if self._gives_observations else None
        terminated, truncated = steps.terminated[at].copy(), steps.truncated[at].copy()
        if self._absences:  # Just as the vector env's own `step` does.
            self._absences.note_step(terminated, truncated, steps.infos[at])
        return observations, steps.rewards[at].copy(), terminated, truncated, steps.infos[at]


class Wrappers:
    """The wrappers around a vector env that `rollout` has accepted."""

    def __init__(self, envs: Any) -> None:
        self._converter = converter_of(envs)
        *layers, self.unwrapped = wrapped_layers(envs.env if self._converter else envs)
        self._layers = layers[::-1]
        """Gymnasium's wrappers, the innermost first."""
        self._normalisers: list[Any] = [
            layer for layer in self._layers if type(layer) is NormalizeObservation
        ]

    def around(self, policy: Callable[..., Any]) -> Callable[..., Any]:
        """The policy as a function of the unwrapped observations."""
        copies = [copy.copy(normaliser) for normaliser in self._normalisers]
        for each in copies:
            each.env, each.update_running_mean = None, False
        if copies or self._converter or _is_without_grad():
            return WrappedPolicy(policy, copies, self._converter)
        return policy

    def replay(self, steps: Rollout, seconds: float) -> Rollout:
        """The rollout as the wrappers give it. The workers took these `seconds` for it."""
        if self._layers:
            steps = self._through_gymnasiums(steps, seconds)
        elif absences := self.unwrapped._absences:  # It must know who is in the game now.
            absences.after_step(steps.terminated[-1] | steps.truncated[-1], steps.infos[-1])
        if converter := self._converter:
            names = "actions", "terminated", "truncated", "extras", "starts"
            steps = dataclasses.replace(
                steps,
                observations=converter.observations(steps.observations),
                rewards=converter.rewards(steps.rewards),
                infos=[converter.infos(infos) for infos in steps.infos],
                **{name: converter.convert(getattr(steps, name)) for name in names},
            )
        return steps

    def _through_gymnasiums(self, steps: Rollout, seconds: float) -> Rollout:
        with frozen(self._normalisers):
            rewards, infos = self._play_back(steps, seconds)
            observations, inputs = steps.observations, []
            for normaliser in self._normalisers:
                inputs.append(observations)
                observations = normaliser.observations(observations)
        for normaliser, batches in zip(self._normalisers, inputs, strict=True):
            if normaliser.update_running_mean:
                for batch in batches[1:]:  # It has learnt from the first batch already.
                    normaliser.obs_rms.update(batch)
        return dataclasses.replace(
            steps, observations=observations, rewards=np.array(rewards), infos=infos
        )

    def _play_back(self, steps: Rollout, seconds: float) -> tuple[list[Any], list[Any]]:
        """Returns the outermost wrapper's rewards and infos of each step."""
        innermost, outermost, num_steps = self._layers[0], self._layers[-1], len(steps.rewards)
        all_rewards, all_infos = [], []
        self._age_episodes(-seconds)
        try:
            innermost.env = _Playback(self.unwrapped, steps, bool(self._normalisers))
            for _ in range(num_steps):
                self._age_episodes(seconds / num_steps)
                _, rewards, _, _, infos = outermost.step(None)
                all_rewards.append(rewards)
                all_infos.append(infos)
        finally:
            innermost.env = self.unwrapped
        return all_rewards, all_infos

    def _age_episodes(self, seconds: float) -> None:
        """An episode's recorded time must be its share of the rollout, not of the playback."""
        for layer in self._layers:
            if type(layer) is RecordEpisodeStatistics:
                layer.episode_start_times -= seconds
