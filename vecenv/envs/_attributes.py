"""What `call`, `get_attr` and `set_attr` run on each env, wherever it lives.

Workers import these functions by name, so they must stay clear of heavy packages such as SB3.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from gymnasium import Wrapper

from vecenv._data.differences import Comparison

_Function = TypeVar("_Function")


def read_attribute(env: Any, name: str) -> Any:
    """Looks through Gymnasium's wrappers, which do not forward attributes by themselves."""
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)


def _calls_by_name(function: _Function) -> _Function:
    """Marks a function that calls the method that the user has named.

    With restarts, the engine notes what such a call assigns, and gives that to a rebuilt env.
    """
    vars(function)["calls_by_name"] = True
    return function


@_calls_by_name
def call_attribute(env: Any, name: str, arguments: Any, keywords: Any) -> Any:
    # This is `read_attribute` written out, because a further call costs as much as a cheap method.
    is_gymnasiums = hasattr(env, "get_wrapper_attr")
    attribute = env.get_wrapper_attr(name) if is_gymnasiums else getattr(env, name)
    return attribute(*arguments, **keywords) if callable(attribute) else attribute


@_calls_by_name
def call_method(env: Any, name: str, arguments: Any, keywords: Any) -> Any:
    method = env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
    if not callable(method):
        raise TypeError(f"The env's `{name}` is not callable: it is {method!r}.")
    return method(*arguments, **keywords)


def has_attribute(env: Any, name: str) -> bool:
    try:
        read_attribute(env, name)
    except AttributeError:
        return False
    return True


def is_wrapped(env: Any, wrapper_class: type) -> bool:
    while isinstance(env, Wrapper):
        if isinstance(env, wrapper_class):
            return True
        env = env.env
    return False


def write_attribute(env: Any, name: str, value: Any) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(env, name, value)


def only_value(what: str, values: Sequence[Any]) -> Any:
    """The value for rows that belong to one object, and so cannot differ."""
    alike = Comparison(check_dtypes=False)
    if any(value is not values[0] and alike.first_difference(value, values[0]) for value in values):
        raise ValueError(
            f"These rows share one game or inner vector env, so {what} can take only one value "
            "for them."
        )
    return values[0]


@_calls_by_name
def call_rows(env: Any, name: str, arguments: Any, keywords: Any) -> tuple[Any, ...]:
    """One result per row of an inner vector env."""
    if not hasattr(env, "num_envs"):  # SuperSuit joins single envs too.
        return (call_attribute(env, name, arguments, keywords),)
    holder = env if hasattr(env, "call") or hasattr(env, name) else env.unwrapped
    if hasattr(holder, "call"):
        return tuple(holder.call(name, *arguments, **keywords))
    result = call_attribute(holder, name, arguments, keywords)
    if name == "render" and result is not None:  # A vector env renders a frame for each row.
        return tuple(result)
    return (result,) * int(env.num_envs)


def write_rows(env: Any, name: str, values: list[Any]) -> None:
    holder = env if hasattr(env, "set_attr") or name in vars(env) else env.unwrapped
    if hasattr(holder, "set_attr"):
        holder.set_attr(name, values)
    else:
        setattr(holder, name, only_value(repr(name), values))


@_calls_by_name
def call_game(game: Any, name: str, arguments: Any, keywords: Any) -> tuple[Any, ...]:
    # Only some of PettingZoo's wrappers forward attributes.
    holder = game if hasattr(game, name) else game.unwrapped
    return (call_attribute(holder, name, arguments, keywords),) * len(game.possible_agents)


def write_game_attribute(game: Any, name: str, values: list[Any]) -> None:
    holder = game if name in vars(game) else game.unwrapped
    write_attribute(holder, name, only_value(repr(name), values))
