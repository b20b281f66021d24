"""Choosing the node for each Ray actor.

Ray's own "SPREAD" takes no account of a node's size when actors reserve no CPU.
"""

from __future__ import annotations

import collections
from typing import Any

_SECONDS_TO_ANSWER = 10.0


class NodeDealer:
    """Deals actors to the nodes in proportion to their CPUs."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._nodes: dict[int, str] = {}
        """Where each worker was placed."""
        self._probes: dict[str, Any] = {}
        """For each node that may have hung, the task that it has not answered yet."""

    def strategy_for(self, index: int, is_rebuild: bool) -> Any:
        """A scheduling strategy for this worker, or None if no node is fit for it."""
        self._nodes.pop(index, None)
        for node in self._least_loaded_first():
            if not is_rebuild or self._answers(node):
                self._nodes[index] = node
                return self._strategy(node, soft=True)
        return None

    def _least_loaded_first(self) -> list[str]:
        loads = collections.Counter(self._nodes.values())
        shares = []
        for node in self._ray.nodes():
            cpus = node["Resources"].get("CPU", 0)
            if node["Alive"] and cpus >= 1:
                shares.append((loads[node["NodeID"]] / cpus, node["NodeID"]))
        return [node for _, node in sorted(shares)]

    def _answers(self, node: str) -> bool:
        """Whether the node still runs tasks.

        Ray lists a hung node as alive for a minute or more. Having lost its actors, that node is
        also the least loaded, and so would get every rebuild.
        """
        timeout = 0.0  # A node is waited for only once, however many of its actors are rebuilt.
        if node not in self._probes:
            options = {"num_cpus": 0, "scheduling_strategy": self._strategy(node, soft=False)}
            self._probes[node] = self._ray.remote(**options)(lambda: None).remote()
            timeout = _SECONDS_TO_ANSWER
        answered, _ = self._ray.wait([self._probes[node]], timeout=timeout)
        if answered:
            del self._probes[node]
        return bool(answered)

    def _strategy(self, node: str, soft: bool) -> Any:
        return self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=soft)
