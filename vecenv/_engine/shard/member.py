"""The plain kind of member: one env, with one row. The other kinds fill several.

A kind knows how to call its env and how to write the results. When that happens is up to the shard.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from vecenv._data.values import Array, as_reward, fit, snapshot, snapshot_info
from vecenv._engine.messages import Description, Keywords, lasting_options
from vecenv._engine.normalisers import normalisers
from vecenv._engine.shard.output import Output
from vecenv._interrupts import pass_on_interrupt
from vecenv._layers import wrapped_layers
from vecenv._wording import TURN_BASED

Adapter = Callable[[Any], Any]
"""Gives Gymnasium's API to an env that has another."""
_OLD_API = "Envs with gym's old API run under vecenv.compat.gym21, or inside shimmy's wrapper."


class Member:
    """One env, and the arguments that its autoresets are to get."""

    has_one_row = True
    noun = "env"

    output: Output
    rows: range
    """Numbered from the shard's first row."""
    hidden_reset_info: dict[Any, Any] = {}
    """The info of the hidden reset after a rebuild. It is kept until the next episode begins."""

    def __init__(self, env: Any, adapter: Adapter | None, number: int) -> None:
        self.number, self.name = number, f"{self.noun} {number}"
        self.env, self.api = env, adapter(env) if adapter else env
        self.next_autoreset: Keywords = {}
        """The user's seed from `set_autoreset`, which the next autoreset uses up."""
        self.autoreset_options: Any = None
        """The user's options from `set_autoreset`, for every autoreset."""
        self.next_reset: Keywords = {}
        """Arguments for the next reset only, set by a restart or by `collect`.

        They are kept apart from the user's `set_autoreset` values, and override them.
        """
        self.seed: Any = None
        self.options: Any = None
        """The last seed and options that it has accepted, for a save."""
        self._last_good: list[Array] | None = None
        self.normalisers = normalisers(env)
        self.statistics: Any = None
        """Their last finite ones, if a restart may need them."""

    def describe(self) -> Description:
        api = self.api
        if not hasattr(api, "observation_space") or not hasattr(api, "action_space"):
            raise AttributeError(
                f"Without an `observation_space` and an `action_space`, {self.name} cannot be "
                "batched. Set both in its constructor."
            )
        if hasattr(self.env, "possible_agents") and callable(api.observation_space):
            raise TypeError(
                f"The factory of {self.name} returned a PettingZoo game. Pass one game to "
                "MarkovVectorEnv, or factories of several to ConcatVectorEnv."
                + (f" {TURN_BASED}" if hasattr(self.env, "agent_iter") else "")
            )
        if isinstance(api, VectorEnv) and api.num_envs != 1:
            raise TypeError(
                f"The factory of {self.name} returned a vector env. To join vector envs, use "
                "ConcatVectorEnv."
            )
        layers = wrapped_layers(self.env)
        if awaits := is_async(self.env):
            _require_wrappers_that_await(layers, self.name)
        return Description(
            api.observation_space,
            api.action_space,
            dict(getattr(api, "metadata", None) or {}),
            getattr(api, "render_mode", None),
            reward_space=find_reward_space(layers),
            is_async=awaits,
            overwrites=next((type(each).__name__ for each in layers if _overwrites(each)), None),
        )

    def take_rows(self, output: Output, rows: range) -> None:
        self.output, self.rows = output, rows

    def own_actions(self, columns: list[Array]) -> Any:
        """What `step` takes, from the member's rows of the actions."""
        return self.output.plan.actions.samples(columns, 1)[0]

    # Calling the env. Each result may be an awaitable.

    def reset(self, keywords: Keywords) -> Any:
        # An env may pop an option, which must not reach its neighbours.
        if isinstance(keywords.get("options"), dict):
            keywords = {**keywords, "options": copy.copy(keywords["options"])}
        return self.api.reset(**keywords)

    def remember_reset(self, keywords: Keywords) -> None:
        if keywords.get("seed") is not None:
            self.seed = keywords["seed"]
        self.options = lasting_options(keywords.get("options"), self.options)

    def rows_to_reset(self, keywords: Keywords) -> Sequence[int]:
        return self.rows

    def step(self, action: Any) -> Any:
        return self.api.step(action)

    def set_autoreset(self, keywords: Keywords, options: Any) -> None:
        self.next_autoreset = {**self.next_autoreset, **keywords}
        if options is not None:
            self.autoreset_options, self.next_reset = options, {}

    def autoreset_keywords(self) -> Keywords:
        if self.autoreset_options is None and not self.next_reset:
            return self.next_autoreset
        options = {} if self.autoreset_options is None else {"options": self.autoreset_options}
        return snapshot({**options, **self.next_autoreset, **self.next_reset})  # type: ignore[no-any-return]

    # Writing its results

    def write_reset(self, result: Any, keywords: Keywords) -> None:
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"The reset of {self.name} must return (observation, info). {_OLD_API}")
        output, row = self.output, self.rows[0]
        output.store(row, result[0], self.name)
        output.note_info(row, result[1])
        output.mark_start(row)
        output.halted.discard(row)

    def write_step(self, result: Any) -> bool:
        """Returns whether the member's episode is over."""
        if not isinstance(result, (tuple, list)) or len(result) != 5:
            raise ValueError(
                f"The step of {self.name} must return (observation, reward, terminated, "
                f"truncated, info). {_OLD_API}"
            )
        observation, reward, terminated, truncated, info = result
        output, row = self.output, self.rows[0]
        if output.plan.reward_shape and np.ndim(reward):
            vectors = output.buffers.reward_vectors
            vectors[row] = fit(
                reward, vectors.shape[1:], vectors.dtype, f"The reward of {self.name}"
            )
            output.buffers.gives_vectors[row], reward = True, 0.0
        elif output.plan.reward_shape:
            output.buffers.reward_vectors[row] = 0.0
        output.rewards[row] = as_reward(reward, self.name)
        output.store(row, observation, self.name)
        output.note_info(row, info)
        if not (terminated or truncated):
            return False
        output.flag(row, bool(terminated), bool(truncated))
        output.note_ending(row, observation)
        return True

    def write_no_reward(self) -> None:
        self.output.clear_rewards(self.rows)

    def note_hidden_reset(self, result: Any) -> None:
        """A rebuilt env is reset at once. No row shows that, but its info has the env's keys."""
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        info = self._info_of_one_row(result[1]) if is_pair and result[1] else None
        self.hidden_reset_info = snapshot_info(info, self.name) if isinstance(info, dict) else {}

    def _info_of_one_row(self, info: Any) -> Any:
        return info

    def stand_in(self, last_good: list[Array] | None) -> None:
        """Show the last observations of the env that this one replaces, until the loss is told."""
        columns, rows = self.output.buffers.observations, slice(self.rows.start, self.rows.stop)
        self._last_good = last_good or [column[rows].copy() for column in columns]
        for column, saved in zip(columns, self._last_good, strict=True):
            column[rows] = saved

    def forget_loss(self) -> None:
        self._last_good = None

    def write_loss(self) -> None:
        output = self.output
        self.stand_in(self._last_good)
        self.forget_loss()
        self.write_no_reward()
        for row in self.rows:
            output.flag(row, False, True)
            output.note_info(row, None)
            output.note_ending(row, output.buffers.sample(row))
        output.restarted += self.rows

    # Checkpoints

    def own_state(self) -> dict[str, Any]:
        """What this object must remember besides its env, such as which agents are alive."""
        return {}

    def load_own_state(self, state: dict[str, Any]) -> None:
        pass


