"""Asking `collect`'s policy about some envs, with their inputs and their memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from vecenv._data.infos import FINAL_KEYS, RESTARTED, Info, join_rows
from vecenv._data.values import Array
from vecenv._policy.batch import Batch
from vecenv._policy.extras import Extras
from vecenv._policy.memory import memory_rows, with_memory_rows
from vecenv._policy.signature import Signature


class Actor:
    """Under a TorchWrapper, `convert_infos` makes tensors of the infos that the policy gets."""

    def __init__(
        self,
        policy: Callable[..., Any],
        signature: Signature,
        memory: Any,
        convert_infos: Callable[[Info], Info],
    ) -> None:
        self._policy, self._signature, self._memory = policy, signature, memory
        self._convert_infos = convert_infos
        self.reads_infos = "infos" in signature.inputs
        self._infos: dict[int, Info] = {}

    def note_infos(self, batch: Batch, places: Iterable[int]) -> None:
        """Keep the infos that came with the new observations at `places`."""
        for place in places:
            env_id = batch.ids[place]
            hidden = (*FINAL_KEYS, RESTARTED) if env_id in batch.lost else FINAL_KEYS
            self._infos[env_id] = {k: v for k, v in batch.info(place).items() if k not in hidden}

    def ask(self, env_ids: Array, observations: Any, starts: Array) -> tuple[Any, Any]:
        """Call the policy. Returns its answer, which may be awaitable, and the memory it got."""
        inputs = {name: self._input(name, env_ids, starts) for name in self._signature.inputs}
        if self._signature.has_memory:
            inputs["memory"] = memory_rows(self._memory, env_ids.tolist())
        return self._policy(observations, **inputs), inputs.get("memory")

    def _input(self, name: str, env_ids: Array, starts: Array) -> Any:
        if name == "infos":
            infos = [self._infos[env_id] for env_id in env_ids.tolist()]
            return self._convert_infos(join_rows(infos))
        if name == "starts":
            return starts[env_ids]
        return env_ids.astype(int)

    def split_answer(self, env_ids: Array, answer: Any, given_memory: Any) -> tuple[Any, Extras]:
        """Keep the new memory in the policy's answer, and return its actions and its extras."""
        actions, memory, extras = self._signature.split(answer, len(env_ids), given_memory)
        if self._signature.has_memory:
            self._memory = with_memory_rows(self._memory, env_ids.tolist(), memory)
        return actions, extras
