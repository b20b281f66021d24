"""The global generators of NumPy, `random` and torch, and the generators that objects hold.

Torch is never imported here.
"""

from __future__ import annotations

import hashlib
import operator
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

_T = TypeVar("_T")


def derived_seed(*origin: Any) -> int:
    """A seed that follows from these numbers, strings and bytes, in any process."""
    digest = hashlib.blake2b(repr(origin).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class GlobalGenerator:
    """One library's. A *state* is whatever can be taken out and put back most quickly."""

    name: str
    is_quick_to_take = True
    """Whether `take` and `put` cost less than `has_left` and a new `start`."""

    def start(self, seed: int) -> None:
        """Seed it. That leaves alone any state that has been taken."""
        raise NotImplementedError

    def mark_of(self, seed: int) -> Any:
        """What `has_left` needs to know of this seed. The generator must be started afterwards."""
        raise NotImplementedError

    def has_left(self, mark: Any) -> bool:
        """Whether it was used since its start. If it was not, it must be started again."""
        raise NotImplementedError

    def take(self) -> Any:
        raise NotImplementedError

    def put(self, state: Any) -> None:
        raise NotImplementedError

    def stored(self, state: Any) -> Any:
        """The state as builtin values, which can be compared and kept."""
        return state

    def opened(self, stored: Any) -> Any:
        return stored

    def now(self) -> Any:
        return self.stored(self.take())


# Reading the 624 words of a Mersenne Twister takes as long as several steps of a cheap env. So for
# `random` and NumPy, the mark of a seed is the first word that it gives. `has_left` draws a word,
# and if that is another one, it moves the generator back by one.


class _Python(GlobalGenerator):
    name, is_quick_to_take = "random", False

    def start(self, seed: int) -> None:
        random.seed(seed)

    def mark_of(self, seed: int) -> Any:
        random.seed(seed)
        return random.getrandbits(32)

    def has_left(self, mark: Any) -> bool:
        if random.getrandbits(32) == mark:
            return False
        version, (*words, position), next_normal = random.getstate()
        random.setstate((version, (*words, position - 1), next_normal))
        return True

    def take(self) -> Any:
        return random.getstate()

    def put(self, state: Any) -> None:
        random.setstate(state)


class _Key(np.random.bit_generator.ISeedSequence):
    """Fills a bit generator from a seed, several times faster than a `SeedSequence` does."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        size = n_words * np.dtype(dtype).itemsize
        return np.frombuffer(hashlib.shake_128(str(self._seed).encode()).digest(size), dtype)


class MT19937(np.random.MT19937):
    """NumPy checks this name. While it is muted, its 624 words are neither read nor written.

    Swapping bit generators is quick, but forgets the second normal of a pair, which the global
    generator caches. `get_state` and `set_state` carry that, and when muted carry nothing else.
    """

    is_muted = False

    @property  # type: ignore[override,unused-ignore]
    def state(self) -> Any:
        return {"bit_generator": "MT19937", "state": None} if self.is_muted else super().state

    @state.setter
    def state(self, state: Any) -> None:
        if not self.is_muted:
            vars(np.random.MT19937)["state"].__set__(self, state)

    def __reduce__(self) -> Any:
        plain = np.random.MT19937(0)  # A user's pickle must not name this class.
        plain.state = self.state
        return plain.__reduce__()


class _NumPy(GlobalGenerator):
    name = "numpy"
    _spare: MT19937 | None = MT19937(_Key(0))  # type: ignore[arg-type,unused-ignore]
    """A bit generator that is in no state. Seeding it is much quicker than making a new one."""

    def start(self, seed: int) -> None:
        self._spare = self._spare or MT19937(_Key(0))  # type: ignore[arg-type,unused-ignore]
        np.random.set_bit_generator(self._spare)  # type: ignore[attr-defined,unused-ignore]
        np.random.seed(divmod(seed, 1 << 32) if seed >> 32 else seed)

    def mark_of(self, seed: int) -> Any:
        self.start(seed)
        return np.random.get_bit_generator().random_raw()  # type: ignore[attr-defined,unused-ignore]

    def has_left(self, mark: Any) -> bool:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined,unused-ignore]
        if type(bits) is not MT19937:
            return True
        if bits.random_raw() == mark:
            return False
        state = bits.state
        state["state"]["pos"] -= 1
        bits.state = state
        return True

    def take(self) -> Any:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined,unused-ignore]
        if bits is self._spare:
            self._spare = None
        state = _muted(bits, np.random.get_state, False)
        return bits, state["has_gauss"], state["gauss"]

    def put(self, state: Any) -> None:
        bits, has_gauss, gauss = state
        np.random.set_bit_generator(bits)  # type: ignore[attr-defined,unused-ignore]
        if has_gauss:
            normal = {"has_gauss": has_gauss, "gauss": gauss}
            _muted(bits, lambda normal: np.random.set_state({**bits.state, **normal}), normal)

    def stored(self, state: Any) -> Any:
        return _as_builtins(state[0].state), *state[1:]

    def opened(self, stored: Any) -> Any:
        name = stored[0]["bit_generator"]
        kind: Any = MT19937 if name == "MT19937" else getattr(np.random, name)
        bits = kind(_Key(0))
        bits.state = stored[0]
        return bits, *stored[1:]


def _muted(bits: Any, function: Any, argument: Any) -> Any:
    if type(bits) is not MT19937:
        return function(argument)
    try:
        bits.is_muted = True
        return function(argument)
    finally:
        bits.is_muted = False


class _Torch(GlobalGenerator):
    name = "torch"

    def __init__(self, device: int | None = None) -> None:
        self._device = device

    @property
    def _generator(self) -> Any:
        torch = sys.modules["torch"]
        is_cpu = self._device is None
        return torch.default_generator if is_cpu else torch.cuda.default_generators[self._device]

    def start(self, seed: int) -> None:
        self._generator.manual_seed(seed)

    def mark_of(self, seed: int) -> Any:
        self.start(seed)
        return self.now()

    def has_left(self, mark: Any) -> bool:
        return bool(self.now() != mark)

    def take(self) -> Any:
        return self._generator.get_state()

    def put(self, state: Any) -> None:
        self._generator.set_state(state)

    def stored(self, state: Any) -> Any:
        return state.numpy().tobytes()

    def opened(self, stored: Any) -> Any:
        torch = sys.modules["torch"]
        return torch.frombuffer(bytearray(stored), dtype=torch.uint8)


NUMPY, PYTHON, TORCH = _NumPy(), _Python(), _Torch()
BY_NAME = {generator.name: generator for generator in (NUMPY, PYTHON, TORCH)}


def loaded() -> tuple[GlobalGenerator, ...]:
    has_torch = hasattr(sys.modules.get("torch"), "default_generator")
    return (NUMPY, PYTHON, TORCH) if has_torch else (NUMPY, PYTHON)


def of_gpus() -> list[GlobalGenerator]:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    count = len(cuda.default_generators) if cuda and cuda.is_initialized() else 0
    return [_Torch(device) for device in range(count)]


def run_and_restore(
    generators: Iterable[GlobalGenerator],
    work: Callable[[], _T],
    clean_up: Callable[[], Any] = tuple,
) -> _T:
    """Run `work`, and then put these generators back as they were, wherever Ctrl-C may land."""
    states = {generator: generator.take() for generator in generators}

    def restore() -> None:
        clean_up()
        for generator, state in states.items():
            generator.put(state)
        states.clear()

    # An interrupt can cut one `finally` short. The other one then does the whole job.
    try:
        try:
            return work()
        finally:
            restore()
    finally:
        restore()


class Replacement:
    """Seeded streams of some global generators, which take the place of theirs during `run`."""

    def __init__(self, generators: Iterable[GlobalGenerator], *origin: Any) -> None:
        self._seeds = {each: derived_seed(at, *origin) for at, each in enumerate(generators)}
        self._states: dict[GlobalGenerator, Any] = {}

    def run(self, work: Callable[[], _T]) -> _T:
        """Each run goes on where the last one has left the streams."""

        def with_streams() -> _T:
            for generator, seed in self._seeds.items():
                if generator in self._states:
                    generator.put(self._states[generator])
                else:
                    generator.start(seed)
            try:
                return work()
            finally:
                self._states = {generator: generator.take() for generator in self._seeds}

        return run_and_restore(self._seeds, with_streams)


# Generators that objects hold


def global_source(value: Any) -> tuple[str, Any] | None:
    """If it is a global generator, its attribute name and its module.

    Code can hold one without knowing: `from numpy.random import rand` gives a method of NumPy's.
    """
    module: Any
    for module in (np.random, random):
        if value is module.randint.__self__:
            return "randint.__self__", module
    torch = sys.modules.get("torch")
    is_torchs = value is not None and value is getattr(torch, "default_generator", None)
    return ("default_generator", torch) if is_torchs else None


def reduce_global(value: Any) -> Any:
    """For pickle: in another process, a global generator is that process's own."""
    source = is_generator(value) and global_source(value)
    return (operator.attrgetter(source[0]), source[1:]) if source else None


def is_generator(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    torchs = getattr(sys.modules.get("torch"), "Generator", ())
    return issubclass(kind, (np.random.Generator, np.random.RandomState, torchs))


def state_of(generator: Any) -> Any:
    """As builtin values."""
    if isinstance(generator, np.random.Generator):
        return _as_builtins(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return _as_builtins(generator.get_state(legacy=False))
    is_pythons = isinstance(generator, random.Random)
    return generator.getstate() if is_pythons else TORCH.stored(generator.get_state())


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state if type(state) is dict else TORCH.opened(state))


def _as_builtins(state: Any) -> Any:
    if type(state) is dict:
        return {key: _as_builtins(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def branch(generator: Any, *stream: Any) -> None:
    """Make a copy of a generator draw a stream of its own, which follows from its state."""
    seed = derived_seed(state_of(generator), stream)
    if isinstance(generator, np.random.Generator):
        # Setting its state would leave the old seed sequence, from which `spawn` makes children.
        type(generator.bit_generator).__init__(generator.bit_generator, seed)
    elif isinstance(generator, np.random.RandomState):
        bits = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])(seed)
        generator.set_state(np.random.RandomState(bits).get_state(legacy=False))
    else:
        (generator.seed if isinstance(generator, random.Random) else generator.manual_seed)(seed)
