"""Puts batches and training state on a mesh."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import Tree


def on_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    """`jax.set_mesh`, if there is a mesh."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def place_batch(batch: Tree, mesh: Mesh | None) -> Tree:
    """`batch` as arrays, cut along the mesh's first axis wherever their length allows."""

    def place(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            original, leaf = leaf, np.asarray(leaf)
            if leaf.dtype.kind in "OSU":
                raise TreeError(
                    f"The batch has {original!r:.60} at {jax.tree_util.keystr(path)}, but a jitted "
                    "step takes only numbers. Put a task's name in a key: {'task': labels}."
                )
        if mesh is None or _lies_on(leaf, mesh):
            return leaf
        axis = mesh.axis_names[0]
        divides = leaf.ndim > 0 and len(leaf) % mesh.shape[axis] == 0
        spec = PartitionSpec(axis) if divides else PartitionSpec()
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, batch)


def replicated(leaf: Any, mesh: Mesh | None) -> Any:
    """`leaf` on each device of the mesh, unless it already lies there in some way."""
    if mesh is None or _lies_on(leaf, mesh):
        return leaf
    return jax.device_put(leaf, NamedSharding(mesh, PartitionSpec()))


def private_copy(leaf: Any, mesh: Mesh | None) -> jax.Array:
    """A copy on the mesh that a step may donate, whoever else holds `leaf`."""
    return jnp.array(replicated(leaf, mesh), copy=True)


def _lies_on(leaf: Any, mesh: Mesh) -> bool:
    sharding = getattr(leaf, "sharding", None)
    return isinstance(sharding, NamedSharding) and sharding.mesh == mesh
