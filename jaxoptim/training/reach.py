"""Finds the parameters that a loss depends on. In torch, these would get a `grad`."""

from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero

from jaxoptim.core.names import Tree, named_leaves, with_leaves

Leaves = dict[str, jax.Array]


def reached(loss_fn: Callable[[Tree], jax.Array], params: Tree) -> set[str]:
    """The names of the parameters that the gradient of `loss_fn` reaches. It only traces.

    A parameter whose gradient happens to be zero is included. One behind `stop_gradient` is not.
    """
    names: set[str] = set()

    def forward(leaves: Tree) -> tuple[Leaves, None]:
        return {name: leaf.value for name, leaf in leaves.items()}, None

    def backward(_: None, cotangents: Leaves) -> tuple[Leaves]:
        # JAX knows while tracing that an unused input has no cotangent.
        names.update(name for name, x in cotangents.items() if not isinstance(x, SymbolicZero))
        return (cotangents,)

    watch = jax.custom_vjp(lambda leaves: leaves)
    watch.defvjp(forward, backward, symbolic_zeros=True)
    gradient = jax.grad(lambda leaves: loss_fn(with_leaves(params, watch(leaves))))
    jax.eval_shape(gradient, named_leaves(params))
    return names
