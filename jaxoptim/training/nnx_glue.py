"""Puts weights and optimizer state into Flax NNX objects."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.names import Tree, named_leaves, with_leaves


def resume(
    model: nnx.Module, params: Tree, buffers: Tree, tx: optax.GradientTransformation, state: Any
) -> nnx.Optimizer[Any]:
    """Fills `model` by name and returns its optimizer. A misfit leaves the model as it was."""
    weights = named_leaves(params) | named_leaves(buffers)
    _check_fit(model, weights, named_leaves(params))
    nnx.update(model, with_leaves(nnx.state(model), weights))

    def init(params: Tree) -> Any:  # Only the structure is taken, so no second state is allocated.
        return with_leaves(jax.eval_shape(tx.init, params), named_leaves(state))

    optimizer = nnx.Optimizer(model, optax.GradientTransformation(init, tx.update), wrt=nnx.Param)
    optimizer.tx = tx
    return optimizer


def _check_fit(model: nnx.Module, weights: dict[str, Any], params: dict[str, Any]) -> None:
    if not isinstance(model, nnx.Module):
        raise TreeError(f"Expected an nnx.Module, not {type(model).__name__}. See train_state.")
    variables, trained = named_leaves(nnx.state(model)), named_leaves(nnx.state(model, nnx.Param))
    way_out = "Pass this model as like= when you make the run."
    if strangers := [n for n in weights if n not in (trained if n in params else variables)]:
        raise TreeError(f"The model has no place for {listing(strangers)}. {way_out}")
    if unfilled := [name for name in trained if name not in params]:
        raise TreeError(f"The run has no value for {listing(unfilled)}. {way_out}")
    for name, value in weights.items():
        if jnp.shape(value) != jnp.shape(variables[name]):
            raise TreeError(
                f"{name!r} has shape {jnp.shape(value)} in the run, but "
                f"{jnp.shape(variables[name])} in the model. {way_out}"
            )
