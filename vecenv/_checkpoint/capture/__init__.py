"""Taking the state of an env with its wrappers, and putting it into another that is built alike.

Pickling the env would not do: `EzPickle` only repeats the constructor. So we pickle the attributes
of each *layer*, which is the env or one of its wrappers, and put them back into the layers of the
*target*. docs/checkpoints.rst has the rules and the format.
"""

from vecenv._checkpoint.capture.copies import copy_without_displays, forgets_when_pickled
from vecenv._checkpoint.capture.definitions import is_importable
from vecenv._checkpoint.capture.in_place import Change, InPlace, Loading, Saving
from vecenv._checkpoint.capture.large_arrays import note_sharing
from vecenv._checkpoint.capture.layers import (
    find_layers,
    records_video,
    saved_attributes,
    wrapped_layers,
)
from vecenv._checkpoint.capture.pickling import Unpacker, can_pack, pack
from vecenv._checkpoint.capture.settings import AS_MANY_WORKERS, FORCE
from vecenv._checkpoint.capture.shared import SharedSaver
from vecenv._checkpoint.capture.shared_loading import SharedLoader
from vecenv._checkpoint.capture.state import Restoration, Uncapturable, capture, intern_again

__all__ = [
    "AS_MANY_WORKERS",
    "FORCE",
    "Change",
    "InPlace",
    "Loading",
    "Restoration",
    "Saving",
    "SharedLoader",
    "SharedSaver",
    "Uncapturable",
    "Unpacker",
    "can_pack",
    "capture",
    "copy_without_displays",
    "find_layers",
    "forgets_when_pickled",
    "intern_again",
    "is_importable",
    "note_sharing",
    "pack",
    "records_video",
    "saved_attributes",
    "wrapped_layers",
]
