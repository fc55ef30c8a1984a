"""Stochastic rounding, with noise that needs no key and does not depend on the sharding.

Rounding to the nearest value loses each change that is under half a unit, so a slow average would
never move. Stochastic rounding keeps such changes on average.
"""

import zlib
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

_GOLDEN = np.uint32(0x9E3779B9)


def seeds(names: Iterable[str], steps: jax.Array) -> jax.Array:
    """A seed for each name, given its step count or one count for all."""
    hashes = np.array([zlib.crc32(name.encode()) for name in names], np.uint32)
    return _scrambled(steps.astype(jnp.uint32) * _GOLDEN + hashes)


def uniform(seed: jax.Array, shape: tuple[int, ...], draw: int = 0) -> jax.Array:
    """Random floats between 0 and 1. Each `draw` from one seed gives other values."""
    return (_noise(seed, shape, draw).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-16


def to_bfloat16(x: jax.Array, seed: jax.Array, draw: int = 0) -> jax.Array:
    """One of the two bfloat16 values around `x`, which on average is `x`."""
    x = x.astype(jnp.float32)
    bits = x.view(jnp.uint32) + _noise(seed, x.shape, draw)
    rounded = (bits & np.uint32(0xFFFF0000)).view(jnp.float32)
    # The noise can carry out of a NaN's bits. A bitcast to bfloat16 instead of the cast would
    # keep the TPU compiler from fusing the step into one pass.
    return jnp.where(jnp.isnan(x), x, rounded).astype(jnp.bfloat16)


def _noise(seed: jax.Array, shape: tuple[int, ...], draw: int) -> jax.Array:
    """16 bits of a hash of each entry's index. Two draws share a hash, which XLA computes once."""
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    bits = _scrambled(index + (seed + jnp.uint32(draw // 2) * _GOLDEN))
    return bits & 0xFFFF if draw % 2 else bits >> 16


def _scrambled(x: jax.Array) -> jax.Array:
    """The final mix of MurmurHash3, after which each bit depends on all bits of `x`."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
