"""Checking that the envs' spaces can be batched, by Gymnasium's `observation_mode`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from vecenv._engine import Description
from vecenv.utils import batch_differing_spaces, batch_space

ObservationMode = str | tuple[Space[Any], Space[Any]]
_WRAP = "Wrap the envs so that they agree, or give each kind a vector env of its own."


def check_observation_mode(mode: Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(
                "Expected both elements of observation_mode to be Spaces, "
                f"got {type(mode[0])} and {type(mode[1])}"
            )
    elif mode not in ("same", "different"):
        raise ValueError(
            "Invalid `observation_mode`, expected 'same', 'different' or a tuple of the batched "
            f"and the single observation space, got {mode!r}"
        )


def require_gymnasiums(descriptions: Sequence[Description]) -> None:
    for index, env in enumerate(descriptions):
        for space in (env.observation_space, env.action_space):
            if not isinstance(space, Space):
                raise TypeError(
                    f"Env {index} has {space!r} for a space, which is not Gymnasium's. Envs with "
                    "gym's spaces run under vecenv.compat.gym26 or gym21."
                )


def require_equal(what: str, values: Sequence[Any], advice: str = _WRAP, noun: str = "env") -> Any:
    """The value that all the envs have."""
    for index, value in enumerate(values):
        if value is not values[0] and value != values[0]:
            raise RuntimeError(
                f"The {what} of {noun} {index} is {value}, but that of {noun} 0 is {values[0]}. "
                f"They must be equal to be batched. {advice}".strip()
            )
    return values[0]


def common_spaces(descriptions: Sequence[Description], noun: str = "env") -> tuple[Any, Any]:
    """The observation space and the action space that all the envs have."""
    return (
        require_equal("observation space", [d.observation_space for d in descriptions], noun=noun),
        require_equal("action space", [d.action_space for d in descriptions], noun=noun),
    )


def observation_spaces(
    mode: ObservationMode, spaces: Sequence[Space[Any]]
) -> tuple[Space[Any], Space[Any]]:
    """The batched space and the single one."""
    if mode == "same":
        if any(space is not spaces[0] and space != spaces[0] for space in spaces):
            are_alike = all(is_space_dtype_shape_equiv(space, spaces[0]) for space in spaces)
            advice = "If their bounds differ on purpose, use `observation_mode='different'`."
            require_equal("observation space", spaces, advice if are_alike else _WRAP)
        single = spaces[0]
        return batch_space(single, len(spaces)), single
    single = mode[1] if isinstance(mode, tuple) else spaces[0]
    for index, space in enumerate(spaces):
        if not is_space_dtype_shape_equiv(space, single):
            raise RuntimeError(
                f"The observation spaces do not share a common shape and dtype: env {index} has "
                f"{space}, and the single observation space is {single}. {_WRAP}"
            )
    return mode[0] if isinstance(mode, tuple) else batch_differing_spaces(spaces), single


def reward_shape(descriptions: Sequence[Description]) -> tuple[int, ...] | None:
    """The shape of the envs' `reward_space`, if they all have the same and it is a vector's."""
    shapes = {getattr(each.reward_space, "shape", None) for each in descriptions}
    return (shapes.pop() or None) if len(shapes) == 1 else None
