"""Moves weights and optimizer state into and out of Flax NNX objects."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.names import Tree, lineage, named_leaves, with_leaves
from jaxoptim.core.state import pooled_like
from jaxoptim.training.devices import mesh_of, on_mesh, shardings_of, spread


def resume(
    model: nnx.Module, params: Tree, buffers: Tree, tx: optax.GradientTransformation, state: Any
) -> nnx.Optimizer[Any]:
    """Fills `model` by name and returns its optimizer. On a mismatch, the model is unchanged."""
    weights = named_leaves(params) | named_leaves(buffers)
    _check_fit(model, weights, named_leaves(params))
    variables = nnx.state(model)
    # If the run is on one device and the model is sharded, move the run to the model's devices.
    shardings = shardings_of(weights) or shardings_of(variables)
    shapes = {name: jnp.shape(leaf) for name, leaf in named_leaves(variables).items()}
    nnx.update(model, spread(with_leaves(variables, weights), shardings, shapes))
    state = spread(state, shardings, shapes)

    def init(params: Tree) -> Any:  # Traces `init`, so that no second state is allocated.
        template = jax.eval_shape(tx.init, params)
        return with_leaves(template, named_leaves(pooled_like(template, state)))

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
    """The params, buffers and optimizer state, in new variables that later steps do not change."""
    check_pair(model, optimizer)
    params, buffers = jax.tree.map(lambda leaf: leaf, nnx.state(model, optimizer.wrt, ...))
    # nnx.Optimizer wraps each leaf in its own variable type. A Run has the containers of `init`.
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
    """An NNX filter that selects the variables which hold the named leaves."""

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
    remedy = "Pass this model as like= when you migrate the run from torch."
    if unknown := [n for n in weights if n not in (trained if n in params else variables)]:
        raise TreeError(f"The model has no variable for {listing(unknown)}. {remedy}")
    if unfilled := [name for name in trained if name not in weights]:
        raise TreeError(f"The run has no value for {listing(unfilled)}. {remedy}")
    for name, value in weights.items():
        if jnp.shape(value) != jnp.shape(variables[name]):
            raise TreeError(
                f"{name!r} has shape {jnp.shape(value)} in the run, but "
                f"{jnp.shape(variables[name])} in the model. {remedy}"
            )
