"""Finds the parameters whose gradients are missing or not finite."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.errors import ConfigError, listing
from jaxoptim.core.fields import PositiveNumber, checked
from jaxoptim.core.gradients import has_gradient
from jaxoptim.core.names import Tree, map_named, named_leaves, names_where
from jaxoptim.core.numerics import widened
from jaxoptim.core.rows import Rows
from jaxoptim.dialects.entry_points import shows_usage

_USAGE = (
    "JAX keeps gradients separate from the model and the optimizer, so call "
    "check = grad_sanity_check(grads, batch_size), and step with check.grads."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GradientCheck:
    """The result of `grad_sanity_check`.

    A jitted step can return it. Only `missing` and `nonfinite` wait for the device.

    Attributes:
        grads: The gradients, divided by the batch size if one was given.
        present: For each parameter name, whether its gradient is neither None nor all zeros.
        finite: For each parameter name, whether its gradient has no NaN and no infinity.
    """

    grads: Tree
    present: dict[str, jax.Array]
    finite: dict[str, jax.Array]

    @property
    def missing(self) -> list[str]:
        """The parameters that got no gradient."""
        return _failing(self.present)

    @property
    def nonfinite(self) -> list[str]:
        """The parameters whose gradient holds a NaN or an infinity."""
        return _failing(self.finite)


@shows_usage(_USAGE)
def grad_sanity_check(grads: Tree, batch_size: Any = None) -> GradientCheck:
    """consistency's `grad_sanity_check`: finds missing and non-finite gradients.

    Outside `jax.jit`, it also gives a warning with their names. Where `grad` is None in torch, JAX
    returns zeros, so a gradient of all zeros counts as missing.

    Args:
        grads: A tree of gradients. Leaves may be `Rows` or None.
        batch_size: A number to divide the gradients by, to turn a summed loss into a mean.
    """
    if isinstance(grads, optax.GradientTransformation):
        raise ConfigError(f"grad_sanity_check got an optimizer. {_USAGE}")
    absent = names_where(grads, lambda node: node is None)
    present = named_leaves(has_gradient(grads)) | dict.fromkeys(absent, jnp.asarray(False))
    finite = {
        name: jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(grad)]).all()
        for name, grad in named_leaves(grads).items()
    }
    if batch_size is not None:
        if not isinstance(batch_size, jax.core.Tracer):
            batch_size = checked("grad_sanity_check", "batch_size", batch_size, PositiveNumber)
        grads = map_named(lambda _, grad: _divided(grad, batch_size), grads)
    check = GradientCheck(grads, present, finite)
    if not any(isinstance(flag, jax.core.Tracer) for flag in finite.values()):
        if names := check.missing:
            warnings.warn(f"No gradient reaches {listing(names)}. Check the loss.", stacklevel=2)
        if names := check.nonfinite:
            warnings.warn(f"The gradient of {listing(names)} is not finite.", stacklevel=2)
    return check


def _divided(grad: Any, batch_size: Any) -> Any:
    if isinstance(grad, Rows):
        return Rows(grad.indices, _divided(grad.values, batch_size))
    dtype = jnp.result_type(grad)
    return (jnp.asarray(grad, widened(dtype)) / batch_size).astype(dtype)


def _failing(flags: dict[str, jax.Array]) -> list[str]:
    return sorted(name for name, flag in jax.device_get(flags).items() if not flag)
