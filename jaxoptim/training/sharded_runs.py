"""Moves the arrays of an existing run to where its `shard_state` wants them."""

from typing import Any

import jax
import optax

from jaxoptim.core.names import Tree
from jaxoptim.core.optax_adapter import stage_of
from jaxoptim.training.devices import replicated, shardings_of
from jaxoptim.transforms.shard_state import Sharder, state_axes_of, without_sharding
from jaxoptim.transforms.state_axes import StateAxes


def moved_to_mesh(
    params: Tree, buffers: Tree, tx: optax.GradientTransformation
) -> tuple[Tree, Tree]:
    """Params and buffers on the mesh of `tx`, if it has one. Those on one device are replicated."""
    if (axes := state_axes_of(tx)) is None:
        return params, buffers
    for name, sharding in shardings_of(params).items():
        axes.check(name, sharding)
    return jax.tree.map(lambda leaf: replicated(leaf, axes.mesh), (params, buffers))


def sharded_for(
    tx: optax.GradientTransformation, state: Any, params: Tree, old_axes: StateAxes | None = None
) -> Any:
    """`state` with the sharding that `tx` gives it. It was sharded over `old_axes`, if any."""
    axes = state_axes_of(tx) or (old_axes and StateAxes(old_axes.mesh, ()))
    if axes is None:
        return state
    return Sharder(without_sharding(stage_of(tx)), axes).place(state, params)
