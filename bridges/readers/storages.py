"""Tensors as views of the bytes of a file."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from bridges.readers.limits import UnreadableError, check_declared
from bridges.readers.pickles import Unpickler
from bridges.readers.placeholders import Placeholder

_STORAGE_TYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Untyped": torch.uint8,
    "Bool": torch.bool,
    "ComplexDouble": torch.complex128,
    "ComplexFloat": torch.complex64,
}


def dtype_of(name: Placeholder) -> torch.dtype:
    """The dtype behind a pickled `torch.float32` or `torch.FloatStorage`."""
    dtype = _STORAGE_TYPES.get(name.class_name.removesuffix("Storage"))
    dtype = dtype or vars(torch).get(name.class_name)
    if not isinstance(dtype, torch.dtype):
        raise UnreadableError(f"holds tensors of the type {name.name}. Save them as floats.")
    return dtype


@dataclasses.dataclass(frozen=True)
class Storage:
    """Elements `start` to `start + length` of the record `key`, on whichever device they were."""

    key: str
    dtype: torch.dtype
    length: int
    start: int = 0


class TensorUnpickler(Unpickler):
    """Reads torch's pickles. Tensors that were one and the same come back as one object.

    Args:
        record: Gives the bytes of a storage by its key, or None to read only the structure.
        size: The size of the file.

    Attributes:
        itemsizes: The bytes an element of each storage that was met.
    """

    def __init__(self, record: Callable[[str], memoryview] | None, size: int) -> None:
        builders: dict[str, Callable[..., Any]] = {
            "_rebuild_tensor": self._tensor,
            "_rebuild_tensor_v2": self._tensor_v2,
            "_rebuild_tensor_v3": self._tensor_v3,
            "_rebuild_sparse_tensor": self._sparse,
            "_rebuild_parameter": _first,
            "_rebuild_parameter_with_state": _first,
            "_rebuild_device_tensor_from_cpu_tensor": _first,
        }
        builders = {f"torch._utils.{name}": builder for name, builder in builders.items()}
        builders["torch._tensor._rebuild_from_type_v2"] = self._subclass
        builders["torch._tensor._rebuild_from_type"] = self._subclass
        builders["torch.serialization._get_layout"] = _first
        super().__init__(builders, self._storage)
        self.itemsizes: dict[str, int] = {}
        self._record, self._size, self._declared = record, size, 0
        self._views: dict[Any, torch.Tensor] = {}

    def _storage(self, reference: Any) -> Any:
        if reference[0] == "module":  # Old files keep the source text of a module's class here.
            return reference[1]
        _, kind, key, _, length, *view = reference
        if not isinstance(key, str) or not isinstance(length, int):
            raise ValueError("a storage has no key or no length")
        dtype = dtype_of(kind)
        self.itemsizes[key] = dtype.itemsize
        if view and view[0] is not None:
            return Storage(key, dtype, int(view[0][2]), int(view[0][1]))
        return Storage(key, dtype, length)

    def _subclass(self, rebuild: Placeholder, kind: Any, arguments: Any, state: Any) -> Any:
        return self.call(rebuild, arguments)

    def _tensor_v2(self, *arguments: Any) -> Any:
        return _flagged(self._tensor(*arguments[:4]), *arguments[6:])

    def _tensor_v3(self, storage: Storage, *arguments: Any) -> Any:
        dtype = dtype_of(arguments[5])
        typed = Storage(storage.key, dtype, storage.length // dtype.itemsize)
        return _flagged(self._tensor(typed, *arguments[:3]), *arguments[6:])

    def _tensor(
        self, storage: Storage, offset: int, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        if self._record is None:
            return None
        if not all(isinstance(n, int) and 0 <= n < 2**63 for n in (offset, *shape, *strides)):
            raise ValueError("a tensor's shape is not made of sizes")
        if 0 in shape:
            return torch.empty(shape, dtype=storage.dtype)
        key = storage, offset, tuple(shape), tuple(strides)
        if key not in self._views:
            itemsize, data = storage.dtype.itemsize, self._record(storage.key)
            self._declare(shape, itemsize)
            extent = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            start = (storage.start + offset) * itemsize
            if offset + extent > storage.length or start + extent * itemsize > len(data):
                raise ValueError(f"a tensor of shape {tuple(shape)} declares more than is stored")
            flat = torch.frombuffer(data, dtype=storage.dtype, count=extent, offset=start)
            self._views[key] = flat.as_strided(shape, strides)
        return self._views[key]

    def _sparse(self, layout: str, parts: Any) -> Any:
        """SGD keeps sparse momentum for an embedding whose gradients are sparse."""
        if self._record is None or layout != "torch.sparse_coo":
            return Placeholder("torch.Tensor", ())
        indices, values, shape = parts[:3]
        self._declare(shape, values.element_size())
        return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)

    def _declare(self, shape: Sequence[int], itemsize: int) -> None:
        self._declared += math.prod(map(int, shape)) * itemsize
        check_declared(self._declared, self._size)


def _first(value: Any, *_: Any) -> Any:
    return value


def _flagged(tensor: Any, flags: Any = None) -> Any:
    """A tensor whose conjugation or negation was still pending when it was saved."""
    if tensor is None or not flags:
        return tensor
    tensor = tensor.conj() if flags.get("conj") else tensor
    return tensor.neg() if flags.get("neg") else tensor
