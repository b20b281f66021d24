"""Giving each env in a worker process the global generators to itself.

A *stream* is one owner's state of one generator. The owners are the envs, a rollout's policy, and
the worker. Swapping streams takes as long as a cheap env's step, so an env keeps a stream only in
the generators that it uses while it is *watched*: while it is built, in a seeded reset, and until
its 16th step is over. Any other draw of an env comes from the worker's stream.

An env that has its worker to itself needs no swapping, so its streams simply stay in place.
"""

from __future__ import annotations

import collections
import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from vecenv import _generators as generators
from vecenv._engine.hooks import STEPPING, EnvHook, EnvHooks
from vecenv._generators import BY_NAME, TORCH, GlobalGenerator, derived_seed

Origin = dict[str, int]
"""What an owner's streams start from: a seed for each generator, by its name."""

WORKER, POLICY, SEEDED_POLICY = -1, -2, -3
"""The owners that are not envs, which count from 0. The last is a policy in a seeded rollout."""
STEPS_TO_WATCH = 16

_T = TypeVar("_T")
_SEED_MASKS = {name: derived_seed(name) % (1 << 32) for name in BY_NAME}
_times_used = collections.Counter[int]()
"""For each state of one of the caller's generators, how many vector envs were built from it."""


def derived_origin(origin: Origin | int, *key: Any) -> Origin:
    numbers = origin if isinstance(origin, dict) else dict.fromkeys(BY_NAME, origin)
    return {name: derived_seed(name, number, *key) for name, number in numbers.items()}


def new_origin() -> Origin:
    """The origin of a new vector env. It is derived from the caller's generators, without a draw.

    We mix in how often each state has been used, so that no two vector envs get the same streams.
    """
    origin = {}
    for generator in generators.loaded():
        state = derived_seed(generator.name, generator.now())
        origin[generator.name] = derived_seed(state, _times_used[state])
        _times_used[state] += 1
    return derived_origin({name: origin.get(name, origin["numpy"]) for name in BY_NAME})


def _stream_seed(generator: GlobalGenerator, reset_seed: Any) -> int:
    """It differs from the reset's seed, which the caller may give to its own generators too."""
    if type(reset_seed) is int and 0 <= reset_seed < 1 << 32:
        # A hash would do, but it is slower, and NumPy takes a 32-bit seed five times as fast.
        return reset_seed ^ _SEED_MASKS[generator.name]
    return derived_seed(generator.name, reset_seed)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Vector envs that we only time must not affect later streams, as their number varies."""
    before = _times_used.copy()
    try:
        yield
    finally:
        _times_used.clear()
        _times_used.update(before)


class _Stream:
    """One owner's state of one generator. `state` is None until the owner seeds it or draws."""

    def __init__(self, generator: GlobalGenerator, seed: int, state: Any = None) -> None:
        self.generator, self.seed, self.state = generator, seed, state
        self._mark: Any = None
        """Lets the generator tell whether it is still at the start that `seed` gives."""
        self.unchecked: Any = None
        """A state that may be unused. In a rollout, keeping it is faster than checking that."""

    def install(self) -> None:
        if self.state is not None:
            self.generator.put(self.state)
            return
        if self.unchecked is not None:
            self.generator.put(self.unchecked)
            self.unchecked = None
            return
        if self._mark is None:
            self._mark = self.generator.mark_of(self.seed)
        self.generator.start(self.seed)

    def set_aside(self, returns_soon: bool = False) -> None:
        """Afterwards the generator is of no use until some stream is installed."""
        if self.state is None and returns_soon and self.generator.is_quick_to_take:
            self.unchecked = self.generator.take()
        elif self.state is not None or self.generator.has_left(self._mark):
            self.state = self.generator.take()


