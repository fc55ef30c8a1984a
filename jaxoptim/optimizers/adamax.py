"""Adamax."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import optax

from jaxoptim.core.fields import Beta, NonNegative, ScalarOrSchedule
from jaxoptim.core.lift import lift
from jaxoptim.core.masks import Mask
from jaxoptim.core.numerics import bias_correction, lerp
from jaxoptim.core.registry import OPTIMIZERS
from jaxoptim.core.rule import Coefficients, Leaf, Rule, Slots


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adamax(Rule):
    name: ClassVar[str] = "adamax"
    b1: Beta
    b2: Beta
    eps: NonNegative

    def slots(self) -> Mapping[str, Any]:
        return {"exp_avg": 0.0, "exp_inf": 0.0}

    def coefficients(self, t: jax.Array, scalars: Slots) -> Coefficients:
        return {"step_size": self.learning_rate / bias_correction(self.b1, t)}

    def step(self, leaf: Leaf, k: Coefficients) -> jax.Array:
        m = leaf.store("exp_avg", lerp(leaf.slots["exp_avg"], leaf.grad, 1 - self.b1))
        u = jnp.maximum(self.b2 * leaf.slots["exp_inf"], jnp.abs(leaf.grad) + self.eps)
        return -k["step_size"] * m / leaf.store("exp_inf", u)


@OPTIMIZERS.register("torch", "Adamax", betas=("b1", "b2"))
def adamax(
    learning_rate: ScalarOrSchedule = 2e-3,
    b1: ScalarOrSchedule = 0.9,
    b2: ScalarOrSchedule = 0.999,
    eps: ScalarOrSchedule = 1e-8,
    *,
    weight_decay: ScalarOrSchedule = 0.0,
    maximize: bool = False,
    mask: Mask = None,
) -> optax.GradientTransformationExtraArgs:
    """`torch.optim.Adamax`: Adam with the infinity norm, from Kingma and Ba (2015).

        g ← g + λθ
        m ← β₁m + (1 − β₁)g
        u ← max(β₂u, |g| + ε)
        θ ← θ − η·m / ((1 − β₁ᵗ)·u)

    `optax.adamax` has no weight decay, and `optax.adamaxw` has decoupled weight decay.
    """
    rule = Adamax(
        learning_rate=learning_rate,
        b1=b1,
        b2=b2,
        eps=eps,
        weight_decay=weight_decay,
        maximize=maximize,
    )
    return lift(rule, mask=mask)
