"""Gradients for some rows of a table."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxoptim.core.errors import TreeError
from jaxoptim.core.numerics import widened
from jaxoptim.core.sharding import explicit_sharding, on_every_device, replicated

# On a CPU, XLA gathers rows of these widths in blocks of 16 columns twice as fast as all at once.
_SLOW_WIDTHS, _BLOCK = range(17, 80), 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """A gradient leaf for some rows of a table: torch's sparse gradient.

    Plain optax stages would treat the indices as gradients. So in a chain, only jaxoptim's stages
    may come before the optimizer.

    Attributes:
        indices: Integers of any shape, as given to the lookup. The values of a repeated index are
            summed. A negative index counts from the end. An index outside the table is ignored, so
            you can use one as padding.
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
            "plain optax stage may come before the optimizer."
        )
    if jnp.ndim(table) == 0 or values.shape != (*indices.shape, *table.shape[1:]):
        raise TreeError(
            f"The Rows of {name!r} have indices {indices.shape} and values {values.shape}, but "
            f"the table is {jnp.shape(table)}. Values need the shape of table[indices]."
        )


def coalesce(rows: Rows, height: int) -> Rows:
    """The same gradient, flat, with each row once. The padding is zeros at index `height`."""
    indices, values = replicated(rows.indices), replicated(rows.values)
    values = values.reshape(indices.size, *values.shape[indices.ndim :])
    indices = indices.ravel().astype(int)
    indices = jnp.where(indices < 0, indices + height, indices)
    inside = (indices >= 0) & (indices < height)
    unique, positions = _unique(jnp.where(inside, indices, height), height)
    positions = jnp.where(inside, positions, indices.size)
    summed = jax.ops.segment_sum(values.astype(widened(values.dtype)), positions, indices.size)
    return Rows(unique, summed)


def _unique(indices: jax.Array, padding: int) -> tuple[jax.Array, jax.Array]:
    """The sorted distinct indices, padded to the same size, and where each index is among them."""

    def by_argsort(indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.unique(indices, size=indices.size, fill_value=padding, return_inverse=True)

    def by_search(indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        ordered = jnp.sort(indices)
        ranks = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) != 0)
        unique = jnp.full_like(indices, padding).at[ranks].set(ordered)
        return unique, jnp.searchsorted(unique, indices).astype(int)

    # On a CPU, XLA's argsort is several times slower than a plain sort and a binary search.
    return jax.lax.platform_dependent(indices, cpu=by_search, default=by_argsort)


def read_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows at coalesced indices. Padding reads the last row, and is never written back."""
    table = jnp.asarray(table)

    def whole() -> jax.Array:
        return table.at[indices].get(mode="clip", out_sharding=on_every_device(table))

    def in_blocks() -> jax.Array:
        blocks = (slice(start, start + _BLOCK) for start in range(0, table.shape[1], _BLOCK))
        return jnp.concatenate([table.at[indices, each].get(mode="clip") for each in blocks], -1)

    is_sharded = not jax.typeof(table).sharding.mesh.empty
    if table.ndim != 2 or table.shape[1] not in _SLOW_WIDTHS or is_sharded:
        return whole()
    return jax.lax.platform_dependent(cpu=in_blocks, default=whole)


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
