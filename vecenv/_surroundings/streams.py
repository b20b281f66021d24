"""Giving each env of a process the global generators to itself.

A *stream* is one owner's state of one generator. The owners are the envs, a rollout's policy, and
the process. Swapping streams takes as long as a cheap env's step, so a generator is swapped only
once some env has been seen to use it. To see that, an env is *watched*, with all its streams
swapped in, through its construction, its seeded resets and its first steps. One that starts to draw
later gets the process's stream until the next `look`.
"""

from __future__ import annotations

import importlib.machinery
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from vecenv._surroundings import generators
from vecenv._surroundings.generators import BY_NAME, TORCH, GlobalGenerator, derived_seed

Origin = dict[str, int]
"""What an owner's streams start from: a number for each generator, by its name."""

HELD = "held"
"""In a vector env's origin, the number for the unseeded generators that objects hold."""
PROCESS, POLICY, SEEDED_POLICY = -1, -2, -3
"""The owners beside the envs, which count from 0."""
STEPS_TO_WATCH = 16
_CALLS_BETWEEN_LOOKS = 509
"""A prime, so that the looks do not keep time with episodes of a fixed length."""


def derived_origin(origin: Origin | int, *key: Any) -> Origin:
    numbers = origin if isinstance(origin, dict) else dict.fromkeys(BY_NAME, origin)
    return {name: derived_seed(name, number, *key) for name, number in numbers.items()}


class Source:
    """The origin of one vector env's streams. It follows from the caller's, and leaves those alone.

    Vector envs that are open together differ by a number, the lowest that none of them has. Those
    that follow each other differ too, in any generator that cannot have been seeded in between.
    """

    _open: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
    _repeats: ClassVar[dict[str, tuple[int, int]]] = {}
    """For each generator, the state that the last one found, and how many had before it."""

    def __init__(self) -> None:
        self._number = next(n for n in itertools.count() if self._open.setdefault(n, self) is self)
        states = {each.name: self._next_seed(each) for each in generators.loaded()}
        origin = {name: states.get(name, states["numpy"]) for name in BY_NAME}
        self.origin = derived_origin(origin | {HELD: 0}, self._number)

    def _next_seed(self, generator: GlobalGenerator) -> int:
        seed = derived_seed(generator.now())
        last, count = self._repeats.get(generator.name, (None, 0))
        count = count + 1 if seed == last and generator.is_unseeded() else 0
        self._repeats[generator.name] = seed, count
        return seed + count

    def close(self) -> None:
        if self._open.get(self._number) is self:
            del self._open[self._number]


