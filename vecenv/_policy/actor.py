"""Asking `collect`'s policy about some envs, with their inputs and their memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from vecenv._data.infos import Info, Joiner
from vecenv._data.values import Array, itself
from vecenv._engine import awaited
from vecenv._policy.builder import Batch
from vecenv._policy.signature import Extras, Signature, memory_rows, with_memory_rows
from vecenv.envs._infos import FINAL_KEYS


class Actor:
    """`convert_infos` gives joined infos the types that the envs' outermost wrapper gives them."""

    def __init__(
        self,
        policy: Callable[..., Any],
        signature: Signature,
        memory: Any,
        num_envs: int,
        convert_infos: Callable[[Info], Info] = itself,
    ) -> None:
        self._policy, self._signature, self._memory = policy, signature, memory
        self._convert_infos = convert_infos
        self.reads_infos = "infos" in signature.inputs
        self._starts = np.zeros(num_envs, np.bool_)
        self._infos: dict[int, Info] = {}

    def observe(self, batch: Batch, places: Iterable[int], starts: Array) -> None:
        """The rows at `places` have new observations. `starts` covers the whole batch."""
        if not self._signature.inputs:
            return
        places = list(places)
        self._starts[np.array(batch.ids, np.intp)[places]] = starts[places]
        for place in places if self.reads_infos else ():
            info = batch.info(place)
            self._infos[batch.ids[place]] = {k: v for k, v in info.items() if k not in FINAL_KEYS}

    def act(self, env_ids: Sequence[int], observations: Any) -> tuple[Any, Extras]:
        signature, ids = self._signature, list(env_ids)
        inputs = {name: self._input(name, ids) for name in signature.inputs}
        if signature.has_memory:
            inputs["memory"] = memory_rows(self._memory, ids)
        result = awaited(self._policy(observations, **inputs))
        actions, memory, extras = signature.split(result, len(ids), inputs.get("memory"))
        if signature.has_memory:
            self._memory = with_memory_rows(self._memory, ids, memory)
        return actions, extras

    def _input(self, name: str, ids: list[int]) -> Any:
        if name == "infos":
            return self._convert_infos(Joiner(len(ids)).from_rows([self._infos[i] for i in ids]))
        return self._starts[ids] if name == "starts" else np.array(ids)
