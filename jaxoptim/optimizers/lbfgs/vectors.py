"""Vector operations on a tree of arrays. The tree is not flattened, so it keeps its sharding."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp

from jaxoptim.core.sharding import across_shards, whole_sum

Vector: TypeAlias = dict[str, jax.Array]
_Tree = TypeVar("_Tree")


def dot(a: Vector, b: Vector) -> jax.Array:
    """The inner product. As in torch, a complex number counts as two real numbers."""
    return jnp.stack([whole_sum((a[name].conj() * b[name]).real) for name in a]).sum()


def scale(factor: Any, a: Vector) -> Vector:
    return {name: (factor * x).astype(x.dtype) for name, x in a.items()}


def add(a: Vector, factor: Any, b: Vector) -> Vector:
    """a + factor·b."""
    return {name: (x + factor * b[name]).astype(x.dtype) for name, x in a.items()}


def max_abs(a: Vector) -> jax.Array:
    return _over_magnitudes(lambda x: across_shards(jax.lax.pmax, jnp.max(x, initial=0)), a)


def sum_abs(a: Vector) -> jax.Array:
    return _over_magnitudes(whole_sum, a)


def _over_magnitudes(reduce: Callable[[jax.Array], jax.Array], a: Vector) -> jax.Array:
    parts = [p for x in a.values() for p in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    return reduce(jnp.stack([reduce(jnp.abs(part)) for part in parts]))


def select(condition: Any, if_true: _Tree, if_false: _Tree) -> _Tree:
    """`jnp.where` over two trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
