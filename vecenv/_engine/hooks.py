"""The two places at which a feature can follow what the engine does.

An `EnvHook` runs in a worker, around each env's code. A `CallHook` runs in the caller, around each
call to the pool. With no hook added, each place costs one test for None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

STEPPING, RESETTING, OTHER = range(3)
"""What an env is about to do. Being built counts as resetting."""

_Hook = TypeVar("_Hook")


class EnvHook:
    """Follows the envs of one worker. An `index` counts from that worker's first env."""

    def before_env(self, index: int, activity: int) -> None:
        """This env's code is about to run."""

    def before_other_code(self, activity: int) -> None:
        """The worker is about to be busy for no single env, as with a policy."""

    def on_suspend(self, index: int) -> None:
        """This async env has begun to wait, and others will run meanwhile."""

    def on_resume(self, index: int) -> None:
        """This async env's code is about to go on."""

    def after_envs(self) -> Exception | None:
        """The last env of a request has finished. An error that is returned fails the request."""
        return None

    def successor(self) -> EnvHook | None:
        """The worker is about to be replaced, as planned. Returns a hook for the new one."""
        return None


class EnvHooks(EnvHook):
    """All the hooks of one worker, in the order in which they were added."""

    def __init__(self) -> None:
        self.added: tuple[EnvHook, ...] = ()
        self.before: Callable[[int, int], None] | None = None
        """A shortcut to `before_env` for loops, or None if there is no hook."""

    def add(self, hook: EnvHook) -> None:
        if hook not in self.added:
            self._set((*self.added, hook))

    def remove(self, hook: EnvHook | None) -> None:
        self._set(tuple(other for other in self.added if other is not hook))

    def find(self, kind: type[_Hook]) -> _Hook | None:
        return next((hook for hook in self.added if isinstance(hook, kind)), None)

    def _set(self, hooks: tuple[EnvHook, ...]) -> None:
        self.added = hooks
        if len(hooks) > 1:
            self.before = self.before_env
        else:
            self.before = hooks[0].before_env if hooks else None

    def before_env(self, index: int, activity: int) -> None:
        for hook in self.added:
            hook.before_env(index, activity)

    def before_other_code(self, activity: int) -> None:
        for hook in self.added:
            hook.before_other_code(activity)

    def on_suspend(self, index: int) -> None:
        for hook in self.added:
            hook.on_suspend(index)

    def on_resume(self, index: int) -> None:
        for hook in self.added:
            hook.on_resume(index)

    def after_envs(self) -> Exception | None:
        errors = [hook.after_envs() for hook in self.added]
        return next((error for error in errors if error), None)


class CallHook:
    """Follows the calls to one pool."""

    def before_call(self, steps_envs: bool) -> None:
        """`steps_envs` says whether the call is part of a reset or a step."""

    def after_call(self, result: Any) -> None:
        """`result` is None if the call has raised."""

    def before_close(self, may_ask_workers: bool) -> None:
        """The pool is about to close."""


class CallHooks(CallHook):
    """Several hooks as one. The first to see a call begin is the last to see it end."""

    def __init__(self, hooks: tuple[CallHook, ...]) -> None:
        self._hooks = hooks

    def before_call(self, steps_envs: bool) -> None:
        for hook in self._hooks:
            hook.before_call(steps_envs)

    def after_call(self, result: Any) -> None:
        for hook in reversed(self._hooks):
            hook.after_call(result)

    def before_close(self, may_ask_workers: bool) -> None:
        for hook in self._hooks:
            hook.before_close(may_ask_workers)


class HookSlot:
    """The hooks of one pool. `hook` stands for them all, and is None if there is none."""

    def __init__(self) -> None:
        self.added: tuple[CallHook, ...] = ()
        self.hook: CallHook | None = None

    def add(self, hook: CallHook) -> None:
        if hook not in self.added:
            self._set((*self.added, hook))

    def remove(self, hook: CallHook) -> None:
        self._set(tuple(other for other in self.added if other is not hook))

    def _set(self, hooks: tuple[CallHook, ...]) -> None:
        self.added = hooks
        self.hook = CallHooks(hooks) if len(hooks) > 1 else next(iter(hooks), None)
