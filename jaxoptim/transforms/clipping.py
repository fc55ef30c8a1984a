"""torch's gradient clipping."""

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
from jaxoptim.core.numerics import once, widened
from jaxoptim.core.rows import Rows, coalesce
from jaxoptim.core.stage import Stage
from jaxoptim.transforms.norms import global_norm

Gradients = dict[str, Gradient]
Limit = Annotated[Any, hyper(ge=0, allow_inf=True)]
NormType = Annotated[
    float, number(allow_inf=True), BeforeValidator(lambda p: math.inf if p == "inf" else p)
]


def clip_grad_norm(
    max_norm: ScalarOrSchedule, norm_type: float | str = 2.0, *, mask: masks.Mask = None
) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_norm_`: g ← g·min(1, max_norm/(‖g‖ + 1e-6)).

    `optax.clip_by_global_norm` does not add the 1e-6, and sums squares in half precision.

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
    """The gradients with each entry clamped to ±limit."""
    for name, gradient in gradients.items():
        if jnp.iscomplexobj(gradient.values):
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
    values = gradient.values
    result = function(values.astype(widened(values.dtype)))
    result = result.astype(widened(values.dtype) if widen else values.dtype)
    return gradient._replace(grad=Rows(grad.indices, result) if isinstance(grad, Rows) else result)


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
