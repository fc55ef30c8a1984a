"""How a slot is stored. A rule always computes in at least float32, whatever the storage.

A slot's dtype says how it is stored:

    bfloat16   rounded stochastically
    int8       x = s·sign(c)·(c/127)⁴, with c rounded stochastically and s the row's largest |x|
    any other  rounded to the nearest value

The fourth power spans the eight decades that a row of squared gradients needs, so one code serves
all slots. The scales s are a local slot with the name `<slot>_scale`.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxoptim.core import rounding
from jaxoptim.core.numerics import choose
from jaxoptim.core.sharding import shard_axes

Storage: TypeAlias = Literal["bfloat16", "int8"]

SEED = "rounding_seed"
"""The coefficient that holds each parameter's seed. It is there only if a slot is narrow."""

_LEVELS = 127
_MIN_ROW = 32  # A float32 scale then adds at most one bit to an entry.

ALL_SLOTS = "*"

_requested: contextvars.ContextVar[Mapping[str, str | None]] = contextvars.ContextVar("storage")


@contextlib.contextmanager
def storing_as(dtypes: Mapping[str, str | None]) -> Iterator[None]:
    """Has each `init` inside allocate narrow slots, also inside a plain optax stage.

    Args:
        dtypes: A dtype for some slots, or for `ALL_SLOTS` that have none. None is full precision.
    """
    token = _requested.set({**_requested.get({}), **dtypes})
    try:
        yield
    finally:
        _requested.reset(token)


def is_narrow(array: Any) -> bool:
    """Whether `array` has fewer bits than float32."""
    return jnp.result_type(array).itemsize < 4


def requested_dtype(slot: str, param: Any) -> Any:
    """The dtype that `storing_as` asks for, or None for full precision."""
    dtypes = _requested.get({})
    dtype = dtypes.get(slot, dtypes.get(ALL_SLOTS))
    if dtype is None or jnp.iscomplexobj(param):
        return None
    return jnp.bfloat16 if dtype == "int8" and not _row_axes(jnp.shape(param)) else dtype


def scale_name(slot: str) -> str:
    """The name of the local slot that holds the scales of an int8 slot."""
    return f"{slot}_scale"


def filled(like: Any, value: Any, dtype: Any) -> jax.Array:
    """A slot full of `value`, with the shape and sharding of `like`. int8 also needs `scales`."""
    is_coded = jnp.dtype(dtype) == jnp.int8
    slot = jnp.full_like(like, jnp.sign(value) * _LEVELS if is_coded else value, dtype)
    # Under jit, an automatic mesh shards only what depends on something sharded.
    return jnp.where(False, like.astype(dtype), slot) if isinstance(like, jax.core.Tracer) else slot


def scales(slot: jax.Array, value: Any) -> jax.Array:
    """The scales of an int8 slot that is `filled` with `value`."""
    rows = jnp.max(slot != 0, _row_axes(slot.shape), keepdims=True)
    return rows * jnp.abs(jnp.asarray(value, jnp.float32))


def decoded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """One parameter's slots with their true values, and without the scales."""
    slots = dict(stored)
    for slot in filter(lambda slot: _is_coded(stored, slot), stored):
        slots[slot] = slots.pop(scale_name(slot)) * _level(stored[slot].astype(jnp.float32))
    return slots


def encoded(
    slots: Mapping[str, jax.Array], old: Mapping[str, Any], seed: Any, active: Any = True
) -> dict[str, jax.Array]:
    """The inverse of `decoded`, into the dtypes of `old`.

    Where `active` is False, `slots` must hold the values of `old`, and no bit of that changes.
    """
    stored = {}
    for draw, slot in enumerate(sorted(slots)):
        if _is_coded(old, slot):
            value = slots[slot].astype(jnp.float32)
            scales = _row_maxima(jnp.abs(value), old[scale_name(slot)])
            codes = _quantized(value, scales, seed, draw)
            # Selecting before the cast lets the TPU compiler write all outputs in one pass.
            stored[slot] = choose(active, codes, old[slot]).astype(jnp.int8)
            stored[scale_name(slot)] = choose(active, scales, old[scale_name(slot)])
        elif old[slot].dtype == jnp.bfloat16 and seed is not None:
            stored[slot] = rounding.to_bfloat16(slots[slot], seed, draw)
        else:
            stored[slot] = slots[slot].astype(old[slot].dtype)
    return stored


def _is_coded(stored: Mapping[str, Any], slot: str) -> bool:
    return scale_name(slot) in stored and stored[slot].dtype == jnp.int8


def _row_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The last axes, which share a scale. XLA fuses no block that needs a reshape."""
    starts = (axis for axis in range(len(shape) - 1, 0, -1) if math.prod(shape[axis:]) >= _MIN_ROW)
    return tuple(range(next(starts, len(shape)), len(shape)))


def _row_maxima(x: jax.Array, like: jax.Array) -> jax.Array:
    """The largest entry of each row, in the shape of the scales `like`."""
    maxima = jnp.max(x, tuple(i for i, size in enumerate(like.shape) if size == 1), keepdims=True)
    # In shard_map, the mesh axes that split the slot but not its scales are those that split rows.
    splitting = tuple(axis for axis in shard_axes(x) if axis not in shard_axes(like))
    return jax.lax.pmax(maxima, splitting) if splitting else maxima


def _level(code: jax.Array) -> jax.Array:
    square = jnp.square(code / _LEVELS)
    return jnp.sign(code) * square * square


def _quantized(x: jax.Array, scales: jax.Array, seed: jax.Array, draw: int) -> jax.Array:
    """The codes of `x`, as floats."""
    size = jnp.abs(x) * (1 / jnp.where(scales > 0, scales, 1))
    below = jnp.floor(_LEVELS * jnp.sqrt(jnp.sqrt(size)))
    low, high = _level(below), _level(below + 1)
    threshold = low + rounding.uniform(seed, x.shape, draw) * (high - low)
    code = jnp.where(size > threshold, below + 1, below)
    # Only 0 gets the code 0: a second moment that vanished would make the next update explode.
    return jnp.sign(x) * jnp.clip(code, 1, _LEVELS)
