"""Ordinary ways to write an env's state. Each function returns what the env holds, and its step."""

import array
import collections
import functools
import random
import types
import weakref

import numpy as np

from tests.toy_envs import Counter

UNSET = object()
scale = 1
double = lambda value: 2 * value  # noqa: E731


class Holder(Counter):
    """Reports what `advance(state)` returns, where `state, advance = make(self)`."""

    NOTHING = object()

    def __init__(self, make):
        super().__init__(length=99)
        self.held, self.advance = make(self)

    def step(self, action):
        return *super().step(action)[:4], {"seen": repr(self.advance(self.held))}


def holding(make, count=1):
    return [functools.partial(Holder, make)] * count


def _linked(world, view, write=None):
    def advance(pair):
        (write or np.add)(pair[0], 1, pair[0])
        return np.asarray(pair[1]).tolist()

    return [world, view], advance


class Helper:
    def __init__(self, owner=None):
        self.owner, self.count, self.phase = owner, 0, self.walk

    def walk(self):
        pass


class Attributes(dict):
    def __init__(self):
        self.__dict__ = self


def shared_nonlocal(env):
    count = 0

    def add():
        nonlocal count
        count += 1

    return (add, lambda: count), lambda pair: (pair[0](), pair[1]())


def wrapped_closure(env):
    total = [0]

    @functools.wraps(holding)
    def counted():
        total[0] += 1
        return total[0]

    return counted, lambda function: function()


def two_classes_of_one_factory(env):
    def make(speed):
        class Mover:
            def move(self):
                return speed

        return Mover

    return [make(1)(), make(2)()], lambda movers: [mover.move() for mover in movers]


def a_class_made_in_each_step(env):
    def advance(held):
        before = held["instance"].value()
        held["instance"] = type("Fresh", (), {"value": lambda self: before + 1})()
        return before

    return {"instance": type("Fresh", (), {"value": lambda self: 0})()}, advance


def a_class_that_closes_over_the_env(env):
    class Sensor:
        def read(self):
            return env.state.tolist()

    sensor = Sensor()
    return (sensor, sensor.read), lambda held: (held[0].read(), held[1] == held[0].read)


class Tally(collections.Counter):
    steps = 0


def a_counter_with_attributes(env):
    def advance(tally):
        tally.steps += 1
        return tally.steps

    return Tally(), advance


def methods_and_sentinels(env):
    class Local(Helper):
        def walk(self):
            pass

    def advance(held):
        helper, unbound, *named = held
        identities = [a is b for a, b in zip(named, (UNSET, Holder.NOTHING, double), strict=True)]
        return helper.phase == helper.walk, unbound is type(helper).walk, identities

    return (Local(), Local.walk, UNSET, Holder.NOTHING, double), advance


def proxies(env):
    def advance(held):
        held[0].count += 1
        return held[1].count, held[0].owner.state.tolist()

    helper = Helper(weakref.proxy(env))
    return (helper, weakref.proxy(helper)), advance


def dict_views(env):
    def advance(held):
        for table in held[:2]:
            table[len(table)] = len(table)
        return [list(view) for view in held[2:]]

    plain, ordered = {}, collections.OrderedDict()
    views = plain.values(), plain.keys(), ordered.items(), types.MappingProxyType(plain)
    return (plain, ordered, *views), advance


def keys_as_attributes(env):
    def advance(table):
        table["count"] = table.get("count", 0) + 1
        return table.count

    return Attributes(), advance


def object_array(env):
    return _linked(world := np.zeros((2, 3), object), world[::-1, 1:])


def structured_array(env):
    def advance(held):
        held[0]["x"] += 1
        return held[1].tolist(), held[2]["x"], held[3].x.tolist()

    world = np.zeros(3, [("x", "f8"), ("name", "U2")])
    return (world, world["x"], world[1], world.view(np.recarray)), advance


def masked_array(env):
    def advance(held):
        held[0].data[:] += 1
        held[0].mask[1] ^= True
        return held[1].tolist()

    world = np.ma.array(np.zeros(4), mask=[0, 1, 0, 0])
    return (world, world[1:]), advance


def from_a_buffer(env):
    def advance(held):
        held[0][1] += 1
        held[2][0] += 1
        return held[1].tolist(), held[3].tolist()

    raw, numbers = bytearray(4), array.array("d", [0, 0])
    return (raw, np.frombuffer(raw, np.uint8)[1:], numbers, np.frombuffer(numbers)), advance


def other_byte_order(env):
    return _linked(world := np.zeros(4, ">i4"), world[1:])


def large_array(env):
    return _linked(world := np.zeros((600, 300), order="F"), world[5, :3])


def read_only_array(env):
    frozen = np.arange(3)
    frozen.flags.writeable = False
    return frozen, lambda held: held.flags.writeable


def global_generators(env):
    def advance(held):
        return [held[0] is np.random.rand.__self__, held[1].__self__ is random.random.__self__]

    return (np.random.rand.__self__, random.choice), advance


EXACT = [
    shared_nonlocal,
    wrapped_closure,
    two_classes_of_one_factory,
    a_class_made_in_each_step,
    a_class_that_closes_over_the_env,
    a_counter_with_attributes,
    methods_and_sentinels,
    proxies,
    dict_views,
    keys_as_attributes,
    object_array,
    structured_array,
    masked_array,
    from_a_buffer,
    other_byte_order,
    large_array,
    read_only_array,
    global_generators,
]


def follows_its_module(env):
    return None, lambda _: scale
