"""Adafactor."""

import dataclasses
import math
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core import elementary
from jaxoptim.core.fields import Flag, NonNegative, ScalarOrSchedule, hyper
from jaxoptim.core.layout import Axes, Layout
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import as_float, lerp, rms
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Factored(Rule):
    """The base of the Adafactor rules. It stores the second moment as row and column means."""

    elementwise: ClassVar[bool] = False
    reads_axes: ClassVar[bool] = True
    beta2_decay: Annotated[Any, hyper(le=0)]
    min_scale: NonNegative
    clipping_threshold: Annotated[Any, hyper(ge=1, allow_inf=True)] = 1.0

    def local_slots(self, zeros: jax.Array, axes: Axes) -> Slots:
        if len(axes) < 2:
            return {"variance": zeros}
        return {
            "row_var": zeros.sum(axes[-1], keepdims=True),
            "col_var": zeros.sum(axes[-2], keepdims=True),
        }

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {"weight": elementary.power(as_float(t), self.beta2_decay)}

    def factors(
        self, leaf: Leaf, squares: jax.Array, weight: jax.Array, floor: Any
    ) -> list[jax.Array]:
        """Updates the moving average of `squares`. Returns two factors, or one for a vector."""
        if len(leaf.axes) < 2:
            return [leaf.store("variance", lerp(leaf.slots["variance"], squares, weight))]
        *_, down, across = leaf.axes
        row = lerp(leaf.slots["row_var"], squares.mean(across, keepdims=True), weight)
        col = lerp(leaf.slots["col_var"], squares.mean(down, keepdims=True), weight)
        row, col = leaf.store("row_var", row), leaf.store("col_var", col)
        return [row / jnp.maximum(row.mean(down, keepdims=True), floor), col]

    def clipping(self, u: jax.Array) -> jax.Array:
        return jnp.maximum(1, rms(u) / self.clipping_threshold)

    def needs_params(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adafactor(Factored):
    name: ClassVar[str] = "adafactor"
    eps: NonNegative | None
    decoupled_weight_decay: Flag = True

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        rho = jnp.minimum(self.learning_rate, 1 / jnp.sqrt(as_float(t)))
        return {**super().coefficients(t, scalars), "rho": rho}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        eps = float(jnp.finfo(leaf.grad.dtype).eps) if self.eps is None else self.eps
        variance = math.prod(self.factors(leaf, leaf.grad * leaf.grad, k["weight"], eps))
        u = leaf.grad / jnp.sqrt(jnp.maximum(variance, eps * eps))
        alpha = k["rho"] * jnp.maximum(self.min_scale, rms(leaf.param))
        return -alpha / self.clipping(u) * u


@dataclasses.dataclass(frozen=True, kw_only=True)
class CerebrasAdafactor(Factored):
    name: ClassVar[str] = "cerebras_adafactor"
    eps: NonNegative
    scale_parameter: Flag

    def update(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        return self.step(leaf, k)  # The decay is part of the step.

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        change = self.direction(leaf, k) + self.weight_decay * leaf.param
        return -self.learning_rate * self.scale(leaf) * change

    def direction(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        # Take the root of each factor separately: if both are near ε, their product underflows.
        factors = self.factors(leaf, leaf.grad * leaf.grad + self.eps, k["weight"], 0.0)
        u = leaf.grad * math.prod(map(jax.lax.rsqrt, factors))
        return u / self.clipping(u)

    def scale(self, leaf: Leaf) -> Any:
        return jnp.maximum(self.min_scale, rms(leaf.param)) if self.scale_parameter else 1.0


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
    """`torch.optim.Adafactor`, based on Shazeer and Stern (2018).

        R, C ← moving averages of g²'s row and column means, with weight t^beta2_decay
        v = R·C / max(mean R, ε), or the moving average of g² for a vector
        u = g / √max(v, ε²)
        α = min(η, 1/√t)·max(min_scale, rms θ)
        θ ← (1 − ηλ)·θ − α·u / max(1, rms u / clipping_threshold)

    ε defaults to the machine epsilon of the dtype used for the update. Rows and columns are the
    last two axes in torch's layout. `layout` says how your weights are stored. By default, a leaf
    named `kernel` has Flax's layout.

    `optax.adafactor` factors the two largest axes, factors only large tensors, and does not limit
    η.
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
