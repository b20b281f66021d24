"""Checking one process of the target against all that the saved envs used from outside."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from vecenv._checkpoint import old_formats, specs
from vecenv._checkpoint.capture import Loading, layers, layers_for
from vecenv._checkpoint.outside.loading import OutsideLoader
from vecenv._checkpoint.outside.process import Process
from vecenv._checkpoint.refusals import Difference


class Target:
    """It changes nothing before `commit`, which must not be called if there are `differences`.

    `states` has a capture for each of the `members`, or None. Raises ValueError for other envs.
    """

    def __init__(
        self,
        process: Process,
        members: Sequence[Any],
        states: Sequence[dict[str, Any] | None],
        sources: Mapping[int, dict[str, Any]],
        loading: Loading,
    ) -> None:
        self.differences: list[Difference] = []
        self._loaders: list[Any] = []
        self._resolvers: dict[int, Callable[[Any], Any]] = {}
        groups = collections.defaultdict[Any, dict[int, Any]](dict)
        for member, state in zip(members, states, strict=True):
            if state:
                layers_for(member.env, member.name, state)
                layers.excluded_in(member.env, loading.exclusions)
            if state and "process" in state:
                # The branches of one env share nothing that the load has to make.
                branch = None if loading.is_whole else member.number
                groups[state["process"], branch][member.number] = state
        for (number, _), own in groups.items():
            self._add(sources[number], process, own, loading)
        if not self.differences:
            for loader in self._loaders:
                loader.prepare()

    def _add(
        self, source: dict[str, Any], process: Process, states: dict[int, Any], loading: Loading
    ) -> None:
        loader: Any
        if "nodes" in source:
            members = {state["member"]: member for member, state in states.items()}
            loader = OutsideLoader(source, process, members, loading)
        else:
            loader = old_formats.EntryLoader(source, process, states, loading)
        self._loaders.append(loader)
        self._resolvers |= dict.fromkeys(states, loader.resolve)
        self.differences += loader.differences
        for member, state in states.items():
            env = process.envs[member]
            if "keywords" in state:
                how = loading.exclusions, loader.has_compared
                in_spec = specs.differences_in(env, state["keywords"], *how)
            else:
                in_spec = old_formats.differences_in_spec(env, state, loading)
            if loading.is_whole and not loading.force:
                self.differences += in_spec

    def resolver(self, member: int) -> Callable[[Any], Any] | None:
        """What gives this env the objects that its pickle refers to by key."""
        return self._resolvers.get(member)

    def commit(self) -> None:
        for loader in self._loaders:
            loader.commit()
