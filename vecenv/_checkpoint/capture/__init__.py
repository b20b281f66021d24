"""Taking the state of an env with its wrappers, and putting it into another that is built alike.

Pickling the env would not do: `EzPickle` only repeats the constructor. So we pickle the attributes
of each *layer*, which is the env or one of its wrappers, and put them back into the layers of the
*target*. docs/checkpoints.rst has the rules and the format.
"""

from vecenv._checkpoint.capture.copies import copy_without_displays, forgets_when_pickled
from vecenv._checkpoint.capture.exclusions import Exclusions
from vecenv._checkpoint.capture.in_place import Change, InPlace, Loading, Saving
from vecenv._checkpoint.capture.large_arrays import note_sharing
from vecenv._checkpoint.capture.pickling import Unpacker, can_pack, pack
from vecenv._checkpoint.capture.state import (
    Restoration,
    Uncapturable,
    capture,
    intern_again,
    layers_for,
)

__all__ = [
    "Change",
    "Exclusions",
    "InPlace",
    "Loading",
    "Restoration",
    "Saving",
    "Uncapturable",
    "Unpacker",
    "can_pack",
    "capture",
    "copy_without_displays",
    "forgets_when_pickled",
    "intern_again",
    "layers_for",
    "note_sharing",
    "pack",
]