class _AfterTorchsImport:
    """A finder that only adds a call to the end of `import torch`."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, *where: Any) -> Any:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if type(finder) is not type(self))
        spec: Any = next(filter(None, (finder.find_spec(name, *where) for finder in others)), None)
        if spec and type(spec.loader) is importlib.machinery.SourceFileLoader:
            loader: Any = spec.loader
            execute = loader.exec_module
            loader.exec_module = lambda module: execute(module) or self._callback()
        return spec


class Streams:
    """With no `origin`, the process is the caller's, whose own streams are only set aside."""

    def __init__(self, num_envs: int, origin: Origin | None) -> None:
        self.is_borrowed = origin is None
        self.used: list[GlobalGenerator] = []
        self._watched: dict[int, int] = {}
        """For each env that is watched, for how many more steps."""
        self._origins: dict[int, Origin] = {PROCESS: origin or {}}
        self._states: dict[tuple[GlobalGenerator, int], Any] = {}
        """Those that are set aside. One that is missing is still at its origin."""
        self._holders: dict[GlobalGenerator, int] = {}
        self._unmoved: dict[GlobalGenerator, Any] = {}
        """The process's streams at their origin, as `stored`, for the looks."""
        self._running: int | None = None
        """The watched env whose streams are swapped in."""
        self._home = self._idle = 0 if num_envs == 1 and origin else PROCESS
        """`_idle` holds the generators that no env is known to use. A lone env can keep them."""
        if origin:
            self._origins[POLICY] = derived_origin(origin, "policy")
        for generator in generators.loaded():
            self._take_over(generator)
        if origin and TORCH not in self._holders:
            sys.meta_path.insert(0, _AfterTorchsImport(self._meet_torch))

    def _meet_torch(self) -> None:
        """Before the env that imports it can draw from it."""
        if TORCH not in self._holders:
            self._take_over(TORCH)
            self._give(TORCH, self._idle if self._running is None else self._running)

    @property
    def is_needed(self) -> bool:
        """Whether `turn_to` must be called before each env's code."""
        return bool(self._watched or (self.used and self._idle != 0))

    def _take_over(self, generator: GlobalGenerator) -> None:
        self._holders[generator] = PROCESS
        if not self.is_borrowed:
            if generator is TORCH:  # Or each worker's GPU would start from the caller's last seed.
                sys.modules["torch"].manual_seed(self._origins[PROCESS][TORCH.name])
            generator.put(self._at_origin(generator, PROCESS))

    def _at_origin(self, generator: GlobalGenerator, owner: int) -> Any:
        return generator.seeded(self._origins[owner][generator.name])

    def _stored_at_origin(self, generator: GlobalGenerator, owner: int) -> Any:
        known = self._unmoved if owner == PROCESS else {}
        if generator not in known:
            known[generator] = generator.stored(self._at_origin(generator, owner))
        return known[generator]

    def _give(self, generator: GlobalGenerator, owner: int) -> None:
        holder = self._holders[generator]
        if holder != owner:
            self._states[generator, holder] = generator.take()
            state = self._states.pop((generator, owner), None)
            self._holders[generator] = owner
            generator.put(self._at_origin(generator, owner) if state is None else state)

    # Turns

    def turn_to(self, owner: int, is_step: bool = False) -> None:
        """This owner's code is about to run."""
        if self._running is not None:
            self._end_watched_turn()
        if owner not in self._origins:  # It is about to be built, or to get its first task.
            owner = PROCESS
        if owner in self._watched and self._stays_watched(owner, is_step):
            self._running = owner
        for generator in self.used if self._running is None else self._holders:
            self._give(generator, owner)

    def rest(self) -> None:
        """No env's code is about to run."""
        if self._running is not None:
            self._end_watched_turn()
        for generator in generators.loaded() if self.is_borrowed else ():
            self._holders.setdefault(generator, PROCESS)  # The caller may have imported torch.
            self._give(generator, PROCESS)

    def _stays_watched(self, index: int, is_step: bool) -> bool:
        self._watched[index] -= is_step
        if self._watched[index] >= 0:
            return True
        del self._watched[index]
        self._review(index, slow_ones=True)
        return False

    def _end_watched_turn(self) -> None:
        index, self._running = self._running or 0, None
        for generator in self._holders:
            if generator not in self.used:
                self._give(generator, self._idle)
        self._review(index, slow_ones=False)

    def _review(self, owner: int, slow_ones: bool) -> None:
        """Note which of this owner's streams have left their origin, and drop the others."""
        for generator, holder in self._holders.items():
            if generator in self.used or (generator.is_slow_to_compare and not slow_ones):
                continue
            state = generator.take() if holder == owner else self._states.get((generator, owner))
            if state is None:
                continue
            if generator.stored(state) != self._stored_at_origin(generator, owner):
                self.used.append(generator)
            elif holder != owner:
                del self._states[generator, owner]

    def look(self) -> None:
        """Notice an env that has begun to draw while it was not watched."""
        self.rest()
        if not self.is_borrowed:
            self._review(self._home, slow_ones=True)

    def leave_unused_to(self, owner: int | None) -> None:
        """For a policy, so that its turns need no swap either. None takes them back."""
        self._idle = self._home if owner is None else owner
        for generator in self._holders:
            if generator not in self.used or self._idle == 0:
                self._give(generator, self._idle)

    # An owner's streams as a whole

    def watch(self, index: int, num_steps: int = 0) -> None:
        self._watched[index] = max(num_steps, self._watched.get(index, 0))

    def start(self, owner: int, origin: Origin, stored: dict[str, Any] | None = None) -> None:
        """Put its streams at this origin, but for those that have a `stored` state."""
        self.rest()
        if owner >= 0 and owner not in self._origins:
            self.watch(owner, STEPS_TO_WATCH)
        self._origins[owner] = origin
        for generator, holder in self._holders.items():
            self._states.pop((generator, owner), None)
            if stored and generator.name in stored:
                self._states[generator, owner] = generator.opened(stored[generator.name])
                self.used += [generator] * (generator not in self.used)
            if holder == owner:
                state = self._states.pop((generator, owner), None)
                generator.put(self._at_origin(generator, owner) if state is None else state)

    def saved(self, index: int) -> dict[str, Any]:
        """For `load`. Call `look` first."""
        self._review(index, slow_ones=True)
        moved = {}
        for generator in self.used:
            is_held = self._holders[generator] == index
            state = generator.take() if is_held else self._states.get((generator, index))
            fresh = self._stored_at_origin(generator, index)
            if state is not None and (stored := generator.stored(state)) != fresh:
                moved[generator.name] = stored
        return {"origin": self._origins[index], "moved": moved, "watch": self._watched.get(index)}

    def load(self, index: int, saved: dict[str, Any]) -> None:
        if TORCH.name in saved["moved"] and TORCH not in self._holders:
            importlib.import_module("torch")
        self.start(index, saved["origin"] or self._origins[index], saved["moved"])
        if saved["watch"] is not None:
            self.watch(index, saved["watch"])


class Onlooker:
    """Learns which of the caller's own generators the envs in its process draw from."""

    def __init__(self) -> None:
        self.seen: set[str] = set()
        self.is_suspended = False
        self.before: dict[GlobalGenerator, Any] | None = None
        """Between `begin` and `end`, when nothing but the envs may run."""
        self._calls = 0

    def tick(self) -> None:
        """Begins for the first calls, and then now and then."""
        self._calls += 1
        if self._calls <= 2 * STEPS_TO_WATCH or not self._calls % _CALLS_BETWEEN_LOOKS:
            self.begin()

    def skip(self) -> None:
        """Other code is about to run too."""
        self.before = None

    def start_over(self) -> None:
        self._calls = 0

    def begin(self) -> None:
        if self.before is None and not self.is_suspended:
            self.before = {g: g.now() for g in generators.loaded() if g.name not in self.seen}

    def end(self) -> None:
        before, self.before = self.before or {}, None
        self.seen.update(each.name for each, state in before.items() if each.now() != state)
