"""From torch tensors to JAX arrays, and back."""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxoptim.core.errors import MigrationError

Array: TypeAlias = np.ndarray[Any, Any]

_ALIGNMENT = 64  # XLA's CPU back end adopts a buffer that is aligned so, and copies any other.
_BORROWING = contextvars.ContextVar("borrowing", default=False)


@contextlib.contextmanager
def borrowing() -> Iterator[None]:
    """Lets `to_jax` share memory with tensors that nothing will write to, such as a mapped file."""
    token = _BORROWING.set(True)
    try:
        yield
    finally:
        _BORROWING.reset(token)


def to_numpy(value: Any) -> Array:
    """A tensor or number as a NumPy array, which may share the tensor's memory."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own.
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    try:
        return tensor.numpy()
    except TypeError:
        raise MigrationError(
            f"A tensor of shape {tuple(tensor.shape)} is {tensor.dtype}, which cannot be carried "
            "over. Convert it to float32, bfloat16 or float16 in torch."
        ) from None


def to_jax(
    array: Array, dtype: Any = None, sharding: Any = None, shape: tuple[int, ...] | None = None
) -> jax.Array:
    """`array` on the device, reshaped if need be, by way of one copy on the host.

    The copy is needed, since on a CPU JAX would share torch's memory.
    """
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype))
    shareable = _BORROWING.get() and array.dtype == dtype and array.flags.c_contiguous
    host = array if shareable else _aligned_copy(array, dtype)
    # Waiting keeps host copies from piling up behind a slow transfer.
    on_device = jax.device_put(host if shape is None else host.reshape(shape), sharding)
    return on_device.block_until_ready()


def _aligned_copy(array: Array, dtype: np.dtype[Any]) -> Array:
    size = math.prod(array.shape) * dtype.itemsize
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    copy = room[start : start + size].view(dtype).reshape(array.shape)
    np.copyto(copy, array, casting="unsafe")
    return copy


def to_tensor(array: Array) -> torch.Tensor:
    """A CPU tensor that shares the memory of a writable array."""
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
