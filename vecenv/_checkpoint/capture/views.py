"""Arrays and tensors that share memory must share it after a load too. Pickle copies each apart.

So the memory is pickled once, and each array or tensor as a view of it. Sharing that cannot be
rebuilt is found by comparing addresses, and refused.
"""

from __future__ import annotations

import array
import ctypes
import itertools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vecenv._checkpoint.capture import large_arrays, mujoco
from vecenv._checkpoint.capture.in_place import Saving
from vecenv._checkpoint.capture.large_arrays import bytes_of, geometry_of, view_of
from vecenv._data.values import Array, address, owner_of
from vecenv._sharing import is_tensor

BUFFERS = (bytearray, array.array, ctypes.Array)
_NUMPYS_REDUCERS = (np.ndarray.__reduce__, np.ma.MaskedArray.__reduce__)


class Later:
    """Stands for the result of a call that is made when the pickle is loaded."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Views:
    """For one pickle. Some links need what an `earlier` pass over the same values has met."""

    def __init__(
        self, root: Any, structs: list[Any], saving: Saving, earlier: Views | None
    ) -> None:
        self.entries: list[large_arrays.Entry] = []
        self.large_memories: list[Array] = []
        self.pickled_structs: list[Any] = []
        """MuJoCo's, in helper objects. `structs` are those that are attributes of a layer."""
        self._root, self._saving = root, saving
        self._structs = [*structs, *(earlier.pickled_structs if earlier else ())]
        self._fields: list[tuple[Any, str, Any]] | None = None
        self._is_second_pass = earlier is not None
        owners = earlier._owners.values() if earlier else ()
        self._hosts = [owner for owner in owners if not is_tensor(owner.base)]
        self._owners: dict[int, Array] = {}
        self._memories: dict[Any, Any] = {}
        self._left_to_pickle: set[int] = set()
        self._foreign: dict[int, tuple[int, int]] = {}
        """The addresses of the pickled memory that NumPy did not allocate, by its object's `id`."""
        self._has_unlinked_settings = False

    @property
    def needs_another_pass(self) -> bool:
        may_be_in_struct = self._foreign or self._has_unlinked_settings
        return bool(self.pickled_structs and may_be_in_struct) or self.has_unlinked_memory

    @property
    def has_unlinked_memory(self) -> bool:
        if not self._foreign:
            return False
        spans = {key: _span(owner) for key, owner in self._owners.items()} | self._foreign
        pairs = itertools.pairwise(sorted(span for span in spans.values() if span[0] < span[1]))
        return any(second[0] < first[1] for first, second in pairs)

    # Arrays

    def refer(self, value: Array) -> tuple[Any, ...] | None:
        """The key of a plain view of a large array."""
        owner = owner_of(value)
        if owner.nbytes < large_arrays.LARGE_BYTES or value.dtype.hasobject or self._host_of(value):
            return None
        if (memory := bytes_of(owner)) is None:
            return None
        self._note_owner(owner, value)
        entry = large_arrays.entry_for(owner, memory, self._root, self._saving)
        entry["writable"] = entry["writable"] or value.flags.writeable
        if all(entry is not known for known in self.entries):
            self.entries.append(entry)
            self.large_memories.append(memory)
        index = next(at for at, known in enumerate(self.entries) if known is entry)
        return "large array", index, geometry_of(value, address(memory))

    def reduce_array(self, value: Array) -> tuple[Any, ...] | None:
        kind, owner = type(value), owner_of(value)
        if id(value) in self._left_to_pickle or not value.size:
            return None
        if kind is not np.ndarray:
            if kind.__reduce__ not in _NUMPYS_REDUCERS:
                return None
            attributes = {k: v for k, v in getattr(value, "__dict__", {}).items() if k != "_mmap"}
            return as_subclass, (np.ndarray.view(value, np.ndarray), kind, attributes)
        if host := self._host_of(value):
            return view_of, (host[0], geometry_of(value, host[1]))
        self._note_owner(owner, value)
        if owner.dtype.hasobject:
            return self._reduce_objects(value, owner)
        flags = owner.flags
        is_ordinary = type(owner) is np.ndarray and flags.forc and flags.writeable
        if is_ordinary and owner.dtype.isnative:
            if value is owner:
                return None
            return view_of, (owner, geometry_of(value, address(owner)))
        memory = self._once(id(owner), lambda: bytes_of(owner))
        return None if memory is None else (view_of, (memory, geometry_of(value, address(owner))))

    def _reduce_objects(self, value: Array, owner: Array) -> tuple[Any, ...] | None:
        if value is owner:
            return None
        if value.dtype != owner.dtype or not owner.flags.forc:
            raise TypeError("a view of an array of objects in there would become a copy")
        if type(owner) is not np.ndarray:
            owner = self._once(id(owner), lambda: np.ndarray.view(owner, np.ndarray))
        return view_of_objects, (owner, geometry_of(value, address(owner)))

    def reduce_record(self, value: Any) -> tuple[Any, ...] | None:
        """One element of a structured array is a view of it too."""
        if not isinstance(value.base, np.ndarray):
            return None
        return operator.getitem, (np.asarray(value), ())

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        """The one object that is pickled by value for some memory."""
        if key not in self._memories:
            self._memories[key] = make()
            self._left_to_pickle.add(id(self._memories[key]))
        return self._memories[key]

    def _note_owner(self, owner: Array, view: Array) -> None:
        if isinstance(owner.base, bytes | None):
            self._owners[id(owner)] = owner
        elif view.flags.writeable:
            self._owners[id(owner)], self._foreign[id(owner)] = owner, _span(owner)

    def _host_of(self, view: Array) -> tuple[Any, int] | None:
        """The simulator's field, buffer or tensor whose memory this is, and where that starts."""
        base: Any = owner_of(view).base
        if isinstance(base, bytes | None):
            return None
        base = base.obj if isinstance(base, memoryview) else base
        # A buffer may be far larger than its view, so it is stored only if more than that needs it.
        if self._is_second_pass or not view.flags.writeable:
            if isinstance(base, bytearray | array.array):
                return base, address(np.frombuffer(base, np.uint8))
            if is_tensor(base):
                as_array = Later(operator.methodcaller("numpy"), self._memory_of(base))
                return as_array, base.untyped_storage().data_ptr()
        return self._field_at(address(view))

    def _field_at(self, start: int) -> tuple[Any, int] | None:
        for struct, name, field in self._struct_members():
            if isinstance(field, np.ndarray) and 0 <= start - address(field) < field.nbytes:
                return Later(operator.attrgetter(name), struct), address(field)
        return None

    def note_buffer(self, value: Any) -> None:
        if isinstance(value, BUFFERS) and (size := memoryview(value).nbytes):
            start = ctypes.addressof(ctypes.c_char.from_buffer(value))
            self._foreign[id(value)] = start, start + size

    # MuJoCo

    def _struct_members(self) -> list[tuple[Any, str, Any]]:
        if self._fields is None:
            self._fields = [(s, *member) for s in self._structs for member in mujoco.members(s)]
        return self._fields

    def reduce_settings(self, value: Any) -> tuple[Any, ...] | None:
        for struct, name, member in self._struct_members():
            if member is value:
                return operator.attrgetter(name), (struct,)
        self._has_unlinked_settings = True
        return None

    # Tensors

    def reduce_tensor(self, value: Any) -> tuple[Any, ...] | None:
        torch = sys.modules["torch"]
        if id(value) in self._left_to_pickle:
            return None
        if not value.is_leaf:
            return operator.methodcaller("detach"), (value.detach(),)
        if value._backward_hooks:
            raise TypeError("a tensor in there would lose its hooks")
        is_plain = type(value) in (torch.Tensor, torch.nn.Parameter) and value.numel() > 0
        is_encoded = value.is_conj() or value.is_neg() or value.is_quantized
        if not is_plain or is_encoded or value.layout != torch.strided:
            if value.grad is not None:
                raise TypeError("a tensor in there would lose its `grad`")
            return None
        form = value.dtype, tuple(value.shape), value.stride(), value.storage_offset()
        training = type(value) is torch.nn.Parameter, value.requires_grad, value.grad
        return tensor_in, (self._memory_of(value), form, training), vars(value) or None

    def _memory_of(self, tensor: Any) -> Any:
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes(), tensor.device
        return self._once(key, lambda: self._tensor_memory(storage))

    def _tensor_memory(self, storage: Any) -> Any:
        torch = sys.modules["torch"]
        memory = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if memory.is_cpu:
            start, stop = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
            for host in self._hosts:  # As after `torch.from_numpy`.
                low, high = _span(host)
                if low <= start and stop <= high and (flat := bytes_of(host)) is not None:
                    return Later(torch.from_numpy, flat[start - low : stop - low])
            if field := self._field_at(start):
                geometry = (stop - start,), np.uint8, start - field[1], (1,), True
                return Later(torch.from_numpy, Later(view_of, field[0], geometry))
            self._foreign[id(memory)] = start, stop
        return memory


