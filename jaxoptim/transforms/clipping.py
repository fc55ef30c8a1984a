"""torch's gradient clipping."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import masks
from jaxoptim.core.errors import TreeError
from jaxoptim.core.fields import Scalar, ScalarOrSchedule, checked, hyper, number
from jaxoptim.core.gradients import Gradient, pair_up
from jaxoptim.core.names import Tree, with_leaves
from jaxoptim.core.numerics import choose, widened
from jaxoptim.core.rows import Rows, coalesce
from jaxoptim.core.stage import Stage

Limit = Annotated[Any, hyper(ge=0, allow_inf=True)]
NormType = Annotated[float, number(allow_inf=True)]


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
    norm_type = math.inf if norm_type == "inf" else norm_type
    order = checked("clip_grad_norm", "norm_type", norm_type, NormType)

    def clip(gradients: Mapping[str, Gradient], limit: Scalar) -> dict[str, Any]:
        factor = clip_factor(global_norm(gradients, order), limit)
        return {name: map_values(lambda x: x * factor, g.grad) for name, g in gradients.items()}

    return _Clip(clip, max_norm, mask).as_optax()


def clip_grad_value(
    clip_value: ScalarOrSchedule, *, mask: masks.Mask = None
) -> optax.GradientTransformationExtraArgs:
    """`torch.nn.utils.clip_grad_value_`: clamps each entry of the gradients to ±clip_value."""
    clip_value = checked("clip_grad_value", "clip_value", clip_value, Limit)
    return _Clip(clamp, clip_value, mask).as_optax()


def clamp(gradients: Mapping[str, Gradient], limit: Scalar) -> dict[str, Any]:
    """The gradients with each entry held within ±limit."""
    for name, gradient in gradients.items():
        if jnp.iscomplexobj(_values(gradient.grad)):
            raise TreeError(f"{name!r} is complex and cannot be clamped. Clip by the norm.")
    return {n: map_values(lambda x: x.clip(-limit, limit), g.grad) for n, g in gradients.items()}


def measured(
    grads: Tree, params: Tree, active: masks.Mask, mask: masks.Mask
) -> dict[str, Gradient]:
    """The gradients that count towards a norm, with repeated `Rows` summed as a norm needs."""
    chosen = masks.resolve_static(mask, grads if params is None else params, "mask")
    return {
        name: g._replace(grad=coalesce(g.grad, len(g.param))) if isinstance(g.grad, Rows) else g
        for name, g in pair_up(grads, params, active).items()
        if chosen[name] and g.active is not False
    }


def global_norm(gradients: Mapping[str, Gradient], order: float = 2.0) -> jax.Array:
    """torch's norm of the norms of the active gradients, in at least float32."""
    neutral = math.inf if order < 0 else 0.0
    norms = [
        choose(gradient.active, _norm(values, order), neutral)
        for gradient in gradients.values()
        if (values := _values(gradient.grad)).size
    ]
    return _norm(jnp.stack(norms), order) if norms else jnp.zeros((), jnp.float32)


def clip_factor(norm: jax.Array, max_norm: Scalar) -> jax.Array:
    """What torch multiplies gradients of this norm by."""
    return jnp.minimum(max_norm / (norm + 1e-6), 1)


def map_values(function: Callable[[jax.Array], jax.Array], grad: Any) -> Any:
    """`function` on the numbers of an array or of `Rows`, in at least float32."""
    values = _values(grad)
    values = function(values.astype(widened(values.dtype))).astype(values.dtype)
    return Rows(grad.indices, values) if isinstance(grad, Rows) else values


def _values(grad: Any) -> jax.Array:
    return jnp.asarray(grad.values if isinstance(grad, Rows) else grad)


def _norm(x: jax.Array, order: Any) -> jax.Array:
    return jnp.linalg.vector_norm(x.astype(widened(x.dtype)), ord=order)


class ClipState(NamedTuple):
    """The clock for a scheduled limit."""

    count: jax.Array  # type: ignore[assignment]


@dataclasses.dataclass(frozen=True, eq=False)
class _Clip(Stage):
    clip: Callable[[Mapping[str, Gradient], Scalar], dict[str, Any]]
    limit: ScalarOrSchedule
    mask: masks.Mask

    def init(self, params: Tree) -> ClipState:
        masks.resolve_static(self.mask, params, "mask")
        return ClipState(jnp.zeros((), jnp.int32))

    def update(
        self, updates: Tree, state: Any, params: Tree = None, **extra: Any
    ) -> tuple[Tree, ClipState]:
        limit = self.limit(state.count) if callable(self.limit) else self.limit
        clipped = self.clip(measured(updates, params, extra.get("active"), self.mask), limit)
        return with_leaves(updates, clipped), ClipState(optax.safe_increment(state.count))
