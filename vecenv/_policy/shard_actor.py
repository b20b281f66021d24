"""Asking a rollout's policy about the envs of one shard, with its own random streams."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from vecenv import _generators as generators
from vecenv._data.infos import Info, join_rows
from vecenv._data.values import Array
from vecenv._engine.hooks import OTHER
from vecenv._engine.shard.episodes import Episodes
from vecenv._engine.streams import POLICY, SEEDED_POLICY, derived_origin
from vecenv._policy.actions import action_columns, as_numbers
from vecenv._policy.extras import Extras
from vecenv._policy.memory import memory_rows
from vecenv._policy.policy_copy import PolicyCopy
from vecenv._policy.trial import require_constant

if TYPE_CHECKING:
    from vecenv._policy.rollout_requests import Begin

Decision = tuple[list[Array], list[Array], Extras]
"""One step's actions by leaf, as the envs get them and as they are recorded, and its extras."""


class ShardActor:
    """Holds the policy and its memory for one rollout in one shard."""

    def __init__(self, episodes: Episodes, request: Begin) -> None:
        self._episodes, self._request = episodes, request
        output, host = episodes.output, episodes.envs.host
        self._env_ids = range(output.first_row, output.first_row + output.num_rows)
        # The streams differ for each worker, and for one that replaces a lost one.
        stream_key = episodes.envs.first, request.steps_done

        self._policy: Any = request.policy
        if request.attachment:
            self.memory = pickle.loads(request.memory)
            is_at_start = not request.replaces_worker
            if request.runs_trial:
                self._run_trial(PolicyCopy(request.attachment, stream_key, 0, is_at_start))
            self._policy = PolicyCopy(request.attachment, stream_key, request.seed, is_at_start)
        else:  # A tensor that was made under the caller's `inference_mode` is read-only here.
            self.memory = memory_rows(request.memory, slice(None))

        is_on_thread = not host.isolated and not host.is_callers_thread
        self._lock = host.process.policy_lock if is_on_thread else None
        """Threads share the policy and the global generators, so they take turns."""
        self._streams, self._stream_owner = episodes.envs.streams, POLICY
        self._seeded: generators.Replacement | None = None
        """With a seed, for the generators in which the engine keeps no streams."""
        if request.seed is not None:
            others = generators.of_gpus()
            if self._streams:
                self._stream_owner = SEEDED_POLICY
                self._streams.start(SEEDED_POLICY, derived_origin(request.seed, stream_key))
            else:
                others = [*generators.loaded(), *others]
            if others:
                self._seeded = generators.Replacement(others, request.seed, stream_key)

    def decide(self) -> Decision:
        """Call the policy on the shard's latest observations, and keep its new memory."""
        hooks = self._episodes.hooks
        if hooks.before:
            hooks.before_other_code(OTHER)
        if self._streams:
            try:
                self._streams.turn_to(self._stream_owner)
                return self._decide_seeded()
            finally:
                self._streams.turn_to_envs()
        if self._lock:
            with self._lock:
                return self._decide_seeded()
        return self._decide_seeded()

    def _decide_seeded(self) -> Decision:
        return self._seeded.run(self._decide) if self._seeded else self._decide()

    def _decide(self) -> Decision:
        columns, self.memory, extras = self._ask(self._policy, self.memory)
        return columns, as_numbers(self._episodes.plan.actions, columns), extras

    def _ask(self, policy: Any, memory: Any, **given: Any) -> tuple[list[Array], Any, Extras]:
        """Returns copies of the actions, memory and extras, as the policy may reuse its arrays."""
        signature, count = self._request.signature, len(self._env_ids)
        inputs = {name: self._input(name) for name in signature.inputs} | given
        if signature.has_memory:
            inputs["memory"] = memory
        answer = policy(self._episodes.output.buffers.batch(), **inputs)
        if inspect.iscoroutine(answer):
            answer.close()
            raise TypeError("`rollout` cannot await its policy. Use `collect`, which can.")
        actions, memory, extras = signature.split(answer, count, memory)
        return action_columns(self._episodes.plan.actions, actions, count), memory, extras

    def _input(self, name: str) -> Any:
        if name == "infos":
            return self._infos()
        return np.array(self._episodes.output.starts if name == "starts" else self._env_ids)

    def _infos(self) -> Info:
        latest = self._episodes.output.records.latest_infos()
        # An env that was just lost has no info, but the policy must find its keys even if all our
        # envs were lost. So we join in the info of a new env's first reset, and drop its row.
        hidden_infos = [
            member.hidden_reset_info
            for member in self._episodes.members
            if member.hidden_reset_info
        ]
        if hidden_infos:
            infos = _without_last_row(join_rows([*latest.own(), hidden_infos[0]]))
        else:
            infos = latest.joined(only_own=True)
        for key in self._request.hidden_keys:
            if key in infos:
                del infos[key], infos["_" + key]
        return infos

    def _run_trial(self, spare: PolicyCopy) -> None:
        """A policy may change itself only at the start of an episode, or only later. Try both."""
        buffers, count = self._episodes.output.buffers, len(self._env_ids)
        variants: list[dict[str, Any]] = [{}]
        if "starts" in self._request.signature.inputs:
            variants = [{"starts": np.full(count, value)} for value in (True, False)]
        for given in variants:

            def ask(policy: Callable[..., Any], given: dict[str, Any] = given) -> Any:
                return self._ask(policy, memory_rows(self.memory, slice(None)), **given)

            require_constant(spare, ask, buffers.layout, buffers.observations)


def _without_last_row(infos: Info) -> Info:
    return {
        key: _without_last_row(rows) if type(rows) is dict else rows[:-1]
        for key, rows in infos.items()
    }
