"""Taking the state of an env with its wrappers, and putting it into another that is built alike.

Pickling the env would not do: `EzPickle` only repeats the constructor. So the attributes of each
*layer* are pickled, and go back into the layers that exist. docs/checkpoints.rst has the format.
"""

from vecenv._capture.layers import InPlace, wrapped_layers
from vecenv._capture.pickling import forgets_when_pickled
from vecenv._capture.state import Restoration, Uncapturable, capture, intern_again

__all__ = [
    "InPlace",
    "Restoration",
    "Uncapturable",
    "capture",
    "forgets_when_pickled",
    "intern_again",
    "wrapped_layers",
]
