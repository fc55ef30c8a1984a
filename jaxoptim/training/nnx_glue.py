"""Puts weights and optimizer state into Flax NNX objects, and takes them out."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.names import Tree, lineage, named_leaves, with_leaves
from jaxoptim.training.devices import mesh_of, on_mesh, shardings_of, spread


def resume(
    model: nnx.Module, params: Tree, buffers: Tree, tx: optax.GradientTransformation, state: Any
) -> nnx.Optimizer[Any]:
    """Fills `model` by name and returns its optimizer. A misfit leaves the model as it was."""
    weights = named_leaves(params) | named_leaves(buffers)
    _check_fit(model, weights, named_leaves(params))
    variables = nnx.state(model)
    # A run that was made or restored on one device moves to where a sharded model lies.
    shardings = shardings_of(weights) or shardings_of(variables)
    shapes = {name: jnp.shape(leaf) for name, leaf in named_leaves(variables).items()}
    nnx.update(model, spread(with_leaves(variables, weights), shardings, shapes))
    state = spread(state, shardings, shapes)

    def init(params: Tree) -> Any:  # Only the structure is taken, so no second state is allocated.
        return with_leaves(jax.eval_shape(tx.init, params), named_leaves(state))

    trained = set(named_leaves(params))
    wrt: Any = (
        nnx.Param
        if trained == set(named_leaves(nnx.state(model, nnx.Param)))
        else Named.of(trained)
    )
    with on_mesh(mesh_of(shardings)):  # Flax needs it for variables that name their sharding.
        optimizer = nnx.Optimizer(model, optax.GradientTransformation(init, tx.update), wrt=wrt)
    optimizer.tx = tx
    return optimizer


def snapshot(model: nnx.Module, optimizer: nnx.Optimizer[Any]) -> tuple[Tree, Tree, Any]:
    """The params, buffers and optimizer state, in variables that later steps leave alone."""
    check_pair(model, optimizer)
    params, buffers = jax.tree.map(lambda leaf: leaf, nnx.state(model, optimizer.wrt, ...))
    # nnx.Optimizer boxes each leaf in its own way. A run has the containers that init gives.
    structure: Any = jax.tree.structure(jax.eval_shape(optimizer.tx.init, params))
    leaves = jax.tree.leaves(optimizer.opt_state)
    if len(leaves) != structure.num_leaves:
        raise TreeError("The optimizer was made for another model. Pass the one that it trains.")
    return params, buffers, jax.tree.unflatten(structure, leaves)


def check_pair(model: Any, optimizer: Any) -> None:
    """Raises unless these are an NNX model and an NNX optimizer."""
    if not (isinstance(model, nnx.Module) and isinstance(optimizer, nnx.Optimizer)):
        raise TreeError(
            f"Expected an nnx.Module and its nnx.Optimizer, not {type(model).__name__} and "
            f"{type(optimizer).__name__}. run.nnx_optimizer(model) makes one."
        )


@dataclasses.dataclass(frozen=True)
class Named:
    """The NNX filter for the variables that hold some named leaves."""

    paths: frozenset[str]

    @classmethod
    def of(cls, names: Iterable[str]) -> "Named":
        return cls(frozenset(ancestor for name in names for ancestor in lineage(name)))

    def __call__(self, path: tuple[Any, ...], _: Any) -> bool:
        return ".".join(map(str, path)) in self.paths


def _check_fit(model: nnx.Module, weights: dict[str, Any], params: dict[str, Any]) -> None:
    if not isinstance(model, nnx.Module):
        raise TreeError(f"Expected an nnx.Module, not {type(model).__name__}. See train_state.")
    variables, trained = named_leaves(nnx.state(model)), named_leaves(nnx.state(model, nnx.Param))
    way_out = "Pass this model as like= when you migrate the run from torch."
    if strangers := [n for n in weights if n not in (trained if n in params else variables)]:
        raise TreeError(f"The model has no place for {listing(strangers)}. {way_out}")
    if unfilled := [name for name in trained if name not in weights]:
        raise TreeError(f"The run has no value for {listing(unfilled)}. {way_out}")
    for name, value in weights.items():
        if jnp.shape(value) != jnp.shape(variables[name]):
            raise TreeError(
                f"{name!r} has shape {jnp.shape(value)} in the run, but "
                f"{jnp.shape(variables[name])} in the model. {way_out}"
            )
