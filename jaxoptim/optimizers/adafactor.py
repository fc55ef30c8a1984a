"""Adafactor."""

import dataclasses
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import Flag, NonNegative, ScalarOrSchedule, hyper
from jaxoptim.core.layout import Axes, Layout
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import as_float, lerp, rms
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adafactor(Rule):
    name: ClassVar[str] = "adafactor"
    elementwise: ClassVar[bool] = False
    beta2_decay: Annotated[Any, hyper(le=0)]
    eps: NonNegative | None
    min_scale: NonNegative
    clipping_threshold: Annotated[Any, hyper(ge=1, allow_inf=True)]
    decoupled_weight_decay: Flag = True

    def local_slots(self, zeros: jax.Array, axes: Axes) -> Slots:
        if zeros.ndim < 2:
            return {"variance": zeros}
        return {
            "row_var": zeros.sum(axes[-1], keepdims=True),
            "col_var": zeros.sum(axes[-2], keepdims=True),
        }

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {
            "weight": as_float(t) ** self.beta2_decay,
            "rho": jnp.minimum(self.learning_rate, 1 / jnp.sqrt(as_float(t))),
        }

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        eps = float(jnp.finfo(leaf.grad.dtype).eps) if self.eps is None else self.eps
        variance = self.variance(leaf, leaf.grad * leaf.grad, k["weight"], eps)
        u = leaf.grad / jnp.sqrt(jnp.maximum(variance, eps * eps))
        alpha = k["rho"] * jnp.maximum(self.min_scale, rms(leaf.param))
        return -alpha / jnp.maximum(1, rms(u) / self.clipping_threshold) * u

    def variance(self, leaf: Leaf, squares: jax.Array, weight: jax.Array, floor: Any) -> jax.Array:
        """The moving average of `squares`, factored over torch's last two axes if it has two."""
        if squares.ndim < 2:
            return leaf.store("variance", lerp(leaf.slots["variance"], squares, weight))
        *_, down, across = leaf.axes
        row = lerp(leaf.slots["row_var"], squares.mean(across, keepdims=True), weight)
        col = lerp(leaf.slots["col_var"], squares.mean(down, keepdims=True), weight)
        row, col = leaf.store("row_var", row), leaf.store("col_var", col)
        return row / jnp.maximum(row.mean(down, keepdims=True), floor) * col

    def needs_params(self) -> bool:
        return True


@OPTIMIZERS.register("torch", "Adafactor", eps=("eps", "min_scale"), d="clipping_threshold")
def adafactor(
    learning_rate: ScalarOrSchedule = 1e-2,
    *,
    beta2_decay: ScalarOrSchedule = -0.8,
    eps: ScalarOrSchedule | None = None,
    min_scale: ScalarOrSchedule = 1e-3,
    clipping_threshold: ScalarOrSchedule = 1.0,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    mask: Mask = None,
    layout: Layout = "auto",
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adafactor`: after Shazeer and Stern (2018).

        R, C ← moving averages of g²'s row and column means, with weight t^beta2_decay
        v = R·C / max(mean R, ε), or the moving average of g² for a vector
        u = g / √max(v, ε²)
        α = min(η, 1/√t)·max(min_scale, rms θ)
        θ ← (1 − ηλ)·θ − α·u / max(1, rms u / clipping_threshold)

    ε defaults to the machine epsilon of the arithmetic. Rows and columns are the last two axes of
    torch's layout, which `layout` locates: by default a leaf named `kernel` is in Flax's.
    `optax.adafactor` factors the two largest axes, only of large tensors, and does not cap η.
    """
    rule = Adafactor(
        learning_rate=learning_rate,
        beta2_decay=beta2_decay,
        eps=eps,
        min_scale=min_scale,
        clipping_threshold=clipping_threshold,
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask, layout=layout)
