"""From torch tensors to JAX arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    """A tensor or number as a NumPy array, which may share the tensor's memory."""
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type of its own.
        return tensor.view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy()


def to_jax(array: np.ndarray[Any, Any], dtype: Any = None, sharding: Any = None) -> jax.Array:
    """`array` on the device. It is copied first, since on a CPU JAX would share torch's memory."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype if dtype is None else dtype)
    return jax.device_put(np.array(array, dtype, order="C"), sharding)
