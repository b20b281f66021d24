"""For tests that also run on every backend: only one autoreset mode is among the quick ones."""

import pytest

from tests.support import MODES

_MODES = [
    pytest.param(mode, marks=[pytest.mark.thorough] * (mode is not MODES[1])) for mode in MODES
]
each_mode = pytest.mark.parametrize("mode", _MODES)
each_autoreset = pytest.mark.parametrize("mode", _MODES[:2])
