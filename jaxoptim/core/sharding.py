"""Reads and sets shardings on automatic and explicit meshes, and inside `shard_map`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxoptim.core import compat


def explicit_sharding(x: Any) -> NamedSharding | None:
    """The sharding that is part of `x`'s type, if `x` is on a mesh with explicit axes."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def on_every_device(like: Any) -> NamedSharding | None:
    """The replicated sharding on the explicit mesh of `like`, if it has one."""
    sharding = explicit_sharding(like)
    return None if sharding is None else NamedSharding(sharding.mesh, PartitionSpec())


def resharded(x: Any, sharding: NamedSharding | None) -> jax.Array:
    """`x` with this explicit sharding, or unchanged if the sharding is None."""
    return jnp.asarray(x) if sharding is None else compat.reshard(x, sharding)


def replicated(x: Any) -> jax.Array:
    """`x`, replicated if it is on an explicit mesh."""
    return resharded(x, on_every_device(x))


def shard_axes(x: Any) -> tuple[str, ...]:
    """Inside `shard_map`, the mesh axes along which other devices hold other parts of `x`."""
    return tuple(sorted(compat.varying_axes(x)))


def across_shards(collective: Callable[..., Any], partial: jax.Array) -> jax.Array:
    """One shard's result, combined with the other shards' by a collective such as `psum`."""
    axes = shard_axes(partial)
    return collective(partial, axes) if axes else partial


def whole_sum(x: jax.Array) -> jax.Array:
    """The sum of all entries, including those of other shards."""
    return across_shards(jax.lax.psum, jnp.sum(x))


def whole_size(x: jax.Array) -> int:
    """The number of entries, including those of other shards."""
    return x.size * jax.lax.axis_size(shard_axes(x))


def sharding_on(mesh: Mesh, x: Any) -> NamedSharding:
    """What is known of `x`'s sharding on `mesh`. Under jit, that is only its explicit axes."""
    sharding = jax.typeof(x).sharding if is_traced(x) else getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return NamedSharding(mesh, PartitionSpec())
    return sharding if sharding.mesh == mesh else NamedSharding(mesh, sharding.spec)


def is_traced(x: Any) -> bool:
    """Whether `x` is an argument or a result in a function that JAX is tracing."""
    return isinstance(x, jax.core.Tracer)


def axes_by_dimension(spec: PartitionSpec, ndim: int) -> list[tuple[str, ...]]:
    """The mesh axes that shard each dimension, from major to minor."""
    return [tuple(jax.tree.leaves(entry)) for entry in (*spec, *[None] * (ndim - len(spec)))]


def placed(x: Any, sharding: NamedSharding) -> jax.Array:
    """`x` with this sharding, inside or outside jit, on any kind of mesh."""
    if not is_traced(x):
        return jax.device_put(x, sharding)

    def only(names: tuple[str, ...]) -> NamedSharding:
        entries = axes_by_dimension(sharding.spec, x.ndim)
        kept = (tuple(axis for axis in axes if axis in names) or None for axes in entries)
        return sharding.update(spec=PartitionSpec(*kept))

    mesh = sharding.mesh
    x = compat.reshard(x, only(mesh.explicit_axes)) if mesh.explicit_axes else x
    return jax.lax.with_sharding_constraint(x, only(mesh.auto_axes)) if mesh.auto_axes else x


def sharded_like(x: Any, like: Any, mesh: Mesh) -> jax.Array:
    """`x` with the sharding of `like`, even where only the compiler will know that sharding."""
    sharding = sharding_on(mesh, like)
    if not is_traced(like):
        return placed(x, sharding)
    # On an explicit mesh, the link keeps jit from dropping the arguments that name its devices.
    return linked(compat.reshard(x, sharding) if mesh.explicit_axes else x, like, mesh)


def linked(x: jax.Array, other: jax.Array, mesh: Any) -> jax.Array:
    """`x`, to which the compiler propagates the automatic sharding of `other`. It costs nothing.

    The constraint hides the constant until shardings are decided. Only then can the compiler see
    that the result is `x`. JAX's `shard_alike` would tie together all of its uses with one shape.
    """
    never = constrained(jnp.asarray(False), mesh) if mesh.auto_axes else False
    return jnp.where(never, other if other.dtype == x.dtype else other.astype(x.dtype), x)


def constrained(x: jax.Array, mesh: Any, *leading: Any) -> jax.Array:
    """`x` with these automatic axes on its first dimensions. The compiler shards the others."""
    rest = [PartitionSpec.UNCONSTRAINED] * (x.ndim - len(leading))
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*leading, *rest)))
