"""Envs whose state lies around them. The tests use this file as a module, and as a script."""

import collections
import dataclasses
import enum
import functools
import itertools
import logging
import random
import sys
import threading

import gymnasium
import numpy as np

import vecenv


class Reports(gymnasium.Env):
    """Its info shows what `advance` returns."""

    observation_space = action_space = gymnasium.spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return 0, 0.0, self.steps == 4, False, {"seen": repr(self.advance())}


# Global generators


class DrawsFromNumPy(Reports):
    def advance(self):
        return np.random.normal(), np.random.randint(100)


class SeedsNumPy(DrawsFromNumPy):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed)
        return super().reset(seed=seed)


class DrawsFromRandom(Reports):
    def advance(self):
        return random.gauss(0, 1)


class DrawsLate(Reports):
    total = 0

    def advance(self):
        self.total += 1
        return np.random.random() if self.total > 18 else 0


# Classes and modules


class Level(Reports):
    level = 0

    def advance(self):
        Level.level += 1
        return self.level


class LevelOfASubclass(Reports):
    def advance(self):
        type(self).rank = getattr(self, "rank", 0) + 1
        return self.rank


class Ids(Reports):
    ids = itertools.count()

    def advance(self):
        return next(self.ids)


class History(Reports):
    recent, totals = collections.deque(maxlen=3), np.zeros(2)

    def advance(self):
        self.totals[0] += 1
        self.recent.append(self.totals[0])
        return self.recent


class Order:
    count = 0

    def __init__(self):
        Order.count += 1
        self.number = Order.count


class Orders(Reports):
    def advance(self):
        return Order().number


episodes, best = 0, None
SERIALS, TASKS = itertools.count(5), itertools.cycle("abcdefg")
SEEDED, UNSEEDED, PYTHONS = np.random.default_rng(3), np.random.default_rng(), random.Random()
VISITS = collections.defaultdict(int)
STATISTICS = {"returns": [], "mean": np.zeros(1)}


class Global(Reports):
    def advance(self):
        global episodes, best
        episodes += 1
        best = [*(best or ()), episodes][-2:]
        return episodes, best


def _next_serial():
    return next(SERIALS)


class ThroughAFunction(Reports):
    def advance(self):
        return _next_serial()


class Cycles(Reports):
    def advance(self):
        return next(TASKS)


class HoldsTheCounter(Reports):
    numbers = itertools.count()

    def __init__(self):
        self.own = self.numbers

    def advance(self):
        return next(self.own), next(HoldsTheCounter.numbers)


class Seeded(Reports):
    def advance(self):
        return SEEDED.random()


class Unseeded(Reports):
    def advance(self):
        return UNSEEDED.random(), PYTHONS.random()


HELD = np.random.default_rng(1)


class HoldsTheGenerator(Reports):
    def __init__(self):
        self.generator, self.draw = HELD, HELD.normal

    def advance(self):
        return self.generator.random(), self.draw(), self.generator is HELD


class Tables(Reports):
    def advance(self):
        VISITS[self.steps, 0] += 1
        STATISTICS["returns"].append(self.steps)
        STATISTICS["mean"] += 1
        return VISITS[self.steps, 0], len(STATISTICS["returns"]), STATISTICS["mean"]


class MutableDefault(Reports):
    def advance(self, seen=[]):  # noqa: B006
        seen.append(0)
        return len(seen)


class FunctionAttribute(Reports):
    def advance(self):
        _next_serial.calls = getattr(_next_serial, "calls", 0) + 1
        return _next_serial.calls


def _counted(function):
    calls = 0

    @functools.wraps(function)
    def wrapper(self):
        nonlocal calls
        calls += 1
        return calls

    return wrapper


class Decorated(Reports):
    @_counted
    def advance(self):
        pass


# Links


class Tile:
    def __init__(self, name):
        self.name = name


WALL, FLOOR = Tile("wall"), Tile("floor")
COSTS = {WALL: 9, FLOOR: 1}


class Phase(enum.Enum):
    BUY, SELL = 1, 2


class Tiles(Reports):
    DOOR = Tile("door")

    def __init__(self):
        self.row = [WALL, FLOOR, FLOOR, self.DOOR]
        self.grid, self.keys = np.array(self.row, object), {WALL: 1, (FLOOR, Phase.BUY): 2}

    def advance(self):
        self.row.append(self.row.pop(0))
        found = [(cell == WALL, cell is self.DOOR, COSTS.get(cell)) for cell in self.row]
        return found, (self.grid == WALL).tolist(), self.keys[WALL], self.keys[FLOOR, Phase.BUY]


