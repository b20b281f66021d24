"""Finding a generator of the user's that every copy of an env draws from.

Each worker process gets a copy of such a generator, so envs in different workers draw alike.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from typing import Any

from vecenv import _generators as generators


def find_shared_generator(
    idle_env: Any, env_fn: Callable[[], Any], seed: int, steps: int
) -> str | None:
    """Its name, if there is one. This runs in a process that has built `idle_env` already.

    A generator is shared if it is there before another env is built, and that env moves it.
    """
    before = [(each, generators.state_of(each)) for each in _all_generators()]
    env = env_fn()
    try:
        env.reset(seed=seed)
        after_reset = [generators.state_of(each) for each, _ in before]
        env.action_space.seed(seed)
        for _ in range(steps):
            if any(env.step(env.action_space.sample())[2:4]):
                env.reset()
        at_end = [generators.state_of(each) for each, _ in before]
        env.reset(seed=seed)
    finally:
        env.close()
    for (generator, first), seeded, last in zip(before, after_reset, at_end, strict=True):
        is_seeded_by_reset = seeded != last and generators.state_of(generator) == seeded
        if last != first and not is_seeded_by_reset:
            return _name_of(generator)
    return None


def _all_generators() -> list[Any]:
    """Except the global ones, in which each env has a stream of its own."""
    gc.unfreeze()  # A worker has frozen what came with its fork, which hides that.
    tracked = gc.get_objects()
    found = {
        id(v): v for v in (*tracked, *gc.get_referents(*tracked)) if generators.is_generator(v)
    }
    return [each for each in found.values() if not generators.global_source(each)]


def _name_of(generator: Any) -> str:
    for module_name, module in list(sys.modules.items()):
        if type(module) is type(sys):
            for name, value in vars(module).items():
                if value is generator:
                    return f"`{module_name}.{name}`"
    return f"a `{type(generator).__name__}`"
