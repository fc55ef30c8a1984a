"""Applies a function that needs whole arrays to sharded ones, without repeating it on each device.

1. Arrays of one shape are stacked. The stack is padded to a multiple of the number of devices.
2. All-to-alls move the mesh axes from the arrays' dimensions to the stack's first dimension.
3. Each device applies the function to the whole arrays that it now holds.
4. All-to-alls move the axes back.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxoptim.core.sharding import (
    axes_by_dimension,
    constrained,
    explicit_sharding,
    is_traced,
    linked,
    resharded,
)

_Function: TypeAlias = Callable[[jax.Array, Any], jax.Array]


def map_whole(
    function: _Function, arrays: Mapping[str, jax.Array], settings: Any
) -> dict[str, jax.Array]:
    """`function(x, settings)` for each array x. Each result has the sharding of its array.

    The function must keep shape and dtype. It must get all other traced values as `settings`,
    because `shard_map` cannot close over them.
    """
    groups = collections.defaultdict(list)
    for name, x in arrays.items():
        groups[x.shape, x.dtype, _working_axes(x)].append(name)
    results: dict[str, jax.Array] = {}
    for (*_, axes), names in groups.items():
        members = [arrays[name] for name in names]
        if axes:
            mapped = _shared(jax.vmap(function, (0, None)), members, settings, axes)
        else:
            mapped = [function(x, settings) for x in members]
        results.update(zip(names, mapped, strict=True))
    return results


def _working_axes(x: jax.Array) -> tuple[str, ...]:
    """The explicit mesh axes that shard `x`, or else all axes of an automatic mesh."""
    sharding = jax.typeof(x).sharding
    mesh, used = sharding.mesh, jax.tree.leaves(tuple(sharding.spec))
    if mesh.are_all_axes_auto and is_traced(x):  # jit hides its sharding.
        used = mesh.axis_names
    return tuple(axis for axis in mesh.axis_names if axis in used and mesh.shape[axis] > 1)


def _shared(
    function: _Function, arrays: list[jax.Array], settings: Any, axes: Sequence[str]
) -> list[jax.Array]:
    mesh, sharding = jax.typeof(arrays[0]).sharding.mesh, explicit_sharding(arrays[0])
    padding = -len(arrays) % math.prod(mesh.shape[axis] for axis in axes)
    members = [resharded(x, sharding) for x in arrays]
    stack = jnp.stack(members + members[:1] * padding)
    if sharding is None:
        stack = _on_automatic_mesh(function, stack, settings, mesh, axes)
    else:
        stack = _on_explicit_mesh(function, stack, settings, mesh)
    pairs = zip(jnp.unstack(stack), arrays, strict=False)
    return [resharded(result, explicit_sharding(x)) for result, x in pairs]


def _on_explicit_mesh(function: _Function, stack: jax.Array, settings: Any, mesh: Any) -> jax.Array:
    spec = jax.typeof(stack).sharding.spec
    moves = [(i, axes) for i, axes in enumerate(axes_by_dimension(spec, stack.ndim)) if axes]

    def on_device(x: jax.Array, settings: Any) -> jax.Array:
        for dimension, axes in moves:
            x = jax.lax.all_to_all(x, axes, 0, dimension, tiled=True)
        x = function(x, settings)
        for dimension, axes in reversed(moves):
            x = jax.lax.all_to_all(x, axes, dimension, 0, tiled=True)
        return x

    manual, specs = set(mesh.explicit_axes), (spec, PartitionSpec())
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=spec, axis_names=manual)
    return mapped(stack, settings)


def _on_automatic_mesh(
    function: _Function, stack: jax.Array, settings: Any, mesh: Any, axes: Sequence[str]
) -> jax.Array:
    """Moves one axis at a time, minor first. Asked to move two at once, XLA gathers the stack."""
    order, before = tuple(reversed(axes)), []
    for count in range(len(order)):
        before.append(constrained(stack, mesh, order[:count] or None))
        stack = linked(before[-1], before[-1], mesh)  # XLA merges two constraints in a row.
    specs = PartitionSpec(order), PartitionSpec()
    stack = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])(stack, settings)
    for count in reversed(range(len(order))):
        stack = linked(constrained(stack, mesh, order[:count] or None), before[count], mesh)
    return stack
