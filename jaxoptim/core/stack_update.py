"""Applies a rule to a whole stack of parameters at once."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxoptim.core.gradients import Gradient
from jaxoptim.core.layout import Axes
from jaxoptim.core.leaf_update import update_leaf
from jaxoptim.core.numerics import is_zero
from jaxoptim.core.rows import Rows
from jaxoptim.core.rule import Coefficients, Rule
from jaxoptim.core.stacks import Stack, kind_of, split


def can_stack(gradients: list[Gradient]) -> bool:
    """Whether all are dense and of one kind, as at `init` their parameters were."""
    if any(g.grad is None or isinstance(g.grad, Rows) for g in gradients):
        return False
    arrays = ((g.grad,) if g.param is None else (g.grad, g.param) for g in gradients)
    return len({tuple(map(kind_of, pair)) for pair in arrays}) == 1


def stacked(gradients: list[Gradient]) -> Gradient:
    """The gradients, their parameters and their flags along a new first axis."""
    grads, params, flags = zip(*gradients, strict=True)
    param = None if params[0] is None else jnp.stack(params)
    same = all(flag is flags[0] for flag in flags)
    return Gradient(jnp.stack(grads), param, flags[0] if same else jnp.asarray(flags))


def update_stack(
    rule: Rule,
    k: Coefficients,
    stack: Stack,
    gradients: Mapping[str, Gradient],
    decays: Mapping[str, bool],
    axes: Mapping[str, Axes],
) -> tuple[Mapping[str, Any], Stack]:
    """Each member's update, and the new stack. A vector in `k` has an entry for each member."""
    names = stack.names
    gradient, decaying = stacked([gradients[name] for name in names]), [decays[n] for n in names]
    if gradient.active is False:
        return dict.fromkeys(names), stack
    decay = rule.weight_decay if any(decaying) else 0.0
    if not all(decaying) and not is_zero(decay):
        decay = jnp.where(jnp.asarray(decaying), decay, 0.0)
    settings = {"active": gradient.active, "decay": decay, "k": dict(k)}
    # What all members share stays outside vmap, so that Python numbers stay constants.
    own = jax.tree.map(lambda value: value if jnp.ndim(value) else None, settings)

    def update_member(grad: jax.Array, param: Any, slots: Any, own: Any) -> tuple[Any, Any]:
        mine = jax.tree.map(lambda shared, x: shared if x is None else x, settings, own)
        member = Gradient(grad, param, mine["active"])
        decayed = rule.replace(weight_decay=mine["decay"])
        return update_leaf(decayed, mine["k"], names[0], member, slots, axes[names[0]])

    updates, slots = jax.vmap(update_member)(gradient.grad, gradient.param, stack.slots, own)
    return split(names, updates), stack._replace(slots=slots)
