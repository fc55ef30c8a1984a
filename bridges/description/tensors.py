"""Lazy tensors, and the functions that copy data between torch, NumPy and JAX."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxoptim.core.errors import MigrationError
from jaxoptim.training.devices import put

Array: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[slice, ...] | EllipsisType
Box: TypeAlias = tuple[range, ...]

_ALIGNMENT = 64  # XLA's CPU back end reuses a buffer with this alignment, and copies any other.
_BAND = 2**20  # The number of entries that are compared at once.
_BORROWING = contextvars.ContextVar("borrowing", default=False)
_NUMPY_DTYPES = frozenset(np.dtype(code).name for code in "?bhiqBHIQefdFD")


class Reader(Protocol):
    def __call__(self, index: Index = ..., /) -> Array: ...


class Span(NamedTuple):
    """The range of bytes that a tensor occupies in a storage."""

    storage: Hashable
    start: int
    stop: int


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor in a file or in torch's memory.

    Attributes:
        shape: Its shape.
        dtype: Its dtype.
        read: Returns the whole tensor or a block of it, as an array that must not be changed.
        span: Its bytes in a storage, if other tensors may share that storage.
    """

    shape: Shape
    dtype: np.dtype[Any]
    read: Reader = dataclasses.field(repr=False)
    span: Span | None = dataclasses.field(default=None, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_inexact(self) -> bool:
        """Whether it holds floats or complex numbers, and so could be trained."""
        return jnp.issubdtype(self.dtype, jnp.inexact)

    def item(self) -> Any:
        """Returns the only entry as a Python number."""
        return self.read().item()

    def first(self, count: int = 1) -> Array:
        """Returns up to `count` entries from the start of the first row."""
        row = (*[slice(1)] * (self.ndim - 1), slice(count))
        return self.read(row if self.ndim else ...).reshape(-1)

    def equals(self, other: "Tensor") -> bool:
        if self is other or self.shape != other.shape:
            return self is other
        bands: list[Index] = [...]
        if self.size > _BAND:
            rows = max(_BAND // math.prod(self.shape[1:]), 1)
            bands = [(slice(start, start + rows),) for start in range(0, self.shape[0], rows)]
        return all(np.array_equal(self.read(band), other.read(band)) for band in bands)

    def reshape(self, shape: Shape) -> "Tensor":
        if shape == self.shape:
            return self
        return Tensor(shape, self.dtype, lambda index=...: self.read().reshape(shape)[index])

    def piece(self, start: int, shape: Shape) -> "Tensor":
        """Returns a tensor of this shape, made from this vector's entries from `start` on."""

        def read(index: Index = ...) -> Array:
            rows, *rest = box_of(index, shape) or (range(1),)
            row = math.prod(shape[1:])
            entries = self.read((slice(start + rows.start * row, start + rows.stop * row),))
            if not shape:
                return entries.reshape(())
            block = entries.reshape(len(rows), *shape[1:])
            return block[(slice(None), *(slice(axis.start, axis.stop) for axis in rest))]

        return Tensor(shape, self.dtype, read)


def box_of(index: Index | None, shape: Shape) -> Box:
    """Returns the range that an index selects on each axis. Its slices must have no step."""
    slices = index if isinstance(index, tuple) else ()
    slices = (*slices, *[slice(None)] * (len(shape) - len(slices)))
    return tuple(range(length)[part] for length, part in zip(shape, slices, strict=True))


def within(part: Sequence[range], whole: Sequence[range]) -> tuple[slice, ...]:
    """Returns the index of the box `part` in an array that holds the larger box `whole`."""
    pairs = zip(part, whole, strict=True)
    return tuple(slice(own.start - outer.start, own.stop - outer.start) for own, outer in pairs)


def is_tensor(value: Any) -> bool:
    """Whether the value is a torch tensor or a `Tensor`."""
    return isinstance(value, Tensor | torch.Tensor)


def as_tensor(value: Any) -> Tensor:
    """Wraps a torch tensor, an array or a number in a `Tensor`, without a copy."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, torch.Tensor):
        array = np.asarray(value)
        return Tensor(array.shape, array.dtype, lambda index=...: array[index])
    if (dtype := numpy_dtype(value.dtype)) is None:
        raise _unsupported(value)
    shape = tuple(value.shape)
    if type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
        return Tensor(shape, dtype, lambda index=...: to_numpy(value.detach()[index]), _span(value))
    whole: Callable[[], Array] = functools.partial(to_numpy, value)
    if hasattr(value, "full_tensor"):
        # All ranks must gather a DTensor together. So gather it only once, even if the ranks read
        # different blocks.
        whole = functools.cache(whole)
    return Tensor(shape, dtype, lambda index=...: whole()[index])


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    """Returns the NumPy dtype for a torch dtype, or None if the bridge does not support it."""
    name = str(dtype).removeprefix("torch.")
    return jnp.dtype(name) if name == "bfloat16" or name in _NUMPY_DTYPES else None


def _span(tensor: torch.Tensor) -> Span | None:
    if tensor.is_meta or not tensor.numel():
        return None
    extent = 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return Span(tensor.device, start, start + extent * tensor.element_size())


def plain(value: Any) -> Any:
    """Converts a setting or a count to Python numbers. Any sequence becomes a tuple."""
    if is_tensor(value) or isinstance(value, np.ndarray | np.generic):
        array = to_numpy(value)
        return array.item() if array.size == 1 else plain(array.tolist())
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(plain(item) for item in value)
    return value


def to_numpy(value: Any) -> Array:
    """Converts a tensor or a number to a NumPy array, which may share the tensor's memory."""
    if isinstance(value, Tensor):
        return value.read()
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach()
    if hasattr(tensor, "full_tensor"):  # A DTensor. Each rank must make this call.
        tensor = tensor.full_tensor()
    tensor = tensor.cpu().to_dense().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:  # NumPy has no built-in bfloat16.
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    try:
        return tensor.numpy()
    except TypeError:
        raise _unsupported(tensor) from None


def _unsupported(tensor: torch.Tensor) -> MigrationError:
    return MigrationError(
        f"A tensor of shape {tuple(tensor.shape)} is {tensor.dtype}, which cannot be carried "
        "over. Convert it to float32, bfloat16 or float16 in torch."
    )


def to_tensor(array: Array) -> torch.Tensor:
    """Converts an array to a CPU tensor. They share memory if the array is writable."""
    array = np.require(array, requirements="W")
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@contextlib.contextmanager
def borrowing() -> Iterator[None]:
    """Lets `to_jax` skip its copy. Use it for tensors that never change, as in a mapped file."""
    token = _BORROWING.set(True)
    try:
        yield
    finally:
        _BORROWING.reset(token)


def to_jax(
    array: Array,
    dtype: Any = None,
    sharding: Any = None,
    shape: Shape | None = None,
    name: str = "",
) -> jax.Array:
    """Copies `array` once on the host, reshapes it if needed, and puts it on the device.

    Without the copy, JAX would share torch's memory on a CPU.
    """
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype))
    host = array
    if not (_BORROWING.get() and array.dtype == dtype and array.flags.c_contiguous):
        copy_exactly(host := _aligned_empty(array.shape, dtype), array, name)
    # Wait, so that host copies do not accumulate during a slow transfer.
    return put(host if shape is None else host.reshape(shape), sharding).block_until_ready()


def copy_exactly(target: Array, array: Array, name: str) -> None:
    """Copies `array` into `target`. Floats may be rounded, but any other change is an error."""
    with np.errstate(invalid="ignore"):
        np.copyto(target, array, casting="unsafe")
    dtypes = array.dtype, target.dtype
    if dtypes[0] == dtypes[1] or all(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes):
        return
    # Casting back would hide an overflow between signed and unsigned types, so compare signs too.
    if (
        changed := array[(target.astype(array.dtype) != array) | ((target < 0) != (array < 0))]
    ).size:
        remedy = f"Give it the dtype {array.dtype} in the Flax model, if there is one"
        if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
            remedy += ", and turn on 64-bit types with JAX_ENABLE_X64=1 in the environment"
        raise MigrationError(
            f"{repr(name) if name else 'A tensor'} holds {changed[0]} as {array.dtype}, which "
            f"does not fit {target.dtype} in JAX. {remedy}."
        )


def _aligned_empty(shape: Shape, dtype: np.dtype[Any]) -> Array:
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)
