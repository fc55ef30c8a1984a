"""The mesh axes that `shard_state` adds to a parameter's sharding, and how it adds them."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxoptim.core.errors import TreeError
from jaxoptim.core.sharding import (
    axes_by_dimension,
    constrained,
    explicit_sharding,
    is_traced,
    linked,
    placed,
    resharded,
    sharding_on,
)


@dataclasses.dataclass(frozen=True)
class StateAxes:
    """Some axes of a mesh. They are all explicit or all automatic."""

    mesh: Mesh
    names: tuple[str, ...]

    @property
    def are_automatic(self) -> bool:
        return any(name in self.mesh.auto_axes for name in self.names)

    def check(self, name: str, sharding: Any) -> None:
        """Raises if a parameter's sharding is on another mesh."""
        mesh = getattr(sharding, "mesh", None)
        if mesh is None or mesh.empty:
            return
        if mesh.manual_axes:
            raise TreeError(
                f"shard_state got {name!r} inside shard_map, where it cannot shard anything. Take "
                "the step outside shard_map, under jit."
            )
        if (mesh.shape_tuple, mesh.axis_types) != (self.mesh.shape_tuple, self.mesh.axis_types):
            raise TreeError(
                f"{name!r} is on {mesh}, but shard_state was given {self.mesh}. Give it the mesh "
                "that the parameters are on."
            )

    def added_to(
        self, sharding: NamedSharding, shape: Sequence[int], skip: Collection[int] = ()
    ) -> NamedSharding:
        """`sharding` with these axes on the first dimension that they divide, if there is one.

        A dimension that is not sharded yet comes first. Those in `skip` are never used.
        """
        entries = axes_by_dimension(sharding.spec, len(shape))
        new = tuple(name for name in self.names if not any(name in axes for axes in entries))
        for dimension in sorted(range(len(shape)), key=lambda index: bool(entries[index])):
            if dimension not in skip and self._divide(entries[dimension] + new, shape, dimension):
                entries[dimension] += new
                break
        return sharding.update(spec=PartitionSpec(*(axes or None for axes in entries)))

    def split(self, x: Any, skip: Collection[int] = ()) -> jax.Array:
        """`x`, sharded over these axes as well as over its own."""
        shape = jnp.shape(x)
        if not (is_traced(x) and self.are_automatic):
            return placed(x, self.added_to(sharding_on(self.mesh, x), shape, skip))
        fitting = (i for i in range(len(shape)) if self._divide(self.names, shape, i))
        return _split_by_compiler(x, self, tuple(i for i in fitting if i not in skip))

    def fenced(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """`arrays`, behind an operation that does not pass a sharding over these axes on.

        On an automatic mesh, the compiler would otherwise spread the state's sharding to any
        parameter that has no fixed one, such as one in a `scan` or one made in the same jit.
        """
        traced = {name: x for name, x in arrays.items() if is_traced(x)}
        if not (traced and self.are_automatic):
            return dict(arrays)
        whole = PartitionSpec()
        identity = jax.shard_map(
            lambda x: x, mesh=self.mesh, in_specs=whole, out_specs=whole, axis_names={*self.names}
        )
        return {**arrays, **identity(traced)}

    def _divide(self, names: Sequence[str], shape: Sequence[int], dimension: int) -> bool:
        # XLA replicates an empty result whatever its type says, and JAX then cannot read it.
        devices = math.prod(self.mesh.shape[name] for name in names)
        return all(shape) and shape[dimension] % devices == 0


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _split_by_compiler(x: jax.Array, axes: StateAxes, dimensions: tuple[int, ...]) -> jax.Array:
    """Has the compiler put `axes` on one of `dimensions` that `x` does not shard already.

    jit does not show the sharding of `x` on an automatic mesh. So each dimension gets a hint: a
    sharded vector, broadcast and linked to the result. The compiler propagates through a broadcast
    only after it has propagated the sharding of `x`, and it ignores a hint that no longer fits.
    """
    for dimension in reversed(dimensions):  # Of the hints that fit, the last one wins.
        hint = constrained(jnp.zeros(x.shape[dimension], x.dtype), axes.mesh, axes.names)
        hint = jax.lax.broadcast_in_dim(hint, x.shape, (dimension,))
        x = linked(x, resharded(hint, explicit_sharding(x)), axes.mesh)
    return x
