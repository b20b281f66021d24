"""A stream for each worker in NumPy's and torch's global generators. Torch is never imported."""

from __future__ import annotations

import contextlib
import hashlib
import pickle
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
