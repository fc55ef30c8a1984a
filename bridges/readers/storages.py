"""Tensors as views of the bytes of a file."""

import dataclasses
import math
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from bridges.description import tensors
from bridges.description.tensors import Array, Index, Shape, Span, Tensor
from bridges.readers.limits import DamageError, check_declared, is_plausible, reading
from bridges.readers.pickles import Unpickler
from bridges.readers.placeholders import Placeholder, opaque_tensor
from bridges.readers.records import Record, is_shared

_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
}
_OPAQUE = {"qtensor": "quantized", "meta_tensor_no_storage": "meta", "nested_tensor": "nested"}
_TEXT_REFERENCE = re.compile(r"\('storage', <class '(\S+)'>, '(\w+)', '(\S+)', (\d+)(?:, None)?\)")


def dtype_of(name: Placeholder) -> torch.dtype | None:
    """Returns the dtype for a pickled `torch.float32` or `torch.FloatStorage`, if torch has it."""
    kind = name.class_name.removesuffix("Storage")
    dtype = _STORAGE_TYPES.get(kind) or vars(torch).get(kind.lower())
    return dtype if isinstance(dtype, torch.dtype) else None


def stored_tensor(
    record: Record, start: int, dtype: torch.dtype, shape: Shape, strides: Shape
) -> Tensor | torch.Tensor | Placeholder:
    """Returns the tensor that begins at byte `start` of a record. `strides` count entries."""
    if (numpy_dtype := tensors.numpy_dtype(dtype)) is None:
        return opaque_tensor(str(dtype))
    steps = [stride * dtype.itemsize for stride in strides]

    def span(box: Sequence[range]) -> Span:
        first = start + sum(axis.start * step for axis, step in zip(box, steps, strict=True))
        extent = sum((len(axis) - 1) * step for axis, step in zip(box, steps, strict=True))
        return Span(record, first, first + extent + dtype.itemsize)

    def read(index: Index = ...) -> Array:
        box = tensors.box_of(index, shape)
        lengths = [len(axis) for axis in box]
        if 0 in lengths:
            return np.empty(lengths, numpy_dtype)
        _, first, stop = span(box)
        with reading(record.file.path):
            array: Array = np.ndarray(lengths, numpy_dtype, record.read(first, stop), 0, steps)
            if is_shared():  # Do not keep the entries in between, which are for other hosts.
                array = array.copy()
                record.release(first, stop)
            else:  # Without this, the mapped pages of the whole file would stay in memory.
                weakref.finalize(array, record.release, first, stop)
        return array

    whole = None if 0 in shape else span(tensors.box_of(..., shape))
    if whole and whole.stop > record.size:
        raise DamageError(f"a tensor of shape {shape} declares more than is stored")
    return _eager_if_scalar(Tensor(shape, numpy_dtype, read, whole))


def _eager_if_scalar(tensor: Tensor) -> Tensor | torch.Tensor:
    """Reads a one-element tensor now. It may be a count or a setting, which torch must accept."""
    return tensors.to_tensor(np.array(tensor.read())) if tensor.size == 1 else tensor


@dataclasses.dataclass(frozen=True)
class Storage:
    """The record `key`, starting at element `start`. The original device is ignored."""

    key: str
    dtype: torch.dtype | None
    start: int = 0


