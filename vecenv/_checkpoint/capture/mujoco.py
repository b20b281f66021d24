"""Saving and loading MuJoCo's model and data.

Both are saved whole, because envs read positions and contacts that the last step computed. They go
back into the target's own structs where they can, so that all that refers to those stays valid.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from vecenv._checkpoint.capture.in_place import Change, InPlace, Loading, Saving
from vecenv._checkpoint.capture.layers import Path
from vecenv._sharing import package_of

NO_BINDING = "MuJoCo cannot restore the signature by which `bind` knows the data of an MjSpec"
_CHUNK_BYTES = 1 << 15
"""Most chunks of a model are the same in every env, and so are stored once."""
_SETTINGS = ("MjOption", "MjStatistic", "MjVisual")
_OMITTED = (
    *("nl", "solver_nisland", "solver_niter", "solver_nnz"),
    *("flg_energypos", "flg_energyvel", "flg_rnepost", "flg_subtreevel"),
)
"""What MuJoCo's own pickle always loses: statistics, and flags that only save it some work."""
_SPARSE_INDEX = re.compile(r"efc_\w+_(colind|rowadr|rownnz|rowsuper)")
"""Beside a dense matrix, these hold whatever was in their memory. Only the matrix is compared."""
_whole: set[Any] = set()
_INTEGRATED = ("time", "qpos", "qvel", "act", "qacc_warmstart")


def is_struct(value: Any) -> bool:
    return type(value).__name__ in ("MjModel", "MjData") and _is_mujocos(value)


def is_settings(value: Any) -> bool:
    """Whether it is of a kind that lives inside a model, such as `model.opt`."""
    return type(value).__qualname__.startswith(_SETTINGS) and _is_mujocos(value)


def _is_mujocos(value: Any) -> bool:
    return package_of(type(value)) == "mujoco"


