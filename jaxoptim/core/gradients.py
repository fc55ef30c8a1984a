"""Pairs gradients with their parameters, and finds which parameters take a step."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxoptim.core import masks
from jaxoptim.core.errors import TreeError, listing
from jaxoptim.core.names import Tree, map_named, named_leaves, names_where, nearest_in
from jaxoptim.core.numerics import both
from jaxoptim.core.rows import Rows, check_rows, scattered


class Gradient(NamedTuple):
    """What one update knows about one parameter."""

    grad: Any  # An array, Rows, or None.
    param: Any  # None if the caller passed no params.
    active: Any  # A bool, maybe traced. It is False where the gradient is None.

    @property
    def values(self) -> jax.Array:
        """The gradient's numbers, whether it is an array or `Rows`."""
        return jnp.asarray(self.grad.values if isinstance(self.grad, Rows) else self.grad)

    def dense(self) -> jax.Array:
        """The gradient as an array, which is zero if the parameter is inactive."""
        if self.grad is None:
            return jnp.zeros_like(self.param)
        grad = scattered(self.grad, self.param) if isinstance(self.grad, Rows) else self.grad
        return grad if self.active is True else jnp.where(self.active, grad, 0)


def pair_up(
    grads: Tree, params: Tree, active: masks.Mask, proceed: Any = True
) -> dict[str, Gradient]:
    """Each parameter's `Gradient`, by name. Raises where the trees do not fit."""
    by_name = named_leaves(grads)
    tables = dict.fromkeys(by_name) if params is None else named_leaves(params)
    if extra := [name for name in by_name if name not in tables]:
        raise TreeError(f"There are gradients for {listing(extra)}, but no such parameters.")
    absent = names_where(grads, lambda node: node is None)
    if missing := [n for n in tables if n not in by_name and nearest_in(n, absent) is None]:
        raise TreeError(
            f"There is no gradient for {listing(missing)}. To skip a parameter, give it None "
            "or use active=."
        )
    flags = masks.resolve(active, grads if params is None else params, "active")
    return {n: _checked(n, by_name.get(n), tables[n], both(flags[n], proceed)) for n in tables}


def _checked(name: str, grad: Any, param: Any, active: Any) -> Gradient:
    if isinstance(grad, Rows):
        check_rows(name, grad, param)
    elif grad is not None and param is not None and jnp.shape(grad) != jnp.shape(param):
        raise TreeError(
            f"{name!r} has shape {jnp.shape(param)}, but its gradient has {jnp.shape(grad)}."
        )
    return Gradient(grad, param, False if grad is None else active)


def has_gradient(grads: Tree) -> Tree:
    """A tree for `active=` that is False where a gradient is all zeros.

    JAX gives zeros for a parameter that the loss did not use, where torch leaves `grad` None
    and skips it. A gradient that is zero by chance is skipped too, which torch would not do.
    """
    return map_named(lambda _, g: jnp.any((g.values if isinstance(g, Rows) else g) != 0), grads)
