"""The norm of all gradients together, with one collective where they are sharded."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxoptim.core import elementary
from jaxoptim.core.gradients import Gradient
from jaxoptim.core.numerics import choose, widened
from jaxoptim.core.sharding import across_shards, explicit_sharding, shard_axes
from jaxoptim.core.stack_update import can_stack

_SUM = (jnp.sum, jax.lax.psum, 0.0)
_EXTREMES: dict[float, Any] = {
    math.inf: (jnp.max, jax.lax.pmax, 0.0),
    -math.inf: (jnp.min, jax.lax.pmin, math.inf),
}


def global_norm(
    gradients: Mapping[str, Gradient], order: float = 2.0, groups: Iterable[list[str]] = ()
) -> jax.Array:
    """torch's norm of the norms of the active gradients, in at least float32.

    Each of `groups` names small gradients of one shape, which are cheaper to measure together.
    """
    gradients = dict(gradients)
    for names in groups if order > 0 else ():
        members = {name: gradients[name] for name in names if name in gradients}
        if can_stack(list(members.values())):
            stack = jnp.stack([gradients.pop(name).dense() for name in members])
            gradients[min(members)] = Gradient(stack, None, True)
    filled = [gradient for gradient in gradients.values() if gradient.values.size]
    if not filled:
        return jnp.zeros((), jnp.float32)
    values, flags = [g.values for g in filled], [g.active for g in filled]
    reduce: Any = functools.partial(_reduce, order)
    shardings = [explicit_sharding(x) if isinstance(x, jax.core.Tracer) else None for x in values]
    if mesh := next((s.mesh for s in shardings if s is not None and any(s.spec)), None):
        # Left to itself, the compiler makes an all-reduce for each way of laying out a parameter.
        specs = [jax.P() if sharding is None else sharding.spec for sharding in shardings]
        in_specs, axes = (specs, jax.P()), set(mesh.explicit_axes)
        reduce = jax.shard_map(
            reduce, mesh=mesh, in_specs=in_specs, out_specs=jax.P(), axis_names=axes
        )
    total = reduce(values, flags)
    if order == 2:
        return jnp.sqrt(total)
    return total if order == 0 or order in _EXTREMES else elementary.power(total, 1 / order)


def _reduce(order: float, values: list[jax.Array], flags: list[Any]) -> jax.Array:
    """Σ|x|ᵖ, or the extreme |x|, over the arrays and their other shards."""
    reduce, collective, neutral = _EXTREMES.get(order, _SUM)
    parts = [reduce(_magnitudes(x.astype(widened(x.dtype)), order)) for x in values]
    if order == 0:  # It counts the tensors that are not all zeros.
        parts = [jnp.sign(across_shards(collective, part)) for part in parts]
    parts = [choose(flag, part, neutral) for flag, part in zip(flags, parts, strict=True)]
    axes = {axis for part in parts for axis in shard_axes(part)}
    if axes and order not in _EXTREMES:  # A replicated part must count only once.
        parts = [part / jax.lax.axis_size(tuple(axes - set(shard_axes(part)))) for part in parts]
    return across_shards(collective, reduce(jnp.stack(parts)))


def _magnitudes(x: jax.Array, order: float) -> jax.Array:
    if order == 2:
        return (x * x.conj()).real
    size = jnp.abs(x)
    return size if order in (0, 1) or order in _EXTREMES else elementary.power(size, order)
