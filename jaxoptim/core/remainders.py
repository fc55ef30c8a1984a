"""A weight as a half-precision number and an 8-bit remainder: three bytes instead of six.

    weight = half + remainder · gap/254

The gap is the distance from `half` to the next larger magnitude of its dtype. All of this is float
arithmetic, which the TPU compiler fuses into the step's one pass. Bit shifts would not be fused.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoptim.core import rounding
from jaxoptim.core.storage import filled

_PARTS = 254  # ±127 then reach the middles between halves, so a weight can always cross one.


def zeros(half: jax.Array) -> jax.Array:
    """The remainder of a weight that is exactly `half`."""
    return filled(half, 0, jnp.int8)


def joined(half: jax.Array, remainder: jax.Array) -> jax.Array:
    """The weight in float32."""
    wide = half.astype(jnp.float32)
    return wide + remainder * (_gap(wide, half.dtype) * (1 / _PARTS))


def split(weight: jax.Array, dtype: Any, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The nearest value of `dtype` and a stochastically rounded remainder, both as float32."""
    gap = _gap(weight, dtype)
    half = jnp.round(weight / gap) * gap  # XLA may drop a cast to half precision and back.
    return half, remainder_of(weight, half, dtype, rounding.uniform(seed, weight.shape))


def remainder_of(weight: jax.Array, half: jax.Array, dtype: Any, offset: Any = 0.5) -> jax.Array:
    """The remainder as float32. It is rounded down after adding `offset`."""
    parts = (weight - half) / _gap(half, dtype) * _PARTS
    return jnp.clip(jnp.floor(parts + offset), -127, 127)


def _gap(x: jax.Array, dtype: Any) -> jax.Array:
    kind = jnp.finfo(dtype)
    power_of_two = (x.view(jnp.uint32) & np.uint32(0x7F800000)).view(jnp.float32)
    # Subnormals are evenly spaced, and XLA would flush a much smaller part to zero.
    lowest = max(float(kind.tiny), 2.0**-100)
    return jnp.clip(power_of_two, lowest, 2.0**127) * float(kind.eps)