def members(struct: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Its arrays, numbers and settings by dotted name, with those inside the settings."""
    for name in dir(struct):
        # The arrays of constraints move and change size in every step.
        if name.startswith(("_", "efc_")):
            continue
        value = getattr(struct, name)
        if isinstance(value, np.ndarray | int | float):
            yield prefix + name, value
        elif is_settings(value):
            yield prefix + name, value
            yield from members(value, f"{prefix}{name}.")


def require_capturable(struct: Any) -> None:
    model = getattr(struct, "model", struct)
    if model.nplugin:
        raise TypeError("MuJoCo cannot save the state of a plugin")
    sleep = getattr(sys.modules["mujoco"].mjtEnableBit, "mjENBL_SLEEP", 0)
    if model.opt.enableflags & int(sleep):
        raise TypeError("MuJoCo cannot save a model in which sleeping is enabled")


def _fields(data: Any) -> list[str]:
    """An MjData's arrays and numbers, but for the bookkeeping of its memory."""
    names = (n for n in dir(data) if n[0] != "_" and n not in ("parena", "signature"))
    return [name for name in names if isinstance(getattr(data, name), np.ndarray | int | float)]


def _differing(one: Any, other: Any) -> list[str]:
    def content(data: Any, name: str) -> bytes:
        return np.asarray(getattr(data, name)).tobytes()

    names = (name for name in _fields(one) if not _SPARSE_INDEX.fullmatch(name))
    return [name for name in names if content(one, name) != content(other, name)]


def _statistics(data: Any) -> dict[str, Any]:
    return _values(data, [name for name in _OMITTED if hasattr(data, name)])


def _values(data: Any, names: list[str]) -> dict[str, Any]:
    found = {name: getattr(data, name) for name in names}
    return {name: v.tobytes() if isinstance(v, np.ndarray) else v for name, v in found.items()}


def _put_values(data: Any, values: dict[str, Any]) -> None:
    """Those that do not fit are left out. A save finds that out by comparing."""
    for name, value in values.items():
        if isinstance(field := getattr(data, name), np.ndarray):
            if field.nbytes == len(value) and field.flags.writeable:
                field[...] = np.frombuffer(value, field.dtype).reshape(field.shape)
        elif name in _OMITTED or (name[0] != "n" and field != value):  # Sizes begin with an n.
            with contextlib.suppress(AttributeError):  # It is read-only.
                setattr(data, name, value)


def _recomputed(data: Any) -> Any:
    """Omitted arrays have no memory, and so cannot be written, until MuJoCo has worked them out."""
    library = sys.modules["mujoco"]
    library.mj_fwdPosition(data.model, data)
    library.mj_fwdVelocity(data.model, data)
    return data


def omitted_fields(data: Any) -> list[str]:
    """Those that MuJoCo's own pickle loses, and that a next `mj_step2` would read.

    A round trip is slow, so a kind of model that has once lost nothing is not tried again.
    """
    model = data.model
    counts = [bool(getattr(data, name)) for name in ("ncon", "nefc", "time")]
    kind = (model.nq, model.nbody, repr(model.opt), *counts)
    if kind in _whole:
        return []
    copied = copy_by_pickle(data)
    _put_values(copied, _statistics(data))
    if not (lost := _differing(data, copied)):
        _whole.add(kind)
        return []
    sys.modules["mujoco"].mj_kinematics(copied.model, copied)
    # After a whole `mj_step` they describe the state before it, and the next makes them anew.
    return lost if np.array_equal(copied.xpos, data.xpos) else []


def copy_by_pickle(struct: Any) -> Any:
    return new_struct(type(struct).__name__, [struct.__getstate__()])


def is_class_of_spec(kind: Any) -> bool:
    return isinstance(kind, type) and str(kind.__module__).startswith("mujoco._specs")


def require_unchanged(originals: list[Any], copies: list[Any]) -> None:
    """An object that holds an MjData may recompute it when it is unpickled, as dm_control's do."""
    datas = ([s for s in side if type(s).__name__ == "MjData"] for side in (originals, copies))
    for original, copied in zip(*datas, strict=False):
        for name in _INTEGRATED:
            if not np.array_equal(getattr(original, name), getattr(copied, name), equal_nan=True):
                raise TypeError(f"unpickling it changes `{name}` of its MjData")


class Mujoco(InPlace):
    """An MjModel or an MjData that is an attribute of a layer."""

    def __init__(self, struct: Any) -> None:
        self._struct = struct

    def save_state(self, saving: Saving) -> Any:
        struct = self._struct
        require_capturable(struct)
        if saving.outside and saving.outside.holds_mujoco_spec:
            raise TypeError(NO_BINDING)
        chunks = saving.split(struct.__getstate__(), _CHUNK_BYTES)
        if type(struct).__name__ != "MjData":
            return chunks
        state = {"chunks": chunks, "fields": _statistics(struct), "recomputes": False}
        if omitted_fields(struct):
            state |= {"fields": _values(struct, _fields(struct)), "recomputes": True}
            if still := _differing(struct, new_struct("MjData", state)):
                raise TypeError(f"MuJoCo does not save `{min(still)}` of its MjData")
        return state

    def prepare_load(self, state: Any, loading: Loading) -> Change:
        ours = self._struct
        is_data = type(ours).__name__ == "MjData"
        if not is_data and b"".join(state) == ours.__getstate__():
            return Change(tuple)
        saved = new_struct(type(ours).__name__, state)
        if not is_data:
            if _can_take(ours, saved):
                return Change(lambda: _copy_model(ours, saved))
            return Change(tuple, replacements={id(ours): saved})
        # An MjData is saved with its model. Before 3.5, MuJoCo cannot copy into an existing one.
        copy_data = getattr(sys.modules["mujoco"], "mj_copyData", None)
        if copy_data and _can_take(ours.model, saved.model):
            return Change(lambda: copy_data(ours, ours.model, saved))
        return Change(tuple, replacements={id(ours): saved, id(ours.model): saved.model})


def describe(anchors: Iterable[tuple[Path, Any]]) -> dict[Path, tuple[str, Path | None]]:
    """For each struct, its class's name. The first MjData of a model has that model's path too."""
    structs = {path: value for path, value in anchors if is_struct(value)}
    paths = {id(struct): path for path, struct in structs.items()}
    return {
        path: (type(struct).__name__, paths.pop(id(getattr(struct, "model", None)), None))
        for path, struct in structs.items()
    }


def new_struct(class_name: str, state: Any) -> Any:
    if type(state) is dict:  # An MjData, from format 3 on.
        data = new_struct(class_name, state["chunks"])
        _put_values(_recomputed(data) if state["recomputes"] else data, state["fields"])
        return data
    cls = getattr(importlib.import_module("mujoco"), class_name)
    struct = cls.__new__(cls)
    struct.__setstate__(b"".join(state))
    return struct


def _can_take(model: Any, saved: Any) -> bool:
    """Tried on a copy: some fields cannot be written, and another model has other sizes."""
    wanted = saved.__getstate__()
    if len(wanted) != len(present := model.__getstate__()) or wanted == present:
        return bool(wanted == present)
    trial = copy.copy(model)
    _copy_model(trial, saved)
    return bool(trial.__getstate__() == wanted)


def _copy_model(model: Any, saved: Any) -> None:
    for name, new in members(saved):
        *parents, last = name.split(".")
        holder = functools.reduce(getattr, parents, model)
        if isinstance(new, np.ndarray):
            ours = getattr(holder, last)
            if ours.flags.writeable and ours.shape == new.shape:
                ours[...] = new
        elif not is_settings(new) and getattr(type(holder), last).fset:
            setattr(holder, last, new)


def redirect_renderer(renderer: Any, replacements: dict[int, Any]) -> None:
    """Gymnasium's renderer must draw the structs that have replaced the env's old ones."""
    if type(renderer).__name__ == "MujocoRenderer" and id(renderer.data) in replacements:
        renderer.close()
        renderer.model = replacements.get(id(renderer.model), renderer.model)
        renderer.data = replacements[id(renderer.data)]
        renderer.viewer, renderer._viewers = None, {}  # It opens new ones when it next renders.
