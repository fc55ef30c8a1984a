"""Puts batches and training state on a mesh."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jaxoptim.core import compat
from jaxoptim.core.errors import TreeError
from jaxoptim.core.names import Tree, map_named, named_leaves
from jaxoptim.core.views import shape_at, sharding_at, with_views


def on_mesh(mesh: Mesh | None) -> contextlib.AbstractContextManager[Any]:
    """`jax.set_mesh`, if there is a mesh."""
    return contextlib.nullcontext() if mesh is None else jax.set_mesh(mesh)


def shardings_of(tree: Tree) -> dict[str, NamedSharding]:
    """The shardings of the leaves that are on a mesh. An abstract mesh means the current one."""
    shardings = {}
    for name, leaf in named_leaves(tree).items():
        sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
        if isinstance(sharding, NamedSharding):
            mesh = sharding.mesh if isinstance(sharding.mesh, Mesh) else compat.get_mesh()
            if not mesh.empty:
                shardings[name] = sharding.update(mesh=mesh)
    return shardings


def spread(tree: Tree, shardings: dict[str, NamedSharding], shapes: dict[str, Any]) -> Tree:
    """`tree` on the mesh of the variables' `shardings`. A full-size slot follows its variable."""
    mesh = mesh_of(shardings)
    shardings = with_views(shardings, tree, sharding_at)
    shapes = with_views(shapes, tree, lambda _, index: shape_at(index))

    def place(path: str, leaf: Any) -> Any:
        keys = path.split(".")
        endings = (".".join(keys[start:]) for start in range(len(keys)))
        owner = next((name for name in endings if name in shapes), "")
        if owner in shardings and shapes[owner] == jnp.shape(leaf) and not _is_on(leaf, mesh):
            return put(leaf, shardings[owner])
        return replicated(leaf, mesh)

    return tree if mesh is None else map_named(place, tree)


def mesh_of(shardings: dict[str, NamedSharding]) -> Any:
    """The mesh of the first of `shardings`, or None."""
    return next((sharding.mesh for sharding in shardings.values()), None)


def place_batch(batch: Tree, mesh: Mesh | None) -> Tree:
    """`batch` as arrays, sharded over the mesh's first axis if that axis divides their length.

    With several processes, each passes the whole batch and keeps only its own devices' rows.
    """

    def place(path: Any, leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array):
            original, leaf = leaf, np.asarray(leaf)
            if leaf.dtype.kind in "OSU":
                raise TreeError(
                    f"The batch has {original!r:.60} at {jax.tree_util.keystr(path)}, but a jitted "
                    "step takes only numbers. Put a task's name in a key: {'task': labels}."
                )
        if mesh is None or _is_on(leaf, mesh):
            return leaf
        axis = mesh.axis_names[0]
        divides = leaf.ndim > 0 and len(leaf) % mesh.shape[axis] == 0
        spec = PartitionSpec(axis) if divides else PartitionSpec()
        return put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map_with_path(place, batch)


def replicated(leaf: Any, mesh: Mesh | None) -> Any:
    """`leaf`, replicated on the mesh, unless it is already on that mesh."""
    if mesh is None or _is_on(leaf, mesh):
        return leaf
    return put(leaf, NamedSharding(mesh, PartitionSpec()))


def put(leaf: Any, sharding: Sharding | None, may_alias: bool | None = None) -> jax.Array:
    """`jax.device_put`, except that a value which every process holds is never sent between them.

    `jax.device_put` gathers such a value from all processes to compare it, and fails on a NaN.
    """
    if sharding is None or sharding.is_fully_addressable or not _is_local(leaf):
        return jax.device_put(leaf, sharding, may_alias=may_alias)
    with compat.without_mesh():
        if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            data = put(jax.random.key_data(leaf), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(leaf))
        whole = np.asarray(leaf)
        if whole.ndim == 0 and jax.typeof(leaf).weak_type:  # Only jit keeps the weak type.
            return jax.jit(_identity, out_shardings=sharding)(whole.item())
        return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def _is_local(leaf: Any) -> bool:
    return not isinstance(leaf, jax.core.Tracer) and getattr(leaf, "is_fully_addressable", True)


def _identity(value: Any) -> Any:
    return value


def private_copy(leaf: Any, mesh: Mesh | None) -> jax.Array:
    """A copy on the mesh that a step may donate, even if something else still uses `leaf`."""
    return jnp.array(replicated(leaf, mesh), copy=True)


def _is_on(leaf: Any, mesh: Mesh | None) -> bool:
    sharding = getattr(leaf, "sharding", None)
    return isinstance(sharding, NamedSharding) and sharding.mesh == mesh