class Streams(EnvHook):
    """The streams of one worker. It is among the worker's hooks only while there is any to swap."""

    def __init__(self, hooks: EnvHooks, is_alone: bool) -> None:
        self._hooks, self._is_alone = hooks, is_alone
        self._generators = generators.loaded()
        self._streams: dict[int, dict[GlobalGenerator, _Stream]] = {}
        self._installed: dict[GlobalGenerator, _Stream] = {}
        self._watched: dict[int, int] = {}
        """For each env that is watched, for how many more steps."""
        self._envs_have_drawn = False
        self._owner = WORKER
        """The owner whose code has run last."""

    @classmethod
    def of_worker(cls, hooks: EnvHooks, num_envs: int, origin: Origin) -> Streams:
        """Takes over the generators of this process."""
        streams = cls(hooks, is_alone=num_envs == 1)
        streams.start(WORKER, origin)
        streams.start(POLICY, derived_origin(origin, "policy"))
        if TORCH in streams._generators:
            streams._seed_gpus()
        else:
            sys.meta_path.insert(0, _AfterImportOfTorch(streams._take_over_torch))
        return streams

    def _seed_gpus(self) -> None:
        """Without this, every worker's GPU would start from the caller's last seed."""
        sys.modules["torch"].manual_seed(self._streams[WORKER][TORCH].seed)

    def _take_over_torch(self) -> None:
        """This runs before the env that imports torch can draw from it."""
        if TORCH not in self._generators:
            self._seed_gpus()
            self._generators = generators.loaded()
            self.turn_to(self._owner)

    # Whose streams are in place

    def turn_to(self, owner: int) -> None:
        """Install the streams that this owner's code is to draw from."""
        # In a rollout, the policy and the envs take turns in every step.
        returns_soon = owner <= POLICY or self._owner <= POLICY
        self._owner = owner if owner in self._streams else WORKER
        own, workers = self._streams[self._owner], self._streams[WORKER]
        has_all = owner < 0 or self._is_alone or owner in self._watched
        for generator in self._generators:
            stream = own[generator]
            # An env that left this generator unused while it was watched shares the worker's.
            if not has_all and stream.state is None:
                stream = workers[generator]
            if (present := self._installed.get(generator)) is not stream:
                if present:
                    present.set_aside(returns_soon)
                stream.install()
                self._installed[generator] = stream

    def turn_to_envs(self) -> None:
        """Swap the policy's streams out. While we are a hook, `before_env` does that instead."""
        if self not in self._hooks.added:
            self.turn_to(0 if self._is_alone else WORKER)

    def _set_aside(self, owner: int) -> None:
        """Bring this owner's `state`s up to date. A `turn_to` must follow."""
        for generator, stream in self._streams.get(owner, {}).items():
            if stream.unchecked is not None:
                if present := self._installed.get(generator):
                    present.set_aside()
                stream.install()
                self._installed[generator] = stream
            if self._installed.get(generator) is stream:
                del self._installed[generator]
                stream.set_aside()
            if stream.state is not None and owner >= 0:
                self._envs_have_drawn = True

    def before_env(self, index: int, activity: int) -> None:
        if activity == STEPPING and index in self._watched:
            self._watched[index] -= 1
            if self._watched[index] < 0:
                del self._watched[index]
                self._set_aside(index)
        self.turn_to(index)

    def on_resume(self, index: int) -> None:
        self.turn_to(index)

    def after_envs(self) -> None:
        if not (self._watched or self._envs_have_drawn):
            self._hooks.remove(self)
            self.turn_to_envs()

    # What happens to an owner

    def watch(self, index: int, num_steps: int = 0) -> None:
        """Give this env all its streams from its next turn on, until it has taken `num_steps`."""
        if not self._is_alone:
            self._watched[index] = max(num_steps, self._watched.get(index, 0))
            self._hooks.add(self)

    def start(self, owner: int, origin: Origin, stored: dict[str, Any] | None = None) -> None:
        """Put an owner's streams at this origin, except for those that have a `stored` state."""
        own: dict[GlobalGenerator, _Stream] = {}
        for name, generator in BY_NAME.items():
            state = generator.opened(stored[name]) if stored and name in stored else None
            own[generator] = _Stream(generator, origin[name], state)
        # One assignment at the end, so that an interrupt cannot leave the owner with only some.
        self._streams[owner] = own

    def start_env(self, index: int, origin: Origin, num_steps: int = 0) -> None:
        """Start all the streams of the env that is about to run anew, and watch it."""
        self.start(index, origin)
        self.watch(index, num_steps)
        self.turn_to(index)

    def before_seeded_reset(self, index: int, seed: Any) -> None:
        """The streams that the env has never touched start from this seed."""
        self._set_aside(index)
        streams = self._streams[index]
        for generator, stream in streams.items():
            if stream.state is None:
                streams[generator] = _Stream(generator, _stream_seed(generator, seed))
        self.watch(index)
        self.turn_to(index)

    def _origin(self, owner: int) -> Origin:
        return {generator.name: stream.seed for generator, stream in self._streams[owner].items()}

    def saved(self, owner: int) -> dict[str, Any]:
        """For `load`. Its "moved" has the state of each stream that has been drawn from."""
        self._set_aside(owner)
        moved = {}
        for generator, stream in self._streams[owner].items():
            if stream.state is not None:
                moved[generator.name] = generator.stored(stream.state)
        self.turn_to(self._owner)
        return {"origin": self._origin(owner), "moved": moved, "watch": self._watched.get(owner)}

    def load(self, owner: int, saved: dict[str, Any]) -> None:
        if TORCH.name in saved["moved"]:
            importlib.import_module("torch")
        self.start(owner, saved["origin"] or self._origin(owner), saved["moved"])
        self._watched.pop(owner, None)
        if owner >= 0 and not self._is_alone:
            self._envs_have_drawn |= bool(saved["moved"])
            self._hooks.add(self)
            if saved["watch"] is not None:
                self.watch(owner, saved["watch"])
        self.turn_to(self._owner)

    # In the caller's own thread

    def run_with_callers_generators(self, work: Callable[[], _T]) -> _T:
        """Let the envs have streams during `work`. The caller's generators end as they began."""

        def with_streams() -> _T:
            self._streams[WORKER] = {each: _Stream(each, 0) for each in self._generators}
            self._installed = {}
            try:
                self._hooks.add(self)
                return work()
            finally:
                self._hooks.remove(self)
                for stream in self._installed.values():
                    stream.set_aside()

        def remove_hook() -> None:
            self._hooks.remove(self)

        self._generators = generators.loaded()
        return generators.run_and_restore(self._generators, with_streams, remove_hook)


class _AfterImportOfTorch:
    """A finder for `sys.meta_path` that only adds a call to the end of `import torch`."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback, self._is_searching = callback, False

    def find_spec(self, name: str, *where: Any) -> Any:
        if name != "torch" or self._is_searching:
            return None
        try:
            self._is_searching = True
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and type(spec.loader) is importlib.machinery.SourceFileLoader:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_tell(module: Any) -> None:
                execute(module)
                self._callback()

            loader.exec_module = execute_and_tell
        return spec
