"""Simulators whose state lives in C, and is restored into the objects that an env already has."""

from __future__ import annotations

import ctypes
import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv._capture.layers import InPlace
from vecenv._data.values import Array

_CHUNK = 1 << 15


def in_place(value: Any) -> InPlace | None:
    if isinstance(value, InPlace):
        return value
    kind = type(value)
    wrap = _SIMULATORS.get((str(kind.__module__).partition(".")[0], kind.__name__))
    return wrap(value) if wrap else None


def arrays_of(value: Any) -> Iterator[tuple[str, Array]]:
    for name in dir(value):
        if not name.startswith("_") and isinstance(array := getattr(value, name), np.ndarray):
            yield name, array


class _Mujoco(InPlace):
    """The whole struct, because envs read positions and contacts that the last step computed.

    It travels in chunks: those of the model are the same in every env, and so are stored once.
    """

    def __init__(self, struct: Any) -> None:
        self.struct = struct

    def save_state(self, exact: bool) -> list[bytes]:
        data = self.struct.__getstate__()
        return [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]

    def _rebuilt(self, data: bytes) -> Any:
        struct = type(self.struct).__new__(type(self.struct))  # type: ignore[call-overload]
        struct.__setstate__(data)
        return struct


class _MujocoData(_Mujoco):
    def load_state(self, state: list[bytes], only_check: bool) -> None:
        if not only_check:
            saved = self._rebuilt(b"".join(state))
            sys.modules["mujoco"].mj_copyData(self.struct, self.struct.model, saved)


class _MujocoModel(_Mujoco):
    """It differs from a new env's only under domain randomisation."""

    def load_state(self, state: list[bytes], only_check: bool) -> None:
        data, model = b"".join(state), self.struct
        if data == model.__getstate__():
            return
        saved = self._rebuilt(data)
        arrays = [(array, getattr(saved, name)) for name, array in arrays_of(model)]
        if saved.names != model.names or any(ours.shape != new.shape for ours, new in arrays):
            raise ValueError("its MuJoCo model is another")
        if only_check:
            return
        for ours, new in arrays:
            if ours.flags.writeable:
                ours[...] = new
        for ours, new in ((model.opt, saved.opt), (model.stat, saved.stat)):
            for name in (name for name in dir(ours) if not name.startswith("_")):
                setattr(ours, name, getattr(new, name))


class _Atari(InPlace):
    """ALE's own state lacks the action that a sticky action would repeat, and no call gives it."""

    def __init__(self, emulator: Any) -> None:
        self._emulator = emulator

    def save_state(self, exact: bool) -> dict[str, Any]:
        if self._emulator.getBool("color_averaging"):
            raise TypeError("ALE's state lacks the frame that `color_averaging` needs")
        return {
            "state": pickle.dumps(self._emulator.cloneState(include_rng=True)),
            "held": [cell.value for cell in self._held_action()],
        }

    def load_state(self, state: dict[str, Any], only_check: bool) -> None:
        cells = self._held_action()
        if not only_check:
            self._emulator.restoreState(pickle.loads(state["state"]))
            for cell, value in zip(cells, state["held"], strict=False):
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


@functools.cache
def _locate_held_action() -> tuple[tuple[int, ...], tuple[int, int]]:
    """The pointers to follow, and then two offsets: found by watching a spare emulator act."""
    import ale_py.roms

    emulator: Any = ale_py.ALEInterface()
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.loadROM(str(ale_py.roms.get_rom_path("pong")))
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


_SIMULATORS = {
    ("mujoco", "MjModel"): _MujocoModel,
    ("mujoco", "MjData"): _MujocoData,
    ("ale_py", "ALEInterface"): _Atari,
}
