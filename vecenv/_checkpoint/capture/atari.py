"""Saving and loading the Atari emulator of ale-py."""

from __future__ import annotations

import ctypes
import functools
import os
import pickle
import sys
import tempfile
from typing import Any

import numpy as np

from vecenv._checkpoint.capture.in_place import Change, InPlace, Loading, Saving
from vecenv._data.values import Array

TESTED_VERSIONS = ("0.12.1",)
"""Any other version of ale-py must first pass a round trip."""


class Atari(InPlace):
    """ALE's own state lacks the action that a sticky action would repeat, and no call gives it.

    So that action is read from the emulator's memory, and written back there.
    """

    def __init__(self, emulator: Any) -> None:
        self._emulator = emulator

    def save_state(self, saving: Saving) -> dict[str, Any]:
        if self._emulator.getBool("color_averaging"):
            raise TypeError("ALE's state lacks the frame that `color_averaging` needs")
        if problem := self._version_problem():
            raise TypeError(problem)
        return self._state()

    def prepare_load(self, state: dict[str, Any], loading: Loading) -> Change:
        if problem := self._version_problem():
            raise ValueError(problem)
        return Change(lambda: self._restore(state))

    def _version_problem(self) -> str | None:
        version = sys.modules["ale_py"].__version__
        is_sticky = self._emulator.getFloat("repeat_action_probability")
        if not is_sticky or version in TESTED_VERSIONS or _survives_a_round_trip():
            return None
        return f"sticky actions do not resume exactly in ale-py {version}"

    def _state(self) -> dict[str, Any]:
        return {
            "state": pickle.dumps(self._emulator.cloneState(include_rng=True)),
            "held": [cell.value for cell in self._held_action()],
        }

    def _restore(self, state: dict[str, Any]) -> None:
        saved = pickle.loads(state["state"])
        # ALE does not save all that it carries from one frame to the next. Doing what the source
        # did last, a frame or a reset, sets that part. Without it Qbert and Tetris go another way.
        self._emulator.restoreState(saved)
        if saved.getEpisodeFrameNumber():
            self._emulator.act(sys.modules["ale_py"].Action.NOOP)
        else:
            self._emulator.reset_game()
        self._emulator.restoreState(saved)
        for cell, value in zip(self._held_action(), state["held"], strict=False):
            cell.value = value

    def _held_action(self) -> list[Any]:
        """The action and its paddle strength, in the emulator's memory."""
        if not self._emulator.getFloat("repeat_action_probability"):
            return []
        path, offsets = _locate_held_action()
        address = id(self._emulator)
        for offset in path:
            address = ctypes.c_size_t.from_address(address + offset).value
        kinds = (ctypes.c_int32, ctypes.c_float)
        return [kind.from_address(address + at) for kind, at in zip(kinds, offsets, strict=True)]


_TRIAL_ACTIONS = ((3, 0.25), (11, 0.75), (4, 0.375))
_LARGEST_ENVIRONMENT = 1 << 20


def _spare_emulator(stickiness: float) -> Any:
    import ale_py.roms

    emulator: Any = ale_py.ALEInterface()
    emulator.setInt("random_seed", 1)
    emulator.setFloat("repeat_action_probability", stickiness)
    emulator.loadROM(str(ale_py.roms.get_rom_path("pong")))
    return emulator


@functools.cache
def _survives_a_round_trip() -> bool:
    """Whether a spare emulator goes on as the saved one does, though it held another action."""
    import ale_py

    def play(emulator: Any, action: Any) -> list[bytes]:
        return [(emulator.act(action), emulator.getRAM().tobytes())[1] for _ in range(40)]

    source, target = _spare_emulator(0.9), _spare_emulator(0.9)
    right, left = ale_py.Action.RIGHT, ale_py.Action.LEFT
    for saved_action, other in [(right, left), (left, right)] * 2:
        play(source, saved_action)
        play(target, other)
        Atari(target)._restore(Atari(source)._state())
        if play(source, other) != play(target, other):
            return False
    return True


@functools.cache
def _locate_held_action() -> tuple[tuple[int, ...], tuple[int, int]]:
    """The pointers to follow, and then two offsets: found by watching a spare emulator act."""
    import ale_py

    emulator = _spare_emulator(stickiness=0.0)
    regions: dict[tuple[int, ...], int] = {(): id(emulator)}
    for _ in range(2):  # Some bindings keep the C++ object behind a pointer of their own.
        regions = {
            (*path, 8 * at): pointer
            for path, address in regions.items()
            for at, pointer in enumerate(_peek(address, 96).view(np.uint64).tolist())
            if len(_peek(pointer, 8))
        }
        found = []
        for path, address in regions.items():
            cells: list[set[int]] = []
            for action, strength in _TRIAL_ACTIONS:
                emulator.act(ale_py.Action(action), strength)
                words = _peek(address, _LARGEST_ENVIRONMENT)
                matches = (words == action, words.view(np.float32) == strength)
                now = [set(np.flatnonzero(match).tolist()) for match in matches]
                cells = [old & new for old, new in zip(cells or now, now, strict=True)]
            pairs = [(4 * a, 4 * s) for a in cells[0] for s in cells[1] if 0 < s - a <= 2]
            found += [(offsets, path) for offsets in pairs]
        if found:
            offsets, path = min(found)  # A larger offset runs on into a neighbouring object.
            return path, offsets
    raise TypeError("this version of ALE hides the action that a sticky action repeats")


def _peek(address: int, size: int) -> Array:
    """As much of this memory as can be read. The system reads it, so a bad address is no crash."""
    with tempfile.TemporaryFile(buffering=0) as file:
        try:
            for start in range(address, address + size, 1 << 12):
                length = min(1 << 12, address + size - start)
                if os.write(file.fileno(), (ctypes.c_char * length).from_address(start)) < length:
                    break
        except (OSError, OverflowError):
            pass
        file.seek(0)
        data = file.read()
    return np.frombuffer(data, np.int32, len(data) // 8 * 2)