class Visits(Reports):
    def __init__(self, table):
        self.table = table

    def advance(self):
        self.table[0] += 1
        return self.table[0]


@dataclasses.dataclass
class Curriculum:
    level: int = 0
    scores: list = dataclasses.field(default_factory=list)


class Climbs(Reports):
    def __init__(self, curriculum):
        self.curriculum, self.scores = curriculum, curriculum.scores

    def advance(self):
        self.curriculum.level += 1
        self.scores.append(1)
        return self.curriculum.level, len(self.curriculum.scores)


class Calls(Reports):
    def __init__(self, function):
        self.function = function

    def advance(self):
        return self.function()


class SharesLater(Reports):
    pool = None

    def advance(self):
        if SharesLater.pool is None:
            SharesLater.pool = [0]
        self.own = getattr(self, "own", SharesLater.pool)
        self.own[0] += 1
        return self.own[0], self.own is SharesLater.pool


class Logging(Reports):
    def __init__(self):
        self.logger = logging.getLogger("surrounded")

    def advance(self):
        return self.logger is logging.getLogger("surrounded")


class Guarded:
    def __init__(self):
        self.lock, self.count = threading.Lock(), 0

    def __getstate__(self):
        return {"count": self.count}

    def __setstate__(self, state):
        self.lock, self.count = threading.Lock(), state["count"]

    def __call__(self):
        with self.lock:
            self.count += 1
            return self.count


class LongTable(Reports):
    table = dict.fromkeys(range(5000), 0)

    def advance(self):
        self.table[7] += 1
        return self.table[7]


def _given(cls, make):
    def factories():
        value = make()
        return [lambda: cls(value)] * 3

    return factories


def _slices():
    table = np.zeros((2, 2))
    return [functools.partial(Visits, table[1]) for _ in range(3)]


def _closure():
    total = 0

    def count():
        nonlocal total
        total += 1
        return total

    return count


def _each(*classes):
    return {cls.__name__: lambda cls=cls: [cls] * 3 for cls in classes}


DRAWING = _each(DrawsFromNumPy, SeedsNumPy, DrawsFromRandom, DrawsLate)
CHANGING = _each(
    *(Level, LevelOfASubclass, Ids, History, Orders, Global, ThroughAFunction, Seeded),
    *[Cycles] * (sys.version_info < (3, 14)),
    *(Unseeded, HoldsTheCounter, HoldsTheGenerator, Tables, MutableDefault, Decorated, SharesLater),
    *(LongTable, FunctionAttribute),
) | {
    "dict": _given(Visits, lambda: {0: 0}),
    "Counter": _given(Visits, collections.Counter),
    "array": _given(Visits, lambda: np.zeros(3)),
    "large array": _given(Visits, lambda: np.zeros(1 << 18)),
    "bytearray": _given(Visits, lambda: bytearray(1)),
    "long list": _given(Visits, lambda: [0] * 5000),
    "slices": _slices,
    "dataclass": _given(Climbs, Curriculum),
    "with a lock": _given(Calls, Guarded),
    "closure": _given(Calls, _closure),
    "method": _given(Calls, lambda: np.random.default_rng(0).random),
    "next": _given(Calls, lambda: itertools.count().__next__),
}
WAYS = DRAWING | CHANGING | _each(Tiles, Logging)
"""For each, a function that gives three factories."""


def future(envs, steps=6):
    results = (envs.step(np.zeros(envs.num_envs, int)) for _ in range(steps))
    return [list(infos.get("seen", ())) for *_, infos in results]


def require_resumes(source, target, moments=(0, 7, 9)):
    """The target, and the source itself, must go on from each save as the source first did."""
    source.reset(seed=0)
    for moment in moments:
        future(source, moment)
        state, expected = vecenv.save_state(source), future(source)
        for envs in (target, source):
            vecenv.load_state(envs, state)
            seen = future(envs)
            for ours, theirs in zip(seen, expected, strict=True):
                wrong = {
                    at: (a, b) for at, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b
                }
                assert not wrong, (moment, envs is source, wrong)
