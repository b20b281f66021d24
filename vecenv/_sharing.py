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
        return bool(value.is_cpu and not value.is_sparse and value.is_shared())
    return package_of(kind) in SHARED_ON_PURPOSE or issubclass(kind, _CTYPES)


def reduce_shared(value: Any) -> Any:
    """How `multiprocessing` would pass it on, if it is a pipe, a socket or shared memory."""
    kind = type(value)
    if package_of(kind) == "torch":
        is_storage = kind is sys.modules["torch"].UntypedStorage
        if not (is_tensor(value) or is_storage or kind.__name__ == "TypedStorage"):
            return None
        is_shared = (
            is_shared_on_purpose(value)
            if is_tensor(value)
            else ((value if is_storage else value._untyped_storage).is_shared())
        )
        if not is_shared:
            return None
    elif not is_shared_on_purpose(value) or kind in copyreg.dispatch_table:
        return None
    reducer = ForkingPickler(io.BytesIO()).dispatch_table.get(kind)
    return reducer and reducer(value)
