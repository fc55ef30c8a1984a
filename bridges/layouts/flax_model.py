"""Describes the Flax model that a run moves into."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.core import meta

from bridges.description.notes import Note, Question
from jaxoptim.core import compat
from jaxoptim.core.errors import listing
from jaxoptim.core.names import Tree, named_leaves, with_leaves
from jaxoptim.core.views import Index


@dataclasses.dataclass(frozen=True, eq=False)
class Leaf:
    """One variable of a model.

    Attributes:
        name: Its name in the tree of params or of buffers.
        label: That name without a Linen collection.
        shape: Its shape.
        dtype: Its dtype.
        sharding: Its devices, or None for the default one.
        is_buffer: Whether it is a buffer.
        required: Whether it must be filled, as parameters and running statistics must.
        index: For a piece of a stacked or joined variable, its index. `shape` is then the piece's
            shape.
        numbers: That piece's position in each stack, the outermost first.
    """

    name: str
    label: str
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    is_buffer: bool
    required: bool
    index: Index = ()
    numbers: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Target:
    """A model's variables, real or abstract.

    Attributes:
        params: The tree of parameters.
        buffers: The tree of the other variables.
        leaves: The leaves of both.
        layers: The modules of an NNX model, by name.
        notes: Notes on it for the user.
        title: What messages call it.
        hint: Another possible cause, for the error when a weight has no destination.
    """

    params: Tree
    buffers: Tree
    leaves: Sequence[Leaf]
    layers: Mapping[str, nnx.Module] = dataclasses.field(default_factory=dict)
    notes: Sequence[Note] = ()
    title: str = "Flax model"
    hint: str = ""

    @functools.cached_property
    def by_name(self) -> dict[str, Leaf]:
        return {leaf.name: leaf for leaf in self.leaves}

    def filled_buffers(self, values: dict[str, Any]) -> Tree:
        """Returns `buffers` with these values. For NNX, the other variables are left out."""
        buffers = self.buffers
        if isinstance(buffers, nnx.State):
            buffers = nnx.filter_state(buffers, lambda path, _: _dotted(path) in values)
        return with_leaves(buffers, values)


def read_target(like: Any) -> Target:
    """Splits an NNX module, Linen variables or a tree of parameters into params and buffers."""
    if isinstance(like, nnx.Module | nnx.State):
        state = like if isinstance(like, nnx.State) else nnx.state(like)
        params, running, _ = nnx.filter_state(state, nnx.Param, nnx.BatchStat, ...)
        buffers = nnx.filter_state(state, nnx.Not(nnx.Any(nnx.Param, nnx.RngState)))
        modules = compat.iter_modules(like) if isinstance(like, nnx.Module) else ()
        target = _target(params, buffers, set(named_leaves(running)), in_collections=False)
        return dataclasses.replace(target, layers={_dotted(path): m for path, m in modules})
    if not isinstance(like, Mapping):
        given = f"the class {like.__name__}" if isinstance(like, type) else None
        raise Question(
            f"The Flax model is {given or f'a {type(like).__name__}'}.",
            "For {like}, pass an nnx.Module, or the variables that a Linen model's init returns.",
        )
    if "params" not in like:
        return _target(like, {}, set(), in_collections=False)
    collections = {key: tree for key, tree in like.items() if key != "params"}
    statistics = set(named_leaves({"batch_stats": like.get("batch_stats")}))
    return _target(like["params"], collections, statistics, in_collections=True)


def spans_hosts(like: Any) -> bool:
    """Whether `like` is on a mesh of all the job's processes, which must then load together."""
    if like is None or jax.process_count() == 1:
        return False
    shardings = {leaf.sharding for leaf in read_target(like).leaves} - {None}
    hosts = {device.process_index for sharding in shardings for device in sharding.device_set}
    return len(hosts) == jax.process_count()


def run_target(params: Tree, buffers: Tree, hint: str) -> Target:
    """Returns the variables of a run as a `Target`."""
    in_collections = isinstance(buffers, Mapping) and "batch_stats" in buffers
    target = _target(params, buffers, set(), in_collections=in_collections)
    return dataclasses.replace(target, title="run", hint=hint)


def _target(params: Tree, buffers: Tree, statistics: set[str], *, in_collections: bool) -> Target:
    leaves, unplaced = [], []
    for is_buffer, tree in enumerate((params, buffers)):
        boxes = named_leaves(tree, lambda node: isinstance(node, meta.Partitioned))
        for name, value in named_leaves(tree).items():
            spec, mesh, sharding = _devices(value, boxes.get(name))
            if sharding is None and spec is not None:
                mesh = mesh if isinstance(mesh, jax.sharding.Mesh) else compat.get_mesh()
                if not mesh.empty and set(jax.tree.leaves(tuple(spec))) <= set(mesh.axis_names):
                    sharding = jax.NamedSharding(mesh, spec)
                elif any(spec):
                    unplaced.append(name)
            label = name.partition(".")[2] if is_buffer and in_collections else name
            dtype = value.dtype if hasattr(value, "dtype") else jnp.result_type(value)
            shape = tuple(getattr(value, "shape", ()))
            required = not is_buffer or name in statistics
            leaves.append(Leaf(name, label, shape, dtype, sharding, bool(is_buffer), required))
    note = Note(
        "These need mesh axes that the current mesh does not have, so they are not sharded "
        f"(migrate under `with jax.set_mesh(mesh):`): {listing(unplaced)}."
    )
    return Target(params, buffers, leaves, notes=[note] if unplaced else [])


def _devices(value: Any, box: Any) -> tuple[Any, Any, Any]:
    """Returns a leaf's partition spec and mesh, or its sharding if that names real devices."""
    sharding = getattr(value, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        if isinstance(sharding.mesh, jax.sharding.Mesh) and not sharding.mesh.empty:
            return None, None, sharding
        if any(sharding.spec) or not isinstance(box, meta.Partitioned):
            return sharding.spec, None, None
    if isinstance(box, meta.Partitioned):
        return box.get_partition_spec(), box.mesh, None
    return None, None, sharding if getattr(value, "committed", False) else None


def _dotted(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))
