"""Gradients for some rows of a table."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxoptim.core.errors import TreeError
from jaxoptim.core.numerics import widened
from jaxoptim.core.sharding import explicit_sharding, on_every_device, replicated


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A gradient leaf for some rows of a table: torch's sparse gradient.

    Stock optax stages would take the indices for gradients, so in a chain only jaxoptim's own
    stages may stand before the optimizer.

    Attributes:
        indices: Integers of any shape, as given to the lookup. Repeats are summed, negative ones
            count from the end, and those outside the table are ignored, so they serve as padding.
        values: The gradient of `table[indices]`.
    """

    indices: jax.Array
    values: jax.Array

    def to_dense(self, height: int) -> jax.Array:
        """The gradient of the whole table, which has `height` rows."""
        values = replicated(self.values)
        table = jnp.zeros((height, *values.shape[jnp.ndim(self.indices) :]), values.dtype)
        return add_rows(table, self)


def check_rows(name: str, rows: Rows, table: Any) -> None:
    """Raises unless `rows` can be the gradient of `table`, the parameter called `name`."""
    if table is None:
        raise TreeError(f"The gradient of {name!r} is Rows, which needs params. Pass them too.")
    indices, values = jnp.asarray(rows.indices), jnp.asarray(rows.values)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TreeError(
            f"The Rows of {name!r} have {indices.dtype} indices. They must be integers, and no "
            "stock optax stage may stand before the optimizer."
        )
    if jnp.ndim(table) == 0 or values.shape != (*indices.shape, *table.shape[1:]):
        raise TreeError(
            f"The Rows of {name!r} have indices {indices.shape} and values {values.shape}, but "
            f"the table is {jnp.shape(table)}. Values need the shape of table[indices]."
        )


def coalesce(rows: Rows, height: int) -> Rows:
    """The same gradient, flat, with each row once. Spare entries are zeros at index `height`."""
    indices, values = replicated(rows.indices), replicated(rows.values)
    values = values.reshape(indices.size, *values.shape[indices.ndim :])
    indices = indices.ravel().astype(int)
    indices = jnp.where(indices < 0, indices + height, indices)
    inside = (indices >= 0) & (indices < height)
    unique, positions = jnp.unique(
        jnp.where(inside, indices, height),
        size=indices.size,
        fill_value=height,
        return_inverse=True,
    )
    positions = jnp.where(inside, positions, indices.size)
    summed = jax.ops.segment_sum(values.astype(widened(values.dtype)), positions, indices.size)
    return Rows(unique, summed)


def read_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows at coalesced indices. A spare entry reads the last row, and is never written."""
    return jnp.asarray(table).at[indices].get(mode="clip", out_sharding=on_every_device(table))


def write_rows(table: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """`table` with the rows at coalesced indices replaced."""
    rows, sharding = jnp.asarray(table).at[indices], explicit_sharding(table)
    return rows.set(values.astype(table.dtype), mode="drop", out_sharding=sharding)


def add_rows(table: jax.Array, rows: Rows) -> jax.Array:
    """`table` plus `rows`, which need not be coalesced."""
    values, sharding = replicated(rows.values).astype(table.dtype), explicit_sharding(table)
    return table.at[replicated(rows.indices)].add(values, mode="drop", out_sharding=sharding)


def scattered(rows: Rows, like: jax.Array, dtype: Any = None) -> jax.Array:
    """`rows` as a dense table, sharded as `like` is."""
    return add_rows(jnp.zeros_like(like, dtype or jnp.result_type(rows.values)), rows)
