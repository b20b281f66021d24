"""A value that is passed on needs only those parts that the function which gets it needs."""

import sys

import pytest

from vecenv._reach.names import uses_of_local

this_module = sys.modules[__name__]


def read(first, second=None, *rest, named=None, **others):
    return first.a, second.b, named.c, rest, others


def forward(index, value):
    return read(value, index)


def recurse(value):
    return value.a, recurse(value)


class Copies:
    def __init__(self, args):
        self.size = args.size


class Keeps:
    def __init__(self, args):
        self.args = args


class Intercepts(Copies):
    def __new__(cls, args):
        return args


ALL = ()
CASES = [
    (lambda x: read(x), [("a",)]),
    (lambda x: read(x.inner, 1 + len("a")), [("inner", "a")]),
    (lambda x, y: read(y, x), [("b",)]),
    (lambda x, y: read(f"{y}!", named=x, second=y.upper()), [("c",)]),
    (lambda x: read(read(1, x), 2), [("b",)]),
    (lambda x: lambda: forward(0, x), [("a",)]),
    (lambda x: this_module.Copies(x), [("size",)]),
    (lambda x: Copies(args=x), [("size",)]),
    (lambda x: recurse(x), [("a",), ALL]),
    (lambda x: Keeps(x), [ALL]),
    (lambda x: Intercepts(x), [ALL]),
    (lambda x: vars(x), [ALL]),
    (lambda x: read(1, 2, x), [ALL]),
    (lambda x: read(1, other=x), [ALL]),
    (lambda x: read([x]), [ALL]),
    (lambda x, y: read(*y, x), [ALL]),
    (lambda x, y: read(x if y else y, 1), [ALL]),
    (lambda x, y: read(1, y or x), [ALL]),
    (lambda x, read: read(x), [ALL]),
]


@pytest.mark.parametrize(("function", "parts"), CASES)
def test_the_parts_of_a_value_that_is_passed_on(function, parts):
    assert uses_of_local(function, "x") == parts


def test_a_callee_that_depends_on_a_condition_may_need_all():
    assert ALL in uses_of_local(lambda x, y: (Keeps if y else Copies)(x), "x")