def lies_in(view: Array, array: Array) -> bool:
    """Whether it is a view of that other array's memory, which has no gaps."""
    if view is array or not view.size or owner_of(view) is not owner_of(array):
        return False
    (start, stop), (low, high) = _span(view), _span(array)
    return low <= start and stop <= high and array.flags.forc and not array.dtype.hasobject


def _span(view: Array) -> tuple[int, int]:
    reaches = [
        stride * (length - 1) for stride, length in zip(view.strides, view.shape, strict=True)
    ]
    start = address(view)
    low, high = sum(min(0, reach) for reach in reaches), sum(max(0, reach) for reach in reaches)
    return start + low, start + high + view.itemsize


# What the pickle calls when it is loaded


def as_subclass(plain: Array, kind: type, attributes: dict[str, Any]) -> Array:
    if isinstance(plain, kind):  # The target's own memory map.
        return plain
    view: Array = np.ndarray.view(plain, kind)
    getattr(view, "__dict__", {}).update(attributes)
    return view


def view_of_objects(owner: Array, geometry: large_arrays.Geometry) -> Array:
    shape, _, offset, strides, is_writable = geometry
    from_offset = owner.ravel("K")[offset // owner.itemsize :]
    return np.lib.stride_tricks.as_strided(from_offset, shape, strides, writeable=is_writable)


def tensor_in(memory: Any, form: tuple[Any, ...], training: tuple[Any, ...]) -> Any:
    import torch

    (dtype, shape, stride, offset), (is_parameter, requires_grad, grad) = form, training
    tensor = torch.empty(0, dtype=dtype, device=memory.device)
    tensor.set_(memory.untyped_storage(), offset, shape, stride)
    tensor = torch.nn.Parameter(tensor, False) if is_parameter else tensor
    tensor.requires_grad, tensor.grad = requires_grad, grad
    return tensor