def find_reward_space(layers: list[Any]) -> Any:
    # Not `getattr`, which gym's wrappers forward with a warning. Nor a look into `__dict__`, which
    # would slow the env's every attribute access from then on.
    for env in layers:
        try:
            space = object.__getattribute__(env, "reward_space")
        except Exception as error:  # A property may raise anything.
            pass_on_interrupt(error)
        else:
            return space if isinstance(space, gymnasium.Space) else None
    return None


def _overwrites(layer: Any) -> bool:
    """Whether it is SB3's `Monitor`, with a file that it empties whenever it is built."""
    if not any(cls.__name__ == "Monitor" for cls in type(layer).__mro__):
        return False
    file = getattr(getattr(layer, "results_writer", None), "file_handler", None)
    return str(getattr(file, "mode", "")).startswith("w")


def is_async(env: Any, methods: Iterable[str] = ("reset", "step")) -> bool:
    """Whether one of these methods is `async def`, in the env or in a wrapper around it."""
    classes = map(type, wrapped_layers(env))
    return any(inspect.iscoroutinefunction(getattr(c, m, None)) for c in classes for m in methods)


def _require_wrappers_that_await(layers: list[Any], name: str) -> None:
    for method in ("reset", "step"):
        for wrapper in reversed(layers[:-1]):
            function = getattr(type(wrapper), method)
            awaits = inspect.iscoroutinefunction(function)
            only_forwards = function is getattr(gymnasium.Wrapper, method)
            if not (awaits or only_forwards) and is_async(wrapper.env, [method]):
                raise TypeError(
                    f"The `{method}` of {name} is `async def`, but the wrapper "
                    f"{type(wrapper).__name__} around it cannot await. Build the env without "
                    "`gymnasium.make` and Gymnasium's single-env wrappers. Wrap the vector env "
                    f"instead, or give the wrapper an `async def {method}`."
                )
