"""Orders two writes, so that XLA's CPU back end can make both in place."""

import jax
import jax.numpy as jnp

from jaxoptim.core.numerics import once


def after(earlier: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, computed only once `earlier` has been.

    On a CPU, each output gets a pass of its own. If one pass reads an array that another pass
    overwrites, and nothing orders the two, XLA copies the array. It drops barriers too early to
    help, so this is a choice whose outcome it cannot see.
    """
    zero = once({"zero": jnp.zeros((), jnp.float32)})["zero"]
    return jnp.where(zero > 0, earlier, value)
