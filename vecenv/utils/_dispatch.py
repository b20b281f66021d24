"""Single dispatch on a space's type that also honours registrations made with Gymnasium."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium.vector.utils
from gymnasium import spaces
from gymnasium.error import CustomSpaceError

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
RAGGED_SPACES = (spaces.Text, spaces.Graph, spaces.Sequence, spaces.OneOf)

Implementation = Callable[..., Any]
# Quoted, because these are generic only in recent releases of Gymnasium.
TupleSpace: TypeAlias = "spaces.Tuple[Any]"
OneOfSpace: TypeAlias = "spaces.OneOf[Any]"


class SpaceFunction:
    """Like `functools.singledispatch`, over two registries: ours and Gymnasium's namesake's.

    The nearest base class that either knows wins, and ours wins a tie. The decorated function
    serves the spaces that neither knows.
    """

    def __init__(self, default: Implementation) -> None:
        functools.update_wrapper(self, default)
        self._name = default.__name__
        ours = functools.singledispatch(default)
        ours.register(spaces.Space, default)
        self.register: Callable[..., Any] = ours.register
        self.registry = ours.registry
        self._gymnasium_registry = getattr(gymnasium.vector.utils, self._name).registry

    def __call__(self, space: spaces.Space[Any], *args: Any, **kwargs: Any) -> Any:
        if self._owner(type(space)) is object:
            raise TypeError(
                f"The space provided to `{self._name}` is not a gymnasium Space instance, "
                f"type: {type(space)}, {space}"
            )
        return self.dispatch(type(space))(space, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name

    def dispatch(self, cls: type) -> Implementation:
        """The implementation that serves spaces of this type."""
        owner = self._owner(cls)
        return self.registry.get(owner) or self._gymnasium_registry[owner]

    def _owner(self, cls: type) -> type:
        return next(
            base
            for base in cls.__mro__
            if base in self.registry or base in self._gymnasium_registry
        )


def implements(function: SpaceFunction, *classes: type) -> Callable[[Implementation], Any]:
    """Register one implementation for several types of space."""

    def register(implementation: Implementation) -> Implementation:
        for cls in classes:
            function.register(cls, implementation)
        return implementation

    return register


def is_customised(function: SpaceFunction, space: spaces.Space[Any]) -> bool:
    """Whether a user's registration, and none of ours, serves this space."""
    module = getattr(function.dispatch(type(space)), "__module__", None) or ""
    return not module.startswith("vecenv.utils")


def unregistered(name: str, space: spaces.Space[Any]) -> CustomSpaceError:
    return CustomSpaceError(
        f"`{name}` does not know spaces of type `{type(space)}`. "
        f"Teach it with `@{name}.register({type(space).__name__})`."
    )
