"""Finding out why an env's results differ, by changing one thing at a time in a fresh process."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl

from vecenv._data.buffers import Buffers
from vecenv._data.differences import Comparison
from vecenv._data.layout import Layout
from vecenv._data.values import snapshot
from vecenv._measure.timing import probe_pool
from vecenv.cli._shared_generator import find_shared_generator
from vecenv.envs._attributes import has_attribute


def find_causes(
    env_fn: Callable[[], Any], seed: int, steps: int, comparison: Comparison
) -> Iterator[str]:
    def trial(context: str | None = None, **change: Any) -> Any:
        options = {"context": context, "daemon": False}
        with contextlib.closing(probe_pool([lambda: _Subject(env_fn, **change)], options)) as pool:
            return pool.calls.call_all(_Subject.play, seed, steps)[0]

    def difference(**change: Any) -> str | None:
        pairs = enumerate(zip(baseline, trial(**change)[0], strict=True))
        found = ((call, comparison.first_difference(*pair)) for call, pair in pairs)
        return next((f"{_name_call(call)}, {where}" for call, where in found if where), None)

    baseline, faults = trial()
    yield from faults
    if where := difference():
        yield (
            f"the env is not deterministic even alone: two runs with one seed differ ({where}). "
            "This check cannot tell why. Most such envs read a clock, use threads, or have a "
            "generator that ignores its seed: call `super().reset(seed=seed)`, and draw only from "
            "`self.np_random`."
            + (" If that info may differ, pass --ignore-info-key." if ", info[" in where else "")
        )
        return
    if where := difference(global_seed=1):
        yield (
            f"the env uses global state: it draws from `np.random`, `random` or torch ({where}), "
            "which its seed does not fix. Draw from `self.np_random` instead."
        )
        return
    try:
        twin = difference(idle_twin=True)
    except Exception as error:
        yield (
            f"the env fails beside a second copy in one process ({error!r}). Give each env a "
            "process of its own with AsyncVectorEnv."
        )
        return
    with contextlib.closing(probe_pool([env_fn], {"daemon": False})) as pool:
        (shared,) = pool.calls.call_all(find_shared_generator, env_fn, seed, steps)
    if shared:
        yield (
            f"the env draws from {shared}, a generator that all its copies share. Each worker "
            "process gets a copy of it, so envs in different workers draw the same numbers. Draw "
            "from `self.np_random` instead."
        )
        return
    if twin:
        yield (
            "the env is not deterministic even alone: two copies in one process, with one seed, "
            f"differ though only one of them runs ({twin}). This check cannot tell why. It may "
            "count its instances, or depend on where objects lie in memory, as the order of a set "
            "of objects does."
        )
        return
    if where := difference(neighbour=True, shares_generators=False):
        yield (
            f"the env uses global state: another copy in its process changes it ({where}). Keep "
            "state on the instance, or give each env a process of its own with AsyncVectorEnv."
        )
    elif where := difference(neighbour=True):
        yield (
            "the env seeds a global generator of NumPy, `random` or torch, and copies that share "
            f"it disturb one another ({where}). Worker processes give each env its own, so it is "
            "SyncVectorEnv and ThreadVectorEnv that go wrong. Use a class with processes, or draw "
            "from `self.np_random`."
        )
    if where := difference(context="spawn"):
        yield (
            f"the env differs in a fresh interpreter ({where}). It may iterate over a set of "
            "strings, whose order follows PYTHONHASHSEED, or seed a generator as it is imported."
        )
    if where := difference(threads=4):
        yield (
            f"the env depends on the BLAS thread count ({where}). "
            "Set OMP_NUM_THREADS=1 for the whole program."
        )


def _name_call(call: int) -> str:
    """As `assert_venvs_equal` names it."""
    return f"step {call - 1}" if call else "the first reset"


class _Subject:
    """The env under test, in a process whose global state is under our control."""

    def __init__(
        self,
        env_fn: Any,
        global_seed: int = 0,
        idle_twin: bool = False,
        neighbour: bool = False,
        shares_generators: bool = True,
        threads: int = 1,
    ) -> None:
        self._shares_generators = shares_generators
        self._idle = [env_fn()] if idle_twin else []
        _seed_globals(global_seed)
        self._envs = [env_fn()]
        if neighbour:
            self._envs.append(env_fn())
        _seed_globals(global_seed)  # Building may have drawn from them, or imported torch.
        threadpoolctl.threadpool_limits(threads)
        env = self._envs[0]
        self.reset, self.step = env.reset, env.step
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def play(self, seed: int, steps: int) -> tuple[list[Any], list[str]]:
        """The first env's results, and what is wrong with them."""
        self.action_space.seed(seed)
        actions = [self.action_space.sample() for _ in range(steps)]
        games = [_play(env, seed + index, actions) for index, env in enumerate(self._envs)]
        if not self._shares_generators:
            games[1:] = map(_sparing_globals, games[1:])
        results = [together[0] for together in zip(*games, strict=True)]
        faults = []
        for call, result in enumerate(results):
            if not self._contains(result["observation"]):
                shown = " ".join(repr(result["observation"]).split())
                outside = f"{_name_call(call)} gave {shown}, not in {self.observation_space}"
                faults.append(f"the env returns values outside its space ({outside}).")
                break
        has_vectors = any(np.size(result.get("reward", 0)) > 1 for result in results)
        if has_vectors and not has_attribute(self._envs[0], "reward_space"):
            faults.append("the env's rewards are vectors, but it has no `reward_space`. Add one.")
        return results, faults

    def _contains(self, observation: Any) -> bool:
        """Judged as a vector env stores it, so float64 for a float32 space is in order."""
        buffers = Buffers(Layout(self.observation_space), 1)
        try:
            buffers.store(0, observation, "the env")
        except ValueError:
            return False
        return bool(self.observation_space.contains(buffers.sample(0)))

    def close(self) -> None:
        for env in (*self._idle, *self._envs):
            env.close()


def _seed_globals(seed: int) -> None:
    np.random.seed(seed)
    random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _sparing_globals(game: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """The same game, but each of its calls leaves the global generators as they were."""
    while True:
        torch = sys.modules.get("torch")
        states = np.random.get_state(), random.getstate(), torch and torch.get_rng_state()
        result = next(game, None)
        np.random.set_state(states[0])
        random.setstate(states[1])
        if torch:
            torch.set_rng_state(states[2])
        if result is None:
            return
        yield result


def _play(env: Any, seed: int, actions: list[Any]) -> Iterator[dict[str, Any]]:
    fields = ("observation", "reward", "terminated", "truncated", "info")
    first = env.reset(seed=seed)
    if not isinstance(first, tuple) or len(first) != 2:
        raise TypeError("`reset` must return (observation, info), as Gymnasium's API has it.")
    yield snapshot({"observation": first[0], "info": first[1]})
    done = False
    for action in actions:
        if done:
            result = dict(zip(("observation", "info"), env.reset(), strict=True))
        else:
            result = dict(zip(fields, env.step(snapshot(action)), strict=True))
        done = bool(result.get("terminated") or result.get("truncated"))
        yield snapshot(result)
