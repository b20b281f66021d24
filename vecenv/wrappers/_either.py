"""One wrapper class for both single and vector envs."""

from __future__ import annotations

import functools
from typing import Any, TypeVar

from gymnasium import Wrapper
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv, VectorWrapper

from vecenv.envs._pools import Closing

_Self = TypeVar("_Self", bound="EitherWrapper")
# Attributes that a wrapper of ours looks up beneath itself, so that their order does not matter.
_FORWARDED = frozenset(
    "action_count episode_count observation_count is_closed sample call get_attr set_attr".split()  # noqa: SIM905
)


class EitherWrapper(Closing, RecordConstructorArgs):
    """An instance is also a `gymnasium.Wrapper` or a `VectorWrapper`, to match the env it wraps.

    Gymnasium's own wrappers check for those classes.
    """

    env: Any
    _saved: tuple[str, ...] = ("env",)
    _is_vector: bool

    def __new__(cls: type[_Self], env: Any, *args: Any, **kwargs: Any) -> _Self:
        return _instance(cls, VectorWrapper if isinstance(env, VectorEnv) else Wrapper)  # type: ignore[no-any-return]

    def __init__(self, env: Any, **arguments: Any) -> None:
        RecordConstructorArgs.__init__(self, **arguments)
        self._is_vector = isinstance(env, VectorEnv)
        gymnasium_class: Any = VectorWrapper if self._is_vector else Wrapper
        gymnasium_class.__init__(self, env)

    def __reduce__(self) -> tuple[Any, ...]:
        return _instance, type(self).__bases__, vars(self)

    def close(self, **kwargs: Any) -> None:
        """Close the env, passing the keywords on."""
        self.env.close(**kwargs)

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.env, name)


def _instance(cls: Any, gymnasium_class: Any) -> Any:
    return object.__new__(
        cls if issubclass(cls, gymnasium_class) else _joined(cls, gymnasium_class)
    )


@functools.cache
def _joined(cls: type, gymnasium_class: type) -> type:
    return type(cls.__name__, (cls, gymnasium_class), {"__module__": cls.__module__})
