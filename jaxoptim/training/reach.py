"""Which parameters a loss depends on: those that torch's backward pass would give a `grad`."""

from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero

from jaxoptim.core.names import Tree, named_leaves, with_leaves

Leaves = dict[str, jax.Array]


def reached(loss_fn: Callable[[Tree], jax.Array], params: Tree) -> set[str]:
    """The names of the parameters that the gradient of `loss_fn` flows to. Nothing is computed.

    A gradient that merely happens to be zero counts, and one behind `stop_gradient` does not.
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
