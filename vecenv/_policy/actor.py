"""Asking `collect`'s policy about some envs, with their inputs and their memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from vecenv._data.infos import FINAL_KEYS, RESTARTED, Info, join_rows
from vecenv._data.values import Array
from vecenv._policy.builder import Batch
from vecenv._policy.signature import Extras, Signature, memory_rows, with_memory_rows


class Actor:
    """`convert_infos` gives joined infos the types that the envs' outermost wrapper gives them."""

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

    def observe(self, batch: Batch, places: Iterable[int]) -> None:
        """The rows at `places` have new observations."""
        for place in places:
            env_id = batch.ids[place]
            hidden = (*FINAL_KEYS, RESTARTED) if env_id in batch.lost else FINAL_KEYS
            self._infos[env_id] = {k: v for k, v in batch.info(place).items() if k not in hidden}

    def ask(self, env_ids: Array, observations: Any, starts: Array) -> tuple[Any, Any]:
        """What the policy returns, which may be awaitable; and the memory that it was given."""
        inputs = {name: self._input(name, env_ids, starts) for name in self._signature.inputs}
        if self._signature.has_memory:
            inputs["memory"] = memory_rows(self._memory, env_ids.tolist())
        return self._policy(observations, **inputs), inputs.get("memory")

    def _input(self, name: str, env_ids: Array, starts: Array) -> Any:
        if name == "infos":
            infos = [self._infos[env_id] for env_id in env_ids.tolist()]
            return self._convert_infos(join_rows(infos))
        return starts[env_ids] if name == "starts" else env_ids.astype(int)

    def take_in(self, env_ids: Array, result: Any, given_memory: Any) -> tuple[Any, Extras]:
        """The actions and the extras in what the policy has returned. Its memory is kept."""
        actions, memory, extras = self._signature.split(result, len(env_ids), given_memory)
        if self._signature.has_memory:
            self._memory = with_memory_rows(self._memory, env_ids.tolist(), memory)
        return actions, extras
