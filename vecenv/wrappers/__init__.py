"""Wrappers that take a single env or a vector env, and give back one of the same kind."""

from vecenv.wrappers._budgets import ActionLimit, EpisodeLimit, ObservationLimit
from vecenv.wrappers._torch import TorchWrapper

__all__ = ["ActionLimit", "EpisodeLimit", "ObservationLimit", "TorchWrapper"]

# An env's spec names its wrappers by module, and users store specs.
for _wrapper in (ActionLimit, EpisodeLimit, ObservationLimit, TorchWrapper):
    _wrapper.__module__ = __name__
