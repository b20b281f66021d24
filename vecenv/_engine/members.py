"""A shard's envs as objects: building them, calling into them, and closing them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from vecenv._engine.buffers import Memory
from vecenv._engine.protocol import Description, Reply
from vecenv._engine.values import snapshot

EnvFn = Callable[[], Any]
Adapter = Callable[[Any], Any]
"""Gives Gymnasium's API to an env that has another."""
Failures = dict[int | None, BaseException]


def checked_factories(env_fns: Iterable[EnvFn]) -> list[EnvFn]:
    if isinstance(env_fns, str) or not isinstance(env_fns, Iterable):
        raise TypeError(f"Expected a list of functions that each build an env, got {env_fns!r}.")
    factories = list(env_fns)
    if not factories:
        raise ValueError("A vector env needs at least one env, but the list of factories is empty.")
    for index, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(
                f"The factory of env {index} must be a function that builds it, got {factory!r}."
            )
    return factories


class Members:
    """The members `first` onwards, one per factory.

    Requests and replies name members by their index in the whole pool. An env that raises does not
    stop the others: its exception goes into the reply.
    """

    def __init__(self, env_fns: Sequence[EnvFn], first: int, adapter: Adapter | None) -> None:
        self._env_fns = env_fns
        self._first = first
        self._adapter = adapter
        self._all = range(len(env_fns))
        self.envs: list[Any] = [None] * len(env_fns)
        self._adapted = list(self.envs) if adapter else self.envs
        self._adapted_from = list(self.envs)
        self.closed = False
        # Set by the worker that hosts the shard.
        self.shared_memory: Memory | None = None
        self.in_callers_process = False

    @property
    def _env_errors(self) -> type[BaseException]:
        """In the caller's process, KeyboardInterrupt and its like are the caller's own."""
        return Exception if self.in_callers_process else BaseException

    def follow_replaced_envs(self) -> None:
        """In its own process, the caller may assign to an item of `envs`."""
        if self._adapter and self.envs != self._adapted_from:
            for index, env in enumerate(self.envs):
                if env is not self._adapted_from[index]:
                    self._adopt(index, env)

    def build(self, indices: Sequence[int], _: None) -> Reply:
        descriptions = []
        owners: dict[int, int] = {}
        for index in indices:
            try:
                env = self._build(index)
                owner = owners.setdefault(id(getattr(env, "unwrapped", env)), index)
                if owner != index:
                    self.envs[index] = None
                    raise ValueError(
                        f"The factories of envs {self._first + owner} and {self._first + index} "
                        "returned the same object. Each must build an env of its own, as "
                        '`lambda: gymnasium.make("CartPole-v1")` does.'
                    )
                descriptions.append(self._describe(self._adapted[index]))
            except self._env_errors as error:
                return Reply(failures={self._first + index: error})
        return Reply(descriptions)

    def _build(self, index: int) -> Any:
        env = self._env_fns[index]()
        if not hasattr(env, "step") or not hasattr(env, "reset"):
            raise TypeError(
                f"The factory of env {self._first + index} returned {env!r}, not an env."
            )
        self._adopt(index, env)
        return env

    def _adopt(self, index: int, env: Any) -> None:
        self.envs[index] = self._adapted_from[index] = env
        if self._adapter:
            self._adapted[index] = self._adapter(env)

    def _describe(self, env: Any) -> Description:
        metadata, render_mode = getattr(env, "metadata", {}), getattr(env, "render_mode", None)
        return Description(env.observation_space, env.action_space, dict(metadata), render_mode)

    def call(self, indices: Sequence[int], argument: tuple[Callable[..., Any], list[Any]]) -> Reply:
        """Run `function(env, *arguments)` on each of these members."""
        function, argument_lists = argument
        results: list[Any] = []
        failures: Failures = {}
        for index, arguments in zip(indices, argument_lists, strict=True):
            if not self.in_callers_process and len(indices) > 1:
                # As in a process of its own, no env shares a mutable argument with another.
                arguments = snapshot(arguments)
            try:
                results.append(function(self.envs[index], *arguments))
            except self._env_errors as error:
                results.append(None)
                failures[self._first + index] = error
        return Reply(results, None, failures)

    def close(self, indices: Sequence[int], _: None) -> Reply:
        self.closed = True
        failures: Failures = {}
        for index in indices:
            try:
                self._close(index)
            except self._env_errors as error:
                failures[self._first + index] = error
        return Reply(failures=failures)

    def _close(self, index: int) -> None:
        if close := getattr(self.envs[index], "close", None):
            close()
