"""Objects that connect threads or processes, and so must not be copied on the way to a worker."""

from __future__ import annotations

import copyreg
import ctypes
import io
import mmap
import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from vecenv._data.values import owner_of

SHARED_ON_PURPOSE = frozenset(
    """_queue _thread asyncio concurrent logging multiprocessing queue socket subprocess
    threading""".split()  # noqa: SIM905
)
_CTYPES = (ctypes.Array, ctypes.Structure, ctypes._SimpleCData)


def package_of(kind: type) -> str:
    """Some classes that are written in C, such as SWIG's, name no module."""
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def is_tensor(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch"), "Tensor", ()))


def is_shared_on_purpose(value: Any) -> bool:
    """Whether it connects threads or processes, so that a copy would be of no use."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        base: Any = owner_of(value).base
        base = base.obj if type(base) is memoryview else base
        is_mapped = isinstance(base, (mmap.mmap, *_CTYPES)) or is_shared_on_purpose(base)
        return is_mapped and value.flags.writeable and getattr(value, "mode", "") != "c"
    if is_tensor(value):
        torch = sys.modules["torch"]
        # Torch raises if it is asked this about a sparse tensor, or a lazy module's parameter.
        has_storage = value.layout == torch.strided and not torch.nn.parameter.is_lazy(value)
        return bool(value.is_cpu and has_storage and value.is_shared())
    return package_of(kind) in SHARED_ON_PURPOSE or issubclass(kind, _CTYPES)


def is_handle(value: Any) -> bool:
    """Whether `reduce_shared` passes it on as a handle, which can be unpickled only once."""
    return _reducer_of(value) is not None


def reduce_shared(value: Any) -> Any:
    """How `multiprocessing` would pass it on, if it is a pipe, a socket or shared memory."""
    reducer = _reducer_of(value)
    return reducer(value) if reducer else None


def _reducer_of(value: Any) -> Any:
    kind = type(value)
    if kind in copyreg.dispatch_table:
        return None
    if is_shared_on_purpose(value) or _is_shared_storage(value):
        return ForkingPickler(io.BytesIO()).dispatch_table.get(kind)
    return None


def _is_shared_storage(value: Any) -> bool:
    """A storage is the memory of a tensor, which is pickled as a part of it."""
    if package_of(type(value)) != "torch":
        return False
    torch = sys.modules["torch"]
    if type(value) is torch.TypedStorage:
        value = value._untyped_storage
    # Torch calls every CUDA storage shared, although no one has asked to share it.
    return type(value) is torch.UntypedStorage and not value.is_cuda and bool(value.is_shared())
