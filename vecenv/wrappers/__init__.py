"""Wrappers that take a single env or a vector env, and give back one of the same kind."""

from vecenv.wrappers._budgets import ActionLimit, EpisodeLimit, ObservationLimit
from vecenv.wrappers._torch import TorchWrapper

__all__ = ["ActionLimit", "EpisodeLimit", "ObservationLimit", "TorchWrapper"]
