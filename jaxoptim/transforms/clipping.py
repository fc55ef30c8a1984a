"""torch's gradient clipping."""

import collections
import dataclasses
import math
from collections.abc import Callable
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from pydantic import BeforeValidator

from jaxoptim.core import masks
from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import Scalar, ScalarOrSchedule, checked, hyper, number
from jaxoptim.core.gradients import Gradient, pair_up
from jaxoptim.core.names import Tree, with_leaves
from jaxoptim.core.numerics import choose, once, widened
from jaxoptim.core.rows import Rows, coalesce
from jaxoptim.core.sharding import across_shards, shard_axes
from jaxoptim.core.stage import Stage

Gradients = dict[str, Gradient]
Limit = Annotated[Any, hyper(ge=0, allow_inf=True)]
NormType = Annotated[
    float, number(allow_inf=True), BeforeValidator(lambda p: math.inf if p == "inf" else p)
]

_REDUCTIONS: dict[float, tuple[Any, Any, float]] = {
    math.inf: (jnp.max, jax.lax.pmax, 0.0),
    -math.inf: (jnp.min, jax.lax.pmin, math.inf),
}


def clip_grad_norm(
    max_norm: ScalarOrSchedule, norm_type: float | str = 2.0, *, mask: masks.Mask = None
) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_norm_`: g ← g·min(1, max_norm/(‖g‖ + 1e-6)).

    `optax.clip_by_global_norm` lacks the 1e-6, and sums half-precision squares as they are.

    Args:
        max_norm: The bound on the norm of all gradients together.
        norm_type: The order p of the norm. It may be `inf`.
        mask: The parameters that are measured and clipped. Leave out frozen ones, which have no
            gradient in torch. Inactive ones are left out anyway.
    """
    max_norm = checked("clip_grad_norm", "max_norm", max_norm, Limit)
    order = checked("clip_grad_norm", "norm_type", norm_type, NormType)

    def clip(gradients: Gradients, limit: Scalar) -> Gradients:
        return shrink(gradients, global_norm(gradients, order), limit)

    return _Clip(clip, max_norm, mask).as_optax()


def clip_grad_value(
    clip_value: ScalarOrSchedule, *, mask: masks.Mask = None
) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_value_`: clamps each entry of the gradients to ±clip_value."""
    clip_value = checked("clip_grad_value", "clip_value", clip_value, Limit)
    return _Clip(clamp, clip_value, mask).as_optax()


def shrink(gradients: Gradients, norm: jax.Array, max_norm: Scalar) -> Gradients:
    """The gradients scaled so that their global norm, now `norm`, is at most `max_norm`."""
    factor = once({"factor": jnp.minimum(max_norm / (norm + 1e-6), 1)})["factor"]
    return {name: map_values(lambda x: x * factor, g) for name, g in gradients.items()}


def clamp(gradients: Gradients, limit: Scalar) -> Gradients:
    """The gradients with each entry held within ±limit."""
    for name, gradient in gradients.items():
        if jnp.iscomplexobj(_values(gradient.grad)):
            raise TreeError(f"{name!r} is complex and cannot be clamped. Clip by the norm.")
    return {name: map_values(lambda x: x.clip(-limit, limit), g) for name, g in gradients.items()}


def measured(grads: Tree, params: Tree, active: masks.Mask, mask: masks.Mask) -> Gradients:
    """The gradients that count towards a norm, with repeated `Rows` summed as a norm needs."""
    chosen = masks.resolve_static(mask, grads if params is None else params, "mask")
    return {
        name: g._replace(grad=coalesce(g.grad, len(g.param))) if isinstance(g.grad, Rows) else g
        for name, g in pair_up(grads, params, active).items()
        if chosen[name] and g.active is not False
    }


def global_norm(gradients: Gradients, order: float = 2.0) -> jax.Array:
    """torch's norm of the norms of the active gradients, in at least float32."""
    reduce, collective, neutral = _REDUCTIONS.get(order, (jnp.sum, jax.lax.psum, 0.0))
    by_axes = collections.defaultdict(list)
    for gradient in gradients.values():
        if (values := _values(gradient.grad)).size:
            part = reduce(_magnitudes(values.astype(widened(values.dtype)), order))
            if order == 0:  # It counts the tensors that are not all zeros.
                part = jnp.sign(across_shards(collective, part))
            by_axes[shard_axes(part)].append(choose(gradient.active, part, neutral))
    if not by_axes:
        return jnp.zeros((), jnp.float32)
    # Combining the parts first leaves one collective, instead of one a parameter.
    parts = [across_shards(collective, reduce(jnp.stack(parts))) for parts in by_axes.values()]
    total = reduce(jnp.stack(parts))
    if order == 2:
        return jnp.sqrt(total)
    return total if order == 0 or math.isinf(order) else total ** (1 / order)


def _magnitudes(x: jax.Array, order: float) -> jax.Array:
    if order == 2:
        return (x * x.conj()).real
    return jnp.abs(x) if order in (0, 1) or math.isinf(order) else jnp.abs(x) ** order


def limit_at(limit: ScalarOrSchedule, count: jax.Array) -> Scalar:
    """A limit's value, whether or not it is a schedule."""
    return limit(count) if callable(limit) else limit


def map_values(
    function: Callable[[jax.Array], jax.Array], gradient: Gradient, widen: bool = False
) -> Gradient:
    """`function` on the numbers of an array or of `Rows`, in at least float32.

    The result has the gradient's dtype again, unless `widen` is set.
    """
    grad = gradient.grad
    values = _values(grad)
    result = function(values.astype(widened(values.dtype)))
    result = result.astype(widened(values.dtype) if widen else values.dtype)
    return gradient._replace(grad=Rows(grad.indices, result) if isinstance(grad, Rows) else result)


def _values(grad: Any) -> jax.Array:
    return jnp.asarray(grad.values if isinstance(grad, Rows) else grad)


@dataclasses.dataclass(frozen=True, eq=False)
class _Clip(Stage):
    clip: Callable[[Gradients, Scalar], Gradients]
    limit: ScalarOrSchedule
    mask: masks.Mask

    def init(self, params: Tree) -> optax.ScaleByScheduleState:
        masks.resolve_static(self.mask, params, "mask")
        return optax.ScaleByScheduleState(jnp.zeros((), jnp.int32))

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, optax.ScaleByScheduleState]:
        limit = limit_at(self.limit, extra.get("clock", state.count))
        clipped = self.clip(measured(updates, params, extra.get("active"), self.mask), limit)
        return with_leaves(
            updates, {name: g.grad for name, g in clipped.items()}
        ), optax.ScaleByScheduleState(optax.safe_increment(state.count))
