"""What is used of an object that code hands on, to a function or by `super()`."""

import argparse

import pytest

from tests.checkpoint.surrounded_envs import Reports
from vecenv import SyncVectorEnv, load_state, save_state


class Sized(Reports):
    def __init__(self, args):
        self.size = args.size

    def advance(self):
        return self.size


def _make_env(args, index):
    return Sized(args)


@pytest.mark.parametrize(
    "factory", [lambda args: lambda: Sized(args), lambda args: lambda: _make_env(args, 0)]
)
def test_a_factory_that_passes_args_on_uses_only_the_fields_that_are_read(factory):
    def build(**fields):
        return SyncVectorEnv([factory(argparse.Namespace(**fields))])

    state = save_state(build(size=7, resume=False))
    load_state(build(size=7, resume=True), state)
    with pytest.raises(ValueError, match=r"`args.size`: 7, now 9"):
        load_state(build(size=9, resume=False), state)


class Tally:
    def __init__(self):
        self.count = 0

    def add(self):
        self.count += 1
        return self.count


class DoubleTally(Tally):
    def add(self):
        return 2 * super().add()


TALLY = DoubleTally()


class Tallies(Reports):
    def advance(self):
        return TALLY.add()


def test_what_a_method_changes_through_super_is_part_of_the_state(monkeypatch):
    envs = SyncVectorEnv([Tallies])
    monkeypatch.setattr(TALLY, "count", 5)
    state = save_state(envs)
    TALLY.count = 0
    with pytest.raises(ValueError, match=r"TALLY.count`: 5, now 0"):
        load_state(envs, state)
    load_state(envs, state, force=True)
    assert TALLY.count == 5
