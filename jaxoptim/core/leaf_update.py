"""Applies a rule to one parameter, whatever its dtype and its kind of gradient."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxoptim.core import storage
from jaxoptim.core.errors import TreeError
from jaxoptim.core.gradients import Gradient
from jaxoptim.core.layout import Axes
from jaxoptim.core.numerics import choose, no_update, real_dtype, widened
from jaxoptim.core.rows import Rows, coalesce, read_rows, scattered, write_rows
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots
from jaxoptim.core.sharding import shard_axes


def update_leaf(
    rule: Rule, k: Coefficients, name: str, gradient: Gradient, slots: Slots, axes: Axes
) -> tuple[jax.Array | Rows | None, Slots]:
    """The parameter's update (`Rows` if only some rows move, None if none does) and new slots."""
    grad, param, active = gradient
    if active is False or jnp.size(grad if param is None else param) == 0:
        return None, slots
    if param is None and rule.needs_params():
        raise TreeError(f"{rule.name} reads the parameters. Call update(grads, state, params).")
    if isinstance(grad, Rows):
        return _update_rows(rule, k, name, gradient, slots, axes)
    if rule.reads_axes and len(axes) > 1 and (split := shard_axes(grad)):
        raise TreeError(
            f"{rule.name} needs whole rows and columns, but shard_map splits {name!r} over "
            f"{split}. Take the step outside shard_map, where jit can shard it."
        )
    if rule.skips_zero_rows:
        active &= jnp.any(grad != 0, axis=tuple(range(1, jnp.ndim(grad))), keepdims=True)
    return _update(rule, k, Leaf(grad, param, slots, axes, active))


def update_dtype(gradient: Gradient) -> Any:
    """The dtype of an update: optax's wrappers expect that it is no wider than their inputs."""
    grad = gradient.grad.values if isinstance(gradient.grad, Rows) else gradient.grad
    return jnp.result_type(*(x for x in (grad, gradient.param) if x is not None))


def _update_rows(
    rule: Rule, k: Coefficients, name: str, gradient: Gradient, slots: Slots, axes: Axes
) -> tuple[jax.Array | Rows | None, Slots]:
    grad, table, active = gradient
    rows_suffice = rule.rows_suffice()
    if rows_suffice is None:
        raise TreeError(
            f"The gradient of {name!r} is Rows. As in torch, only sparse_adam, and sgd and "
            "adagrad without weight decay, take those. Use one of them, or Rows.to_dense."
        )
    grad = coalesce(grad, len(table))
    if not rows_suffice:
        dense = scattered(grad, table)
        return _update(rule, k, Leaf(dense, table, slots, axes, active))
    if grad.indices.size == 0:
        return None, slots
    indices = choose(active, grad.indices, len(table))
    some = {slot: read_rows(value, indices) for slot, value in slots.items()}
    update, some = _update(rule, k, Leaf(grad.values, read_rows(table, indices), some, axes))
    return Rows(indices, update), {s: write_rows(slots[s], indices, some[s]) for s in slots}


def _update(rule: Rule, k: Coefficients, leaf: Leaf) -> tuple[jax.Array, Slots]:
    """`rule.update` in at least float32. As in torch, a complex number is two real ones."""
    dtype = widened(jnp.result_type(leaf.grad if leaf.param is None else leaf.param))
    real = real_dtype(dtype)
    rule = rule.cast(real)
    k = jax.tree.map(lambda x: x.astype(real) if _is_float_array(x) else x, dict(k))
    arrays = leaf.grad, leaf.param, storage.decoded(leaf.slots)
    arrays = jax.tree.map(lambda x: jnp.asarray(x, dtype), arrays)

    def on_part(part: Any) -> tuple[jax.Array, Slots]:
        grad, param, slots = jax.tree.map(part, arrays)
        update = rule.update(leaf._replace(grad=grad, param=param, slots=slots), k)
        return choose(leaf.active, update, no_update(update)), slots

    update, slots = on_part(jnp.real)
    if dtype != real:
        update, slots = jax.tree.map(jax.lax.complex, (update, slots), on_part(jnp.imag))
    return update, storage.encoded(slots, leaf.slots, k.get(storage.SEED), leaf.active)


def _is_float_array(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
