"""The env that a command is about: a Gymnasium id or a factory, with its keywords."""

from __future__ import annotations

import copy
import dataclasses
import importlib
import inspect
import keyword
from collections.abc import Callable
from typing import Any

import gymnasium

from vecenv._engine import is_async
from vecenv._make_vec import find_spec

_FORMS = (
    "Give a registered id, `module:Env-v0` if a module registers it, or `module:factory` for a "
    "function or class that returns your env."
)
_NO_ASYNC = "This command drives an env in a plain loop, so it takes no `async def` env."


class BadTarget(Exception):
    """The user has named something that the commands cannot run, so a traceback would not help."""


@dataclasses.dataclass(frozen=True)
class Target:
    """Calling it builds an env. A factory travels by name, so a worker imports its module too."""

    text: str
    kwargs: dict[str, Any]
    spec: Any = None
    """None for a factory."""
    make_defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Keywords that a command has for `gymnasium.make`, and that a factory would not know."""

    def __call__(self) -> Any:
        kwargs = copy.deepcopy(self.kwargs)  # Or the envs of one process would share its lists.
        if self.spec:
            env = gymnasium.make(self.spec, **(self.make_defaults | kwargs))
        else:
            env = _attribute(*self.text.split(":"))(**kwargs)
        _require_single_env(env)
        return env

    def code(self) -> str:
        """An expression that builds one env."""
        if all(key.isidentifier() and not keyword.iskeyword(key) for key in self.kwargs):
            arguments = [f"{key}={value!r}" for key, value in self.kwargs.items()]
        else:
            arguments = [f"**{self.kwargs!r}"]
        if self.spec:
            return f"gymnasium.make({', '.join([repr(self.text), *arguments])})"
        return f"{self.text.replace(':', '.')}({', '.join(arguments)})"


def find_target(text: str, kwargs: dict[str, Any], **make_defaults: Any) -> Target:
    """An attribute wins over an id, or a user's class `CartPole` would lose to Gymnasium's env."""
    module, colon, name = text.rpartition(":")
    if colon:
        _import(module)
    may_be_factory = bool(colon) and all(part.isidentifier() for part in name.split("."))
    found = _attribute(module, name) if may_be_factory else None
    if callable(found):
        _require_fit(found, kwargs)
        return Target(text, kwargs)
    try:
        return Target(text, kwargs, find_spec(text), make_defaults)
    except gymnasium.error.Error as error:
        problem = f"{str(error).rstrip('.')}{'' if str(error).endswith('?') else '.'}"
    if found is not None:
        problem = f"`{name}` is of type {type(found).__name__}, which cannot be called."
    elif may_be_factory:
        problem = f"The module `{module}` has no attribute `{name}`, and that is no id either."
    raise BadTarget(f"{problem} {_FORMS}")


def _import(module: str) -> None:
    if module.endswith(".py") or not all(module.split(".")) or {*"/\\:"} & {*module}:
        raise BadTarget("Before the colon goes a module's name, as `import` takes it, not a path.")
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module is there, and lacks something that it imports.
        raise BadTarget(f"No module `{module}` is installed or in the current folder.") from None


def _attribute(module: str, name: str) -> Any:
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _require_fit(factory: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    if inspect.iscoroutinefunction(factory):
        raise BadTarget(_NO_ASYNC)
    try:
        inspect.signature(factory, follow_wrapped=False).bind(**kwargs)
    except ValueError:  # Some built-in callables have no signature.
        return
    except TypeError as error:
        raise BadTarget(
            f"The factory cannot be called: {error}. Its arguments come from --kwargs."
        ) from None


def _require_single_env(env: Any) -> None:
    if hasattr(env, "possible_agents"):
        kind = "a PettingZoo game"
    elif isinstance(env, gymnasium.vector.VectorEnv):
        kind = "a vector env"
    elif isinstance(env, type):
        kind = f"the class {env.__name__}"
    elif all(hasattr(env, name) for name in ("reset", "step", "observation_space", "action_space")):
        if is_async(getattr(env, "unwrapped", env)) or is_async(env):
            raise BadTarget(_NO_ASYNC)
        return
    else:
        kind = "None" if env is None else f"an object of type {type(env).__name__}"
    raise BadTarget(
        f"The factory returned {kind}. It must return one Gymnasium env, with `reset`, `step` and "
        "its two spaces."
    )
