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

from vecenv._engine.exceptions import transfer_error


def _torch_generators() -> list[Any]:
    generator = getattr(sys.modules.get("torch"), "default_generator", None)
    return [generator] if generator else []


def _gpu_generators() -> list[Any]:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return list(cuda.default_generators) if cuda and cuda.is_initialized() else []


def _get_state() -> list[Any]:
    torchs = [generator.get_state() for generator in (*_torch_generators(), *_gpu_generators())]
    return [np.random.get_state(legacy=False), random.getstate(), *torchs]


def _set_state(state: list[Any]) -> None:
    np.random.set_state(state[0])
    random.setstate(state[1])
    for generator, saved in zip(
        [*_torch_generators(), *_gpu_generators()], state[2:], strict=False
    ):
        generator.set_state(saved)


def global_entropy() -> list[int]:
    """A number for each generator, which follows from its state and leaves that alone."""
    states = [pickle.dumps(np.random.get_state(legacy=False))]
    states += [generator.get_state().numpy().tobytes() for generator in _torch_generators()]
    return [int.from_bytes(hashlib.sha256(state).digest(), "little") for state in states]


def _derived_seed(entropy: int, stream: tuple[int, ...]) -> int:
    sequence = np.random.SeedSequence(entropy, spawn_key=stream)
    return int(sequence.generate_state(1, np.uint64)[0] >> np.uint64(1))


def seed_globals(entropy: list[int], stream: tuple[int, ...]) -> None:
    np.random.seed(np.random.SeedSequence(entropy[0], spawn_key=stream).generate_state(4))
    for generator in _torch_generators():
        generator.manual_seed(_derived_seed(entropy[-1], (*stream, 1)))


def global_source(value: Any) -> tuple[str, Any] | None:
    """If it is a global generator, its attribute name and its module.

    Code can hold one without knowing: `from numpy.random import rand` gives a method of NumPy's.
    """
    module: Any
    for module in (np.random, random):
        if value is module.randint.__self__:
            return "randint.__self__", module
    is_torchs = any(value is generator for generator in _torch_generators())
    return ("default_generator", sys.modules["torch"]) if is_torchs else None


def is_generator(value: Any) -> bool:
    kinds = (np.random.Generator, np.random.RandomState, random.Random)
    return isinstance(value, (*kinds, *map(type, _torch_generators())))


def _branch(generator: Any, stream: tuple[int, ...]) -> None:
    """Make a copy of a generator draw a stream of its own, which follows from its state."""
    is_torchs = hasattr(generator, "manual_seed")
    state = generator.get_state().numpy().tobytes() if is_torchs else repr(generator.random())
    seed = int.from_bytes(hashlib.sha256(repr((state, stream)).encode()).digest()[:8], "little")
    if isinstance(generator, np.random.Generator):
        # Setting its state would leave the old seed sequence, from which `spawn` makes children.
        type(generator.bit_generator).__init__(generator.bit_generator, seed)
    elif isinstance(generator, np.random.RandomState):
        kind = generator.get_state(legacy=False)["bit_generator"]
        bits = divmod(seed, 1 << 32) if kind == "MT19937" else getattr(np.random, kind)(seed)
        generator.set_state(np.random.RandomState(bits).get_state(legacy=False))
    else:
        (generator.manual_seed if is_torchs else generator.seed)(seed)


def unpickle_policy(pickled: bytes, stream: tuple[int, ...], seed: int | None) -> Any:
    """As mere copies, the policy's generators would draw the same in every worker and call."""
    try:
        policy, generators, serial = pickle.loads(pickled)
    except Exception as error:
        raise transfer_error("A worker cannot unpickle the policy", error) from error
    for generator in generators:
        _branch(generator, (*stream, -1 - serial if seed is None else seed))
    return policy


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
                random.seed(_derived_seed(self._seed, (*self._stream, 2)))
                for device, generator in enumerate(_gpu_generators()):
                    generator.manual_seed(_derived_seed(self._seed, (*self._stream, 3, device)))
            yield
        finally:
            self._state = _get_state()
            _set_state(outer)