class TensorUnpickler(Unpickler):
    """Reads torch's pickles. Identical views of a storage become one object.

    Args:
        record: A function from a storage's key to its record, or None to read only the structure.
        size: The size of the file.

    Attributes:
        itemsizes: The size of one element in bytes, for each storage that was found.
    """

    def __init__(self, record: Callable[[str], Record] | None, size: int) -> None:
        builders: dict[str, Callable[..., Any]] = {
            "tensor": self._tensor,
            "tensor_v2": lambda *arguments: self._tensor(*arguments[:4], *arguments[6:]),
            "tensor_v3": self._tensor_v3,
            "sparse_tensor": self._sparse,
            "parameter": _first,
            "parameter_with_state": _first,
            "device_tensor_from_cpu_tensor": _first,
            "wrapper_subclass": lambda kind, *_: opaque_tensor(kind.name),
            **{name: lambda *_, kind=kind: opaque_tensor(kind) for name, kind in _OPAQUE.items()},
        }
        builders = {f"torch._utils._rebuild_{name}": builder for name, builder in builders.items()}
        builders["torch._tensor._rebuild_from_type_v2"] = self._subclass
        builders["torch._tensor._rebuild_from_type"] = self._subclass
        builders["torch.serialization._get_layout"] = _first
        super().__init__(builders, self._storage)
        self.itemsizes: dict[str, int] = {}
        self._record, self._size, self._declared = record, size, 0
        self._views: dict[Any, Any] = {}

    def _storage(self, reference: Any) -> Any:
        if isinstance(reference, str) and (parts := _TEXT_REFERENCE.fullmatch(reference)):
            reference = "storage", Placeholder(parts[1]), *parts.groups()[1:]  # Protocol 0.
        if reference[0] == "module":  # Old files keep the source text of a module's class here.
            return reference[1]
        _, kind, key, _, _, *view = reference
        if dtype := dtype_of(kind):
            self.itemsizes[key] = dtype.itemsize
        return Storage(key, dtype, int(view[0][1]) if view and view[0] is not None else 0)

    def _subclass(self, rebuild: Placeholder, kind: Any, arguments: Any, state: Any) -> Any:
        tensor = self.call(rebuild, arguments)
        if isinstance(tensor, Placeholder):  # Its attributes may be enough to decode it.
            tensor.state = state
        return tensor

    def _tensor_v3(self, storage: Storage, *arguments: Any) -> Any:
        if (dtype := dtype_of(arguments[5])) is None:
            return opaque_tensor(arguments[5].name)
        return self._tensor(Storage(storage.key, dtype), *arguments[:3], *arguments[6:])

    def _tensor(
        self, storage: Storage, offset: int, shape: Shape, strides: Shape, flags: Any = None
    ) -> Any:
        if self._record is None or storage.dtype is None:
            return opaque_tensor("of an unknown dtype")
        if not all(isinstance(n, int) and 0 <= n < 2**63 for n in (offset, *shape, *strides)):
            raise DamageError("a tensor has an invalid shape, offset or stride")
        key = storage, offset, (shape := tuple(shape)), (strides := tuple(strides))
        if key not in self._views or 0 in shape:
            self._declared += math.prod(shape) * storage.dtype.itemsize
            check_declared(self._declared, self._size)
            start = (storage.start + offset) * storage.dtype.itemsize
            record = self._record(storage.key)
            self._views[key] = stored_tensor(record, start, storage.dtype, shape, strides)
        tensor = self._views[key]
        # A conjugation or a negation may have been pending when the tensor was saved.
        for flag, function in (("conj", np.conj), ("neg", np.negative)):
            if flags and flags.get(flag) and tensors.is_tensor(tensor):
                tensor = _mapped(function, tensors.as_tensor(tensor))
        return tensor

    def _sparse(self, layout: str, parts: Any) -> Any:
        """Reads a sparse tensor. SGD keeps sparse momentum if the gradients are sparse."""
        if layout != "torch.sparse_coo" or not all(map(tensors.is_tensor, parts[:2])):
            return opaque_tensor("sparse")
        (indices, values), shape = map(tensors.as_tensor, parts[:2]), tuple(map(int, parts[2]))
        declared = self._declared + math.prod(shape) * values.dtype.itemsize
        if not is_plausible(declared, self._size):
            return opaque_tensor("sparse")
        self._declared, where = declared, indices.read()
        if ((where < 0) | (shape[: len(where)] <= where.T).T).any():
            raise DamageError("a sparse tensor has entries outside its shape")

        def read(index: Index = ...) -> Array:
            dense = np.zeros((1, *shape), values.dtype)  # The extra axis is for a scalar.
            np.add.at(dense, (np.zeros(where.shape[1], int), *where), values.read())
            return dense.reshape(shape)[index]

        return _eager_if_scalar(Tensor(shape, values.dtype, read))


def _first(value: Any, *_: Any) -> Any:
    return value


def _mapped(function: Callable[[Array], Array], tensor: Tensor) -> Tensor | torch.Tensor:
    def read(index: Index = ...) -> Array:
        return function(tensor.read(index))

    return _eager_if_scalar(Tensor(tensor.shape, tensor.dtype, read))
