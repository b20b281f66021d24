"""A random stream for each worker: in the global generators, and in those of a policy.

Torch is never imported.
"""

from __future__ import annotations

import contextlib
import hashlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np


def _torch_generators() -> list[Any]:
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [generator] if generator else []


def _get_state() -> list[Any]:
    return [np.random.get_state(legacy=False), *(g.get_state() for g in _torch_generators())]


def _set_state(state: list[Any]) -> None:
    np.random.set_state(state[0])
    for generator, saved in zip(_torch_generators(), state[1:], strict=False):
        generator.set_state(saved)


def global_entropy() -> list[int]:
    """A number for each generator, which follows from its state and leaves that alone."""
    numpy_state, *torch_states = _get_state()
    states = [pickle.dumps(numpy_state), *(state.numpy().tobytes() for state in torch_states)]
    return [int.from_bytes(hashlib.sha256(state).digest(), "little") for state in states]


def seed_globals(entropy: list[int], stream: tuple[int, ...]) -> None:
    np.random.seed(np.random.SeedSequence(entropy[0], spawn_key=stream).generate_state(4))
    for generator in _torch_generators():
        sequence = np.random.SeedSequence(entropy[-1], spawn_key=(*stream, 1))
        generator.manual_seed(int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1)))


def global_source(value: Any) -> tuple[str, Any] | None:
    """Where to find it, if it is a global generator. `from numpy.random import rand` holds one."""
    module: Any
    for module in (np.random, random):
        if value is module.randint.__self__:
            return "randint.__self__", module
    is_torchs = any(value is generator for generator in _torch_generators())
    return ("default_generator", sys.modules["torch"]) if is_torchs else None


def is_generator(value: Any) -> bool:
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, (*kinds, *map(type, _torch_generators())))


def branch(generator: Any, stream: tuple[int, ...]) -> None:
    """Make a copy of a generator draw a stream of its own, which follows from its state."""
    is_torchs = hasattr(generator, "manual_seed")
    state = generator.get_state().numpy().tobytes() if is_torchs else repr(generator.random())
    seed = int.from_bytes(hashlib.sha256(repr((state, stream)).encode()).digest()[:8], "little")
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        generator.seed(divmod(seed, 1 << 32))
    else:
        (generator.manual_seed if is_torchs else generator.seed)(seed)


class Stream:
    """A seeded state of the global generators, which takes their place for a while."""

    def __init__(self, seed: int, stream: tuple[int, ...]) -> None:
        self._seed, self._stream = seed, stream
        self._state: list[Any] | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        outer = _get_state()
        try:
            if self._state:
                _set_state(self._state)
            else:
                seed_globals([self._seed], self._stream)
            yield
        finally:
            self._state = _get_state()
            _set_state(outer)
